import { textOf, utf8 } from "./bytes.ts";
import { DeniedError, InputError, OutageError } from "./errors.ts";
import { type Agreement, agreementOf, epsilonSpent } from "./privacy/agreement.ts";
import { epsilonInAll } from "./privacy/consent.ts";
import { checkedInvitation, Link, type Transport } from "./protocol/link.ts";
import type { ComeBack } from "./protocol/wire.ts";
import { type Ledger, readLedger, receiptOf, spentEarlier } from "./state/ledger.ts";
import { KEPT_ANSWER, MODEL, SILENT, STATISTICS, type Store, WITHDRAWN } from "./state/store.ts";
import type { Working } from "./tasks/work.ts";
import type { Data, Options, Outcome, Prediction, Receipt } from "./types.ts";
import { Visit } from "./visit.ts";
import { now, sleep } from "./waiting.ts";
import { Workshop } from "./workshop.ts";

const PATIENCE = 180;
const WHILE_BUSY = 30; // A coordinator that is starting, or closing a round, has a new one within moments.
const AFTER_OUTAGE = 60;
const GONE_AFTER = 7 * 86400; // Of silence. From afar, a run's end looks like an outage.
const LONGEST_WAIT = 86400;

/** What differs between a browser and Node. */
export interface Platform {
  store: Store;
  transport: Transport;
  /** With `stoppable`, its `close` must end even a computation that is under way. */
  startWork(stoppable: boolean): Working;
}

export interface Cancellable {
  /** A cancelled call rejects with the signal's reason. An answer that was charged is sent by the next one. */
  signal?: AbortSignal;
}

/** One device's part in a run. */
export class BaseClient {
  readonly #options: Options;
  readonly #platform: Platform;
  readonly #workshop: Workshop;

  constructor(options: Options, platform: Platform) {
    this.#options = { ...options, invitation: checkedInvitation(options.invitation) };
    this.#platform = platform;
    this.#workshop = new Workshop(platform.startWork, platform.store, this.#options);
  }

  /** Takes part in at most one round, and says when to come back. */
  visit({ signal }: Cancellable = {}): Promise<Outcome> {
    return this.#visit(false, signal);
  }

