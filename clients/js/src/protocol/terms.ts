// The terms of docs/protocol.md. Reading them refuses whatever this client does not know.
import * as v from "valibot";
import { cheat, oneLine, unsupported } from "../errors.ts";
import * as s from "./schema.ts";

export const MOST_TERMS = 1 << 24;
const MOST_ROUNDS = 1_000_000;
/** What these keys of the spec set is inside the training graph. */
export const IN_THE_GRAPH = [
  "model.factory",
  "model.quantiles",
  "model.huber_delta",
  "model.class_weights",
  "model.init",
];
const IN_THE_QUERY = ["model.depth", "model.additive_share"];

const label = v.union([v.string(), s.real, v.boolean()]);
const bounds = v.nullable(v.strictTuple([s.real, s.real]));
const share = v.pipe(s.real, v.minValue(0), v.maxValue(1));
const text = v.nullable(v.string());
const rounds = v.pipe(s.positive, v.maxValue(MOST_ROUNDS));

const stage = v.strictObject({
  name: s.stageName,
  task: v.picklist(["fedavg", "scale", "statistics", "trees", "evaluation"]),
  rounds,
  cohort: s.positive,
  participations: rounds,
  separation: s.positive,
  clip: v.nullable(s.aboveZero),
  noise: v.nullable(
    v.strictObject({
      multiplier: v.pipe(s.real, v.minValue(1e-9), v.maxValue(1e9)),
      sensitivity: s.positive,
      decays: v.pipe(v.array(share), v.maxLength(8)),
      scales: v.array(share),
      seed: v.optional(v.string()),
    }),
  ),
});

const data = v.strictObject({
  task: v.picklist(["classification", "regression", "statistics"]),
  form: v.picklist(["inputs", "cells"]),
  columns: v.array(
    v.strictObject({
      name: v.string(),
      range: bounds,
      optional: v.boolean(),
      categories: v.nullable(v.array(label)),
    }),
  ),
  target: text,
  classes: v.nullable(v.array(label)),
  target_range: bounds,
  client: text,
  segment: text,
  segments: v.array(label),
  time: v.array(v.string()),
  spelling: v.strictObject({
    missing: v.optional(v.array(label)),
    decimal: v.optional(v.picklist([".", ","])),
    time_format: v.optional(v.string()),
    charset: v.optional(v.string()),
    sheet: v.optional(v.unknown()),
    totals: v.optional(v.string()),
  }),
  holdout: v.nullable(v.strictObject({ share, by: v.picklist(["clients", "rows", "time"]), key: s.key })),
  window: v.nullable(
    v.strictObject({
      length: s.positive,
      horizon: v.optional(s.positive),
      period: v.optional(s.positive),
      stride: v.optional(s.positive, 1),
      step: v.optional(s.aboveZero),
    }),
  ),
  arrays: v.nullable(
    v.strictObject({
      shape: v.optional(v.array(s.positive), []),
      type: v.optional(v.picklist(["float", "uint8", "integer"])),
    }),
  ),
});

const schema = v.strictObject({
  format: v.literal(2),
  run: v.strictObject({
    id: s.hash,
    name: v.string(),
    purpose: text,
    authorization: text,
    rehearsal: v.boolean(),
    lasting: v.boolean(),
  }),
  requires: v.array(v.string()),
  privacy: v.nullable(
    v.strictObject({
      unit: v.string(),
      trust: v.picklist(["central", "distributed", "local"]),
      delta: v.pipe(s.aboveZero, v.ltValue(1)),
    }),
  ),
  stages: v.pipe(v.array(stage), v.nonEmpty()),
  data,
  model: v.strictObject({
    kind: text,
    hidden: v.nullable(v.array(s.count)),
    loss: text,
    tensors: v.array(s.shaped),
  }),
  training: v.strictObject({
    rounds,
    min_examples: s.count,
    local_epochs: s.positive,
    batch_size: v.union([s.positive, v.literal("full")]),
    optimizer: v.picklist(["sgd", "adam", "adamw"]),
    lr: s.real,
    schedule: v.picklist(["constant", "linear", "cosine"]),
    warmup_rounds: s.count,
    weight_decay: s.real,
    momentum: s.real,
    proximal: s.real,
    weighting: v.picklist(["equal", "examples", "capped"]),
    cap: v.nullable(s.aboveZero),
  }),
  helper: v.nullable(v.strictObject({ key: s.key, terms: s.base64 })),
  files: v.array(s.listed),
});

export type Terms = v.InferOutput<typeof schema>;
export type Stage = v.InferOutput<typeof stage>;
export type Form = v.InferOutput<typeof data>;

export function readTerms(bytes: Uint8Array): Terms {
  let whole: unknown;
  try {
    whole = s.parsedJson(bytes);
  } catch {
    cheat("sends terms that are not JSON");
  }
  const unknown = (key: string) => unsupported(`a setting of ${key} in its terms`);
  const { requires } = s.checked(v.object({ requires: v.array(v.string()) }), whole, unknown);
  const lacking = requires.filter((name) => ![...IN_THE_GRAPH, ...IN_THE_QUERY].includes(name));
  if (lacking.length) unsupported(oneLine(lacking.join(", ")).slice(0, 300));
  const terms = s.checked(schema, whole, unknown);
  if (terms.privacy && terms.privacy.unit !== "client") {
    unsupported(`privacy.unit = "${oneLine(terms.privacy.unit).slice(0, 40)}"`);
  }
  if (terms.data.window && terms.data.holdout?.by === "rows") unsupported('windows with holdout_by = "rows"');
  if (terms.data.arrays && terms.data.holdout?.by === "time") unsupported('arrays with holdout_by = "time"');
  return terms;
}
