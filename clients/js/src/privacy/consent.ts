// A user's limits, and the terms in words.
import { InputError, oneLine } from "../errors.ts";
import { sum } from "../numbers.ts";
import type { Limits, Offer, Options } from "../types.ts";
import { hidesTime } from "../workshop.ts";
import type { Agreement } from "./agreement.ts";
import { epsilonOf, roundedUp } from "./epsilon.ts";

const USUAL_DELTA = 1e-5;
const LEAST_GROUP = 3; // Either client of a sum of two can subtract its own answer, and read the other's.
const SENT = {
  scale: "counts over its columns",
  statistics: "counts and sums over its columns",
  fedavg: "a model update",
  trees: "a model update",
  evaluation: "counts and sums of how the final model does",
};
const TRUST = {
  central:
    "That holds only if the coordinator adds the noise, which this client cannot check. It is no guarantee against the coordinator.",
  distributed:
    "The helper and the coordinator each add the whole noise. The guarantee holds against either, as long as the two do not collude.",
  local: "This device adds the noise itself, so the guarantee holds against everyone.",
};

export const AFTER_WITHDRAWAL =
  "This client sends nothing more. That does not undo what it has sent: its answers stay in the model, and their ε stays spent.";

export const epsilonInAll = (squaredMu: number, limits: Limits): number =>
  epsilonOf(squaredMu, limits.maxDelta ?? USUAL_DELTA);

const maskedAmong = ({ helper, terms }: Agreement) =>
  helper && Math.min(...terms.stages.map((stage) => stage.cohort));

/** Reports every limit that the run breaks. `earlier` is the μ² of the runs before it. */
export function requireWithinLimits(agreement: Agreement, options: Options, earlier: number): void {
  const { terms, guarantee, squaredMu } = agreement;
  const { limits = {}, helper } = options;
  const unmet = [];
  if (terms.run.rehearsal && !limits.acceptRehearsal) {
    unmet.push(
      "This run is a rehearsal: the coordinator knows the seed of all its noise, so nothing is private. With test data, join it with --accept-rehearsal (acceptRehearsal).",
    );
  }
  if (limits.maxEpsilon !== undefined || limits.maxDelta !== undefined) {
    const most = limits.maxEpsilon ?? Infinity;
    if (!guarantee || guarantee.rehearsal) {
      unmet.push("A limit on ε or δ is set, and this run has no privacy guarantee.");
    } else if (!(guarantee.epsilon <= most)) {
      unmet.push(`This run costs ε = ${roundedUp(guarantee.epsilon)}, over --max-epsilon (maxEpsilon).`);
    } else if (earlier && !(epsilonInAll(earlier + squaredMu, limits) <= most)) {
      unmet.push(`${inAll(earlier + squaredMu, limits)} That is over --max-epsilon (maxEpsilon).`);
    }
    if (guarantee && !(guarantee.delta <= (limits.maxDelta ?? USUAL_DELTA))) {
      unmet.push(`This run's ε is at δ = ${guarantee.delta}, over --max-delta (maxDelta).`);
    }
  }
  const least = limits.minGroup ?? (limits.requireSecureAggregation ? LEAST_GROUP : 0);
  const among = maskedAmong(agreement);
  if (!among && (least || limits.requireSecureAggregation)) {
    unmet.push("Secure aggregation is required, and this run has none.");
  } else if (among && !(among >= least)) {
    unmet.push(`This run unmasks a sum of ${among} answers, and --min-group (minGroup) is ${least}.`);
  }
  if (limits.requireOwnNoise && (!guarantee || guarantee.rehearsal || guarantee.trust === "central")) {
    unmet.push(
      "--require-own-noise (requireOwnNoise) is set, and only the coordinator could add noise here.",
    );
  }
  if (terms.helper && !helper) {
    unmet.push(
      "This run has a helper. Give its helper.json, from the helper's operator, as --helper (helper).",
    );
  } else if (helper && helper.key !== terms.helper?.key) {
    unmet.push(`A helper is given, and this run has ${terms.helper ? "another one" : "none"}.`);
  }
  if (unmet.length) throw new InputError(unmet.join("\n"));
}

export function offerOf(agreement: Agreement, limits: Limits, earlier: number): Offer {
  const { terms, guarantee, squaredMu, isHeldOut } = agreement;
  const { run, data, training } = terms;
  const columns = [...data.columns.map(({ name }) => name), data.target, data.segment, ...data.time];
  const reads = data.arrays ? ["the arrays x and y"] : columns.flatMap((name) => (name ? oneLine(name) : []));
  const stages = terms.stages.filter((stage) => (stage.name === "evaluate") === isHeldOut);
  const sent = stages.map((stage) => SENT[stage.task]);
  const among = maskedAmong(agreement);
  if (!guarantee && training.weighting !== "equal") sent.push("its number of rows");
  if (!guarantee) sent.push("whether its rows could be used");
  const isAdaptive = stages.some((stage) => stage.task === "fedavg" && stage.clip === null);
  if (!guarantee || (guarantee.trust === "central" && (among || isAdaptive)))
    sent.push("whether it was clipped");
  const answers = sum(stages.map((stage) => stage.participations));
  const seen = among ? `masked, within a sum of ${among}` : "unmasked";
  const lines = [
    `Run: ${oneLine(run.name)}`,
    `Purpose: ${oneLine(run.purpose)}`,
    `Basis: ${oneLine(run.authorization)}`,
    `Reads: ${reads.join(", ")}. The rows stay on this device.`,
    `Sends: ${sent.join(", ") || "nothing"}; in up to ${answers} round${answers === 1 ? "" : "s"}, ${seen}.`,
    ...privacyInWords(agreement).map((sentence) => `Privacy: ${sentence}`),
    ...(earlier ? [`Privacy: ${inAll(earlier + squaredMu, limits)}`] : []),
  ];
  const purpose = oneLine(run.purpose);
  return { name: oneLine(run.name), purpose, reads, answers, maskedAmong: among, privacy: guarantee, lines };
}

function privacyInWords({ guarantee, terms }: Agreement): string[] {
  if (terms.run.rehearsal) return ["This is a rehearsal, and nothing in it is private."];
  if (!guarantee) return ["This run has no privacy guarantee. An answer can reveal the rows behind it."];
  return [
    `All of this device's rows together have differential privacy with ε = ${roundedUp(guarantee.epsilon)} at δ = ${guarantee.delta}.`,
    guarantee.trust === "local"
      ? "That ε compares these rows with any others."
      : "That ε compares this device's answers with answers of zero.",
    TRUST[guarantee.trust],
    hidesTime(terms)
      ? "The coordinator sees that this device takes part, and when. No ε covers that. Each answer is held until a time that is fixed before any row is read. If loading the rows keeps the device busy for longer, the delay can hint at their number."
      : "The coordinator sees that this device takes part, when, and how long its answers take. No ε covers that, and the time can hint at the number of rows.",
  ];
}

function inAll(squaredMu: number, limits: Limits): string {
  const before = "With the earlier runs that this client joined,";
  if (squaredMu === Infinity) return `${before} there is no joint guarantee, since one has none.`;
  return `${before} ε = ${roundedUp(epsilonInAll(squaredMu, limits))} at δ = ${limits.maxDelta ?? USUAL_DELTA}. That total holds against the coordinator only if each run's own ε does.`;
}
