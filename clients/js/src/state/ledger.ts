// The client's own ledger. The credential is in the same record, so neither can outlive the other.
import * as v from "valibot";
import { hex, utf8 } from "../bytes.ts";
import { InputError } from "../errors.ts";
import * as s from "../protocol/schema.ts";
import { freshKey } from "../randomness.ts";
import type { Receipt } from "../types.ts";
import { LEDGER, type Store } from "./store.ts";

const entry = v.strictObject({ stage: s.stageName, round: s.positive, head: s.hash });
const run = v.strictObject({
  id: s.hash,
  name: v.string(),
  terms: v.string(),
  entries: v.array(entry),
  lastHead: v.nullable(s.hash),
});
const schema = v.strictObject({
  format: v.literal(1),
  client: v.string(),
  credential: s.hash,
  run: v.nullable(run),
  /** `squaredMu` is null for a run that has no guarantee. */
  earlier: v.array(v.strictObject({ id: s.hash, squaredMu: v.nullable(s.real) })),
});

export type Entry = v.InferOutput<typeof entry>;
export type Run = v.InferOutput<typeof run>;
export type Ledger = v.InferOutput<typeof schema>;

/** A new one is not yet stored. */
export async function readLedger(store: Store, client: string): Promise<Ledger> {
  const stored = await store.get(LEDGER);
  if (!stored) return { format: 1, client, credential: hex(freshKey()), run: null, earlier: [] };
  const { success, output } = v.safeParse(
    v.pipe(v.string(), v.parseJson(), schema),
    new TextDecoder().decode(stored),
  );
  if (!success) {
    throw new InputError(
      `The state's ${LEDGER} is damaged or from a newer client. Restore its latest copy, or upgrade.`,
    );
  }
  if (output.client !== client) {
    throw new InputError(`This state belongs to "${output.client}". Give each client a state of its own.`);
  }
  return output;
}

export const writeLedger = (store: Store, ledger: Ledger): Promise<void> =>
  store.put(LEDGER, utf8(JSON.stringify(ledger)));

export const spentEarlier = ({ earlier }: Ledger): number =>
  earlier.reduce((total, { squaredMu }) => total + (squaredMu ?? Infinity), 0);

export function receiptOf({ name, entries, lastHead }: Run): Receipt {
  return { format: 1, name, heads: [...entries.map((each) => each.head), ...(lastHead ? [lastHead] : [])] };
}
