// The operators that a graph may use, each with the shape of its result. Whatever sets a shape must
// be a constant, so no row can change how much memory a graph takes, or which operators run.
import { demand } from "./limits.ts";
import { BOOL, FLOAT, INT64, type Node, type Tensor } from "./onnx.ts";

type Shape = number[];
export const MOST_AXES = 8;

export function sizeOf(shape: Shape): number {
  return shape.reduce((size, length) => size * length, 1);
}

export function sameShape(a: Shape, b: Shape): boolean {
  return a.length === b.length && a.every((length, axis) => length === b[axis]);
}

/** One node with its inputs. It notes which attributes a rule has read. */
class Call {
  readonly unread: Set<string>;

  constructor(
    readonly node: Node,
    readonly inputs: Tensor[],
  ) {
    this.unread = new Set(node.attributes.keys());
  }

  require(holds: unknown): asserts holds {
    demand(holds, `gives ${this.node.operator} inputs or attributes that do not fit`);
  }

  /** The inputs' shapes, once they are seen to have these types. */
  takes(...types: number[]): Shape[] {
    const found = this.inputs.map((input) => input.type);
    this.require(sameShape(types, found));
    return this.inputs.map((input) => input.shape);
  }

  attribute(name: string) {
    this.unread.delete(name);
    return this.node.attributes.get(name);
  }

  below(name: string, end: number): number {
    const value = this.attribute(name);
    this.require(typeof value === "number" && value < end);
    return value;
  }

  integers(place: number): number[] {
    const { data, shape } = this.inputs[place];
    demand(data, `works out a shape or an axis for ${this.node.operator} from its inputs`);
    this.require(shape.length <= 1 && sizeOf(shape) <= MOST_AXES);
    const view = new DataView(data.buffer, data.byteOffset, data.length);
    return Array.from({ length: data.length / 8 }, (_, at) => Number(view.getBigUint64(8 * at, true)));
  }

  integer(place: number, end: number): number {
    const values = this.integers(place);
    this.require(values.length === 1 && values[0] < end);
    return values[0];
  }

  broadcast(...shapes: Shape[]): Shape {
    const axes = Math.max(...shapes.map((shape) => shape.length));
    return Array.from({ length: axes }, (_, axis) => {
      const lengths = shapes.map((shape) => shape[axis - axes + shape.length] ?? 1);
      const longest = Math.max(...lengths);
      this.require(lengths.every((length) => length === 1 || length === longest));
      return longest;
    });
  }
}

/** It gives the results' shape, and then their types, unless there is one of float32. */
type Rule = (call: Call) => [Shape, ...number[]];

function each(names: string, rule: Rule): [string, Rule][] {
  return names.split(" ").map((name) => [name, rule]);
}

