// The open `Working` of a run, which outlasts a visit, and the graphs that it needs.
import { type Bytes, digest } from "./bytes.ts";
import { unsupported } from "./errors.ts";
import { FORWARD_FILE, GRAPH_LIMITS, STEP_FILE } from "./graph/index.ts";
import type { Agreement } from "./privacy/agreement.ts";
import type { Listed } from "./protocol/schema.ts";
import type { Terms } from "./protocol/terms.ts";
import type { Store } from "./state/store.ts";
import { linearLearner } from "./tasks/linear.ts";
import { trainsNetwork, type Working } from "./tasks/work.ts";
import type { Options } from "./types.ts";

type Fetch = (file: Listed, most: number) => Promise<Bytes>;

/** The files of the step and of the forward pass, or none where the run needs no runtime. */
export function graphFiles(terms: Terms): Listed[] {
  if (!trainsNetwork(terms) || linearLearner(terms)) return [];
  return [STEP_FILE, FORWARD_FILE].map(
    (name) =>
      terms.files.find((file) => file.name === name) ??
      unsupported("a network for which the coordinator serves no graph (`hushfed plan` says why)"),
  );
}

/**
 * Whether answers leave at a time that is fixed before any row is read. Under central trust without a helper
 * the coordinator sees each answer anyway, and only a graph of its own making is held to that.
 */
export function hidesTime(terms: Terms): boolean {
  if (!terms.privacy || terms.run.rehearsal) return false;
  return terms.privacy.trust !== "central" || terms.helper !== null || graphFiles(terms).length > 0;
}

export class Workshop {
  readonly #start: (stoppable: boolean) => Working;
  readonly #store: Store;
  readonly #options: Options;
  #working?: Working;
  #openFor?: string;

  constructor(start: (stoppable: boolean) => Working, store: Store, options: Options) {
    [this.#start, this.#store, this.#options] = [start, store, options];
  }

  async open({ terms, hash }: Agreement, fetch: Fetch): Promise<Working> {
    if (this.#working && this.#openFor === hash) return this.#working;
    await this.close();
    const [step, forward] = await Promise.all(graphFiles(terms).map((file) => this.#graph(file, fetch)));
    const working = this.#start(hidesTime(terms));
    this.#working = working;
    const { spelling, invitation } = this.#options;
    const data = { ...terms.data, spelling: { ...terms.data.spelling, ...spelling } };
    await working.open({ ...terms, data }, invitation.client, step ? { step, forward } : null);
    this.#openFor = hash;
    return working;
  }

  async close(): Promise<void> {
    const working = this.#working;
    [this.#working, this.#openFor] = [undefined, undefined];
    await working?.close();
  }

  async #graph(file: Listed, fetch: Fetch) {
    let content = await this.#store.get(file.name);
    if (!content || (await digest(content)) !== file.sha256) {
      content = await fetch(file, GRAPH_LIMITS.bytes);
      await this.#store.put(file.name, content);
    }
    return { content, sha256: file.sha256 };
  }
}
