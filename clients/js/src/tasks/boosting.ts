// The answers of gradient boosting: for the additive model, for new trees, and for calibration.
import { clamp, range, softmax, squaredNorm, sum } from "../numbers.ts";
import type { Tensors } from "../protocol/tensors.ts";
import type { Form } from "../protocol/terms.ts";
import { meanOver, type Task } from "./summing.ts";
import { interpolated, leafOf, ratioOf, SLOTS, Slots, Trees } from "./trees.ts";

// Weights in a client's vector, beside a gradient of norm one.
const VOTE = 0.2;
const LEAF_CURVATURE = 0.4;
const CALIBRATION_CURVATURE = 0.2;

export function boostingTask(query: Tensors, length: number, form: Form): Task {
  const slots = new Slots(query.given, form);
  if (query.has("coefficients")) return withVote(additive(query, length, slots));
  return query.has("new_columns")
    ? withVote(newTrees(query, length, slots))
    : calibration(query, length, slots);
}

function additive(query: Tensors, length: number, slots: Slots): Task {
  const columns = query.get("basis_columns", -1).values;
  const shapes = query.get("basis_shapes", columns.length, SLOTS);
  const [features, factors, clip] = [columns.length + 1, slots.outputs, query.scalar("clip")];
  const coefficients = query.get("coefficients", features, factors).values;
  const [base, weights] = [query.get("base", factors).values, query.get("weights", features).values];
  return meanOver({ length, features, factors, extra: 1 }, ({ cells, target }) => {
    const at = slots.positions(cells);
    const own = [
      1,
      ...Array.from(columns, (column, feature) => interpolated(shapes.row(feature), at[column])),
    ];
    const margins = range(factors).map(
      (k) => base[k] + sum(own.map((x, i) => x * coefficients[i * factors + k])),
    );
    return {
      values: own.map((value, feature) => value * weights[feature]),
      factors: slopes(margins, target, slots)[0].map((residual) => residual / clip),
    };
  });
}

function newTrees(query: Tensors, length: number, slots: Slots): Task {
  const [model, clip] = [new Trees(query, slots), query.scalar("clip")];
  const columns = query.get("new_columns", -1, -1);
  const [count, depth] = columns.shape;
  const splits = query.get("new_slots", count, depth);
  const values = new Float64Array(count).fill(count ** -0.5);
  const sizes = { length, features: count * 2 ** depth, factors: slots.outputs + 1, extra: 1 };
  return meanOver(sizes, ({ cells, target }) => {
    const at = slots.positions(cells);
    const [residuals, curvatures] = slopes(model.margins(model.scores(at)), target, slots);
    const weight = (LEAF_CURVATURE * sum(curvatures)) / curvatures.length / mostCurvature(slots);
    return {
      values,
      places: range(count).map((tree) => tree * 2 ** depth + leafOf(columns, splits, tree, at)),
      factors: [...residuals.map((residual) => residual / clip), weight],
    };
  });
}

function calibration(query: Tensors, length: number, slots: Slots): Task {
  const [model, spread, clip] = [new Trees(query, slots), query.scalar("spread"), query.scalar("clip")];
  const weight = CALIBRATION_CURVATURE / mostCurvature(slots);
  return meanOver({ length, features: 5 * slots.outputs }, ({ cells, target }) => {
    const scores = model.scores(slots.positions(cells));
    const [residuals, curvatures] = slopes(model.margins(scores), target, slots);
    const times = (values: number[], factor: number, power: number) =>
      values.map((value, output) => value * factor * clamp(scores[output] / spread, -4, 4) ** power);
    const sums = [
      times(residuals, 1 / clip, 0),
      times(residuals, 1 / clip, 1),
      times(curvatures, weight, 0),
      times(curvatures, weight, 1),
      times(curvatures, weight / 2, 2),
    ];
    return { values: sums.flat() };
  });
}

const mostCurvature = ({ classes }: Slots) => (classes ? 0.25 : 1);

/** The loss's negative gradient and its curvature, for each output. */
function slopes(margins: number[], value: number, { classes, target, logLink }: Slots): [number[], number[]] {
  if (logLink) {
    const ratio = ratioOf(margins[0]);
    return [[((clamp(value / target.centre, 0, 1e6) - ratio) * 1.5) / (ratio + 0.5)], [1]];
  }
  if (!classes) return [[clamp((value - target.centre) / target.scale, -1e6, 1e6) - margins[0]], [1]];
  if (classes === 2) {
    const chance = 1 / (1 + Math.exp(-margins[0]));
    return [[value - chance], [chance * (1 - chance)]];
  }
  const chances = softmax(margins);
  return [chances.map((chance, k) => Number(k === value) - chance), chances.map((p) => 1.5 * p * (1 - p))];
}

/** Shortens the vector to norm one, and adds its vote on whether the clip is too small. */
function withVote(task: Task): Task {
  return (rows) => {
    const total = task(rows);
    const norm = Math.sqrt(squaredNorm(total));
    return total.map((value) => value / Math.max(norm, 1)).fill(norm > 1 ? VOTE : -VOTE, -1);
  };
}
