// One visit to the coordinator, as docs/protocol.md gives it. The caller holds the store's lock.
import { type Bytes, textOf, utf8 } from "./bytes.ts";
import { cheat, InputError, messageOf } from "./errors.ts";
import { GRAPH_LIMITS } from "./graph/index.ts";
import { type Agreement, agreementOf, checkedPlace, readyFor } from "./privacy/agreement.ts";
import { offerOf, requireWithinLimits } from "./privacy/consent.ts";
import { maskFor } from "./privacy/helper.ts";
import { answerFrame } from "./privacy/upload.ts";
import type { Link } from "./protocol/link.ts";
import { MOST_TERMS } from "./protocol/terms.ts";
import {
  type Answer,
  type ComeBack,
  type Finished,
  type Place,
  partsOf,
  type Ready,
} from "./protocol/wire.ts";
import { type Ledger, type Run, receiptOf, spentEarlier, writeLedger } from "./state/ledger.ts";
import { KEPT_ANSWER, MODEL, RECEIPT, STATISTICS, type Store, WITHDRAWN } from "./state/store.ts";
import { parameterCount, type Worked, type Working } from "./tasks/work.ts";
import type { Options, Progress } from "./types.ts";
import { now, sleep } from "./waiting.ts";
import { graphFiles, hidesTime, type Workshop } from "./workshop.ts";

const NO_IDENTITY = btoa("\0".repeat(32));
const MOST_TABLE_QUERY = 1 << 26;
const MOST_RESULT = 1 << 29;
// Work whose time is hidden gets so many times what its trial predicts, and these seconds besides.
const [SLACK, SPARE] = [4, 5];
// From its deadline to the answer: for the thread to stop, and for each value's clip, noise and mask.
const [STOPPING, PACKING_A_VALUE] = [0.25, 2e-6];

export interface Setting {
  options: Options;
  store: Store;
  ledger: Ledger;
  link: Link;
  workshop: Workshop;
  signal: AbortSignal | undefined;
}

export class Visit {
  /** Why zeros were sent. */
  problem: string | null = null;
  readonly #own: Setting;
  readonly #agreement: Agreement;
  readonly #run: Run;

