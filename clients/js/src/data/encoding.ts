// From a table to cells, and from cells to what a network takes.
import { InputError } from "../errors.ts";
import { clamp, sum } from "../numbers.ts";
import type { Form } from "../protocol/terms.ts";
import type { Table } from "./table.ts";
import { finderOf } from "./values.ts";

const REACH = 5; // In deviations. An input that lies further out counts as this.

/** A row in cell form. `target` is a class's index, or an amount in its own units. */
export interface Row {
  cells: number[];
  target: number;
  segment: number;
}

export type ColumnScale = [centre: number, deviation: number, low: number, high: number];

/** The numeric columns', and last the target's. */
export type Scale = ColumnScale[];

/** To −1..1. Without a range, the values stay as they are. */
export function scaleOfRange(bounds: [number, number] | null): ColumnScale {
  if (!bounds) return [0, 1, -Infinity, Infinity];
  const [low, high] = bounds;
  return [low / 2 + high / 2, high / 2 - low / 2 || 1, low, high];
}

export const numericCount = (form: Form): number => form.columns.filter((c) => !c.categories).length;

/** Inputs that are scaled by their ranges have an unclamped target. */
export function scaleOfRanges(form: Form): Scale {
  const [centre, deviation] = scaleOfRange(form.target_range);
  const numeric = form.columns.filter((column) => !column.categories);
  return [...numeric.map((column) => scaleOfRange(column.range)), [centre, deviation, -Infinity, Infinity]];
}

export const inputCount = (form: Form): number =>
  sum(form.columns.map(({ categories, optional }) => categories?.length ?? 1 + Number(optional)));

export function cellsOf(table: Table, form: Form): number[][] {
  const columns = form.columns.map(({ name, categories, range }) => {
    if (categories) return table.places(name, categories);
    return table.numbers(name).map((value) => (range ? clamp(value, ...range) : value));
  });
  return Array.from({ length: table.length }, (_, row) => columns.map((column) => column[row]));
}

/** NaN where a row has none. */
export function targetsOf(table: Table, { target, classes }: Form): number[] {
  if (!target) return new Array(table.length).fill(0);
  if (!classes) return table.numbers(target);
  const places = table.places(target, classes);
  const odd = places.indexOf(classes.length);
  if (odd < 0) return places;
  throw new InputError(
    `The target "${table.raw(target)[odd]}" is not among the run's classes. Mend those rows.`,
  );
}

export function segmentsOf(table: Table, { segment, segments }: Form): number[] {
  if (!(segment && segments.length)) return new Array(table.length).fill(-1);
  const placeOf = finderOf(segments);
  return table.raw(segment).map((cell) => placeOf(cell) ?? -1);
}

/** A missing number counts as its column's centre. */
export function standardised(value: number, [centre, deviation, low, high]: ColumnScale): number {
  return (clamp(value, low, high) - centre) / deviation || 0;
}

/** The numeric columns, a flag for each optional one, and then the categories one-hot. */
export function inputsOf(cells: number[], form: Form, scale: Scale): number[] {
  const inputs = scale
    .slice(0, -1)
    .map((own, column) => clamp(standardised(cells[column], own), -REACH, REACH));
  for (const [column, { optional }] of form.columns.entries()) {
    if (optional) inputs.push(Number(Number.isNaN(cells[column])));
  }
  for (const [column, { categories }] of form.columns.entries()) {
    for (let place = 0; place < (categories?.length ?? 0); place++)
      inputs.push(Number(cells[column] === place));
  }
  return inputs;
}
