// Writes small ONNX files by hand, as a coordinator that does not follow the contract might.
import { createHash } from "node:crypto";

function varint(value: number): number[] {
  return value < 128 ? [value] : [(value % 128) + 128, ...varint(Math.floor(value / 128))];
}

export function field(number: number, value: number | string | number[]): number[] {
  if (typeof value === "number") return [...varint(8 * number), ...varint(value)];
  const bytes = typeof value === "string" ? [...Buffer.from(value)] : value;
  return [...varint(8 * number + 2), ...varint(bytes.length), ...bytes];
}

export function node(operator: string, inputs: string, output: string, attributes = {}, more: number[] = []) {
  const written = Object.entries<number>(attributes).flatMap(([name, value]) =>
    field(5, [...field(1, name), ...field(3, value), ...field(20, 2)]),
  );
  const names = inputs.split(" ").flatMap((name) => field(1, name));
  return field(1, [...names, ...field(2, output), ...field(4, operator), ...written, ...more]);
}

function constant(name: string, type: number, values: Float32Array | BigInt64Array, more: number[] = []) {
  const data = [...new Uint8Array(values.buffer)];
  return field(5, [
    ...field(1, values.length),
    ...field(2, type),
    ...field(8, name),
    ...field(9, data),
    ...more,
  ]);
}

export function floats(name: string, values: number[], more: number[] = []): number[] {
  return constant(name, 1, Float32Array.from(values), more);
}

export function integers(name: string, values: number[]): number[] {
  return constant(name, 7, BigInt64Array.from(values, BigInt));
}

function declared(number: number, tensors: Record<string, number[]>): number[] {
  return Object.entries(tensors).flatMap(([name, shape]) => {
    const axes = shape.flatMap((length) => field(1, field(1, length)));
    return field(number, [...field(1, name), ...field(2, field(1, [...field(1, 1), ...field(2, axes)]))]);
  });
}

export function pinned(bytes: number[] | Uint8Array) {
  const content = Uint8Array.from(bytes);
  return { content, sha256: createHash("sha256").update(content).digest("hex") };
}

export function model(inputs: Record<string, number[]>, outputs: Record<string, number[]>, body: number[][]) {
  const graph = [...body.flat(), ...field(2, "test"), ...declared(11, inputs), ...declared(12, outputs)];
  const entry = (key: string, value: string) => field(14, [...field(1, key), ...field(2, value)]);
  const versions = field(8, [...field(1, ""), ...field(2, 18)]);
  return pinned([
    ...field(1, 8),
    ...field(7, graph),
    ...versions,
    ...entry("format", "1"),
    ...entry("dropout", "[]"),
  ]);
}
