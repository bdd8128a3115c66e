import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { mkdtempSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { folderStore } from "../src/node/store.ts";
import { squaredNorm, sum } from "../src/numbers.ts";
import { withNoise } from "../src/privacy/noise.ts";
import { Stream } from "../src/randomness.ts";
import { Work, type Working } from "../src/tasks/work.ts";
import type { Progress } from "../src/types.ts";
import { floats, MemoryStore, Scripted } from "./scripted.ts";

async function sentFor(answer: () => number[]) {
  const coordinator = new Scripted();
  coordinator.startWork = () =>
    Object.assign(new Work(), {
      answer: async () => ({ values: Float64Array.from(answer()), rows: 3, problem: null }),
    });
  const { rounds } = await coordinator.quick().visit();
  const [[header, payload]] = coordinator.answers;
  return { header, size: payload.length, rounds, norm: Math.sqrt(squaredNorm(floats(payload))) };
}

test("whatever the model gives, the answer is within the clip, is charged, and looks the same", async () => {
  const filled = (value: number) => () => new Array(12).fill(value);
  const { norm, ...usual } = await sentFor(filled(0.01));
  assert.ok(Math.abs(norm - 0.01 * Math.sqrt(12)) < 1e-8);
  const cases: [() => number[], number][] = [
    [filled(1e30), 0.1],
    [() => [10, 120, 1, 55, 0, 2, 30, 70, 0, 0, 1, 1], 0.1],
    [filled(1e300), 0],
    [filled(Number.NaN), 0],
    [() => [1], 0],
    [() => assert.fail("a chosen row"), 0],
  ];
  for (const [answer, expected] of cases) {
    const { norm, ...seen } = await sentFor(answer);
    assert.deepEqual(seen, usual);
    assert.ok(norm <= expected && norm >= 0.999 * expected);
  }
});

test("rows that cannot be read send zeros, and only the device is told", async () => {
  const coordinator = new Scripted();
  const { problem, rounds } = await coordinator.quick({ data: () => [{ kWh: 1 }] }).visit();
  assert.match(problem ?? "", /sent zeros.*no column/);
  assert.deepEqual([rounds, floats(coordinator.answers[0][1])], [1, new Array(12).fill(0)]);
});

function underLocalTrust(): Scripted {
  const coordinator = new Scripted();
  Object.assign(coordinator.terms.privacy ?? {}, { trust: "local" });
  coordinator.terms.stages[0].noise = { multiplier: 2, sensitivity: 2, decays: [], scales: [] };
  return coordinator;
}

test("an answer leaves at a time that is fixed before a row is read, however the work ends", async (context) => {
  const waits: number[] = [];
  const timer = setTimeout;
  // The clock moves only by the client's own waits, which end once nothing else is left to do.
  context.mock.method(performance, "now", () => sum(waits));
  context.mock.method(globalThis, "setTimeout", (wake: () => void, milliseconds: number) => {
    if (milliseconds >= 60_000) return timer(wake, milliseconds);
    return timer(() => waits.push(milliseconds) && wake());
  });
  const works: [Working["answer"], RegExp][] = [
    [async () => ({ values: new Float64Array(12), rows: 1, problem: null }), /^$/],
    [async () => ({ values: new Float64Array(12), rows: 1e6, problem: null }), /^$/],
    [() => assert.fail("a chosen row"), /chosen row/],
    [() => new Promise(() => {}), /took over 13.0 seconds/],
  ];
  for (const [answer, why] of works) {
    const coordinator = underLocalTrust();
    const close = context.mock.fn(async () => {});
    const work = { open: async () => {}, prepare: async () => 2, answer, close };
    coordinator.startWork = () => Object.assign(new Work(), work);
    waits.length = 0;
    const { problem } = await coordinator.client().visit();
    assert.match(problem ?? "", why);
    assert.deepEqual(
      [Math.round(sum(waits)), close.mock.callCount(), coordinator.answers.length],
      [13250, 1, 1],
    );
  }
});

test("a client that has joined waits through an outage, and takes a silent week as the end", async (context) => {
  const coordinator = new Scripted();
  await coordinator.quick().visit();
  coordinator.isDown = true;
  await assert.rejects(coordinator.quick().run(), { name: "OutageError" });

  let days = 0;
  const [today, timer] = [Date.now(), setTimeout];
  context.mock.method(Date, "now", () => today + 86_400_000 * days);
  context.mock.method(globalThis, "setTimeout", (wake: () => void, ms: number) =>
    timer(wake, ms > 5000 ? ms : 0),
  );
  let glances = 0;
  context.mock.method(performance, "now", () => 100_000 * ++glances);
  const onProgress = ({ step }: Progress) => {
    days += step === "unreachable" ? 4 : 0;
  };
  const { stopped, problem } = await coordinator.quick({ patience: undefined, onProgress }).run();
  assert.deepEqual([stopped, problem, days], ["finished", null, 8]);
});

test("a client that dies at any write has sent nothing uncharged, and never a second answer", async () => {
  let deaths = 0;
  for (let writes = 0; writes < 12; writes++) {
    const [coordinator, store] = [underLocalTrust(), new MemoryStore()];
    coordinator.store = Object.assign(store, { writesLeft: writes });
    deaths += await coordinator
      .quick()
      .visit()
      .then(
        () => 0,
        () => 1,
      );
    assert.ok(coordinator.answers.length <= (await coordinator.quick().status()).rounds);
    store.writesLeft = Infinity;
    await coordinator
      .quick()
      .visit()
      .catch((error) => assert.match(error.message, /may not take/));
    assert.equal(new Set(coordinator.answers.map(([, payload]) => payload.join())).size, 1);
    assert.equal((await coordinator.quick().status()).rounds, 1);
  }
  assert.ok(deaths > 5 && deaths < 12);
});

test("two clients on one folder answer a round once, and a dead one's lock is no bar", async (context) => {
  const [coordinator, folder] = [underLocalTrust(), mkdtempSync(join(tmpdir(), "hushfed-"))];
  context.after(() => rmSync(folder, { recursive: true }));
  const name = await folderStore(folder).locked(async () => readdirSync(folder)[0]);
  const [, , boot, since] = name.split(".");
  writeFileSync(join(folder, `lock.${spawnSync("true").pid}.${boot}.${since}.dead`), "");
  writeFileSync(join(folder, `lock.${process.ppid}.earlier-boot.${since}.dead`), "");
  const visits = [0, 1, 2].map(() =>
    Object.assign(coordinator, { store: folderStore(folder) })
      .quick()
      .visit(),
  );
  const ends = (await Promise.allSettled(visits)).map(({ status }) => status);
  assert.deepEqual([ends.sort(), coordinator.answers.length], [["fulfilled", "rejected", "rejected"], 1]);
});

test("nothing leaves after a withdrawal or a cancellation, even in the middle of a round", async () => {
  for (const withdraws of [true, false]) {
    const [coordinator, stop] = [new Scripted(), new AbortController()];
    const data = async () => {
      await (withdraws ? coordinator.quick().withdraw() : stop.abort());
      return [];
    };
    const ended = await coordinator
      .quick({ data })
      .visit(stop)
      .then(
        ({ stopped }) => stopped,
        (error) => error.name,
      );
    assert.deepEqual([ended, coordinator.answers], [withdraws ? "withdrawn" : "AbortError", []]);
  }
});

test("a device that is not eligible offers no stage", async () => {
  const coordinator = new Scripted();
  await assert.rejects(coordinator.client({ eligible: () => false }).visit(), /may not take/);
  assert.deepEqual(Object(coordinator.heard[1][0]).ready, {});
});

test("noise is fresh, has the normal's moments, and lies on its grid", async () => {
  const draw = () => withNoise(new Float64Array(40001).fill(1 / 3), 3, new Stream());
  const [one, other] = [await draw(), await draw()];
  const moment = (power: number) =>
    one.reduce((total, x) => total + ((x - 1 / 3) / 3) ** power, 0) / one.length;
  // Each margin is at least six standard errors.
  assert.ok(Math.abs(moment(1)) < 0.03 && Math.abs(moment(2) - 1) < 0.045 && Math.abs(moment(4) - 3) < 0.3);
  assert.ok(one.every((value) => Number.isInteger(value * 2 ** 15)));
  assert.notDeepEqual(one, other);
});
