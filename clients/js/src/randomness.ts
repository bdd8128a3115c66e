import { type Bytes, bytesOf, sha256, utf8, viewOf } from "./bytes.ts";

export const freshKey = (): Bytes => crypto.getRandomValues(new Uint8Array(32));

const aesKey = (key: Bytes) => crypto.subtle.importKey("raw", key, "AES-CTR", false, ["encrypt"]);

const keystream = (key: CryptoKey, counter: Bytes, size: number) =>
  crypto.subtle.encrypt({ name: "AES-CTR", counter, length: 128 }, key, new Uint8Array(size));

/** A cryptographic stream of uniform bits: AES-256-CTR from a counter of zero. */
export class Stream {
  readonly #key: Promise<CryptoKey>;
  #used = 0;

  constructor(key: Bytes = freshKey()) {
    this.#key = aesKey(key);
  }

  async take(size: number): Promise<ArrayBuffer> {
    const counter = new Uint8Array(16);
    const skipped = this.#used % 16;
    viewOf(counter).setBigUint64(8, BigInt(Math.floor(this.#used / 16)));
    this.#used += size;
    return (await keystream(await this.#key, counter, skipped + size)).slice(skipped);
  }

  async uniform(count: number): Promise<Float64Array> {
    return Float64Array.from(new BigUint64Array(await this.take(8 * count)), unitInterval);
  }
}

export const unitInterval = (word: bigint): number => (Number(word) + 0.5) * 2 ** -64;

/** The stream that the simulator draws from for this purpose. It is no secret from the coordinator. */
export async function rehearsalStream(seed: string, purpose: string): Promise<Stream> {
  const material = await crypto.subtle.importKey("raw", utf8(seed), "HKDF", false, ["deriveBits"]);
  const how = { name: "HKDF", hash: "SHA-256", salt: new Uint8Array(), info: utf8(`hushfed/${purpose}`) };
  return new Stream(new Uint8Array(await crypto.subtle.deriveBits(how, material, 256)));
}

/** The number that stands for a client's id in each draw that is its own. */
export async function tagOf(client: string): Promise<bigint> {
  const whole = /^(0|-?[1-9][0-9]{0,18})$/.test(client) ? BigInt(client) : null;
  if (whole !== null && BigInt.asIntN(64, whole) === whole) return whole;
  return viewOf(await sha256(utf8(client))).getBigInt64(0);
}

/** A word for each tag, which depends on the key and that tag alone. */
export async function wordsOf(key: Bytes, tags: bigint[]): Promise<bigint[]> {
  const imported = await aesKey(key);
  const blocks = tags.map((tag) => keystream(imported, bytesOf(BigInt64Array.of(tag, 0n)), 8));
  return (await Promise.all(blocks)).map((block) => new BigUint64Array(block)[0]);
}
