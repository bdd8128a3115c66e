import { BaseClient } from "../client.ts";
import { onThread } from "../tasks/thread.ts";
import type { Options } from "../types.ts";
import { indexedStore } from "./store.ts";
import { fetchTransport } from "./transport.ts";

export * from "../exports.ts";

export interface ClientOptions extends Options {
  /** The name of its IndexedDB database. The default is `hushfed/` and the client's id. */
  state?: string;
}

export class Client extends BaseClient {
  constructor(options: ClientOptions) {
    super(options, {
      store: indexedStore(options.state ?? `hushfed/${options.invitation.client}`),
      transport: fetchTransport(options.invitation),
      startWork: () =>
        onThread((hear, broke) => {
          const worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
          worker.onmessage = ({ data }) => hear(data);
          worker.onerror = ({ message }) => broke(message ?? "The client's worker.js could not be loaded.");
          return {
            post: (call) => worker.postMessage(call),
            setBusy: () => {},
            stop: () => worker.terminate(),
          };
        }),
    });
  }
}
