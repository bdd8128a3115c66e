import { parentPort } from "node:worker_threads";
import { replyTo } from "../tasks/thread.ts";
import { WorkOnFiles } from "./npz.ts";

const work = new WorkOnFiles();
parentPort?.on("message", async (call) => parentPort?.postMessage(await replyTo(work, call)));
