// Dates and times in digits. One without a zone counts as UTC.
import { InputError } from "../errors.ts";
import { range } from "../numbers.ts";
import type { Form } from "../protocol/terms.ts";
import type { Table } from "./table.ts";

const [SERIAL_OF_1970, DAY] = [25_569, 86_400];
const SPELLED =
  /^(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4})(?:(?:T|,? )(\d{1,2}):(\d\d)(?::(\d\d(?:\.\d+)?))? ?(?:([AP])M|Z|UTC|([+-])(\d\d):?(\d\d)?)?)?$/i;

/** Each row's time: seconds since 1970, or the numbers that the column holds. */
export function timesOf(table: Table, { time, spelling }: Form): number[] {
  const columns = (time.length ? time : ["time"]).map((name) => table.labels(name));
  if (columns.some((cells) => cells.includes(null))) {
    throw new InputError("A row has no time. Fill it in, or remove the row.");
  }
  const stated = spelling.time_format;
  if (stated === "spreadsheet" && columns.length === 1) {
    return table.numbers(time[0] ?? "time").map((days) => Math.round((days - SERIAL_OF_1970) * DAY));
  }
  const numbers = columns[0].map((cell) =>
    cell instanceof Date ? cell.getTime() / 1000 : table.number(cell),
  );
  const areStamps = !stated || stated === "%s" || columns[0].every((cell) => cell instanceof Date);
  if (columns.length === 1 && areStamps && numbers.every(Number.isFinite)) return numbers;

  const texts = range(table.length).map((row) => columns.map((cells) => cells[row]).join(" "));
  const order = stated
    ?.replace("%F", "%Y%m%d")
    .match(/(?<=%-?)[Yymd]/g)
    ?.join("")
    .toLowerCase();
  const orders = order ? [order] : ["ymd", "dmy", ...(/^\d+\./.test(texts[0]) ? [] : ["mdy"])];
  const readings = orders.map((each) => texts.map((text) => secondsOf(text, each)));
  const [first, second] = readings.filter((times) => !times.some(Number.isNaN));
  if (!first) {
    const odd = texts.find((_, row) => readings.every((times) => Number.isNaN(times[row]))) ?? texts[0];
    throw new InputError(`Cannot read "${odd}" as a time. Write the times like 2024-01-31 13:00.`);
  }
  if (second?.some((seconds, row) => seconds !== first[row])) {
    throw new InputError(
      `"${texts[0]}" could have the day or the month first. Set data.time_format, such as "%d/%m/%Y".`,
    );
  }
  return first;
}

function secondsOf(text: string, order: string): number {
  const found = SPELLED.exec(text);
  if (!found || (order[0] === "y" && found[1].length < 4)) return Number.NaN;
  const [written, month, day] = [..."ymd"].map((part) => Number(found[1 + order.indexOf(part)]));
  const [clock, minute, second] = [4, 5, 6].map((group) => Number(found[group] ?? 0));
  const hour = found[7] ? (clock % 12) + (found[7].toUpperCase() === "P" ? 12 : 0) : clock;
  const year = written < 100 ? written + (written < 70 ? 2000 : 1900) : written;
  const date = new Date(Date.UTC(year, month - 1, day));
  if (date.getUTCMonth() !== month - 1 || date.getUTCDate() !== day || hour > 23 || minute > 59)
    return Number.NaN;
  const zone = (found[8] === "-" ? -60 : 60) * (60 * Number(found[9] ?? 0) + Number(found[10] ?? 0));
  return date.getTime() / 1000 + 3600 * hour + 60 * minute + second - zone;
}
