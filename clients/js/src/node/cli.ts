#!/usr/bin/env node
import { accessSync, existsSync, readFileSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { parseArgs } from "node:util";
import { setFlagsFromString } from "node:v8";
import { BaseClient } from "../client.ts";
import { InputError, messageOf, oneLine } from "../errors.ts";
import { AFTER_WITHDRAWAL } from "../privacy/consent.ts";
import { roundedUp } from "../privacy/epsilon.ts";
import { checkedInvitation } from "../protocol/link.ts";
import { MODEL, RECEIPT, STATISTICS } from "../state/store.ts";
import type { Data, Offer, Options, Outcome, Progress } from "../types.ts";
import { sleep } from "../waiting.ts";
import { WorkOnFiles } from "./npz.ts";
import { folderStore } from "./store.ts";
import { workOnThread } from "./thread.ts";
import { httpsTransport } from "./transport.ts";

const [FAILED, BAD_INPUT] = [1, 2];
const BETWEEN_RUNS = 60;
const USAGE = `Usage: hushfed-js join INVITE --data FILE [options]

  --data FILE                    This client's rows, as CSV or .npz.
  --state DIR                    For its secrets and ledger; by default INVITE.state.
  --helper FILE                  helper.json, from the helper's own operator.
  --once                         Take part in at most one round, and say when to come back.
  --follow                       Stay for a federation's later runs.
  --yes                          Accept the terms, within the limits below.
  --accept-rehearsal             Join even a rehearsal, which is not private.
  --max-epsilon E                Refuse a higher ε over all runs, or none.
  --max-delta D                  Refuse a higher δ, or none. With --max-epsilon it is 1e-5.
  --require-secure-aggregation   Refuse to send an unmasked update.
  --min-group N                  Enter only secure sums of N clients or more.
  --require-own-noise            Refuse to trust the coordinator with the noise.
  --patience SECONDS             Give up after so long an outage, and do not wait for up to a week.
  --answer-seconds SECONDS       The fixed time for the work on the rows; by default 5 or more.
  --set KEY=VALUE                How FILE is spelled: data.decimal, time_format, charset or missing.
  --withdraw                     Leave the run, for good.
  --json                         Print the outcome as JSON.`;

const [text, flag] = [{ type: "string" }, { type: "boolean" }] as const;
const FLAGS = {
  data: text,
  state: text,
  helper: text,
  once: flag,
  follow: flag,
  yes: flag,
  "accept-rehearsal": flag,
  "max-epsilon": text,
  "max-delta": text,
  "require-secure-aggregation": flag,
  "min-group": text,
  "require-own-noise": flag,
  patience: text,
  "answer-seconds": text,
  set: { type: "string", multiple: true },
  withdraw: flag,
  json: flag,
  help: flag,
} as const;

async function main(): Promise<void> {
  const { values: flags, positionals } = given(
    () => parseArgs({ options: FLAGS, allowPositionals: true }),
    "See --help.",
  );
  if (flags.help) return console.log(USAGE);
  const [command, invite] = positionals;
  if (command !== "join" || positionals.length !== 2) throw new InputError(`Name an invitation.\n${USAGE}`);
  const { data = "", state = `${invite}.state` } = flags;
  if (!flags.withdraw) {
    if (!/\.(csv|tsv|txt|npz)$/i.test(data))
      throw new InputError("Give this client's rows as --data, in a .csv or an .npz.");
    given(() => accessSync(data), "Check --data.");
  }
  const number = (name: "max-epsilon" | "max-delta" | "min-group" | "patience" | "answer-seconds") => {
    const written = flags[name];
    if (written === undefined) return undefined;
    if (written.trim() && Number(written) >= (name === "min-group" ? 2 : 0)) return Number(written);
    throw new InputError(
      `--${name} cannot be "${written}". Give a number${name === "min-group" ? " of at least 2" : ""}.`,
    );
  };
  const options: Options = {
    invitation: checkedInvitation(jsonIn(invite)),
    helper: flags.helper === undefined ? undefined : jsonIn(flags.helper),
    data: () => rowsIn(data),
    consent: (offer) => consent(offer, flags.yes),
    onProgress: show,
    patience: number("patience"),
    answerSeconds: number("answer-seconds"),
    spelling: Object.fromEntries(flags.set?.map(spelled) ?? []),
    limits: {
      acceptRehearsal: flags["accept-rehearsal"],
      maxEpsilon: number("max-epsilon"),
      maxDelta: number("max-delta"),
      requireSecureAggregation: flags["require-secure-aggregation"],
      minGroup: number("min-group"),
      requireOwnNoise: flags["require-own-noise"],
    },
  };
  // A command has no screen to keep alive, so it saves the memory of a second thread where it can.
  const platform = {
    store: folderStore(state),
    transport: httpsTransport(options.invitation),
    startWork: (stoppable: boolean) => (stoppable ? workOnThread() : new WorkOnFiles()),
  };
  const client = new BaseClient(options, platform);
  try {
    let outcome = await (flags.withdraw ? client.withdraw() : flags.once ? client.visit() : client.run());
    while (flags.follow && !flags.once && outcome.stopped === "finished" && (await client.isLasting())) {
      await sleep(BETWEEN_RUNS);
      outcome = await client.run();
    }
    const record = recordOf(outcome, options.invitation.client, state);
    console.log(flags.json ? JSON.stringify(record, null, 2) : [...linesOf(record)].map(oneLine).join("\n"));
  } finally {
    await client.close();
  }
}

/** Only `WorkOnFiles` gets these, and it also takes an .npz. */
async function rowsIn(path: string): Promise<Data> {
  const content = await readFile(path);
  return /\.npz$/i.test(path) ? ({ npz: content } as unknown as Data) : { csv: content };
}

function show(now: Progress): void {
  if (now.step === "sending")
    console.error(`Round ${now.round} of ${now.rounds} in "${now.stage}": sending.`);
  if (now.step === "unreachable")
    console.error("The coordinator is down, or its run is over. A week of silence counts as the end.");
}

function given<Result>(read: () => Result, fix: string): Result {
  try {
    return read();
  } catch (error) {
    throw new InputError(`${messageOf(error).replace(/\.$/, "")}. ${fix}`);
  }
}

const jsonIn = (file: string) => given(() => JSON.parse(readFileSync(file, "utf8").trim()), `Check ${file}.`);

function spelled(setting: string): [string, unknown] {
  const [, key, value] = /^data\.(decimal|time_format|charset|missing)=(.+)$/.exec(setting) ?? [];
  if (!key)
    throw new InputError(`--set takes data.decimal, time_format, charset or missing, and not "${setting}".`);
  if (key === "missing")
    return [key, [given(() => JSON.parse(value), 'Write it like ["n/a", -999].')].flat()];
  const bare = value.replace(/^(["'])(.*)\1$/, "$2");
  if (key === "decimal" && !/^[.,]$/.test(bare)) throw new InputError('data.decimal is "." or ",".');
  return [key, bare];
}

async function consent({ lines }: Offer, yes = false): Promise<boolean> {
  console.error(lines.join("\n"));
  if (yes) return true;
  console.error("Take part on these terms? [y/N]");
  const input = createInterface({ input: process.stdin });
  for await (const answer of input) {
    input.close();
    return /^y(es)?$/i.test(answer.trim());
  }
  throw new InputError("Nobody is here to accept the terms. For unattended use, give --yes.");
}

/** With the keys of `hushfed join --json`. */
function recordOf(outcome: Outcome, client: string, state: string) {
  const { comeBackSeconds: seconds, epsilonSpent, epsilonLifetime, ...rest } = outcome;
  const stored = (...names: string[]) => names.map((name) => join(state, name)).find(existsSync) ?? null;
  return {
    format: 1,
    client,
    ...rest,
    come_back_seconds: seconds,
    come_back_at:
      seconds === null ? null : `${new Date(Date.now() + 1000 * seconds).toISOString().slice(0, 19)}+00:00`,
    epsilon_spent: epsilonSpent,
    epsilon_lifetime: epsilonLifetime,
    receipt: stored(RECEIPT),
    final: stored(STATISTICS, MODEL),
  };
}

function* linesOf(record: ReturnType<typeof recordOf>): Iterable<string> {
  const { privacy, rounds, stopped } = record;
  yield `Run: ${record.name ?? "not joined"}: ${stopped}; ${record.client} took part in ${rounds} round${rounds === 1 ? "" : "s"}`;
  if (record.come_back_at) yield `Next: Come back at ${record.come_back_at}`;
  if (record.problem) yield `Note: ${record.problem}`;
  if (stopped === "revoked") yield "Note: The operator has revoked this client. It needs a new invitation.";
  if (stopped === "withdrawn") yield `Note: ${AFTER_WITHDRAWAL}`;
  if (privacy && !privacy.rehearsal) {
    const trusting = privacy.trust === "central" ? ", if the coordinator added the noise" : "";
    yield `Spent: ε = ${roundedUp(record.epsilon_spent ?? 0)} at δ = ${privacy.delta}${trusting}`;
  }
  if (record.epsilon_lifetime)
    yield `In all: ε = ${roundedUp(record.epsilon_lifetime)} over this client's runs`;
  if (record.final) yield `Result: ${record.final}`;
  if (record.receipt) yield `Receipt: ${record.receipt}`;
}

// Otherwise V8 optimises the runtime's start-up code, which costs several times a small round.
setFlagsFromString("--wasm-tiering-budget=200000000");
main().catch((error) => {
  console.error(`Error: ${messageOf(error)}`);
  process.exitCode = error instanceof InputError ? BAD_INPUT : FAILED;
});
