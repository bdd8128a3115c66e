// `Work` on another thread, and its stand-in on this one.
import { CheatError, HushfedError, InputError, messageOf } from "../errors.ts";
import type { Working } from "./work.ts";

export interface Call {
  method: keyof Working;
  arguments: unknown[];
}
export type Reply = { result: unknown } | { name: string; message: string };

export interface Thread {
  post(call: Call): void;
  /** Whether the thread may keep the process alive. */
  setBusy(busy: boolean): void;
  stop(): void;
}

export async function replyTo(work: Working, call: Call): Promise<Reply> {
  try {
    return { result: await Reflect.apply(work[call.method], work, call.arguments) };
  } catch (error) {
    return { name: error instanceof Error ? error.name : "", message: messageOf(error) };
  }
}

/** It takes one call at a time. `start` gets what to do with a reply, and with the thread's end. */
export function onThread(
  start: (hear: (reply: Reply) => void, broke: (message: string) => void) => Thread,
): Working {
  let hear: (reply: Reply) => void = () => {};
  let ending: Reply | undefined;
  const end = (message: string) => {
    ending = { name: "", message };
    hear(ending);
  };
  const thread = start((reply) => hear(reply), end);
  const call =
    <Result>(method: keyof Working) =>
    async (...given: unknown[]): Promise<Result> => {
      const reply = await new Promise<Reply>((resolve) => {
        if (ending) return resolve(ending);
        hear = resolve;
        thread.post({ method, arguments: given });
        thread.setBusy(true);
      });
      thread.setBusy(false);
      if ("result" in reply) return reply.result as Result;
      throw new ({ CheatError, InputError }[reply.name] ?? HushfedError)(reply.message);
    };
  const close = async () => {
    thread.stop();
    end("The client was closed.");
  };
  return {
    open: call("open"),
    prepare: call("prepare"),
    answer: call("answer"),
    predict: call("predict"),
    close,
  };
}
