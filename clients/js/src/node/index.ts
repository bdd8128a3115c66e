import { Worker } from "node:worker_threads";
import { BaseClient } from "../client.ts";
import { onThread } from "../tasks/thread.ts";
import type { Options } from "../types.ts";
import { folderStore } from "./store.ts";
import { httpsTransport } from "./transport.ts";

export * from "../exports.ts";

export interface ClientOptions extends Options {
  /** The folder for its secrets and its ledger. */
  state: string;
}

export class Client extends BaseClient {
  constructor(options: ClientOptions) {
    super(options, {
      store: folderStore(options.state),
      transport: httpsTransport(options.invitation),
      startWork: () =>
        onThread((hear, broke) => {
          const worker = new Worker(new URL("./worker.js", import.meta.url), { execArgv: [] });
          worker.on("message", hear).on("error", ({ message }) => broke(message));
          return {
            post: (call) => worker.postMessage(call),
            setBusy: (busy) => (busy ? worker.ref() : worker.unref()),
            stop: () => worker.terminate(),
          };
        }),
    });
  }
}
