// The answers that locate the columns for a private scale, and that describe them.
import { numericCount, type Row } from "../data/encoding.ts";
import { clamp, countUpTo, range } from "../numbers.ts";
import type { Tensors } from "../protocol/tensors.ts";
import type { Form } from "../protocol/terms.ts";
import { bySegment, type Features, meanOver, type Task } from "./summing.ts";

export function scaleTask(query: Tensors, length: number, form: Form): Task {
  const [features, of] = histograms(query, form, query.scalar("round") === 0);
  return meanOver({ length, features }, of);
}

export function statisticsTask(query: Tensors, length: number, form: Form): Task {
  const [features, of] = query.scalar("round") === 0 ? histograms(query, form, false) : moments(query, form);
  return bySegment(length, features, form.segments.length, of);
}

type Part = [features: number, of: (row: Row) => Features];

/** A bin holds its left edge, and each column's last cell counts its missing values. */
function histograms(query: Tensors, form: Form, wholeNumbersApart: boolean): Part {
  const isCategorical = form.columns.map((column) => column.categories !== null);
  if (form.task !== "statistics") isCategorical.push(form.classes !== null);
  const columns = isCategorical.length;
  const edges = query.get("edges", columns, -1);
  const starts = query.get("starts", columns + 1).values;
  const { values } = query.get("weights", columns);
  const cellOf = (value: number, column: number) => {
    if (isCategorical[column]) return value;
    const isApart = wholeNumbersApart && Number.isInteger(value);
    return countUpTo(edges.row(column), value) + Number(isApart) * (edges.shape[1] + 1);
  };
  const placeOf = (value: number, column: number) => {
    const place = starts[column] + cellOf(value, column);
    return Number.isFinite(value) ? place : starts[column + 1] - 1;
  };
  return [
    starts[columns],
    (row) => ({ values, places: [...row.cells, row.target].slice(0, columns).map(placeOf) }),
  ];
}

/** Three parts that add up to one give the count, the sum and the sum of squares. */
function moments(query: Tensors, form: Form): Part {
  const columns = numericCount(form);
  const clamps = query.get("clamps", columns, 2);
  const parts = (value: number, [low, high]: Float64Array) => {
    const at = (clamp(value, low, high) - low) / (high - low);
    return [(1 - at) ** 2, 2 * at * (1 - at), at ** 2].map((part) =>
      Number.isFinite(value) ? part / Math.sqrt(columns) : 0,
    );
  };
  return [
    3 * columns,
    ({ cells }) => ({ values: range(columns).flatMap((c) => parts(cells[c], clamps.row(c))) }),
  ];
}