  constructor(own: Setting, agreement: Agreement, run: Run) {
    [this.#own, this.#agreement, this.#run] = [own, agreement, run];
  }

  /** Gets the terms, holds them to the pinned ones and to the limits, and asks for consent to new ones. */
  static async join(own: Setting): Promise<Visit> {
    const { options, store, ledger, link } = own;
    const { client, secret } = options.invitation;
    if (!ledger.run) await writeLedger(store, ledger); // The first request binds the credential.
    const [, bytes] = await link.send({ type: "join", client, secret, identity: NO_IDENTITY }, MOST_TERMS);
    const agreement = await agreementOf(bytes, client);
    const { id, name } = agreement.terms.run;
    const left = ledger.run;
    if (left?.terms === textOf(bytes)) {
      requireWithinLimits(agreement, options, spentEarlier(ledger));
      return new Visit(own, agreement, left);
    }
    const run = { id, name, terms: textOf(bytes), entries: [], lastHead: null };
    const next = { ...ledger, run, earlier: [...ledger.earlier] };
    if (left) {
      const { terms, squaredMu } = await agreementOf(utf8(left.terms), client);
      if (!terms.run.lasting || left.id === id)
        cheat("offers other terms than those that this client pinned");
      if (ledger.earlier.some((past) => past.id === id)) cheat("offers a run that this client has left");
      const cost = left.entries.length ? squaredMu : 0;
      next.earlier.push({ id: left.id, squaredMu: cost < Infinity ? cost : null });
    }
    graphFiles(agreement.terms);
    requireWithinLimits(agreement, options, spentEarlier(next));
    if (!(await options.consent?.(offerOf(agreement, options.limits ?? {}, spentEarlier(next))))) {
      throw new InputError("The terms were not accepted. Nothing was read or sent.");
    }
    own.signal?.throwIfAborted();
    if (left) await store.put(`receipt-${left.id.slice(0, 12)}.json`, utf8(JSON.stringify(receiptOf(left))));
    for (const old of [KEPT_ANSWER, MODEL, STATISTICS, RECEIPT]) await store.delete(old);
    await writeLedger(store, next);
    Object.assign(ledger, next);
    return new Visit(own, agreement, run);
  }

  /** Answers at most one round. Gives the coordinator's last word, or null once the run is over. */
  async checkIn(stays: boolean): Promise<ComeBack | null> {
    const { options, link, workshop } = this.#own;
    const { terms, hash } = this.#agreement;
    if (this.#run.lastHead) return null;
    const unsent = await this.#deliver();
    if (unsent && !isSettled(unsent)) return unsent;

    this.#tell({ step: "preparing" });
    const working = await workshop.open(this.#agreement, (file, most) => link.fetch(file, most));
    const isEligible = await (options.eligible?.() ?? true);
    const ready = isEligible ? readyFor(this.#agreement, this.#run.entries) : {};
    this.#tell({ step: "checking-in" });
    const most = MOST_TABLE_QUERY + 8 * parameterCount(terms);
    const [word, payload] = await link.send({ type: "check-in", terms: hash, ready, stays }, most);
    if (word.type === "come-back") return word;
    if (word.type === "finished") return this.#conclude(word);
    if (word.type !== "place") cheat("answers a check-in with another kind of message");
    await this.#answer(working, ready, word, payload);
    return (await this.#deliver()) ?? { type: "come-back", reason: "late", seconds: 1 };
  }

  async #answer(working: Working, ready: Ready, place: Place, payload: Bytes): Promise<void> {
    const { options, store, ledger, signal } = this.#own;
    const { terms, helper } = this.#agreement;
    const [stage, head] = await checkedPlace(this.#agreement, ready, place);
    const mask = helper && options.helper ? await maskFor(helper, options.helper.key, place, payload) : null;
    const predicted = await working.prepare(stage, place, payload);
    const seconds = options.answerSeconds ?? Math.min(SPARE + SLACK * predicted, GRAPH_LIMITS.roundSeconds);
    const where = { stage: stage.name, round: place.round, rounds: stage.rounds };
    this.#tell({ step: "working", ...where });

    // From here on nothing that the rows hold may change what the coordinator sees, but for the vector.
    const leavesAt = now() + seconds + STOPPING + PACKING_A_VALUE * place.query.length;
    const worked = await (hidesTime(terms) ? this.#workedIn(seconds, working) : this.#worked(working));
    const frame = await answerFrame(worked, terms, stage, place, mask);
    if (hidesTime(terms)) await sleep(leavesAt - now(), signal);
    signal?.throwIfAborted();
    this.problem = worked.problem && `This client sent zeros in place of an answer. ${worked.problem}`;
    if (await store.get(WITHDRAWN)) return;
    await store.put(KEPT_ANSWER, frame);
    this.#run.entries.push({ stage: stage.name, round: place.round, head });
    await writeLedger(store, ledger);
    this.#tell({ step: "sending", ...where });
  }

  async #worked(working: Working): Promise<Worked> {
    const worked = await this.#tried(working);
    if (worked.problem) await this.#own.workshop.close(); // Its thread may have ended.
    return worked;
  }

  /** It takes this long, whenever and however the work ends. */
  async #workedIn(seconds: number, working: Working): Promise<Worked> {
    const deadline = sleep(seconds, this.#own.signal);
    let worked = failed(
      `The work took over ${seconds.toFixed(1)} seconds. Give fewer rows, or raise --answer-seconds (answerSeconds).`,
    );
    this.#tried(working).then((inTime) => {
      worked = inTime;
    });
    await deadline;
    const byThen = worked;
    await this.#own.workshop.close(); // Always, or the next visit's time would show how this one ended.
    return byThen;
  }

  async #tried(working: Working): Promise<Worked> {
    try {
      return await working.answer(await (this.#own.options.data?.() ?? []));
    } catch (error) {
      return failed(messageOf(error));
    }
  }

  /** Sends the kept answer, if there is one and it was charged. */
  async #deliver(): Promise<ComeBack | null> {
    const { store, link } = this.#own;
    const frame = await store.get(KEPT_ANSWER);
    if (!frame) return null;
    const kept = partsOf(frame)[0] as Answer;
    const isCharged = this.#run.entries.some(
      ({ stage, round }) => stage === kept.stage && round === kept.round,
    );
    if (!isCharged || (await store.get(WITHDRAWN))) {
      await store.delete(KEPT_ANSWER);
      return null;
    }
    await this.#writeReceipt();
    const [reply] = await link.sendFrame(frame);
    if (reply.type !== "come-back") cheat("neither counts nor refuses an answer");
    if (isSettled(reply)) await store.delete(KEPT_ANSWER);
    return reply;
  }

  async #conclude({ files, head, turn }: Finished): Promise<null> {
    const { store, link, ledger } = this.#own;
    for (const name of [MODEL, STATISTICS]) {
      const file = files.find((listed) => listed.name === name);
      if (file) await store.put(name, await link.fetch(file, MOST_RESULT));
    }
    this.#run.lastHead = head;
    await this.#writeReceipt();
    await writeLedger(store, ledger);
    await link.send({ type: "accept", turn }, 0, 0).catch(() => {}); // The coordinator may have gone.
    this.#tell({ step: "finished" });
    return null;
  }

  #writeReceipt(): Promise<void> {
    return this.#own.store.put(RECEIPT, utf8(JSON.stringify(receiptOf(this.#run))));
  }

  #tell(progress: Progress): void {
    this.#own.options.onProgress?.(progress);
  }
}

const isSettled = ({ reason }: ComeBack) => reason === "counted" || reason === "late";

const failed = (problem: string): Worked => ({ values: null, rows: 0, problem });
