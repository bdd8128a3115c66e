// Labels and numbers as people write them.
import type { Cell, Label } from "../types.ts";

export const MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"];
/** Among numbers these mean missing too. Among labels they can be real. */
export const MISSING_NUMBER = ["none", "-", "--", "–", "—", "."];

export type Mark = "." | ",";

const PLAIN = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const NEGATIVE = /^(?:\((\d[\d.,'\s]*)\)|(\d[\d.,'\s]*)-)$/; // As in accounts: (0.3) or 0.3-.
const GROUPED = {
  ".": /^[+-]?[1-9]\d{0,2}([,'’\s]\d{3})+(\.\d*)?$/,
  ",": /^[+-]?[1-9]\d{0,2}([.'’\s]\d{3})+(,\d*)?$/,
};
const GROUPING = { ".": /[,'’\s]/g, ",": /[.'’\s]/g };

/** Without what a reader overlooks: letter case, spacing, and how an accent is encoded. */
export const folded = (text: string): string =>
  text.normalize("NFKC").toLowerCase().replaceAll("ß", "ss").replaceAll("ς", "σ").trim().replace(/\s+/g, " ");

/** Equal for two values exactly when they are the same label, as " 1.0", 1 and "TRUE" are. */
export function labelKey(value: Cell): string | number {
  if (typeof value === "number" || typeof value === "boolean") return Number(value);
  const text = folded(String(value));
  if (text === "true" || text === "false") return Number(text === "true");
  const number = PLAIN.test(text) ? Number(text) : Number.NaN;
  return Math.abs(number) <= Number.MAX_SAFE_INTEGER ? number : text;
}

export const placesOf = (labels: Label[]): Map<string | number, number> =>
  new Map(labels.map((label, place) => [labelKey(label), place]));

/** NaN where the text is no number under this decimal mark. */
export function asNumber(written: string, decimal: Mark): number {
  if (decimal === "." && PLAIN.test(written)) return Number(written);
  let text = written.replace("−", "-").replace(NEGATIVE, "-$1$2");
  if (GROUPED[decimal].test(text)) text = text.replace(GROUPING[decimal], "");
  if (decimal === ",") {
    if (text.includes(".") && !/e/i.test(text)) return Number.NaN;
    text = text.replace(",", ".");
  }
  return PLAIN.test(text) ? Number(text) : Number.NaN;
}
