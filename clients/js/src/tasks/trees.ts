// The model of boosting: a curve for each column, and oblivious trees. Both are given at a scale's slots.
import { clamp, countBelow, countUpTo, range } from "../numbers.ts";
import type { Tensor, Tensors } from "../protocol/tensors.ts";
import type { Form } from "../protocol/terms.ts";

export const SLOTS = 63;
export const MISSING = SLOTS - 1;

/** The run's private scale. Its last column is the target, and `sources` gives the others' features. */
export class Slots {
  readonly classes: number;
  readonly outputs: number;
  readonly columns: number;
  readonly logLink: boolean;
  readonly target: Record<"centre" | "scale" | "low" | "high", number>;
  readonly targetShares: Float64Array;
  readonly knots: Float64Array[];
  readonly #form: Form;
  readonly #sources: Float64Array;

  constructor(scale: Tensors, form: Form) {
    const sources = scale.get("sources", -1).values;
    const columns = sources.length;
    const last = (name: string) => scale.get(name, columns + 1).values[columns];
    const knots = scale.get("knots", columns + 1, MISSING);
    this.#form = form;
    this.#sources = sources;
    this.columns = columns;
    this.logLink = scale.scalar("log_link") !== 0;
    this.classes = form.classes?.length ?? 0;
    this.outputs = this.classes > 2 ? this.classes : 1;
    this.target = { centre: last("centre"), scale: last("scale"), low: last("low"), high: last("high") };
    this.targetShares = scale.get("shares", columns + 1, SLOTS).row(-1);
    this.knots = range(columns + 1).map((column) => knots.row(column).filter(Number.isFinite));
  }

  /** Each value's slot, plus how far it lies towards the next knot. */
  positions(cells: number[]): number[] {
    return Array.from(this.#sources, (source, column) => {
      const [value, knots] = [cells[source], this.knots[column]];
      const isCategorical = this.#form.columns[source].categories !== null;
      const slot = isCategorical ? countBelow(knots, value) : Math.max(countUpTo(knots, value) - 1, 0);
      if (!Number.isFinite(value)) return MISSING;
      if (isCategorical) return knots[slot] === value ? slot : knots.length;
      return slot + (clamp((value - knots[slot]) / (knots[slot + 1] - knots[slot]), 0, 1) || 0);
    });
  }
}

/** Under a log link, the prediction over the target's centre. */
export const ratioOf = (margin: number) => Math.exp(clamp(margin, -20, 20));

/** One of the `width` curves in a table of slots × width. */
export function interpolated(table: Float64Array, at: number, width = 1, curve = 0): number {
  const slot = Math.floor(at);
  const here = table[slot * width + curve];
  return here + (at - slot) * ((slot < MISSING ? table[(slot + 1) * width + curve] : 0) - here);
}

/** A row goes right where the level's split has the bit of its slot. */
export function leafOf(columns: Tensor, slots: Tensor, tree: number, positions: number[]): number {
  const depth = columns.shape[1];
  let leaf = 0;
  for (let split = tree * depth; split < (tree + 1) * depth; split++) {
    leaf = 2 * leaf + slots.bit(split, Math.floor(positions[columns.values[split]]));
  }
  return leaf;
}

export class Trees {
  readonly #slots: Slots;
  readonly #intercept: Float64Array;
  readonly #slope: number;
  readonly #curves: Tensor;
  readonly #splitColumns: Tensor;
  readonly #splitSlots: Tensor;
  readonly #leaves: Tensor;

  constructor(model: Tensors, slots: Slots) {
    this.#slots = slots;
    this.#intercept = model.get("intercept", slots.outputs).values;
    this.#slope = model.scalar("slope");
    this.#curves = model.get("curves", slots.columns, SLOTS, slots.outputs);
    this.#splitColumns = model.get("split_columns", -1, -1);
    const [trees, depth] = this.#splitColumns.shape;
    this.#splitSlots = model.get("split_slots", trees, depth);
    this.#leaves = model.get("leaves", trees, 2 ** depth, slots.outputs);
  }

  scores(positions: number[]): number[] {
    const { outputs } = this.#slots;
    const [trees, size] = this.#leaves.shape;
    const scores = range(outputs).map((output) =>
      positions.reduce(
        (total, at, column) => total + interpolated(this.#curves.row(column), at, outputs, output),
        0,
      ),
    );
    for (let tree = 0; tree < trees; tree++) {
      const leaf = tree * size + leafOf(this.#splitColumns, this.#splitSlots, tree, positions);
      for (let output = 0; output < outputs; output++)
        scores[output] += this.#leaves.values[leaf * outputs + output];
    }
    return scores;
  }

  margins(scores: number[]): number[] {
    return scores.map((score, output) => this.#intercept[output] + this.#slope * score);
  }

  /** A logit for each class, or the target in its own units. */
  outputs(cells: number[]): number[] {
    const { classes, target, logLink } = this.#slots;
    const margins = this.margins(this.scores(this.#slots.positions(cells)));
    if (classes) return classes === 2 ? [0, ...margins] : margins;
    const amount = logLink ? target.centre * ratioOf(margins[0]) : target.centre + target.scale * margins[0];
    return [clamp(amount, target.low, target.high)];
  }
}
