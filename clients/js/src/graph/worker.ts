// The one place where ONNX Runtime runs. It is the WebAssembly build, which sends no telemetry, and
// it finds its .wasm file beside its own code.
import { env, InferenceSession, Tensor } from "onnxruntime-web";
import type { Order, Reply } from "./runtime.ts";

env.wasm.numThreads = 1;
env.logLevel = "fatal"; // An error's message may quote a row's value.
const sessions: InferenceSession[] = [];

async function obey(order: Order): Promise<Reply> {
  try {
    if ("load" in order) {
      // The graph runs as it was judged, and is not rewritten.
      const options = { executionProviders: ["wasm"], graphOptimizationLevel: "disabled" } as const;
      for (const content of order.load) {
        sessions.push(await InferenceSession.create(content, { ...options, logSeverityLevel: 4 }));
      }
      return { outputs: [] };
    }
    const session = sessions[order.graph];
    const feeds = order.inputs.map(({ data, shape }, at) => [
      session.inputNames[at],
      new Tensor(data, shape),
    ]);
    const found = await session.run(Object.fromEntries(feeds), { logSeverityLevel: 4 });
    return { outputs: session.outputNames.map((name) => found[name].data as Float32Array) };
  } catch (error) {
    return { failure: "load" in order ? String(error).slice(0, 300) : "The model failed on these rows." };
  }
}

if ("postMessage" in globalThis) {
  self.onmessage = async ({ data }) => postMessage(await obey(data));
} else {
  const { parentPort } = await import("node:worker_threads");
  parentPort?.on("message", async (order) => parentPort.postMessage(await obey(order)));
}
