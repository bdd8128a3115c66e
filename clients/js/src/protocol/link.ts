// Requests to the coordinator. Each may be sent twice, so each is retried.
import * as v from "valibot";
import { type Bytes, concat, digest } from "../bytes.ts";
import { cheat, DeniedError, HushfedError, InputError, messageOf, OutageError, oneLine } from "../errors.ts";
import type { Invitation } from "../types.ts";
import { now, sleep } from "../waiting.ts";
import * as s from "./schema.ts";
import { type Down, frameOf, MEDIA_TYPE, MOST_HEAD, messageIn, type Up } from "./wire.ts";

const PASSING = [408, 429, 500, 502, 503, 504];
const LONGEST_DELAY = 5;
const SLOWEST = 4000; // Bytes a second.
const GRACE = 60;

export interface Post {
  headers: Record<string, string>;
  body: Bytes;
  signal: AbortSignal;
}

export interface Transport {
  /** Throws a `HushfedError` for a fault that no retry can mend. */
  post(request: Post): Promise<{ status: number; body: AsyncIterable<Uint8Array> }>;
  /** Whether a coordinator on this machine has left word that its run is over. */
  isOver(): boolean;
}

const invitation = v.object({
  format: v.literal(1),
  client: v.string(),
  secret: s.key,
  address: v.optional(v.string()),
  address_file: v.optional(v.string()),
  certificate: v.optional(v.string()),
  authority: v.optional(v.string()),
});

export const checkedInvitation = (value: unknown): Invitation =>
  s.checked(invitation, value, (key) => {
    throw new InputError(`The invitation has no valid ${key}. Give the one that \`hushfed enrol\` wrote.`);
  });

export class Link {
  readonly #transport: Transport;
  readonly #headers: Record<string, string>;
  readonly #patience: number;
  readonly #signal: AbortSignal | undefined;

  constructor(transport: Transport, credential: string, patience: number, signal?: AbortSignal) {
    this.#transport = transport;
    this.#headers = { "Content-Type": MEDIA_TYPE, Authorization: `Bearer ${credential}` };
    this.#patience = patience;
    this.#signal = signal;
  }

  /** `most` bounds the response's payload. */
  send(message: Up, most = 0, patience = this.#patience): Promise<[Down, Bytes]> {
    return this.sendFrame(frameOf(message), most, patience);
  }

  async sendFrame(frame: Bytes, most = 0, patience = this.#patience): Promise<[Down, Bytes]> {
    const until = now() + patience;
    for (let delay = 0.1; ; delay = Math.min(2 * delay, LONGEST_DELAY)) {
      try {
        return await this.#exchange(frame, most);
      } catch (error) {
        this.#signal?.throwIfAborted();
        if (error instanceof HushfedError) throw error;
        if (now() >= until || this.#transport.isOver()) {
          throw new OutageError(`Cannot reach the coordinator (${messageOf(error)}). Try again later.`);
        }
      }
      await sleep(delay * (0.5 + Math.random() / 2), this.#signal);
    }
  }

  async fetch(file: s.Listed, most: number): Promise<Bytes> {
    const name = JSON.stringify(file.name.slice(0, 80));
    if (file.size > most) cheat(`lists ${name} with ${file.size} bytes, over the limit of ${most}`);
    const [, content] = await this.send({ type: "fetch", file: file.sha256 }, file.size);
    if ((await digest(content)) !== file.sha256) cheat(`sends another ${name} than the one that it listed`);
    return content;
  }

  async #exchange(body: Bytes, most: number): Promise<[Down, Bytes]> {
    const stop = new AbortController();
    const abort = () => stop.abort(new Error("it took too long"));
    let timer = setTimeout(abort, 1000 * (GRACE + body.length / SLOWEST));
    this.#signal?.throwIfAborted();
    this.#signal?.addEventListener("abort", abort);
    try {
      const response = await this.#transport.post({ headers: this.#headers, body, signal: stop.signal });
      if (PASSING.includes(response.status)) throw new Error(`status ${response.status}`);
      const chunks = [];
      let size = 0;
      for await (const chunk of response.body) {
        size += chunk.length;
        if (size > MOST_HEAD + most) cheat(`sends more than the ${most} bytes that this request allows`);
        chunks.push(chunk);
        clearTimeout(timer);
        timer = setTimeout(abort, 1000 * GRACE);
      }
      const [message, payload] = messageIn(concat(chunks));
      if (message.type !== "refusal") return [message, payload];
      throw new DeniedError(`The coordinator refused: ${oneLine(message.reason)}`, message.code);
    } catch (error) {
      abort();
      throw error;
    } finally {
      clearTimeout(timer);
      this.#signal?.removeEventListener("abort", abort);
    }
  }
}
