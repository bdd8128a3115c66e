// One client's rows, with columns found by their names.
import { InputError } from "../errors.ts";
import { sum } from "../numbers.ts";
import type { Form } from "../protocol/terms.ts";
import type { Cell, Data, Label } from "../types.ts";
import { readCsv } from "./csv.ts";
import { asNumber, finderOf, folded, labelKey, type Mark, MISSING, MISSING_NUMBER } from "./values.ts";

const TOTAL = /^(grand |sub-?)?(totals?|sum|summe|gesamt|totale|totaal|average|mean)\b/i;
const ROUNDING = 0.01;

export type Tabular = Exclude<Data, { x: unknown }>;

export class Table {
  readonly #headers: string[];
  readonly #marks: Set<string>;
  readonly #numberMarks: Set<string | number>;
  readonly #decimal: Mark;
  #rows: Cell[][];

  /** Of a file with several clients' rows, only those of `client` are kept. */
  constructor(data: Tabular, form: Form, client: string) {
    const { spelling, columns, target } = form;
    const read = [...columns.map(({ name }) => name), ...(target ? [target] : [])];
    const file = "csv" in data ? readCsv(data.csv, [...read, ...form.time], spelling.charset) : null;
    const [header = [], ...rows] = "csv" in data ? (file?.records ?? []) : recordsOf(data);
    this.#headers = header.map((name) => folded(String(name)));
    this.#marks = new Set([...MISSING, ...(spelling.missing ?? []).map((mark) => `${mark}`.toLowerCase())]);
    this.#numberMarks = new Set(spelling.missing?.map(labelKey));
    this.#rows = rows
      .map((row) => row.map((cell) => (typeof cell === "string" ? cell.trim() : cell)))
      .filter((row) => row.some((cell) => (cell ?? "") !== ""));
    if (file) this.#requireWhole(header);
    if (form.client && this.has(form.client)) this.#keepOwn(form.client, client);
    this.#decimal = spelling.decimal ?? this.#decimalMark(read, file?.separator === ";");
    if (file && spelling.totals !== "keep") this.#leaveOutTotals(spelling.totals === "drop");
  }

  get length(): number {
    return this.#rows.length;
  }

  has(column: string): boolean {
    return this.#headers.includes(folded(column));
  }

  keep(wanted: boolean[]): void {
    this.#rows = this.#rows.filter((_, row) => wanted[row]);
  }

  raw(column: string): Cell[] {
    const slot = this.#headers.indexOf(folded(column));
    if (slot < 0) throw new InputError(`The rows have no column "${column}". Add it, or mend its name.`);
    if (slot !== this.#headers.lastIndexOf(folded(column))) {
      throw new InputError(`The rows have two columns "${column}". Remove one.`);
    }
    return this.#rows.map((row) => row[slot]);
  }

  /** With null for each mark of a missing value. */
  labels(column: string): Cell[] {
    return this.raw(column).map((cell) => (this.#marks.has(String(cell ?? "").toLowerCase()) ? null : cell));
  }

  /** With NaN for each missing value. */
  numbers(column: string): number[] {
    return this.labels(column).map((cell) => {
      if (cell === null || MISSING_NUMBER.includes(String(cell).toLowerCase())) return Number.NaN;
      const number = this.number(cell);
      if (Number.isFinite(number)) return this.#numberMarks.has(number) ? Number.NaN : number;
      throw new InputError(
        `"${column}" has "${cell}", which is not a finite number. Mend it, or leave it empty.`,
      );
    });
  }

  number(cell: Cell): number {
    if (cell instanceof Date) return Number.NaN;
    return typeof cell === "string" ? asNumber(cell, this.#decimal) : Number(cell);
  }

  /** Each value's place in the list. It is the list's length for any other, and NaN if it is missing. */
  places(column: string, listed: Label[]): number[] {
    const placeOf = finderOf(listed);
    const areNumbers = listed.every((label) => typeof labelKey(label) === "number");
    return this.labels(column).map((cell) => {
      if (cell === null || (areNumbers && MISSING_NUMBER.includes(String(cell).toLowerCase())))
        return Number.NaN;
      const number = areNumbers ? this.number(cell) : Number.NaN;
      if (this.#numberMarks.has(number)) return Number.NaN;
      return placeOf(Number.isNaN(number) ? cell : number) ?? listed.length;
    });
  }

  #requireWhole(header: Cell[]): void {
    if (this.#rows.some((row) => row.slice(header.length).some(Boolean))) {
      throw new InputError(
        "A row has more fields than the header. Put quotes round each value with a separator.",
      );
    }
    const titles = header.map((name) => String(name).trim());
    this.keep(this.#rows.map((row) => titles.length < 2 || row.some((cell, slot) => cell !== titles[slot])));
  }

  /** Unless `always`, a row that is called a total goes only if most of its numbers sum up those above. */
  #leaveOutTotals(always: boolean): void {
    let first = 0;
    const isTotal = (row: Cell[], at: number) => {
      if (!TOTAL.test(String(row.find(Boolean)))) return false;
      const sumsUp = (cell: Cell, slot: number) => {
        const stated = this.number(cell);
        const fits = (rows: Cell[][]) => {
          const numbers = rows.map((above) => this.number(above[slot])).filter(Number.isFinite);
          const near = (value: number) => Math.abs(value - stated) <= ROUNDING * Math.abs(stated);
          return near(sum(numbers)) || near(sum(numbers) / numbers.length);
        };
        const above = this.#rows.slice(0, at).filter((other) => !TOTAL.test(String(other.find(Boolean))));
        return stated ? (fits(this.#rows.slice(first, at)) || fits(above) ? 1 : -1) : 0;
      };
      const isSure = always || sum(row.map(sumsUp)) > 0;
      first = at + 1;
      return isSure;
    };
    this.keep(this.#rows.map((row, at) => !isTotal(row, at)));
  }

  #keepOwn(column: string, client: string): void {
    const ids = this.raw(column).map(String);
    if (new Set(ids).size < 2) return;
    this.keep(ids.map((id) => id === client));
    if (!this.length) {
      throw new InputError(
        `The rows are of several clients, and none is of "${client}". Give its rows alone.`,
      );
    }
  }

  #decimalMark(columns: string[], mayGroupWithPoints: boolean): Mark {
    const seen: { point?: string; comma?: string; either?: string } = {};
    for (const cell of columns.flatMap((column) => (this.has(column) ? this.raw(column) : []))) {
      if (typeof cell !== "string" || !/\p{Nd}[.,]/u.test(cell)) continue;
      const [point, comma] = [asNumber(cell, "."), asNumber(cell, ",")];
      if (Number.isNaN(point) !== Number.isNaN(comma)) seen[Number.isNaN(comma) ? "point" : "comma"] = cell;
      else if (Math.abs(point - comma) > 0 && (mayGroupWithPoints || cell.includes(","))) seen.either = cell;
    }
    const fix = 'Set data.decimal = "." or ",".';
    if (seen.point && seen.comma)
      throw new InputError(`The rows have both ${seen.point} and ${seen.comma}. ${fix}`);
    if (seen.either && !seen.point && !seen.comma) {
      throw new InputError(`${seen.either} could have a decimal mark or a thousands mark. ${fix}`);
    }
    return seen.comma ? "," : ".";
  }
}

function recordsOf(rows: Record<string, Cell>[] | Cell[][]): Cell[][] {
  if (rows.every((row) => Array.isArray(row))) return rows as Cell[][];
  const names = [...new Set(rows.flatMap(Object.keys))];
  return [names, ...(rows as Record<string, Cell>[]).map((row) => names.map((name) => row[name]))];
}
