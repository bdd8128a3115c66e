// All that is worked out from a device's rows. It has no access to the network or to the ledger.
import { type Bytes, fromBase64 } from "../bytes.ts";
import { type ColumnScale, numericCount, type Row, type Scale, scaleOfRanges } from "../data/encoding.ts";
import { examplesOf, inputWidth, readExamples, readRows, targetWidth } from "../data/examples.ts";
import { cheat, InputError, messageOf } from "../errors.ts";
import { type NetworkOptions, openNetwork } from "../graph/index.ts";
import { product, range, rowsOf, sum } from "../numbers.ts";
import type { Result } from "../privacy/upload.ts";
import { type Tensors, tensorsIn } from "../protocol/tensors.ts";
import type { Stage, Terms } from "../protocol/terms.ts";
import type { Place } from "../protocol/wire.ts";
import { tagOf, wordsOf } from "../randomness.ts";
import type { Data, Prediction } from "../types.ts";
import { boostingTask } from "./boosting.ts";
import { afterConstant, evaluationTask, normalised, REACH } from "./evaluation.ts";
import { type Learner, linearLearner } from "./linear.ts";
import { predictions } from "./prediction.ts";
import { scaleTask, statisticsTask } from "./statistics.ts";
import type { Task } from "./summing.ts";
import { Slots, Trees } from "./trees.ts";

const MOST_TABLE_ANSWER = 1 << 22;
const USUAL_ROWS = 1024;

export type Graphs = Pick<NetworkOptions, "step" | "forward">;
export type Worked = Result & { problem: string | null };
type Answerer = (data: Data) => Promise<Result>;

/** Each call's arguments and result can cross to another thread. */
export interface Working {
  /** Judges the graphs, if the run has any. */
  open(terms: Terms, client: string, graphs: Graphs | null): Promise<void>;
  /**
   * Refuses a query that does not fit the terms. Nothing is refused after this. Gives the seconds that a
   * graph would take on `USUAL_ROWS`, by its trial.
   */
  prepare(stage: Stage, place: Place, payload: Bytes): Promise<number>;
  answer(data: Data): Promise<Worked>;
  predict(model: Bytes, data: Data): Promise<Prediction[]>;
  close(): Promise<void>;
}

export const parameterCount = ({ model }: Terms): number =>
  sum(model.tensors.map(({ shape }) => product(shape)));

export const trainsNetwork = (terms: Terms): boolean => terms.stages.some((stage) => stage.task === "fedavg");

export class Work implements Working {
  #terms!: Terms;
  #client = "";
  #learner: Learner | null = null;
  #answerer!: Answerer;

