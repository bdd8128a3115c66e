import { type Bytes, textOf, viewOf } from "../bytes.ts";
import { cheat } from "../errors.ts";
import { product, sum } from "../numbers.ts";
import type { Shaped } from "./schema.ts";

const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  int64: BigInt64Array,
  int32: Int32Array,
  uint8: Uint8Array,
  bool: Uint8Array,
};
const STORED_TYPES: Record<string, Shaped["type"]> = {
  F32: "float32",
  F64: "float64",
  I64: "int64",
  I32: "int32",
  U8: "uint8",
  BOOL: "bool",
};

export class Tensor {
  readonly shape: number[];
  readonly values: Float64Array;
  readonly #bytes: Bytes;

  constructor({ type, shape }: Omit<Shaped, "name">, bytes: Uint8Array) {
    this.shape = shape;
    this.#bytes = new Uint8Array(bytes);
    this.values = Float64Array.from<number | bigint>(new ARRAYS[type](this.#bytes.buffer), Number);
  }

  /** Along the first axis. A negative index counts from the end. */
  row(index: number): Float64Array {
    const width = this.values.length / this.shape[0];
    const start = (index < 0 ? index + this.shape[0] : index) * width;
    return this.values.subarray(start, start + width);
  }

  /** Of an int64, whose high bits a JavaScript number would lose. */
  bit(index: number, bit: number): number {
    return (this.#bytes[8 * index + (bit >> 3)] >> (bit & 7)) & 1;
  }
}

/** The tensors of a query or of a model, by name. */
export class Tensors {
  readonly #all: Map<string, Tensor>;
  readonly #prefix: string;

  constructor(all: Map<string, Tensor>, prefix = "") {
    this.#all = all;
    this.#prefix = prefix;
  }

  /** Those that hold earlier releases. */
  get given(): Tensors {
    return new Tensors(this.#all, "given_");
  }

  has(name: string): boolean {
    return this.#all.has(this.#prefix + name);
  }

  /** Refuses another shape than this one, in which -1 is any length. */
  get(name: string, ...shape: number[]): Tensor {
    const found = this.#all.get(this.#prefix + name);
    const fits = (length: number, axis: number) => shape[axis] === -1 || shape[axis] === length;
    if (found?.shape.length === shape.length && found.shape.every(fits)) return found;
    return cheat(`sends no tensor "${this.#prefix}${name}" that fits the terms`);
  }

  scalar(name: string): number {
    return this.get(name).values[0];
  }
}

const sizeOf = ({ type, shape }: Shaped) => product(shape) * ARRAYS[type].BYTES_PER_ELEMENT;

export function tensorsIn(listed: Shaped[], payload: Bytes): Tensors {
  if (sum(listed.map(sizeOf)) !== payload.length) cheat("sends tensors of another size than it names");
  const all = new Map<string, Tensor>();
  let at = 0;
  for (const shaped of listed) {
    if (shaped.shape.some((length) => length > 2 ** 24)) cheat("sends a tensor with too long an axis");
    all.set(shaped.name, new Tensor(shaped, payload.subarray(at, at + sizeOf(shaped))));
    at += sizeOf(shaped);
  }
  return new Tensors(all);
}

export function readSafetensors(file: Bytes): [Tensors, Record<string, string>] {
  const start = 8 + Number(viewOf(file).getBigUint64(0, true));
  const { __metadata__, ...entries } = JSON.parse(textOf(file.subarray(8, start)));
  const stored: Record<string, { dtype: string; shape: number[]; data_offsets: number[] }> = entries;
  const all = new Map<string, Tensor>();
  for (const [name, { dtype, shape, data_offsets }] of Object.entries(stored)) {
    const bytes = file.subarray(start + data_offsets[0], start + data_offsets[1]);
    if (dtype in STORED_TYPES) all.set(name, new Tensor({ type: STORED_TYPES[dtype], shape }, bytes));
  }
  return [new Tensors(all), __metadata__];
}
