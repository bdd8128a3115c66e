// A linear model, which needs no runtime. Its parameters are outputs × inputs weights, and then the biases.
import { inputWidth, targetWidth } from "../data/examples.ts";
import type { Network } from "../graph/index.ts";
import { trainLocally } from "../graph/training.ts";
import { range, softmax } from "../numbers.ts";
import { IN_THE_GRAPH, type Terms } from "../protocol/terms.ts";

export type Learner = Pick<Network, "train" | "evaluate" | "predict" | "secondsFor" | "close">;

/** The gradient of one row's loss by its outputs. */
const SLOPES: Record<string, (outputs: number[], targets: Float32Array) => number[]> = {
  cross_entropy: (logits, [label]) => softmax(logits).map((chance, k) => chance - Number(k === label)),
  mse: (outputs, targets) => outputs.map((output, k) => (2 * (output - targets[k])) / outputs.length),
  mae: (outputs, targets) => outputs.map((output, k) => Math.sign(output - targets[k]) / outputs.length),
};

/** Null for any other model. */
export function linearLearner({ model, data, requires }: Terms): Learner | null {
  const [inputs, targets] = [inputWidth(data), targetWidth(data)];
  const outputs = data.classes?.length ?? targets;
  const isPlain =
    model.kind === "linear" &&
    Object.hasOwn(SLOPES, model.loss ?? "") &&
    model.tensors.map(({ shape }) => shape.join("×")).join() === `${outputs}×${inputs},${outputs}` &&
    !requires.some((name) => IN_THE_GRAPH.includes(name));
  if (!isPlain) return null;

  const forward = (params: Float32Array, x: Float32Array, row: number) =>
    range(outputs).map((k) => {
      let total = params[outputs * inputs + k];
      for (let i = 0; i < inputs; i++) total += params[k * inputs + i] * x[row * inputs + i];
      return total;
    });
  const predict = async (params: Float32Array, x: Float32Array) => {
    const found = Float32Array.from(range(x.length / inputs).flatMap((row) => forward(params, x, row)));
    return { outputs: found, predictions: found };
  };
  return {
    predict,
    evaluate: predict,
    secondsFor: () => 0,
    close: async () => {},
    train: (start, { x, y, count }, round) =>
      trainLocally(start, count, round, (params, batch) => {
        const total = new Float64Array(params.length);
        for (const row of batch) {
          const slopes = SLOPES[model.loss ?? ""](forward(params, x, row), y.subarray(row * targets));
          for (const [k, slope] of slopes.entries()) {
            for (let i = 0; i < inputs; i++) total[k * inputs + i] += slope * x[row * inputs + i];
            total[outputs * inputs + k] += slope;
          }
        }
        return Float32Array.from(total, (value) => value / batch.length);
      }),
  };
}
