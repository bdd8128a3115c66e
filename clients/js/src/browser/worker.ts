import { replyTo } from "../tasks/thread.ts";
import { Work } from "../tasks/work.ts";

const work = new Work();
self.onmessage = async ({ data }) => self.postMessage(await replyTo(work, data));
