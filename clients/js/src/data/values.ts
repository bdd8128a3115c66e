// Labels and numbers as people write them.
import type { Cell, Label } from "../types.ts";

export const MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"];
const ERROR_CELLS = ["#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!"];
/** Among numbers these mean missing too. Among labels they can be real. */
export const MISSING_NUMBER = ["none", "-", "--", "–", "—", ".", ...ERROR_CELLS];

export type Mark = "." | ",";

const PLAIN = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const NEGATIVE = /^(?:\((\d[\d.,'\s]*)\)|(\d[\d.,'\s]*)-)$/; // As in accounts: (0.3) or 0.3-.
const GROUPED = {
  ".": /^[+-]?[1-9]\d{0,2}([,'’\s]\d{3})+(\.\d*)?$/,
  ",": /^[+-]?[1-9]\d{0,2}([.'’\s]\d{3})+(,\d*)?$/,
};
// biome-ignore lint/suspicious/noControlCharactersInRegex: they are what it removes.
const UNSEEN = /[\x00-\x1f\x7f\xad\u200b-\u200f\ufeff]/g;
const FULL_WIDTH = /[０-９．＋－]/g;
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

/** As `labelKey`, and also without a full stop, a word processor's marks or unseen characters. */
function bareKey(value: Cell): string | number {
  const key = labelKey(value);
  if (typeof key !== "string") return key;
  const plain = key.replace(UNSEEN, "").replace(/[‘’]/g, "'").replace(/[“”]/g, '"').replace(/[–—]/g, "-");
  return labelKey(plain.replace(/\.$/, ""));
}

/** Finds a value's place. One that is not listed takes the first label that differs by a slip. */
export function finderOf(labels: Label[]): (value: Cell) => number | undefined {
  const [exact, bare] = [placesOf(labels), labels.map(bareKey)];
  const near = new Map(bare.map((key, place) => [key, place] as const).reverse());
  return (value) => exact.get(labelKey(value)) ?? near.get(bareKey(value));
}

/** NaN where the text is no number under this decimal mark. */
export function asNumber(written: string, decimal: Mark): number {
  if (decimal === "." && PLAIN.test(written)) return Number(written);
  let text = written.replace(FULL_WIDTH, (sign) => sign.normalize("NFKC"));
  text = text.replace("−", "-").replace(NEGATIVE, "-$1$2");
  if (GROUPED[decimal].test(text)) text = text.replace(GROUPING[decimal], "");
  if (decimal === ",") {
    if (text.includes(".") && !/e/i.test(text)) return Number.NaN;
    text = text.replace(",", ".");
  }
  return PLAIN.test(text) ? Number(text) : Number.NaN;
}
