// Reads the part of ONNX that a graph may use. Any other field is refused, and so is one that is
// given twice, so the runtime cannot find anything in the file that was not judged here.
import { demand, GraphRefused } from "./limits.ts";

export const FLOAT = 1;
export const INT64 = 7;
export const BOOL = 9;
const IR_VERSION = 8;
const OPSET = 18;
const MALFORMED = "is no well-formed ONNX file";

export interface Tensor {
  name: string;
  type: number;
  shape: number[];
  /** Of a constant. */
  data?: Uint8Array;
}

export type Attribute = number | number[] | string;

export interface Node {
  operator: string;
  inputs: string[];
  outputs: string[];
  attributes: Map<string, Attribute>;
}

export interface Model {
  inputs: Tensor[];
  outputs: Tensor[];
  constants: Tensor[];
  nodes: Node[];
  metadata: Map<string, string>;
}

/** One protocol buffer, whose fields are whole numbers from 0 up or strings of bytes. */
class Message {
  #fields = new Map<number, (number | Uint8Array)[]>();

  constructor(bytes: Uint8Array, kind: string, allowed: number[]) {
    let at = 0;
    const varint = () => {
      for (let value = 0, scale = 1; scale < 2 ** 35 && at < bytes.length; scale *= 128) {
        const byte = bytes[at++];
        value += (byte & 127) * scale;
        if (byte < 128) return value;
      }
      throw new GraphRefused(MALFORMED);
    };
    for (const field of allowed) this.#fields.set(field, []);
    while (at < bytes.length) {
      const tag = varint();
      const field = Math.floor(tag / 8);
      const values = this.#fields.get(field);
      demand(values, `has ${kind} with field ${field} of ONNX, which is not allowed`);
      const value = varint();
      demand(tag % 8 === 0 || (tag % 8 === 2 && at + value <= bytes.length), MALFORMED);
      values.push(tag % 8 ? bytes.subarray(at, at + value) : value);
      at += tag % 8 ? value : 0;
    }
  }

  numbers(field: number): number[] {
    const values = this.#fields.get(field) ?? [];
    demand(
      values.every((value) => typeof value === "number"),
      MALFORMED,
    );
    return values;
  }

  strings(field: number): Uint8Array[] {
    const values = this.#fields.get(field) ?? [];
    demand(
      values.every((value) => typeof value !== "number"),
      MALFORMED,
    );
    return values;
  }

  number(field: number): number {
    return only(this.numbers(field));
  }

  text(field: number): string {
    return text(only(this.strings(field)));
  }

  all(field: number, kind: string, allowed: number[]): Message[] {
    return this.strings(field).map((bytes) => new Message(bytes, kind, allowed));
  }

  one(field: number, kind: string, allowed: number[]): Message {
    return only(this.all(field, kind, allowed));
  }
}

function only<T>(values: T[]): T {
  demand(values.length === 1, MALFORMED);
  return values[0];
}

const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

function text(bytes: Uint8Array): string {
  const found = decoder.decode(bytes);
  demand(/^[ -~]*$/.test(found), "has a name that is not ASCII");
  return found;
}

function withoutRepeats<T>(entries: [string, T][]): Map<string, T> {
  const found = new Map(entries);
  demand(found.size === entries.length, MALFORMED);
  return found;
}

function declared(info: Message): Tensor {
  const type = info.one(2, "a type", [1]).one(1, "a type", [1, 2]);
  const axes = type.one(2, "a shape", [1]).all(1, "an axis", [1]);
  return { name: info.text(1), type: type.number(1), shape: axes.map((axis) => axis.number(1)) };
}

function attribute(given: Message): [string, Attribute] {
  const type = given.number(20);
  const [numbers, strings, lists] = [given.numbers(3), given.strings(4), given.numbers(8)];
  const value = type === 2 ? only(numbers) : type === 3 ? text(only(strings)) : lists;
  const count = numbers.length + strings.length + lists.length;
  demand(type === 7 ? count === lists.length : (type === 2 || type === 3) && count === 1, MALFORMED);
  return [given.text(1), value];
}

function node(given: Message): Node {
  return {
    operator: given.text(4),
    inputs: given.strings(1).map(text),
    outputs: given.strings(2).map(text),
    attributes: withoutRepeats(given.all(5, "an attribute", [1, 3, 4, 8, 20]).map(attribute)),
  };
}

export function readModel(content: Uint8Array): Model {
  // The runtime would read such a file in another format.
  demand(decoder.decode(content.subarray(4, 8)) !== "ORTM", MALFORMED);
  const model = new Message(content, "a model", [1, 7, 8, 14]);
  const operators = model.one(8, "an operator set", [1, 2]);
  demand(
    model.number(1) === IR_VERSION && operators.text(1) === "" && operators.number(2) === OPSET,
    `is not of ONNX's IR version ${IR_VERSION} and operator set ${OPSET}`,
  );
  const graph = model.one(7, "a body", [1, 2, 5, 11, 12]);
  return {
    inputs: graph.all(11, "an input", [1, 2]).map(declared),
    outputs: graph.all(12, "an output", [1, 2]).map(declared),
    constants: graph.all(5, "a constant", [1, 2, 8, 9]).map((tensor) => ({
      name: tensor.text(8),
      type: tensor.number(2),
      shape: tensor.numbers(1),
      data: only(tensor.strings(9)),
    })),
    nodes: graph.all(1, "a node", [1, 2, 4, 5]).map(node),
    metadata: withoutRepeats(model.all(14, "metadata", [1, 2]).map((e) => [e.text(1), e.text(2)])),
  };
}
