// The runtime in a worker of its own, since nothing else can stop WebAssembly that runs too long.

export interface Input {
  data: Float32Array;
  shape: number[];
}

export type Order = { load: Uint8Array[] } | { graph: number; inputs: Input[] };
export type Reply = { outputs: Float32Array[] } | { failure: string };

interface Thread {
  postMessage(order: Order): void;
  terminate(): unknown;
}

/** It takes one order at a time. */
export class Runtime {
  #thread?: Thread;
  #hear: (reply: Reply) => void = () => {};

  static async start(url: URL | string): Promise<Runtime> {
    const runtime = new Runtime();
    const broke = (error: { message?: string }) => {
      runtime.stop(error.message ?? `${url} could not be loaded.`);
    };
    if ("Worker" in globalThis) {
      const worker = new Worker(url, { type: "module" });
      worker.onmessage = ({ data }) => runtime.#hear(data);
      worker.onerror = broke;
      runtime.#thread = worker;
    } else {
      const threads = await import("node:worker_threads");
      const worker = new threads.Worker(new URL(url));
      worker.on("message", (reply) => runtime.#hear(reply)).on("error", broke);
      worker.unref(); // An order's deadline keeps the process alive while it is needed.
      runtime.#thread = worker;
    }
    return runtime;
  }

  get isStopped(): boolean {
    return !this.#thread;
  }

  /** At the deadline, which is on the clock of `performance.now`, the runtime is stopped for good. */
  async order(order: Order, deadline: number): Promise<Float32Array[]> {
    const thread = this.#thread;
    if (!thread) throw new Error("The model's runtime has been stopped.");
    let stopped = false;
    const stop = () => {
      stopped = true;
      this.stop();
    };
    const timer = setTimeout(stop, deadline - performance.now());
    const reply = await new Promise<Reply>((resolve) => {
      this.#hear = resolve;
      thread.postMessage(order);
    });
    clearTimeout(timer);
    if (stopped || performance.now() > deadline) throw new TooSlow("The model took too long.");
    if ("failure" in reply) throw new Error(reply.failure);
    return reply.outputs;
  }

  stop(failure = "The model's runtime has been stopped."): void {
    this.#thread?.terminate();
    this.#thread = undefined;
    this.#hear({ failure });
  }
}

export class TooSlow extends Error {}
