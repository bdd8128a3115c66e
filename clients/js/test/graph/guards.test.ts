import assert from "node:assert/strict";
import { test } from "node:test";
import { type NetworkOptions, openNetwork } from "../../src/graph/index.ts";
import { field, floats, integers, model, node, pinned } from "./writing.ts";

// Two rows of two inputs are a batch, and there are as many parameters as a batch has inputs.
const sizes = { parameters: 4, inputWidth: 2, targetWidth: 1 };
const params = new Float32Array(4);
const training = {
  ...{ rounds: 1, local_epochs: 1, batch_size: 2, optimizer: "sgd", lr: 1, schedule: "constant" },
  ...{ warmup_rounds: 0, weight_decay: 0, momentum: 0, proximal: 0 },
};
const round = { training, round: 1, seed: 0n };
const flat = [integers("four", [4]), node("Reshape", "x four", "flat")];
const rawRows = [...flat, node("Neg", "flat", "gradient")];
const lookUp = [floats("table", [1, 2, 3]), node("Cast", "x", "index", { to: 7 })];

function step(body: number[][]) {
  return model({ params: [4], x: [2, 2], y: [2, 1], mask: [2] }, { gradient: [4] }, body);
}

function open(body: number[][], options: Partial<NetworkOptions> = {}) {
  const forward = model({ params: [4], x: [2, 2] }, { outputs: [2, 2], predictions: [2, 2] }, [
    ...lookUp,
    node("Gather", "table index", "outputs", { axis: 0 }),
    node("Log", "x", "predictions"),
  ]);
  return openNetwork({ step: step(body), forward, ...sizes, ...options });
}

function rows(...x: number[]) {
  return { x: Float32Array.from(x), y: new Float32Array(x.length / 2), count: x.length / 2 };
}

function square(length: number): number[][] {
  return [floats("one", [1]), integers("square", [length, length]), node("Expand", "one square", "big")];
}

const whole = step(rawRows).content;
const refusals: [string, number[][], RegExp, Partial<NetworkOptions>?][] = [
  ["another hash", rawRows, /hash/, { step: { content: whole, sha256: "0".repeat(64) } }],
  ["too many bytes", rawRows, /over 16,777,216 bytes/, { step: pinned(new Uint8Array(2 ** 24 + 1)) }],
  ["too many nodes", rawRows, /over 1 nodes/, { limits: { nodes: 1 } }],
  ["a huge tensor", [...square(2 ** 15), ...rawRows], /over 134,217,728 values/],
  ["a huge product", [...square(2 ** 11), node("MatMul", "big big", "p"), ...rawRows], /multiplications/],
  ["a file that is cut short", rawRows, /well-formed/, { step: pinned(whole.subarray(0, 40)) }],
  ["a second body", rawRows, /well-formed/, { step: pinned([...whole, ...field(7, [])]) }],
  ["functions of its own", rawRows, /field 25/, { step: pinned([...whole, ...field(25, [])]) }],
  ["a loop", [node("Loop", "params", "gradient")], /operator "Loop"/],
  ["random numbers", [node("RandomNormalLike", "params", "gradient")], /operator "RandomNormalLike"/],
  ["a graph inside a node", [node("Neg", "params", "gradient", {}, field(5, field(6, [])))], /field 6/],
  ["another domain", [node("Neg", "params", "gradient", {}, field(7, "com.microsoft"))], /field 7/],
  ["outside data", [floats("c", [1], field(14, 1)), ...rawRows], /constant with field 14/],
  ["an unknown attribute", [node("Neg", "params", "gradient", { axis: 0 })], /Neg/],
  [
    "a shape from the rows",
    [node("Cast", "mask", "shape", { to: 7 }), node("Expand", "y shape", "big"), ...rawRows],
    /works out a shape/,
  ],
  ["a division of integers", [...lookUp, node("Div", "index index", "ratio"), ...rawRows], /Div/],
  ["a false output", [node("Neg", "x", "gradient")], /declares an output/],
  ["other columns", rawRows, /does not fit/, { inputWidth: 3 }],
  ["other parameters", rawRows, /does not fit/, { parameters: 5 }],
];

for (const [name, body, message, options] of refusals) {
  test(`a graph with ${name} is refused before the runtime is loaded`, async () => {
    const workerUrl = "file:///no/such/worker.js";
    await assert.rejects(open(body, { workerUrl, ...options }), { name: "GraphRefused", message });
  });
}

test("a graph that fails on made-up rows is refused", async () => {
  const body = [integers("far", [0, 1, 2, 9]), node("Gather", "params far", "gradient", { axis: 0 })];
  await assert.rejects(open(body), { name: "GraphRefused", message: /made-up rows/ });
});

test("a graph that is too slow is stopped and refused", async () => {
  const sums = Array.from({ length: 2000 }, (_, n) =>
    node("ReduceSum", "big axes", `sum${n}`, { keepdims: 0 }),
  );
  const total = sums.map((_, n) => node("Add", `sum${n} ${n ? `total${n - 1}` : "params"}`, `total${n}`));
  const body = [
    ...square(4000),
    integers("axes", [0, 1]),
    ...sums,
    ...total,
    node("Neg", "total1999", "gradient"),
  ];
  await assert.rejects(open(body, { limits: { stepSeconds: 0.2 } }), { message: /too slow/ });
});

test("raw rows and 1e30 come back for the clip, and what is not finite comes back as zeros", async () => {
  const network = await open(rawRows);
  const train = async (...x: number[]) => [...(await network.train(params, rows(...x), round))];
  assert.deepEqual(await train(1, 2, 3, 4), [1, 2, 3, 4]);
  assert.deepEqual(await train(1e30, 0, 0, 1), [Math.fround(1e30), 0, 0, 1]);
  assert.deepEqual(await train(), [0, 0, 0, 0]);
  assert.deepEqual(await train(1, Number.NaN, 3, 4), [0, 0, 0, 0]);
  assert.deepEqual(await train(...Array(8).fill(3e38)), [0, 0, 0, 0]);
  await network.close();
});

test("a failure on a chosen row gives zeros", async () => {
  const gather = node("Gather", "table index", "found", { axis: 0 });
  const network = await open([
    ...lookUp,
    gather,
    integers("four", [4]),
    node("Reshape", "found four", "gradient"),
  ]);
  for (const [chosen, change] of [
    [99, [0, 0, 0, 0]],
    [2, [-1, -2, -3, -1]],
  ] as const) {
    assert.deepEqual([...(await network.train(params, rows(0, 1, chosen, 0), round))], change);
  }
  const x = Float32Array.of(1, 1, 1, 2, 2, 1);
  assert.deepEqual([...((await network.evaluate(params, x))?.outputs ?? [])], [2, 2, 2, 3, 3, 2]);
  await assert.rejects(network.predict(params, x.with(5, 99)), {
    message: "The model failed on these rows.",
  });
  assert.equal(await network.evaluate(params, x.with(5, 99)), null);
  await network.close();
});

test("training that outlasts its time gives zeros", async () => {
  const network = await open(rawRows, { limits: { roundSeconds: 0.1 } });
  const endless = { ...round, training: { ...training, local_epochs: 1e9 } };
  assert.deepEqual([...(await network.train(params, rows(1, 2, 3, 4), endless))], [0, 0, 0, 0]);
  await network.close();
});
