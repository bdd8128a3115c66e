// Each stage is one Gaussian release, so a run is μ-GDP (Dong, Roth and Su 2022).
import { range, squaredNorm, sum } from "../numbers.ts";
import type { Stage } from "../protocol/terms.ts";

/** For a client that answers so many of the stage's rounds, as early and as close as it may. */
export function squaredMu({ noise, rounds, separation }: Stage, answers: number): number {
  if (!noise) return Infinity;
  if (!noise.decays.length) return answers * (noise.sensitivity / noise.multiplier) ** 2;
  const moved = range(rounds).map((lag) =>
    lag ? sum(noise.scales.map((scale, buffer) => scale * noise.decays[buffer] ** (lag - 1))) : 1,
  );
  // Running sums at steps of the separation, less those from before the first of the answers.
  for (let round = separation; round < rounds; round++) moved[round] += moved[round - separation];
  const span = answers * separation;
  return squaredNorm(moved.map((total, round) => total - (moved[round - span] ?? 0))) / noise.multiplier ** 2;
}

/** A client trains or is held out, and never both. */
export function squaredMuOfRun(stages: Stage[], answers = (stage: Stage) => stage.participations): number {
  const side = (heldOut: boolean) =>
    sum(stages.filter((s) => (s.name === "evaluate") === heldOut).map((s) => squaredMu(s, answers(s))));
  return Math.max(side(false), side(true));
}

/** The least ε at this δ (Balle and Wang 2018), approached from above. */
export function epsilonOf(squared: number, delta: number): number {
  if (!(squared < Infinity)) return Infinity;
  const mu = Math.sqrt(squared);
  const holds = (epsilon: number) =>
    Math.exp(logNormalCdf(mu / 2 - epsilon / mu)) -
      Math.exp(epsilon + logNormalCdf(-mu / 2 - epsilon / mu)) <=
    delta;
  if (mu === 0 || holds(0)) return 0;
  let [low, high] = [0, squared / 2 + mu * Math.sqrt(-2 * Math.log(delta))];
  for (let step = 0; step < 100; step++) {
    const middle = (low + high) / 2;
    [low, high] = holds(middle) ? [low, middle] : [middle, high];
  }
  return high;
}

/** By its power series near zero, and by Laplace's continued fraction in the tails. */
function logNormalCdf(x: number): number {
  const logDensity = -(x * x + Math.log(2 * Math.PI)) / 2;
  if (Math.abs(x) < 2) {
    let series = 0;
    for (let odd = 99; odd > 0; odd -= 2) series = 1 + (series * x * x) / (odd + 2);
    return Math.log(0.5 + Math.exp(logDensity) * x * series);
  }
  let fraction = Math.abs(x);
  for (let depth = 300; depth > 0; depth--) fraction = Math.abs(x) + depth / fraction;
  const logTail = logDensity - Math.log(fraction);
  return x < 0 ? logTail : Math.log1p(-Math.exp(logTail));
}

/** To three digits, and never below the figure itself. */
export function roundedUp(epsilon: number): string {
  const nearest = Number(epsilon.toPrecision(3));
  const step = 10 ** (Math.floor(Math.log10(epsilon)) - 2);
  return String(nearest >= epsilon ? nearest : Number((nearest + step).toPrecision(3)));
}
