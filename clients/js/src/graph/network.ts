// A coordinator's model, run so that no failure on the rows shows in anything but its result.
import { drawMask } from "./dropout.ts";
import { judgeForward, judgeStep, type PinnedFile, type Sizes } from "./judge.ts";
import { GRAPH_LIMITS, type GraphLimits, GraphRefused } from "./limits.ts";
import { type Input, Runtime, TooSlow } from "./runtime.ts";
import { batchWidth, type Round, type Training, trainLocally } from "./training.ts";

const [STEP, FORWARD] = [0, 1];
const TRIALS = 3;
const OPTIMIZER_MS_A_PARAMETER = 2e-5;

export interface NetworkOptions extends Sizes {
  step: PinnedFile;
  forward: PinnedFile;
  limits?: Partial<GraphLimits>;
  /** By default `graph-worker.js`, beside this code. */
  workerUrl?: URL | string;
}

/** Encoded, one row after another. */
export interface Rows {
  x: Float32Array;
  y: Float32Array;
  count: number;
}

export interface Predicted {
  /** The model's own. */
  outputs: Float32Array;
  /** A logit for each class, or the amounts on the scale of the model's targets. */
  predictions: Float32Array;
}

type Step = Awaited<ReturnType<typeof judgeStep>>;
type Forward = Awaited<ReturnType<typeof judgeForward>>;
type Run = (graph: number, inputs: Input[]) => Promise<Float32Array[]>;

export class Network {
  #runtime?: Runtime;
  #batchMs = [0, 0]; // Of each graph, in the trial.
  #queue: Promise<unknown> = Promise.resolve();

  private constructor(
    private readonly sizes: Sizes,
    private readonly step: Step,
    private readonly forward: Forward,
    private readonly limits: GraphLimits,
    private readonly workerUrl: URL | string,
  ) {}

  /** Judges both graphs, and only then loads the runtime to try them on made-up rows. */
  static async open(options: NetworkOptions): Promise<Network> {
    const limits = { ...GRAPH_LIMITS, ...options.limits };
    const step = await judgeStep(options.step, options, limits);
    const forward = await judgeForward(options.forward, options, limits);
    const workerUrl = options.workerUrl ?? new URL("./graph-worker.js", import.meta.url);
    const network = new Network(options, step, forward, limits, workerUrl);
    await network.#ready();
    return network;
  }

  /** What the trial predicts for training on so many rows, or without `training` for evaluating them. */
  secondsFor(count: number, training?: Training): number {
    if (!training) return (Math.ceil(count / this.forward.rows) * this.#batchMs[FORWARD]) / 1000;
    const width = batchWidth(training, count);
    const batches = training.local_epochs * Math.ceil(count / width) * Math.ceil(width / this.step.rows);
    return (batches * (this.#batchMs[STEP] + OPTIMIZER_MS_A_PARAMETER * this.sizes.parameters)) / 1000;
  }

  /** The change to `params`, not yet clipped. A failure, a timeout or a NaN gives zeros. */
  async train(params: Float32Array, rows: Rows, options: Round): Promise<Float32Array> {
    const { inputWidth, targetWidth } = this.sizes;
    if (rows.x.length !== rows.count * inputWidth || rows.y.length !== rows.count * targetWidth) {
      throw new RangeError(`A row must have ${inputWidth} inputs and ${targetWidth} targets.`);
    }
    const change = await this.#guarded(async (run) =>
      finite(
        await trainLocally(params, rows.count, options, (weights, batch, seed) =>
          this.#gradient(run, weights, rows, batch, seed),
        ),
      ),
    );
    return change ?? new Float32Array(params.length);
  }

  /** For an answer to the coordinator. A failure, a timeout or a NaN gives null. */
  evaluate(params: Float32Array, x: Float32Array): Promise<Predicted | null> {
    return this.#guarded(async (run) => {
      const found = await this.#predicted(run, params, x);
      return { outputs: finite(found.outputs), predictions: finite(found.predictions) };
    });
  }

