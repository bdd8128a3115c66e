import { BaseClient } from "../client.ts";
import type { Options } from "../types.ts";
import { folderStore } from "./store.ts";
import { workOnThread } from "./thread.ts";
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
      startWork: workOnThread,
    });
  }
}
