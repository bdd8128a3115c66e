import type { Bytes } from "../bytes.ts";

/** Where a client keeps its state. A write is whole and on the disk by the time that it resolves. */
export interface Store {
  get(name: string): Promise<Bytes | undefined>;
  put(name: string, content: Bytes): Promise<void>;
  delete(name: string): Promise<void>;
  /** Runs `job` while no other tab or process runs one on this store. */
  locked<Result>(job: () => Promise<Result>, signal?: AbortSignal): Promise<Result>;
}

export const LEDGER = "ledger.json";
export const KEPT_ANSWER = "answer.frame";
export const WITHDRAWN = "withdrawn";
/** Holds the time since which the coordinator has not answered. */
export const SILENT = "silent";
export const RECEIPT = "receipt.json";
export const MODEL = "model.safetensors";
export const STATISTICS = "statistics.json";
