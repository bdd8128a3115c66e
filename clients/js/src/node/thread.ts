import { Worker } from "node:worker_threads";
import { onThread } from "../tasks/thread.ts";
import type { Working } from "../tasks/work.ts";

export const workOnThread = (): Working =>
  onThread((hear, broke) => {
    const worker = new Worker(new URL("./worker.js", import.meta.url), { execArgv: [] });
    worker.on("message", hear).on("error", ({ message }) => broke(message));
    return {
      post: (call) => worker.postMessage(call),
      setBusy: (busy) => (busy ? worker.ref() : worker.unref()),
      stop: () => worker.terminate(),
    };
  });
