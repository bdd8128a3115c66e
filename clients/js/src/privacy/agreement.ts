// Terms that hold together, and what they allow the coordinator to ask.
import * as v from "valibot";
import { type Bytes, digest, fromBase64, utf8 } from "../bytes.ts";
import { cheat } from "../errors.ts";
import { sum } from "../numbers.ts";
import { readTerms, type Stage, type Terms } from "../protocol/terms.ts";
import type { Place, Ready } from "../protocol/wire.ts";
import { tagOf, unitInterval, wordsOf } from "../randomness.ts";
import type { Entry } from "../state/ledger.ts";
import type { Guarantee } from "../types.ts";
import { epsilonOf, squaredMuOfRun } from "./epsilon.ts";
import { checkedHelperTerms, type HelperTerms } from "./helper.ts";

const TASKS = { scale: ["scale"], train: ["fedavg", "statistics", "trees"], evaluate: ["evaluation"] };
const charged = v.pipe(
  v.string(),
  v.parseJson(),
  v.object({
    type: v.picklist(["charged", "stage-charged"]),
    round: v.number(),
    stage: v.optional(v.string(), "train"),
    event: v.object({ multiplier: v.number() }),
  }),
);

export interface Agreement {
  terms: Terms;
  hash: string;
  guarantee: Guarantee | null;
  /** What the whole run costs. It is infinite for a rehearsal, and without privacy. */
  squaredMu: number;
  helper: HelperTerms | null;
  isHeldOut: boolean;
}

export async function agreementOf(bytes: Bytes, client: string): Promise<Agreement> {
  const terms = readTerms(bytes);
  const { privacy, stages, run, data } = terms;
  if (new Set(stages.map((stage) => stage.name)).size < stages.length) cheat("lists a stage twice");
  for (const stage of stages) requireSound(stage, terms);
  const squaredMu = squaredMuOfRun(stages);
  const { holdout } = data;
  const [side] =
    holdout?.by === "clients" ? await wordsOf(fromBase64(holdout.key), [await tagOf(client)]) : [];
  return {
    terms,
    hash: await digest(bytes),
    guarantee: privacy && {
      ...privacy,
      epsilon: epsilonOf(squaredMu, privacy.delta),
      unit: "client",
      rehearsal: run.rehearsal,
    },
    squaredMu: run.rehearsal ? Infinity : squaredMu,
    helper: await checkedHelperTerms(terms),
    isHeldOut: side !== undefined && unitInterval(side) < (holdout?.share ?? 0),
  };
}

function requireSound({ name, task, noise }: Stage, { privacy, run, training, data }: Terms): void {
  if (!TASKS[name].includes(task)) cheat(`plans the task "${task}" for the stage "${name}"`);
  if (["scale", "statistics", "trees"].includes(task) && data.form !== "cells") {
    cheat(`plans the task "${task}" on rows that are not cells`);
  }
  if (!noise !== !privacy) cheat("claims a guarantee without noise, or noise without a guarantee");
  if (!(noise && privacy)) return;
  const isLocal = privacy.trust === "local";
  if (noise.seed !== undefined && !run.rehearsal)
    cheat("has a seed for the noise, and calls it no rehearsal");
  if (noise.sensitivity !== (isLocal ? 2 : 1)) cheat("claims another sensitivity than its trust gives");
  if (task === "fedavg" && training.weighting === "examples") cheat("plans weights that have no bound");
  if (
    noise.scales.length !== noise.decays.length ||
    sum(noise.scales) > 1 ||
    (isLocal && noise.decays.length)
  ) {
    cheat("plans correlated noise whose ε this client cannot bound");
  }
}

/** From the client's own ledger: the first round of each stage that the accepted limits allow. */
export function readyFor({ terms, isHeldOut }: Agreement, entries: Entry[]): Ready {
  const ready: Ready = {};
  for (const { name, rounds, participations, separation } of terms.stages) {
    const past = entries.filter((entry) => entry.stage === name);
    const first = past.length ? past[past.length - 1].round + separation : 1;
    const isOwnSide = isHeldOut === (name === "evaluate");
    if (isOwnSide && past.length < participations && first <= rounds) ready[name] = first;
  }
  return ready;
}

/** Refuses a place that the terms do not allow. Gives its stage, and the ledger's head with its charge. */
export async function checkedPlace(
  agreement: Agreement,
  ready: Ready,
  place: Place,
): Promise<[Stage, string]> {
  const { round, clip, charge } = place;
  const stage = agreement.terms.stages.find((each) => each.name === place.stage);
  if (place.terms !== agreement.hash) cheat("runs other terms than those that this client pinned");
  if (!stage || round < (ready[stage.name] ?? Infinity)) {
    cheat(`gives a place in round ${round} of "${place.stage}", which this client may not take`);
  }
  if (round > stage.rounds) cheat(`asks for round ${round} of a plan with ${stage.rounds}`);
  const isAnyClip = clip === null ? !stage.noise : clip >= 1e-12 && clip <= 1e12;
  if (!isAnyClip || (stage.clip !== null && clip !== stage.clip)) {
    cheat(`announces the clip ${clip}, which the terms do not allow`);
  }
  if (!stage.noise) return [stage, place.head];
  if (!charge) cheat(`has not charged its ledger for round ${round}`);
  const { success, output: row } = v.safeParse(charged, charge.body);
  if (!success) cheat("shows a row of its ledger that is no charge");
  const isOwnKind = (row.type === "charged") === (stage.name === "train");
  if (!isOwnKind || row.stage !== stage.name || row.round !== round || charge.count !== round) {
    cheat(`shows another round's charge for round ${round}`);
  }
  if (row.event.multiplier !== stage.noise.multiplier) cheat("announces other noise than the terms have");
  return [stage, await digest(utf8(`${charge.row}\n${place.head}\n${charge.body}`))];
}

/** The ε of what was sent. The stages before and after training count in full once they are entered. */
export function epsilonSpent({ terms, isHeldOut }: Agreement, entries: Entry[]): number | null {
  if (!terms.privacy) return null;
  const answers = ({ name, participations }: Stage) => {
    if (name === "train") return entries.filter((entry) => entry.stage === name).length;
    return entries.length && isHeldOut === (name === "evaluate") ? participations : 0;
  };
  return epsilonOf(squaredMuOfRun(terms.stages, answers), terms.privacy.delta);
}