  /** For the app's own use. It throws where the model fails. */
  predict(params: Float32Array, x: Float32Array): Promise<Predicted> {
    return this.#inTurn(async () =>
      this.#predicted(until(await this.#ready(), 1000 * this.limits.roundSeconds), params, x),
    );
  }

  /** Frees the runtime's memory. A later call starts it again. */
  async close(): Promise<void> {
    await this.#inTurn(async () => this.#runtime?.stop());
  }

  #inTurn<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#queue.then(work);
    this.#queue = result.catch(() => {});
    return result;
  }

  #guarded<T>(work: (run: Run) => Promise<T>): Promise<T | null> {
    return this.#inTurn(async () =>
      work(until(await this.#ready(), 1000 * this.limits.roundSeconds)).catch(() => null),
    );
  }

  /** A runtime in which both graphs have passed their trial. */
  async #ready(): Promise<Runtime> {
    if (this.#runtime && !this.#runtime.isStopped) return this.#runtime;
    const runtime = await Runtime.start(this.workerUrl);
    try {
      const load = [this.step.content, this.forward.content];
      await runtime.order({ load }, performance.now() + 1000 * this.limits.loadingSeconds);
      await this.#trial(runtime);
    } catch (error) {
      runtime.stop();
      if (error instanceof TooSlow) throw new GraphRefused("is too slow on this device");
      throw new GraphRefused(`could not be run on made-up rows (${(error as Error).message})`);
    }
    this.#runtime = runtime;
    return runtime;
  }

  async #trial(runtime: Runtime): Promise<void> {
    const madeUp = (length: number) => Float32Array.from({ length }, (_, at) => (at * 0.618) % 1);
    const { parameters, inputWidth, targetWidth } = this.sizes;
    const params = madeUp(parameters).map((value) => (value - 0.5) / 10);
    const count = this.step.rows;
    const rows = { x: madeUp(count * inputWidth), y: madeUp(count * targetWidth), count };
    const [batch, x] = [Uint32Array.from({ length: count }, (_, row) => row), madeUp(inputWidth)];
    const passes = [
      (run: Run) => this.#gradient(run, params, rows, batch, 0n),
      (run: Run) => this.#predicted(run, params, x),
    ];
    for (const [graph, pass] of passes.entries()) {
      const times = [];
      while (times.length < TRIALS) {
        const start = performance.now();
        await pass(until(runtime, 1000 * this.limits.stepSeconds));
        times.push(performance.now() - start);
      }
      this.#batchMs[graph] = times.sort((a, b) => a - b)[TRIALS >> 1];
    }
  }

  /** A batch that is larger than the graph's is taken in parts. */
  async #gradient(run: Run, params: Float32Array, rows: Rows, batch: Uint32Array, seed: bigint) {
    const { rows: size, sites } = this.step;
    const masks = sites.map((site, number) => ({ data: drawMask(seed, number, site), shape: site.shape }));
    const total = new Float32Array(params.length);
    for (let start = 0; start < batch.length; start += size) {
      const part = batch.subarray(start, start + size);
      const [gradient] = await run(STEP, [
        { data: params, shape: [params.length] },
        padded(rows.x, this.sizes.inputWidth, part, size),
        padded(rows.y, this.sizes.targetWidth, part, size),
        { data: new Float32Array(size).fill(1, 0, part.length), shape: [size] },
        ...masks,
      ]);
      const share = part.length / batch.length;
      for (let at = 0; at < total.length; at++) total[at] += share * gradient[at];
    }
    return total;
  }

  async #predicted(run: Run, params: Float32Array, x: Float32Array): Promise<Predicted> {
    const { rows: size, widths } = this.forward;
    const count = x.length / this.sizes.inputWidth;
    if (!Number.isInteger(count)) throw new RangeError(`A row must have ${this.sizes.inputWidth} inputs.`);
    const outputs = new Float32Array(count * widths.outputs);
    const predictions = new Float32Array(count * widths.predictions);
    for (let start = 0; start < count; start += size) {
      const part = Uint32Array.from({ length: Math.min(size, count - start) }, (_, row) => start + row);
      const found = await run(FORWARD, [
        { data: params, shape: [params.length] },
        padded(x, this.sizes.inputWidth, part, size),
      ]);
      outputs.set(found[0].subarray(0, part.length * widths.outputs), start * widths.outputs);
      predictions.set(found[1].subarray(0, part.length * widths.predictions), start * widths.predictions);
    }
    return { outputs, predictions };
  }
}

function until(runtime: Runtime, milliseconds: number): Run {
  const deadline = performance.now() + milliseconds;
  return (graph, inputs) => runtime.order({ graph, inputs }, deadline);
}

/** Padding repeats the batch's first row. */
function padded(values: Float32Array, width: number, batch: Uint32Array, size: number): Input {
  const data = new Float32Array(size * width);
  for (let line = 0; line < size; line++) {
    const start = (batch[line] ?? batch[0]) * width;
    data.set(values.subarray(start, start + width), line * width);
  }
  return { data, shape: [size, width] };
}

function finite(values: Float32Array): Float32Array {
  if (!values.every(Number.isFinite)) throw new RangeError("A value is not finite.");
  return values;
}
