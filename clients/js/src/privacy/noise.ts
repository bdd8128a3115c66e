import type { Stream } from "../randomness.ts";

const GRID_BITS = 16;
const CHUNK = 16384;
const COARSE_BELOW = 2 ** 40; // A word this small has few bits of its own left.

/**
 * The values plus N(0, deviation²), rounded to a public grid. The grid wipes the low bits, whose
 * pattern could tell what the noise was added to.
 */
export async function withNoise(
  values: Float64Array,
  deviation: number,
  stream: Stream,
): Promise<Float64Array> {
  const step = 2 ** (Math.floor(Math.log2(deviation)) - GRID_BITS);
  const noise = await standardNormal(values.length, stream);
  // Adding zero turns -0 into 0, whose sign would show what was rounded.
  return values.map((value, index) => Math.round((noise[index] * deviation + value) / step) * step + 0);
}

/** Box–Muller. With up to 127 bits behind the radius, values reach 13 deviations. */
async function standardNormal(count: number, stream: Stream): Promise<Float64Array> {
  const values = new Float64Array(count + (count % 2));
  for (let start = 0; start < values.length; start += CHUNK) {
    const pairs = Math.min(CHUNK, values.length - start) / 2;
    const words = Float64Array.from(new BigInt64Array(await stream.take(16 * pairs)), Number);
    for (let pair = 0; pair < pairs; pair++) {
      let size = Math.abs(words[pair] + 0.5);
      if (size < COARSE_BELOW) size = Math.floor(size) + (await stream.uniform(1))[0];
      const radius = Math.sqrt(-2 * Math.log(size * 2 ** -63));
      const angle = words[pairs + pair] * Math.PI * 2 ** -63;
      values[start + pair] = radius * Math.cos(angle);
      values[start + pairs + pair] = radius * Math.sin(angle);
    }
  }
  return values;
}