  /** Visits again and again, until the run or this client's part in it is over. */
  async run({ signal }: Cancellable = {}): Promise<Outcome> {
    for (let problem: string | null = null; ; ) {
      const outcome = await this.#visit(true, signal);
      const isOutage = await this.#platform.store.get(SILENT);
      if (!isOutage) problem = outcome.problem ?? problem;
      if (outcome.stopped !== "waiting") return { ...outcome, problem };
      const seconds = outcome.comeBackSeconds ?? 0;
      this.#options.onProgress?.({ step: isOutage ? "unreachable" : "waiting", seconds });
      const until = now() + seconds;
      while (now() < until && !(await this.#platform.store.get(WITHDRAWN))) {
        await sleep(Math.min(until - now(), 1), signal);
      }
    }
  }

  /** From the stored state alone. */
  async status(): Promise<Outcome> {
    return this.#outcome(await this.#ledger());
  }

  /** Whether other runs may follow the one that this client has joined. */
  async isLasting(): Promise<boolean> {
    return (await this.#pinned(await this.#ledger()))?.terms.run.lasting ?? false;
  }

  /** Ends this client's part for good. It holds on this device even if the coordinator cannot be told. */
  async withdraw({ signal }: Cancellable = {}): Promise<Outcome> {
    const { store } = this.#platform;
    await store.put(WITHDRAWN, new Uint8Array());
    await store.delete(KEPT_ANSWER);
    const ledger = await this.#ledger();
    try {
      await this.#link(ledger, signal).send({ type: "withdraw" });
    } catch (error) {
      if (error instanceof OutageError) return { ...(await this.#outcome(ledger)), problem: error.message };
      if (!(error instanceof DeniedError)) throw error;
    }
    return this.#outcome(ledger);
  }

  /** With the run's final model: one for each row or window, or for a forecast each step ahead. */
  predict(data: Data): Promise<Prediction[]> {
    const { store } = this.#platform;
    return store.locked(async () => {
      const [model, agreement] = [await store.get(MODEL), await this.#pinned(await this.#ledger())];
      const absent = () =>
        Promise.reject(new InputError("There is no model yet. Visit once the run is over."));
      return model && agreement
        ? (await this.#workshop.open(agreement, absent)).predict(model, data)
        : absent();
    });
  }

  /** The run's statistics.json, once it has been delivered. */
  async statistics(): Promise<unknown> {
    const file = await this.#platform.store.get(STATISTICS);
    return file ? JSON.parse(textOf(file)) : null;
  }

  async receipt(): Promise<Receipt | null> {
    const { run } = await this.#ledger();
    return run && receiptOf(run);
  }

  /** Frees the threads. A later call starts them again. */
  close(): Promise<void> {
    return this.#workshop.close();
  }

  async #visit(stays: boolean, signal?: AbortSignal): Promise<Outcome> {
    const { store, transport } = this.#platform;
    if (!this.#options.data) throw new InputError("Give `data`, which returns this device's rows.");
    const stop = () => this.close();
    return store.locked(async () => {
      const ledger = await this.#ledger();
      if ((await store.get(WITHDRAWN)) || (ledger.run?.lastHead && !(await this.isLasting())))
        return this.#outcome(ledger);
      signal?.addEventListener("abort", stop);
      try {
        const [word, problem] = await this.#checkIn(ledger, stays, signal);
        return { ...(await this.#outcome(ledger, word)), problem };
      } catch (error) {
        signal?.throwIfAborted();
        const outcome = await this.#outcome(ledger);
        if (error instanceof DeniedError && (error.code === "revoked" || error.code === "withdrawn")) {
          return { ...outcome, stopped: error.code };
        }
        if (!(error instanceof OutageError)) throw error;
        const isGone = ledger.run && (ledger.run.lastHead || (await this.#silentFor()) > GONE_AFTER);
        if (transport.isOver() || isGone) return { ...outcome, stopped: "finished" };
        if (!ledger.run || (stays && this.#options.patience !== undefined)) throw error;
        return { ...outcome, reason: "busy", comeBackSeconds: AFTER_OUTAGE, problem: error.message };
      } finally {
        signal?.removeEventListener("abort", stop);
      }
    }, signal);
  }

  async #silentFor(): Promise<number> {
    const { store } = this.#platform;
    const since = await store.get(SILENT);
    if (!since) await store.put(SILENT, utf8(new Date().toISOString()));
    return since ? (Date.now() - Date.parse(textOf(since))) / 1000 : 0;
  }

  async #checkIn(
    ledger: Ledger,
    stays: boolean,
    signal?: AbortSignal,
  ): Promise<[ComeBack | null, string | null]> {
    const [options, store, workshop] = [this.#options, this.#platform.store, this.#workshop];
    const visit = await Visit.join({
      options,
      store,
      ledger,
      link: this.#link(ledger, signal),
      workshop,
      signal,
    });
    if (await store.get(SILENT)) await store.delete(SILENT);
    const [began, before] = [now(), ledger.run?.entries.length];
    for (;;) {
      const word = await visit.checkIn(stays);
      const isStarting = word?.reason === "busy" && now() - began < WHILE_BUSY;
      if (!isStarting || stays || ledger.run?.entries.length !== before) return [word, visit.problem];
      await sleep(Math.min(Math.max(word.seconds, 0.05), 0.25), signal);
    }
  }

  async #outcome(ledger: Ledger, word: ComeBack | null = null): Promise<Outcome> {
    const agreement = await this.#pinned(ledger);
    const entries = ledger.run?.entries ?? [];
    const isWithdrawn = await this.#platform.store.get(WITHDRAWN);
    const inAll = spentEarlier(ledger) + (agreement && entries.length ? agreement.squaredMu : 0);
    return {
      stopped: isWithdrawn ? "withdrawn" : ledger.run?.lastHead ? "finished" : "waiting",
      name: ledger.run?.name ?? null,
      reason: word?.reason ?? null,
      comeBackSeconds: word && Math.min(Math.max(word.seconds, 0.05), LONGEST_WAIT),
      problem: null,
      rounds: entries.filter((entry) => entry.stage === "train").length,
      privacy: agreement?.guarantee ?? null,
      epsilonSpent: agreement && epsilonSpent(agreement, entries),
      epsilonLifetime:
        ledger.earlier.length && inAll < Infinity ? epsilonInAll(inAll, this.#options.limits ?? {}) : null,
    };
  }

  #ledger(): Promise<Ledger> {
    return readLedger(this.#platform.store, this.#options.invitation.client);
  }

  async #pinned({ run, client }: Ledger): Promise<Agreement | null> {
    return run && agreementOf(utf8(run.terms), client);
  }

  #link({ credential }: Ledger, signal?: AbortSignal): Link {
    return new Link(this.#platform.transport, credential, this.#options.patience ?? PATIENCE, signal);
  }
}
