// Secure aggregation with a helper: the vector less a mask, and the mask's seed sealed to the helper.
import { Aes128Gcm, CipherSuite, DhkemX25519HkdfSha256, HkdfSha256 } from "@hpke/core";
import { type Bytes, bytesOf, concat, digest, fromBase64, hex, sha256, utf8, viewOf } from "../bytes.ts";
import { cheat, unsupported } from "../errors.ts";
import { range, squaredNorm } from "../numbers.ts";
import type { StageName } from "../protocol/schema.ts";
import type { Terms } from "../protocol/terms.ts";
import type { Place } from "../protocol/wire.ts";
import { freshKey, Stream } from "../randomness.ts";
import type { Bounded, Mask } from "./upload.ts";

const MOST_BOUND = 2 ** 26; // Squared norms up to here are exact.

interface HelperStage {
  index: number;
  rounds: number;
  batch: number;
  bound: number;
  bits: number;
  scalars: number;
  /** The multiplier, then θ, then ω. */
  noise: number[];
  isSeeded: boolean;
}

export interface HelperTerms {
  hash: Bytes;
  stages: Partial<Record<StageName, HelperStage>>;
}

interface Encoding {
  scale: number;
  /** Rounding is repeated until the words are no longer than this. */
  mostSquared: number;
  scalarScales: number[];
}

/** The helper opens a seed only under these bytes, so they must give the noise that the terms claim. */
export async function checkedHelperTerms(terms: Terms): Promise<HelperTerms | null> {
  const addsNoise = terms.privacy?.trust === "distributed";
  if (!terms.helper) return addsNoise ? cheat("claims distributed trust, and has no helper") : null;
  const bytes = fromBase64(terms.helper.terms);
  const all = stagesIn(bytes);
  if (hex(bytes.subarray(0, 32)) !== (await digest(utf8(terms.run.id))))
    cheat("shows another run's helper terms");
  const stages = { train: all[0], scale: all[1], evaluate: all[all.length - 1] };
  for (const { name, rounds, cohort, noise } of terms.stages) {
    const own = stages[name];
    const claimed = addsNoise && noise ? [noise.multiplier, ...noise.decays, ...noise.scales] : [0];
    const isAsClaimed =
      own?.rounds === rounds &&
      own.batch === cohort &&
      own.noise.join() === claimed.join() &&
      (addsNoise
        ? own.bound > 0 && own.bound <= MOST_BOUND && own.bits === 32 && !own.scalars
        : !own.bound) &&
      !(own.isSeeded && !terms.run.rehearsal);
    if (!isAsClaimed) cheat(`gives the helper other terms for "${name}" than it shows this client`);
    if (own.bits !== 32 && own.bits !== 64) unsupported(`secure_aggregation.bits = ${own.bits}`);
  }
  if (new Set(terms.stages.map(({ name }) => stages[name])).size < terms.stages.length) {
    cheat("gives the helper fewer stages than it shows this client");
  }
  return { hash: await sha256(bytes), stages };
}

function stagesIn(bytes: Bytes): HelperStage[] {
  const view = viewOf(bytes);
  let at = 33;
  const stages = range(bytes[32] ?? 0).map((index) => {
    const [bits, scalars, buffers, keySize] = bytes.subarray(at + 12, at + 16);
    const start = at;
    at += 16 + 8 * (1 + 2 * buffers) + keySize;
    if (!(at <= bytes.length)) cheat("sends helper terms that are cut short");
    const [rounds, batch, bound] = range(3).map((word) => view.getUint32(start + 4 * word, true));
    const noise = range(1 + 2 * buffers).map((real) => view.getFloat64(start + 16 + 8 * real, true));
    return { index, rounds, batch, bound, bits, scalars, noise, isSeeded: keySize > 0 };
  });
  return at === bytes.length ? stages : cheat("sends helper terms of the wrong length");
}

