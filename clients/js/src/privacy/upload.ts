// From whatever a task worked out to the bytes that leave: clip, weight, noise and mask.
import { type Bytes, bytesOf } from "../bytes.ts";
import { squaredNorm } from "../numbers.ts";
import type { Stage, Terms } from "../protocol/terms.ts";
import { type Answer, frameOf, type Place } from "../protocol/wire.ts";
import { rehearsalStream, Stream } from "../randomness.ts";
import { withNoise } from "./noise.ts";

/** No step trusts `values`. They are null where there is no answer. */
export interface Result {
  values: Float64Array | null;
  rows: number;
}

export interface Bounded {
  /** Clipped, and under privacy already weighted. */
  values: Float64Array;
  weight: number;
  counted: boolean;
  clipped: boolean;
}

export type Mask = (bounded: Bounded) => Promise<Bytes>;

/** The result's L2 norm is at most the clip. Anything that is not finite counts as zeros. */
export function bounded({ values, rows }: Result, terms: Terms, stage: Stage, place: Place): Bounded {
  const { length } = place.query;
  const norm = values?.length === length ? Math.sqrt(squaredNorm(values)) : Number.NaN;
  if (!(values && norm < Infinity)) {
    const hidden = terms.privacy !== null;
    return { values: new Float64Array(length), weight: Number(hidden), counted: hidden, clipped: false };
  }
  const clip = place.clip ?? Infinity;
  const weight = stage.name === "train" ? weightOf(rows, terms) : 1;
  // A little short of the clip, so that rounding to the query's type cannot pass it.
  const longest = clip * (1 - (place.query.type === "float32" ? 2 ** -23 : 2 ** -40));
  const factor = Math.min(longest / norm, 1) * (terms.privacy ? Math.min(weight, 1) : 1);
  return {
    values: values.map((value) => value * factor),
    weight: terms.privacy ? 1 : weight,
    counted: true,
    clipped: norm > clip,
  };
}

function weightOf(rows: number, { training }: Terms): number {
  if (training.weighting === "examples") return rows;
  return training.weighting === "capped" && training.cap ? Math.min(rows / training.cap, 1) : 1;
}

export async function answerFrame(
  result: Result,
  terms: Terms,
  stage: Stage,
  place: Place,
  mask: Mask | null,
): Promise<Bytes> {
  const own = bounded(result, terms, stage, place);
  const trust = terms.privacy?.trust;
  if (trust === "local" && stage.noise && place.clip) {
    const { seed, multiplier } = stage.noise;
    const purpose = `local-noise/${place.member}/${place.round}`;
    const stream = seed === undefined ? new Stream() : await rehearsalStream(seed, purpose);
    own.values = await withNoise(own.values, multiplier * place.clip, stream);
  }
  // Only a coordinator that is trusted with the exact answer may learn more than the noised vector.
  if (trust && trust !== "central") own.clipped = false;
  const steers = !trust || (stage.task === "fedavg" && stage.clip === null);
  const header: Answer = {
    type: "answer",
    terms: place.terms,
    stage: place.stage,
    round: place.round,
    weight: mask ? 1 : own.weight,
    counted: mask ? true : own.counted,
    clipped: !mask && steers && own.clipped,
    scores: null,
  };
  if (mask) return frameOf(header, await mask(own));
  return frameOf(
    header,
    bytesOf((place.query.type === "float32" ? Float32Array : Float64Array).from(own.values)),
  );
}
