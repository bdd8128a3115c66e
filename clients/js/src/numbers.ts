export type Numbers = Float64Array | Float32Array | number[];

export const clamp = (value: number, low: number, high: number): number =>
  Math.min(Math.max(value, low), high);

export const product = (shape: number[]): number => shape.reduce((size, length) => size * length, 1);

export const range = (count: number): number[] => Array.from({ length: count }, (_, index) => index);

export function sum(values: Iterable<number>): number {
  let total = 0;
  for (const value of values) total += value;
  return total;
}

export function squaredNorm(values: Numbers): number {
  let total = 0;
  for (const value of values) total += value * value;
  return total;
}

/** How many of the values are below this one. It looks at all, so its time tells nothing. */
export function countBelow(values: Numbers, value: number): number {
  let count = 0;
  for (const each of values) count += Number(each < value);
  return count;
}

export function countUpTo(values: Numbers, value: number): number {
  let count = 0;
  for (const each of values) count += Number(each <= value);
  return count;
}

export function softmax(logits: number[]): number[] {
  const most = Math.max(...logits);
  const powers = logits.map((logit) => Math.exp(logit - most));
  const total = sum(powers);
  return powers.map((power) => power / total);
}

export const argmax = (values: number[]): number => values.indexOf(Math.max(...values));

/** The rows of a row-major matrix. */
export const rowsOf = (values: Float32Array | Float64Array, count: number): number[][] =>
  range(count).map((row) => {
    const width = values.length / count;
    return Array.from(values.subarray(row * width, (row + 1) * width));
  });
