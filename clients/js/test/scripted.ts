// A coordinator that says what a test tells it to, and a store in memory.
import { readFileSync } from "node:fs";
import { type Bytes, digest, utf8 } from "../src/bytes.ts";
import { BaseClient } from "../src/client.ts";
import type { Terms } from "../src/protocol/terms.ts";
import { frameOf, type Place, partsOf, type Up } from "../src/protocol/wire.ts";
import type { Store } from "../src/state/store.ts";
import { Work, type Working } from "../src/tasks/work.ts";
import type { Options } from "../src/types.ts";

export const golden = (name: string): Bytes =>
  new Uint8Array(readFileSync(new URL(`../../../tests/deployment/protocol/golden/${name}`, import.meta.url)));

export const goldenJson = (name: string) => JSON.parse(new TextDecoder().decode(golden(name)));

export const floats = (payload: Bytes): number[] => [...new Float32Array(payload.slice().buffer)];

export class MemoryStore implements Store {
  readonly files = new Map<string, Bytes>();
  /** The process dies at the write after this many. */
  writesLeft = Infinity;

  async get(name: string) {
    return this.files.get(name);
  }

  async put(name: string, content: Bytes) {
    if (this.writesLeft-- <= 0) throw new Error("died");
    this.files.set(name, content);
  }

  async delete(name: string) {
    if (this.writesLeft-- <= 0) throw new Error("died");
    this.files.delete(name);
  }

  locked<Result>(job: () => Promise<Result>) {
    return job();
  }
}

/** It begins as the golden visit. */
export class Scripted {
  terms: Terms = goldenJson("visit/terms.json");
  termsBytes?: Bytes;
  place = partsOf(golden("visit/place.frame"))[0] as Place;
  payload = partsOf(golden("visit/place.frame"))[1];
  /** Set to give a place under other terms than those that were sent. */
  termsHash?: string;
  reply = "counted";
  isDown = false;
  store: Store = new MemoryStore();
  startWork = (): Working => new Work();
  readonly heard: [Up, Bytes][] = [];
  reads = 0;

  get answers(): [Up, Bytes][] {
    return this.heard.filter(([message]) => message.type === "answer");
  }

  client(options: Partial<Options> = {}): BaseClient {
    const data = () => {
      this.reads++;
      return { csv: golden("visit/rows.csv") };
    };
    const post = async ({ body }: { body: Bytes }) => ({
      status: this.isDown ? 503 : 200,
      body: this.#respond(body),
    });
    const invitation = { format: 1, client: "home-7", secret: btoa("s".repeat(32)) };
    return new BaseClient(
      { invitation, data, consent: () => true, patience: 0, ...options },
      { store: this.store, transport: { post, isOver: () => false }, startWork: this.startWork },
    );
  }

  /** A rehearsal's answer does not wait for its time. */
  quick(options: Partial<Options> = {}): BaseClient {
    this.terms.run.rehearsal = true;
    return this.client({ limits: { acceptRehearsal: true }, ...options });
  }

  toRound(round: number): void {
    const { charge } = this.place;
    const body = charge?.body.replace(/"round":\d+/, `"round":${round}`) ?? "";
    this.place = { ...this.place, round, charge: charge && { ...charge, count: round, body } };
  }

  async *#respond(frame: Bytes): AsyncIterable<Bytes> {
    const [message, payload] = partsOf(frame) as [Up, Bytes];
    const say = (header: object, content?: Bytes) => frameOf(header as Up, content);
    const terms = this.termsBytes ?? utf8(JSON.stringify(this.terms));
    this.heard.push([message, payload]);
    if (message.type === "check-in")
      yield say({ ...this.place, terms: this.termsHash ?? (await digest(terms)) }, this.payload);
    else if (message.type === "answer") yield say({ type: "come-back", reason: this.reply, seconds: 1 });
    else yield say({ type: "noted", idle_seconds: 30 }, message.type === "join" ? terms : undefined);
  }
}
