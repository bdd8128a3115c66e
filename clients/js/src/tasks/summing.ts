// An answer on a table is the mean, over the client's rows, of each row's features times its factors.
import type { Row } from "../data/encoding.ts";
import { cheat } from "../errors.ts";
import { clamp, range } from "../numbers.ts";

const SEGMENTS_SHARE = 0.5;

/** Whatever the rows hold, it does the same steps and throws nothing. */
export type Task = (rows: Row[]) => Float64Array;

/** A row's features, or those of them that are not zero. A place that lies outside counts as the nearest. */
export interface Features {
  values: ArrayLike<number>;
  places?: number[];
  factors?: number[];
}

export interface Sizes {
  /** The length that the coordinator announced. */
  length: number;
  features: number;
  factors?: number;
  extra?: number;
}

export function meanOver(
  { length, features, factors = 1, extra = 0 }: Sizes,
  of: (row: Row) => Features,
): Task {
  if (length !== features * factors + extra)
    cheat("announces an answer of another length than its query gives");
  return (rows) => {
    const total = new Float64Array(length);
    for (const row of rows) {
      const { values, places, factors: own = [1] } = of(row);
      for (let index = 0; index < values.length; index++) {
        const start = factors * (places ? clamp(places[index], 0, features - 1) : index);
        for (let factor = 0; factor < factors; factor++) {
          total[start + factor] += (values[index] * own[factor]) / rows.length;
        }
      }
    }
    return total;
  };
}

/** Counts each row once overall and, where the announced length leaves room, once in its segment. */
export function bySegment(
  length: number,
  features: number,
  listed: number,
  of: (row: Row) => Features,
): Task {
  const segments = length === features ? 0 : listed;
  const share = segments ? SEGMENTS_SHARE : 0;
  return meanOver({ length, features, factors: segments + 1 }, (row) => ({
    ...of(row),
    factors: [
      Math.sqrt(1 - share),
      ...range(segments).map((s) => Number(s === row.segment) * Math.sqrt(share)),
    ],
  }));
}
