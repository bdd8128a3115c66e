// The frames and messages of docs/protocol.md.
import * as v from "valibot";
import { type Bytes, concat, utf8, viewOf } from "../bytes.ts";
import { cheat } from "../errors.ts";
import type { StageName } from "./schema.ts";
import * as s from "./schema.ts";

export const MEDIA_TYPE = "application/vnd.hushfed";
export const MOST_HEAD = 16 + 4096;
const MAGIC = 0x48555348;
const VERSION = 2;

const seconds = v.pipe(s.real, v.minValue(0));
const reason = v.picklist(["counted", "late", "full", "busy", "not-your-turn", "other-run"]);

const down = v.variant("type", [
  v.strictObject({ type: v.literal("noted"), idle_seconds: seconds }),
  v.strictObject({ type: v.literal("refusal"), reason: v.string(), code: v.optional(v.string(), "denied") }),
  v.strictObject({ type: v.literal("come-back"), reason, seconds }),
  v.strictObject({
    type: v.literal("finished"),
    turn: v.array(s.count),
    head: s.hash,
    files: v.optional(v.array(s.listed), []),
  }),
  v.strictObject({
    type: v.literal("place"),
    terms: s.hash,
    stage: s.stageName,
    round: s.positive,
    seconds,
    member: s.count,
    key: s.key,
    clip: v.nullable(s.aboveZero),
    head: s.hash,
    charge: v.nullable(v.strictObject({ count: s.positive, row: s.positive, body: v.string() })),
    query: v.strictObject({
      length: s.positive,
      type: v.picklist(["float32", "float64"]),
      tensors: v.array(s.shaped),
    }),
    words: v.nullish(
      v.strictObject({ scale: s.aboveZero, conditional: v.boolean(), bounds: v.array(s.aboveZero) }),
    ),
  }),
]);

export type Down = v.InferOutput<typeof down>;
export type Place = Extract<Down, { type: "place" }>;
export type ComeBack = Extract<Down, { type: "come-back" }>;
export type Finished = Extract<Down, { type: "finished" }>;
export type Ready = Partial<Record<StageName, number>>;

export interface Answer {
  type: "answer";
  terms: string;
  stage: StageName;
  round: number;
  weight: number;
  counted: boolean;
  clipped: boolean;
  scores: null;
}

export type Up =
  | { type: "join"; client: string; secret: string; identity: string }
  | { type: "check-in"; terms: string; ready: Ready; stays: boolean }
  | { type: "fetch"; file: string }
  | { type: "accept"; turn: number[] }
  | { type: "withdraw" }
  | Answer;

export function frameOf(message: Up, payload: Bytes = new Uint8Array()): Bytes {
  const header = utf8(JSON.stringify(message));
  const prefix = new Uint8Array(16);
  const view = viewOf(prefix);
  view.setUint32(0, MAGIC);
  view.setUint16(4, VERSION);
  view.setUint16(6, header.length);
  view.setBigUint64(8, BigInt(payload.length));
  return concat([prefix, header, payload]);
}

/** A frame's header, not yet checked, and its payload. */
export function partsOf(frame: Bytes): [unknown, Bytes] {
  const view = viewOf(frame);
  if (frame.length < 16 || view.getUint32(0) !== MAGIC) cheat("answers with something that is no frame");
  if (view.getUint16(4) !== VERSION)
    cheat(`speaks protocol ${view.getUint16(4)}, and this client ${VERSION}`);
  const end = 16 + view.getUint16(6);
  if (end > MOST_HEAD || end + Number(view.getBigUint64(8)) !== frame.length) {
    cheat("sends a frame whose lengths do not add up");
  }
  try {
    return [s.parsedJson(frame.subarray(16, end)), frame.subarray(end)];
  } catch {
    return cheat("sends a header that is not JSON");
  }
}

export function messageIn(frame: Bytes): [Down, Bytes] {
  const [header, payload] = partsOf(frame);
  return [
    s.checked(down, header, (key) => cheat(`sends a message with an unknown or wrong ${key}`)),
    payload,
  ];
}
