// CSV as people save it: any usual separator and character set, and notes above the header.
import { InputError } from "../errors.ts";
import { folded } from "./values.ts";

const SEPARATORS = [",", ";", "\t", "|"];
const HEADER_SEARCH_LINES = 50;
const HEADER_SEARCH_CHARACTERS = 1 << 20;

/** The records from the header on, which is the line that has the most of the `wanted` names. */
export function readCsv(file: string | Uint8Array, wanted: string[], charset?: string) {
  const text = (typeof file === "string" ? file : decoded(file, charset)).replace(/^\uFEFF/, "");
  const keys = new Set(wanted.map(folded));
  let best = { merit: -1, separator: ",", line: 0 };
  for (const separator of SEPARATORS) {
    const first = recordsOf(text.slice(0, HEADER_SEARCH_CHARACTERS), separator, HEADER_SEARCH_LINES);
    for (const [line, fields] of first.entries()) {
      const merit = new Set(fields.map(folded).filter((key) => keys.has(key))).size;
      if (merit > best.merit) best = { merit, separator, line };
    }
  }
  return { records: recordsOf(text, best.separator).slice(best.line), separator: best.separator };
}

function recordsOf(text: string, separator: string, most = Infinity): string[][] {
  const field = new RegExp(
    `(?: *"([^"]*(?:""[^"]*)*)" *|([^${separator}\\r\\n]*))([${separator}]|\\r\\n|\\r|\\n|$)`,
    "y",
  );
  const records = [];
  let fields = [];
  while ((field.lastIndex < text.length || fields.length) && records.length < most) {
    const [, quoted, plain, end] = field.exec(text) ?? [];
    fields.push(plain ?? quoted.replaceAll('""', '"'));
    if (end !== separator) {
      records.push(fields);
      fields = [];
    }
  }
  return records;
}

function decoded(file: Uint8Array, charset?: string): string {
  const marked = { "255,254": "utf-16le", "254,255": "utf-16be" }[file.subarray(0, 2).join()];
  if (file[0] === 0x50 && file[1] === 0x4b && file[2] === 3) {
    throw new InputError("The file is a workbook or an archive. Save it as CSV.");
  }
  try {
    return new TextDecoder(marked ?? charset ?? "utf-8", { fatal: true }).decode(file);
  } catch {
    if (marked || charset) throw new InputError(`The file is not in ${marked ?? charset}. Save it as UTF-8.`);
    return new TextDecoder("windows-1252").decode(file);
  }
}
