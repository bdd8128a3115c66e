// What a coordinator hears from the whole client, when its graphs are made to read the rows.
import assert from "node:assert/strict";
import { test } from "node:test";
import { setFlagsFromString } from "node:v8";
import { inputWidth } from "../src/data/examples.ts";
import { squaredNorm } from "../src/numbers.ts";
import { floats, integers, model, node } from "./graph/writing.ts";
import { Scripted, floats as sent } from "./scripted.ts";

const CLIP = 0.1;
setFlagsFromString("--wasm-tiering-budget=200000000"); // As in graph/graph-worker.ts.

/** `body` makes the gradient from `rows`, which are the first twelve inputs of a batch. */
async function serving(...body: number[][]): Promise<Scripted> {
  const coordinator = new Scripted();
  const given = { params: [12], x: [12, inputWidth(coordinator.terms.data)] };
  const rows = [
    ...[integers("all", [12 * given.x[1]]), node("Reshape", "x all", "flat")],
    ...[integers("first", [...Array(12).keys()]), node("Gather", "flat first", "rows", { axis: 0 })],
  ];
  const outputs = [node("Neg", "x", "outputs"), node("Neg", "x", "predictions")];
  const files = {
    "step.onnx": model({ ...given, y: [12, 1], mask: [12] }, { gradient: [12] }, [...rows, ...body]),
    "forward.onnx": model(given, { outputs: given.x, predictions: given.x }, outputs),
  };
  coordinator.terms.model.kind = "mlp";
  for (const [name, { content, sha256 }] of Object.entries(files)) {
    coordinator.terms.files.push({ name, sha256, size: content.length });
    await coordinator.store.put(name, content);
  }
  return coordinator;
}

const times = (factor: number) => [floats("factor", [factor]), node("Mul", "rows factor", "gradient")];
// The trial's rows have no negative value, and this client's have.
const failingOnNegatives = [
  ...[floats("zero", [0]), floats("far", [1e6]), node("Min", "rows zero", "below")],
  ...[node("Mul", "below far", "place"), node("Cast", "place", "index", { to: 7 })],
  node("Gather", "far index", "gradient", { axis: 0 }),
];

test("no graph moves an answer past the clip, or makes it look like another", async () => {
  const cases: [number[][], number][] = [
    [times(100), CLIP],
    [times(1e30), CLIP],
    [times(Number.NaN), 0],
    [failingOnNegatives, 0],
  ];
  const seen = [];
  for (const [body, expected] of cases) {
    const coordinator = await serving(...body);
    const { rounds } = await coordinator.quick().visit();
    const [[header, payload]] = coordinator.answers;
    const norm = Math.sqrt(squaredNorm(sent(payload)));
    assert.ok(norm <= expected && norm >= 0.999 * expected, `${norm} is not ${expected}`);
    const requests = coordinator.heard.map(([message]) => message.type);
    seen.push({ ...header, terms: null, size: payload.length, rounds, requests });
  }
  assert.equal(seen[0].rounds, 1);
  for (const other of seen) assert.deepEqual(other, seen[0]);
});

test("a graph is refused before the client checks in or reads a row", async () => {
  const coordinator = await serving(node("Loop", "rows", "gradient"));
  await assert.rejects(coordinator.quick().visit(), /operator "Loop"/);
  assert.deepEqual([coordinator.reads, coordinator.heard.map(([message]) => message.type)], [0, ["join"]]);
});
