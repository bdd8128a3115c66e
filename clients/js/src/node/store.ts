import { randomUUID } from "node:crypto";
import { existsSync, readFileSync } from "node:fs";
import * as fs from "node:fs/promises";
import { uptime } from "node:os";
import { join } from "node:path";
import type { Store } from "../state/store.ts";
import { sleep } from "../waiting.ts";

const BOOT_ID = "/proc/sys/kernel/random/boot_id";
const BOOT = existsSync(BOOT_ID) ? readFileSync(BOOT_ID, "utf8").trim() : "";

const codeOf = (error: unknown) => (error as NodeJS.ErrnoException).code;

export function folderStore(folder: string): Store {
  const make = () => fs.mkdir(folder, { recursive: true, mode: 0o700 });
  return {
    async get(name) {
      try {
        return new Uint8Array(await fs.readFile(join(folder, name)));
      } catch (error) {
        if (codeOf(error) !== "ENOENT") throw error;
      }
    },
    async put(name, content) {
      const draft = join(folder, `${name}.${randomUUID()}.partial`);
      await make();
      await fs.writeFile(draft, content, { mode: 0o600 });
      await sync(draft);
      await fs.rename(draft, join(folder, name));
      await sync(folder);
    },
    delete: (name) => fs.rm(join(folder, name), { force: true }),
    async locked(job, signal) {
      await make();
      const own = await lock(folder, signal);
      try {
        return await job();
      } finally {
        await fs.rm(own, { force: true });
      }
    },
  };
}

async function sync(path: string): Promise<void> {
  const file = await fs.open(path);
  await file.sync().finally(() => file.close());
}

/** Node has no flock. Each contender leaves its mark, and goes ahead only if it then finds no other. */
async function lock(folder: string, signal?: AbortSignal): Promise<string> {
  const name = `lock.${process.pid}.${BOOT}.${Math.floor(uptime())}.${randomUUID()}`;
  for (;;) {
    signal?.throwIfAborted();
    await fs.writeFile(join(folder, name), "");
    const others = (await fs.readdir(folder)).filter((other) => other.startsWith("lock.") && other !== name);
    if (!(await Promise.all(others.map((other) => isHeld(folder, other)))).includes(true))
      return join(folder, name);
    await fs.rm(join(folder, name));
    await sleep(0.02 + Math.random() / 10, signal);
  }
}

/** Removes a mark that a dead process left. Its id may be in use again, by this process or after a boot. */
async function isHeld(folder: string, name: string): Promise<boolean> {
  const [, id, boot, since] = name.split(".");
  const age = uptime() - Number(since);
  const mayBeAlive = boot === BOOT && age >= 0 && (Number(id) !== process.pid || age <= process.uptime() + 2);
  try {
    if (mayBeAlive) return process.kill(Number(id), 0);
  } catch (error) {
    if (codeOf(error) !== "ESRCH") return true;
  }
  await fs.rm(join(folder, name), { force: true });
  return false;
}