  async open(terms: Terms, client: string, graphs: Graphs | null): Promise<void> {
    await this.close();
    [this.#terms, this.#client] = [terms, client];
    const widths = { inputWidth: inputWidth(terms.data), targetWidth: targetWidth(terms.data) };
    if (graphs)
      this.#learner = await openNetwork({ ...graphs, ...widths, parameters: parameterCount(terms) });
    else if (trainsNetwork(terms)) this.#learner = linearLearner(terms);
  }

  async prepare({ task }: Stage, place: Place, payload: Bytes): Promise<number> {
    const query = tensorsIn(place.query.tensors, payload);
    const { length } = place.query;
    if (task === "fedavg") {
      this.#answerer = await this.#training(query, place);
    } else if (length > MOST_TABLE_ANSWER) {
      cheat(`asks for ${length} values, over the limit of ${MOST_TABLE_ANSWER}`);
    } else if (task !== "evaluation") {
      const make = { scale: scaleTask, statistics: statisticsTask, trees: boostingTask }[task];
      const ofRows = make(query, length, this.#terms.data);
      this.#answerer = this.#onRows(this.#terms.training.min_examples, ofRows);
    } else {
      this.#answerer = this.#learner
        ? this.#ofNetwork(query, length)
        : this.#onRows(1, this.#ofTrees(query, length));
    }
    if (task === "fedavg") return this.#learner?.secondsFor(USUAL_ROWS, this.#terms.training) ?? 0;
    return task === "evaluation" ? (this.#learner?.secondsFor(USUAL_ROWS) ?? 0) : 0;
  }

  async answer(data: Data): Promise<Worked> {
    try {
      return { ...(await this.#answerer(data)), problem: null };
    } catch (error) {
      return { values: null, rows: 0, problem: messageOf(error) };
    }
  }

  predict(model: Bytes, data: Data): Promise<Prediction[]> {
    return predictions(model, data, this.#terms, this.#client, this.#learner);
  }

  async close(): Promise<void> {
    await this.#learner?.close();
    this.#learner = null;
  }

  #onRows(least: number, task: Task): Answerer {
    return async (data) => {
      const rows = await readRows(data, this.#terms.data, this.#client);
      requireEnough(rows.length, least);
      return { values: task(rows), rows: rows.length };
    };
  }

  async #training(query: Tensors, { key, round, query: { length } }: Place): Promise<Answerer> {
    const { data: form, training } = this.#terms;
    const [learner, params, scale] = this.#modelIn(query);
    if (length !== params.length) cheat("announces an update of another size than the model's");
    const [seed] = await wordsOf(fromBase64(key), [await tagOf(this.#client)]);
    return async (data) => {
      const examples = await readExamples(data, form, this.#client, scale);
      requireEnough(examples.count, training.min_examples);
      const change = await learner.train(params, examples, { training, round, seed });
      return { values: Float64Array.from(change), rows: examples.count };
    };
  }

  #modelIn(query: Tensors): [Learner, Float32Array, Scale] {
    const form = this.#terms.data;
    const params = Float32Array.from(query.get("params", parameterCount(this.#terms)).values);
    if (!(this.#learner && params.every(Number.isFinite))) cheat("sends a model that is not finite");
    if (form.form === "inputs") return [this.#learner, params, scaleOfRanges(form)];
    const columns = numericCount(form) + 1;
    const scale = query.get("column_scale", columns, 4);
    return [this.#learner, params, range(columns).map((column) => [...scale.row(column)] as ColumnScale)];
  }

  #ofTrees(query: Tensors, length: number) {
    const form = this.#terms.data;
    const slots = new Slots(query.given, form);
    const trees = new Trees(query.given, slots);
    const chances = normalised(slots.targetShares.subarray(0, slots.classes));
    const task = evaluationTask(
      query,
      length,
      form.segments.length,
      form.classes ? { chances } : slots.target,
    );
    return (rows: Row[]) => task(rows.map((row) => ({ ...row, cells: trees.outputs(row.cells) })));
  }

  #ofNetwork(query: Tensors, length: number): Answerer {
    const form = this.#terms.data;
    const [learner, params, scale] = this.#modelIn(query.given);
    const [centre, deviation] = form.classes ? [0, 1] : scale[scale.length - 1];
    const rough = form.classes
      ? { chances: normalised(new Float64Array(form.classes.length).fill(1)) }
      : { centre, scale: deviation / (form.target_range ? REACH : 1) };
    const task = afterConstant(query, length, form.segments.length, rough);
    return async (data) => {
      const rows = form.form === "cells" ? await readRows(data, form, this.#client) : null;
      const examples = rows
        ? examplesOf(rows, form, scale)
        : await readExamples(data, form, this.#client, scale);
      requireEnough(examples.count, 1);
      const found = await learner.evaluate(params, examples.x);
      const scored =
        found &&
        rowsOf(found.predictions, examples.count).map((outputs, at) => ({
          cells: outputs.map((output) => centre + deviation * output),
          target: rows?.[at].target ?? centre + deviation * examples.y[at],
          segment: rows?.[at].segment ?? -1,
        }));
      return { values: scored && task(scored), rows: examples.count };
    };
  }
}

function requireEnough(count: number, least: number): void {
  if (count < Math.max(least, 1))
    throw new InputError(`There are ${count} usable rows, and a round needs ${least || 1}.`);
}
