import { parentPort } from "node:worker_threads";
import { replyTo } from "../tasks/thread.ts";
import { Work } from "../tasks/work.ts";

const work = new Work();
parentPort?.on("message", async (call) => parentPort?.postMessage(await replyTo(work, call)));
