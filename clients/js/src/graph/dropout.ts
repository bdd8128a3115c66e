// Dropout's masks, as `learning/dropout.py` draws them: a hash of the seed and a value's coordinates.

/** One mask of a training step. A value is `scale` where its hash is below `threshold`, and else 0. */
export interface Site {
  shape: number[];
  threshold: number;
  scale: number;
}

/** The two multiplications of SplitMix64's finaliser, without its last shift. */
export function scrambled(word: bigint): bigint {
  let mixed = BigInt.asUintN(64, word);
  mixed = BigInt.asUintN(64, (mixed ^ (mixed >> 30n)) * 0xbf58476d1ce4e5b9n);
  return BigInt.asUintN(64, (mixed ^ (mixed >> 27n)) * 0x94d049bb133111ebn);
}

function finalised(word: bigint): bigint {
  const mixed = scrambled(word);
  return mixed ^ (mixed >> 31n);
}

export function drawMask(seed: bigint, number: number, { shape, threshold, scale }: Site): Float32Array {
  let lines = [finalised(finalised(seed) + BigInt(number))];
  for (const [axis, length] of shape.slice(0, -1).entries()) {
    const stride = finalised(BigInt(axis + 1)) | 1n;
    lines = lines.flatMap((start) => Array.from({ length }, (_, at) => start + BigInt(at) * stride));
  }
  const width = shape.at(-1) ?? 1;
  const mask = new Float32Array(lines.length * width);
  for (const [line, start] of lines.entries()) {
    const word = finalised(start);
    const [low, high] = [Number(word & 0xffffffffn), Number(word >> 32n)];
    for (let at = 0; at < width; at++) {
      let bits = (low + at) | 0;
      bits = Math.imul(bits ^ (bits >>> 16), 0x7feb352d) ^ high;
      bits = Math.imul(bits ^ (bits >>> 15), 0x846ca68b);
      bits = Math.imul(bits ^ (bits >>> 16), 0x7feb352d);
      mask[line * width + at] = bits >>> 0 < threshold ? scale : 0;
    }
  }
  return mask;
}
