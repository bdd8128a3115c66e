// All that can be said of a graph without running it. docs/protocol.md has the contract.
import type { Site } from "./dropout.ts";
import { demand, type GraphLimits } from "./limits.ts";
import { FLOAT, INT64, type Model, readModel, type Tensor } from "./onnx.ts";
import { MOST_AXES, resultsOf, sameShape, sizeOf } from "./operators.ts";

const FORMAT = "1";
const UNFIT = "does not fit the run's parameters and columns";

export interface PinnedFile {
  content: Uint8Array;
  /** In hexadecimal, from the terms. */
  sha256: string;
}

/** From the terms alone, and never from the rows. */
export interface Sizes {
  parameters: number;
  /** The values in one encoded row of inputs. */
  inputWidth: number;
  /** The same for the targets, where a class is one value. */
  targetWidth: number;
}

export interface Judged {
  content: Uint8Array;
  /** In each of its batches. */
  rows: number;
}

export async function judgeStep(file: PinnedFile, sizes: Sizes, limits: GraphLimits) {
  const { model, ...graph } = await judged(file, sizes, limits);
  const masks = model.inputs.slice(4);
  const [, , y, mask] = model.inputs;
  const [gradient] = model.outputs;
  demand(is(y, "y", [graph.rows, sizes.targetWidth]) && is(mask, "mask", [graph.rows]), UNFIT);
  demand(model.outputs.length === 1 && is(gradient, "gradient", [sizes.parameters]), UNFIT);
  const draws = parsed(model.metadata.get("dropout"));
  demand(Array.isArray(draws) && draws.length === masks.length, "does not describe its dropout");
  const sites = masks.map(({ name, shape }, number): Site => {
    const [threshold, scale] = Array.isArray(draws[number]) ? draws[number] : [];
    const described = name === `dropout${number}` && threshold === threshold >>> 0 && Number.isFinite(scale);
    demand(described, "does not describe its dropout");
    return { shape, threshold, scale };
  });
  return { ...graph, sites };
}

export async function judgeForward(file: PinnedFile, sizes: Sizes, limits: GraphLimits) {
  const { model, ...graph } = await judged(file, sizes, limits);
  const [outputs, predictions] = model.outputs.map(({ shape }) => shape[1]);
  demand(model.inputs.length === 2 && model.outputs.length === 2, UNFIT);
  demand(is(model.outputs[0], "outputs", [graph.rows, outputs]), UNFIT);
  demand(is(model.outputs[1], "predictions", [graph.rows, predictions]), UNFIT);
  return { ...graph, widths: { outputs, predictions } };
}

async function judged(file: PinnedFile, sizes: Sizes, limits: GraphLimits) {
  within(file.content.length, "bytes", limits);
  const content = new Uint8Array(file.content); // What is judged stays what is run.
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", content));
  const hash = Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
  demand(hash === file.sha256, "does not have the hash that the terms pin");
  const model = readModel(content);
  demand(model.metadata.get("format") === FORMAT, "has a format that needs a newer client");
  measure(model, limits);
  const [params, x] = model.inputs;
  const rows = x?.shape[0];
  demand(is(params, "params", [sizes.parameters]) && is(x, "x", [rows, sizes.inputWidth]), UNFIT);
  return { model, content, rows };
}

/** Works out every tensor's shape, and from those what the graph costs. */
function measure(model: Model, limits: GraphLimits): void {
  within(model.nodes.length, "nodes", limits);
  const known = new Map<string, Tensor>();
  let [values, multiplications] = [0, 0];
  const define = (tensor: Tensor) => {
    const { name, shape } = tensor;
    demand(name && !known.has(name), "gives a tensor no name of its own");
    demand(shape.length <= MOST_AXES, `has a tensor with over ${MOST_AXES} axes`);
    // Only the shape of a single value is an empty list.
    demand(sizeOf(shape) > 0 || (tensor.data && tensor.type === INT64), "has an empty tensor");
    values += sizeOf(shape);
    within(values, "values", limits);
    known.set(name, tensor);
  };
  const find = (name: string) => {
    const tensor = known.get(name);
    demand(tensor, "uses a tensor before it is made");
    return tensor;
  };
  for (const input of model.inputs) {
    demand(input.type === FLOAT, "has an input that is not float32");
    define(input);
  }
  for (const constant of model.constants) {
    const bytes = { [FLOAT]: 4, [INT64]: 8 }[constant.type] ?? Number.NaN;
    demand(constant.data?.length === bytes * sizeOf(constant.shape), "has a constant that is not whole");
    define(constant);
  }
  for (const node of model.nodes) {
    const inputs = node.inputs.map(find);
    const results = resultsOf(node, inputs);
    results.forEach(define);
    if (node.operator === "MatMul")
      multiplications += sizeOf(results[0].shape) * (inputs[0].shape.at(-1) ?? 1);
  }
  within(multiplications, "multiplications", limits);
  for (const { name, type, shape } of model.outputs) {
    demand(type === FLOAT && is(find(name), name, shape), "declares an output that it does not make");
  }
}

function within(count: number, unit: keyof GraphLimits, limits: GraphLimits): void {
  if (!(count <= limits[unit])) demand(false, `has over ${limits[unit].toLocaleString("en")} ${unit}`);
}

function is(tensor: Tensor | undefined, name: string, shape: number[]): boolean {
  return tensor?.name === name && tensor.type === FLOAT && sameShape(tensor.shape, shape);
}

function parsed(json = ""): unknown {
  try {
    return JSON.parse(json);
  } catch {
    return undefined;
  }
}