/** Settles all that the coordinator chose, so that nothing is refused once the rows are read. */
export async function maskFor(helper: HelperTerms, key: string, place: Place, query: Bytes): Promise<Mask> {
  const stage = helper.stages[place.stage] ?? cheat("asks for a stage that the helper does not know");
  const encoding = stage.bound ? withinBound(stage, place) : asAnnounced(stage, place);
  const numbers = bytesOf(Uint32Array.of(stage.index, place.round, place.query.length));
  const asked = concat([fromBase64(place.key), bytesOf(Float64Array.of(place.clip ?? 0)), query]);
  const info = concat([utf8("hushfed/helper/1"), helper.hash, numbers, await sha256(asked)]);
  const suite = new CipherSuite({
    kem: new DhkemX25519HkdfSha256(),
    kdf: new HkdfSha256(),
    aead: new Aes128Gcm(),
  });
  const recipientPublicKey = await suite.kem.deserializePublicKey(fromBase64(key));
  return async (own) => {
    const seed = freshKey();
    const { enc, ct } = await suite.seal({ recipientPublicKey, info }, seed);
    const [words, scalars] = await encoded(own, encoding, stage, place.clip);
    const stream = new Stream(seed);
    const masked = [await lessMask(words, stage.bits, stream), await lessMask(scalars, 64, stream)];
    return concat([new Uint8Array(enc), new Uint8Array(ct), ...masked]);
  };
}

/** A rounded vector is this short with a fair chance (Kairouz, Liu and Steinke 2021). */
const likelySquared = (steps: number, length: number) =>
  steps ** 2 + length / 4 + steps + Math.sqrt(length) / 2;

/** The helper's noise is a multiple of `bound`, so no vector of words may be longer. */
function withinBound({ bound }: HelperStage, { query: { length }, clip }: Place): Encoding {
  const steps = Math.floor(Math.sqrt(bound ** 2 - length / 4 - Math.sqrt(length) / 2)) - 1;
  if (!(clip && steps >= Math.max(Math.sqrt(length), 16))) cheat("plans words that are too narrow");
  return { scale: steps / clip, mostSquared: likelySquared(steps, length), scalarScales: [] };
}

function asAnnounced({ scalars, batch }: HelperStage, { words, clip, query }: Place): Encoding {
  if (words?.bounds.length !== scalars || ![0, 4].includes(scalars))
    cheat("does not say how to encode the answer");
  const steps = words.conditional && clip ? words.scale * clip : Infinity;
  if (words.conditional && !(steps <= MOST_BOUND + 1)) cheat("plans words that are too fine");
  const room = roomFor(batch) / (words.conditional ? 2 : 1);
  return {
    scale: words.scale,
    mostSquared: likelySquared(steps, query.length),
    scalarScales: words.bounds.map((bound) => 2 ** Math.floor(Math.log2(room / bound))),
  };
}

const roomFor = (batch: number) => 2 ** (63 - batch.toString(2).length);

async function encoded(own: Bounded, encoding: Encoding, stage: HelperStage, clip: number | null) {
  const { values, weight, counted, clipped } = own;
  const share = clip ? Math.min(squaredNorm(values) / clip ** 2, 1) : 0;
  const counts = [weight, Number(counted), Number(clipped), weight * share];
  const scalars = Float64Array.from(encoding.scalarScales, (scale, index) =>
    Math.trunc(counts[index] * scale),
  );
  const scaled = values.map((value) => value * weight * encoding.scale);
  const room = roomFor(stage.batch);
  if (!scaled.every((value) => Math.abs(value) <= room)) return [scaled.fill(0), scalars.fill(0)];
  // A try fails with a chance below 0.61, so zeros are as good as never sent for this reason.
  for (let attempt = 0; attempt < 200; attempt++) {
    const chances = new Uint32Array(await new Stream().take(4 * scaled.length));
    const words = scaled.map(
      (value, i) => Math.floor(value) + Number(chances[i] < (value - Math.floor(value)) * 2 ** 32),
    );
    if (squaredNorm(words) <= encoding.mostSquared) return [words, scalars];
  }
  return [scaled.fill(0), scalars];
}

async function lessMask(words: Float64Array, bits: number, stream: Stream): Promise<Bytes> {
  const mask = await stream.take((words.length * bits) / 8);
  if (bits === 32) return bytesOf(new Uint32Array(mask).map((word, index) => words[index] - word));
  return bytesOf(new BigUint64Array(mask).map((word, index) => BigInt(words[index]) - word));
}
