// A client's training examples, as it has them when the whole data is simulated.
import { fromBase64 } from "../bytes.ts";
import { InputError } from "../errors.ts";
import { clamp, product, range } from "../numbers.ts";
import type { Form } from "../protocol/terms.ts";
import { tagOf, unitInterval, wordsOf } from "../randomness.ts";
import type { Data } from "../types.ts";
import * as encoding from "./encoding.ts";
import { Table } from "./table.ts";
import { timesOf } from "./times.ts";
import { labelKey, placesOf } from "./values.ts";
import * as windows from "./windows.ts";

const MOST_VALUES = 1 << 26;

/** Row-major, as a network takes them. */
export interface Examples {
  x: Float32Array;
  y: Float32Array;
  count: number;
}

export function inputWidth(form: Form): number {
  const { window, arrays } = form;
  if (arrays && form.form === "inputs") return product(arrays.shape);
  if (!window) return encoding.inputCount(form);
  return windows.spanOf(window) * (encoding.inputCount(form) + (window.horizon ? windows.OWN_CHANNELS : 0));
}

export const targetWidth = (form: Form): number => form.window?.horizon ?? 1;

export function tableOf(data: Data, form: Form, client: string): Table {
  if ("x" in data !== Boolean(form.arrays)) {
    throw new InputError(
      `This run reads ${form.arrays ? "the arrays x and y" : "a table"}. Give the rows so.`,
    );
  }
  return new Table(data as Exclude<Data, { x: unknown }>, form, client);
}

/** The rows that have a target and are not held out, in cell form. */
export async function readRows(data: Data, form: Form, client: string): Promise<encoding.Row[]> {
  const [all, times] = "x" in data && form.arrays ? [arrayRows(data, form)] : tableRows(data, form, client);
  const bounds = form.form === "cells" && !form.classes ? form.target_range : null;
  const rows = all.map((row) => (bounds ? { ...row, target: clamp(row.target, ...bounds) } : row));
  const { holdout } = form;
  if (!holdout || holdout.by === "clients") return rows;
  const ranks = times ?? (await randomRanks(holdout.key, client, rows.length));
  const ranked = range(rows.length).sort((a, b) => ranks[a] - ranks[b]);
  return ranked.slice(0, keptCount(rows.length, holdout.share)).map((row) => rows[row]);
}

export async function readExamples(data: Data, form: Form, client: string, scale: encoding.Scale) {
  if (form.window) return windowExamples(tableOf(data, form, client), form, form.window);
  return examplesOf(await readRows(data, form, client), form, scale);
}

export function examplesOf(rows: encoding.Row[], form: Form, scale: encoding.Scale): Examples {
  const asGiven = form.arrays && form.form === "inputs";
  return packed(rows, form, ({ cells, target }) => [
    asGiven ? cells : encoding.inputsOf(cells, form, scale),
    [form.classes ? target : encoding.standardised(target, scale[scale.length - 1])],
  ]);
}

function packed<Source>(sources: Source[], form: Form, make: (source: Source) => number[][]): Examples {
  const [count, inputs, targets] = [sources.length, inputWidth(form), targetWidth(form)];
  if (count * inputs > MOST_VALUES) {
    throw new InputError(
      `The rows make ${count * inputs} values, over the limit of ${MOST_VALUES}. Give fewer.`,
    );
  }
  const [x, y] = [new Float32Array(count * inputs), new Float32Array(count * targets)];
  for (const [index, source] of sources.entries()) {
    const [input, target] = make(source);
    x.set(input, index * inputs);
    y.set(target, index * targets);
  }
  return { x, y, count };
}

function tableRows(data: Data, form: Form, client: string): [encoding.Row[], number[]?] {
  const table = tableOf(data, form, client);
  table.keep(encoding.targetsOf(table, form).map((target) => !Number.isNaN(target)));
  const [targets, segments] = [encoding.targetsOf(table, form), encoding.segmentsOf(table, form)];
  const rows = encoding
    .cellsOf(table, form)
    .map((cells, row) => ({ cells, target: targets[row], segment: segments[row] }));
  return [rows, form.holdout?.by === "time" ? timesOf(table, form) : undefined];
}