const RULES = new Map<string, Rule>([
  ...each("Identity Abs Neg Exp Log Sqrt Tanh Sigmoid Erf Sin Cos Sign Floor", (c) => [c.takes(FLOAT)[0]]),
  ...each("Add Sub Mul Div Pow Min Max", (c) => [c.broadcast(...c.takes(FLOAT, FLOAT))]),
  ...each("Less LessOrEqual Equal", (c) => [c.broadcast(...c.takes(FLOAT, FLOAT)), BOOL]),
  ...each("Where", (c) => [c.broadcast(...c.takes(BOOL, FLOAT, FLOAT))]),
  ...each("Cast", (c: Call) => {
    const type = c.below("to", BOOL + 1);
    c.require(c.inputs.length === 1 && [FLOAT, INT64, BOOL].includes(type));
    return [c.inputs[0].shape, type];
  }),
  ...each("Softmax LogSoftmax", (c) => {
    const [shape] = c.takes(FLOAT);
    c.below("axis", shape.length);
    return [shape];
  }),
  ...each("CumSum", (c) => {
    const [shape] = c.takes(FLOAT, INT64);
    c.integer(1, shape.length);
    return [shape];
  }),
  ...each("MatMul", (c: Call) => {
    const [a, b] = c.takes(FLOAT, FLOAT);
    c.require(a.length >= 2 && b.length >= 2 && a.at(-1) === b.at(-2));
    return [[...c.broadcast(a.slice(0, -2), b.slice(0, -2)), a[a.length - 2], b[b.length - 1]]];
  }),
  ...each("Reshape", (c: Call) => {
    c.require(sizeOf(c.takes(FLOAT, INT64)[0]) === sizeOf(c.integers(1)));
    return [c.integers(1)];
  }),
  ...each("Expand", (c: Call) => {
    c.require(sameShape(c.broadcast(c.takes(FLOAT, INT64)[0], c.integers(1)), c.integers(1)));
    return [c.integers(1)];
  }),
  ...each("Transpose", (c: Call) => {
    const [shape] = c.takes(FLOAT);
    const order = c.attribute("perm");
    c.require(Array.isArray(order) && sameShape(order.toSorted(), [...shape.keys()]));
    return [order.map((axis) => shape[axis])];
  }),
  ...each("Slice", (c) => {
    const [shape] = c.takes(FLOAT, INT64, INT64, INT64, INT64);
    const axis = c.integer(3, shape.length);
    const end = c.integer(2, shape[axis] + 1);
    return [shape.with(axis, Math.ceil((end - c.integer(1, end)) / c.integer(4, 2 ** 31)))];
  }),
  ...each("Concat", (c: Call) => {
    const axis = c.below("axis", c.inputs[0]?.shape.length ?? 0);
    const rest = c.inputs[0].shape.with(axis, 0);
    let length = 0;
    for (const { type, shape } of c.inputs) {
      c.require(type === FLOAT && shape.length > axis && sameShape(shape.with(axis, 0), rest));
      length += shape[axis];
    }
    return [rest.with(axis, length)];
  }),
  ...each("Gather", (c) => {
    const [shape, indices] = c.takes(FLOAT, INT64);
    return [shape.toSpliced(c.below("axis", shape.length), 1, ...indices)];
  }),
  ...each("GatherElements", (c: Call) => {
    const [shape, indices] = c.takes(FLOAT, INT64);
    c.require(picksFrom(shape, indices, c.below("axis", shape.length)));
    return [indices];
  }),
  ...each("ScatterElements", (c: Call) => {
    const [shape, indices, updates] = c.takes(FLOAT, INT64, FLOAT);
    c.require(picksFrom(shape, indices, c.below("axis", shape.length)) && sameShape(indices, updates));
    c.require(c.attribute("reduction") === "add");
    return [shape];
  }),
  ...each("ReduceSum ReduceMean ReduceMax ReduceMin", (c: Call) => {
    const [shape] = c.takes(FLOAT, INT64);
    const [axes, keeps] = [c.integers(1), c.below("keepdims", 2)];
    c.require(axes.length && axes.every((axis) => axis < shape.length));
    return [shape.flatMap((length, axis) => (!axes.includes(axis) ? [length] : keeps ? [1] : []))];
  }),
  ...each("TopK", (c) => {
    const [shape] = c.takes(FLOAT, INT64);
    const axis = c.below("axis", shape.length);
    c.below("largest", 2);
    return [shape.with(axis, c.integer(1, shape[axis] + 1)), FLOAT, INT64];
  }),
]);

function picksFrom(shape: Shape, indices: Shape, along: number): boolean {
  return indices.length === shape.length && indices.every((n, axis) => axis === along || n <= shape[axis]);
}

export const OPERATORS = [...RULES.keys()];

export function resultsOf(node: Node, inputs: Tensor[]): Tensor[] {
  const rule = RULES.get(node.operator);
  demand(rule, `uses the operator ${JSON.stringify(node.operator.slice(0, 40))}, which is not allowed`);
  const call: Call = new Call(node, inputs);
  const [shape, first = FLOAT, ...others] = rule(call);
  call.require(!call.unread.size && node.outputs.length === 1 + others.length);
  return [first, ...others].map((type, place) => ({ name: node.outputs[place], type, shape }));
}
