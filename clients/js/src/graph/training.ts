// Local training, with the Python client's order of batches, learning rate and optimisers.
import { scrambled } from "./dropout.ts";

const [BETA1, BETA2, ADAM_EPSILON] = [0.9, 0.999, 1e-8];

/** As the terms give it. */
export interface Training {
  rounds: number;
  local_epochs: number;
  batch_size: number | "full";
  optimizer: string;
  lr: number;
  schedule: string;
  warmup_rounds: number;
  weight_decay: number;
  momentum: number;
  proximal: number;
}

export interface Round {
  training: Training;
  round: number;
  /** The client's own for this round. */
  seed: bigint;
}

/** Of the mean loss over the rows with these numbers. `seed` is for the step's dropout. */
export type Gradient = (
  params: Float32Array,
  batch: Uint32Array,
  seed: bigint,
) => Float32Array | Promise<Float32Array>;

/** The change that training on `count` rows makes to `params`. It is not clipped. */
export async function trainLocally(
  params: Float32Array,
  count: number,
  { training, round, seed }: Round,
  gradient: Gradient,
): Promise<Float32Array> {
  const weights = params.slice();
  const descend = optimizer(training, learningRate(training, round), weights);
  const width = batchWidth(training, count);
  let stepSeed = seed;
  for (let epoch = 0; epoch < training.local_epochs; epoch++) {
    const order = Uint32Array.from({ length: count }, (_, row) => row);
    if (count > width) shuffle(order, seed, epoch);
    for (let start = 0; start < count; start += width) {
      descend(await gradient(weights, order.subarray(start, start + width), BigInt.asUintN(63, stepSeed++)));
    }
  }
  return weights.map((weight, at) => weight - params[at]);
}

export function batchWidth(training: Training, count: number): number {
  return training.batch_size === "full" ? count : Math.min(training.batch_size, count);
}

function shuffle(rows: Uint32Array, seed: bigint, epoch: number): void {
  const first = (BigInt(epoch) << 32n) + 1n;
  const keys = Array.from(rows, (row) => scrambled(seed + (first + BigInt(row)) * 0x9e3779b97f4a7c15n));
  rows.sort((a, b) => (keys[a] < keys[b] ? -1 : 1));
}

function learningRate({ lr, rounds, warmup_rounds: warmup, schedule }: Training, round: number): number {
  const number = Math.min(round, rounds);
  if (number <= warmup) return (lr * number) / (warmup + 1);
  const progress = (number - 1 - warmup) / (rounds - warmup);
  if (schedule === "cosine") return (lr * (1 + Math.cos(Math.PI * progress))) / 2;
  return schedule === "linear" ? lr * (1 - progress) : lr;
}

/** It moves `weights` by each gradient as torch.optim does, with FedProx's pull to where they began. */
function optimizer(training: Training, lr: number, weights: Float32Array): (gradient: Float32Array) => void {
  const { momentum, proximal, weight_decay: decay } = training;
  const decoupled = training.optimizer === "adamw";
  const adam = decoupled || training.optimizer === "adam";
  const anchor = weights.slice();
  const [first, second] = [0, 1].map(() => new Float32Array(weights.length));
  let steps = 0;
  return (gradient) => {
    steps += 1;
    const [unbias1, unbias2] = [1 - BETA1 ** steps, 1 - BETA2 ** steps];
    for (let at = 0; at < weights.length; at++) {
      let slope = gradient[at] + proximal * (weights[at] - anchor[at]);
      if (decoupled) weights[at] *= 1 - lr * decay;
      else slope += decay * weights[at];
      if (adam) {
        first[at] += (1 - BETA1) * (slope - first[at]);
        second[at] += (1 - BETA2) * (slope * slope - second[at]);
        slope = first[at] / unbias1 / (Math.sqrt(second[at] / unbias2) + ADAM_EPSILON);
      } else {
        slope += momentum * first[at];
        first[at] = slope;
      }
      weights[at] -= lr * slope;
    }
  };
}