export function arrayCells(x: ArrayLike<number>, form: Form): number[][] {
  const [values, width] = [Array.from(x), product(form.arrays?.shape ?? [])];
  if (values.length % width) throw new InputError(`x must have ${width} values for each row.`);
  return range(values.length / width).map((row) => {
    const own = values.slice(row * width, (row + 1) * width);
    if (form.form === "inputs") return form.arrays?.type === "uint8" ? own.map((value) => value / 255) : own;
    return form.columns.map(({ name, range }) =>
      clamp(own[Number(name)], ...(range ?? [-Infinity, Infinity])),
    );
  });
}

function arrayRows({ x, y }: Extract<Data, { x: unknown }>, form: Form): encoding.Row[] {
  const rows = arrayCells(x, form);
  if (rows.length !== y.length) throw new InputError(`x has ${rows.length} rows, and y has ${y.length}.`);
  const places = form.classes && placesOf(form.classes);
  return rows.map((cells, row) => {
    const target = places ? places.get(labelKey(y[row])) : Number(y[row]);
    if (target !== undefined && Number.isFinite(target)) return { cells, target, segment: -1 };
    throw new InputError(`y has "${y[row]}", which is no target of this run. Mend that row.`);
  });
}

const keptCount = (count: number, share: number) =>
  count - Math.min(Math.floor(share * count + 0.5), Math.max(count - 1, 0));

async function randomRanks(key: string, client: string, count: number): Promise<number[]> {
  const [first] = await wordsOf(fromBase64(key), [await tagOf(client)]);
  const counters = range(count).map((row) => first + BigInt(row));
  return (await wordsOf(fromBase64(key), counters)).map((word) => Math.fround(unitInterval(word)));
}

/** The readings in the order of their times. For a forecast, one without a target is a gap. */
export function seriesOf(table: Table, form: Form, needsTargets = true) {
  if (form.window?.horizon)
    table.keep(encoding.targetsOf(table, form).map((target) => !Number.isNaN(target)));
  const [times, cells, scale] = [
    timesOf(table, form),
    encoding.cellsOf(table, form),
    encoding.scaleOfRanges(form),
  ];
  const targets = needsTargets ? encoding.targetsOf(table, form) : [];
  const order = range(table.length).sort((a, b) => times[a] - times[b]);
  return {
    times: order.map((row) => times[row]),
    targets: order.map((row) => targets[row]),
    features: order.map((row) => encoding.inputsOf(cells[row], form, scale)),
  };
}

function windowExamples(table: Table, form: Form, window: windows.Window): Examples {
  const { times, targets, features } = seriesOf(table, form);
  const [span, scale] = [windows.spanOf(window), encoding.scaleOfRanges(form)];
  const midpoint = (start: number) => targets[start + (span >> 1)];
  let starts = windows.windowStarts(times, window).filter((start) => !Number.isNaN(midpoint(start)));
  if (!starts.length)
    throw new InputError(`The rows have no unbroken window of ${span} readings. Give more.`);
  if (form.holdout?.by === "time") {
    const firstHeld = starts[keptCount(starts.length, form.holdout.share)] ?? Infinity;
    starts = starts.filter((start) => start + span <= firstHeld);
  }
  return packed(starts, form, (start) => {
    const [end, own] = [start + window.length, features.slice(start, start + window.length)];
    if (!window.horizon) {
      const target = form.classes
        ? midpoint(start)
        : encoding.standardised(midpoint(start), scale[scale.length - 1]);
      return [windows.channelsOf(own, span), [target]];
    }
    const { inputs, level } = windows.forecastInputs(
      targets.slice(start, end),
      times.slice(start, start + span),
      own,
      window,
    );
    return [inputs, targets.slice(end, start + span).map((target) => target / level)];
  });
}
