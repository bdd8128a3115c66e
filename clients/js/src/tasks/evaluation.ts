// The answers of a held-out client. Here a row's `cells` are the model's logits or its prediction.
import { argmax, clamp, countBelow, range, softmax, sum } from "../numbers.ts";
import type { Tensors } from "../protocol/tensors.ts";
import { bySegment, meanOver, type Task } from "./summing.ts";

export const REACH = 4; // In rough deviations: how far from its rough centre a target counts towards the mean.
const SCORE_BINS = 23;
const SCORE_EDGES = range(SCORE_BINS - 1).map((edge) => 0.2 * Math.sinh(-4.6 + 0.4 * (edge + 1)));
const MOST_GAIN = 4;
const [OUTCOME, GAIN, SCORES] = [0.3, 0.4, 0.3].map(Math.sqrt);
const SIZE_EDGES = range(35).map((edge) => 2 ** (edge - 20));
const SUM_WEIGHTS = [0.06, 0.36, 0.36, 0.07, 0.07, 0.04, 0.04].map(Math.sqrt);

/** The constant guess that the model is compared with. */
export type Constant = { chances: number[] } | { centre: number; scale: number };

export function evaluationTask(query: Tensors, length: number, segments: number, constant: Constant): Task {
  if ("chances" in constant) return classifier(query, length, segments, constant.chances);
  return regressor(query, length, segments, constant.centre, constant.scale);
}

/** A network has one more round first, which finds the constant from a rough one. */
export function afterConstant(query: Tensors, length: number, segments: number, rough: Constant): Task {
  const features = "chances" in rough ? rough.chances.length : 2;
  if (query.has("constant")) {
    const shares = Array.from(query.get("constant", features).values);
    if ("chances" in rough) return classifier(query, length, segments, shares);
    const centre = rough.centre + rough.scale * REACH * (shares[1] - shares[0]);
    return regressor(query, length, segments, centre, rough.scale);
  }
  return meanOver({ length, features }, ({ target }) => {
    if ("chances" in rough) return { values: [1], places: [target] };
    const at = clamp((target - rough.centre) / rough.scale / REACH, -1, 1);
    return { values: [(1 - at) / 2, (1 + at) / 2] };
  });
}

export const normalised = (shares: Float64Array): number[] =>
  Array.from(shares, (share) => share / sum(shares));

const logit = (chance: number) => Math.log(chance / (1 - chance));

function classifier(query: Tensors, length: number, segments: number, constant: number[]): Task {
  const scored = constant.length === 2 ? [1] : range(constant.length);
  const chancesOf = (logits: number[]) =>
    softmax(logits).map((chance) => clamp(chance || 0, 1e-12, 1 - 1e-12));
  const scoresOf = (chances: number[]) =>
    scored.map((label) => logit(chances[label]) - logit(constant[label]));
  if (query.scalar("round") === 0) {
    const first = 2 * constant.length;
    return bySegment(length, first + 1 + scored.length * SCORE_BINS, segments, ({ cells, target }) => {
      const chances = chancesOf(cells);
      const gain = clamp(Math.log(chances[target] / constant[target]) / MOST_GAIN, -1, 1);
      const bins = scoresOf(chances).map(
        (score, k) => first + 1 + k * SCORE_BINS + countBelow(SCORE_EDGES, score),
      );
      return {
        places: [2 * target + Number(argmax(chances) === target), first, ...bins],
        values: [OUTCOME, GAIN * gain, ...bins.map(() => SCORES / Math.sqrt(scored.length))],
      };
    });
  }
  const edges = query.get("edges", scored.length, -1);
  const bins = edges.shape[1] + 1;
  const values = scored.map(() => scored.length ** -0.5);
  return bySegment(length, 2 * scored.length * bins, segments, ({ cells, target }) => ({
    values,
    places: scoresOf(chancesOf(cells)).map(
      (score, k) => (2 * k + Number(target === scored[k])) * bins + countBelow(edges.row(k), score),
    ),
  }));
}

function regressor(query: Tensors, length: number, segments: number, centre: number, scale: number): Task {
  const scaled = (prediction: number, target: number) => {
    const [offset, error] = [target - centre, prediction - target].map((x) =>
      clamp(x / scale || 0, -1e6, 1e6),
    );
    return [offset, error, offset ** 2 - error ** 2];
  };
  if (query.scalar("round") === 0) {
    const bins = SIZE_EDGES.length + 1;
    return bySegment(length, 3 * bins, segments, ({ cells, target }) => {
      const [offset, error, gain] = scaled(cells[0], target);
      const places = [error ** 2, Math.abs(gain), offset ** 2].map(
        (size, k) => k * bins + countBelow(SIZE_EDGES, size),
      );
      return { places, values: places.map(() => 3 ** -0.5) };
    });
  }
  const clamps = query.get("clamps", SUM_WEIGHTS.length).values;
  return bySegment(length, SUM_WEIGHTS.length, segments, ({ cells, target }) => {
    const [offset, error, gain] = scaled(cells[0], target);
    const sums = [1, error ** 2, gain, Math.abs(error), Math.abs(offset), error, offset];
    return { values: sums.map((value, k) => clamp(value / clamps[k], -1, 1) * SUM_WEIGHTS[k]) };
  });
}
