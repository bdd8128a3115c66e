import assert from "node:assert/strict";
import { test } from "node:test";
import { bytesOf, concat, sha256, utf8 } from "../src/bytes.ts";
import type { Stage } from "../src/protocol/terms.ts";
import type { Place } from "../src/protocol/wire.ts";
import type { Limits } from "../src/types.ts";
import { Scripted } from "./scripted.ts";

type Change = (coordinator: Scripted) => unknown;

const noise = (to: Partial<Stage["noise"]>) => (c: Scripted) =>
  Object.assign(c.terms.stages[0].noise ?? {}, to);
const place = (to: Partial<Place> | { hint: number }) => (c: Scripted) => Object.assign(c.place, to);
const body = (from: string, to: string) => (c: Scripted) =>
  Object.assign(c.place.charge ?? {}, { body: c.place.charge?.body.replace(from, to) });
const privacy = (to: object) => (c: Scripted) => Object.assign(c.terms.privacy ?? {}, to);

const REFUSED: [string, Change, RegExp][] = [
  ["a hidden seed", noise({ seed: "1" }), /seed for the noise/],
  ["a guarantee without noise", (c) => Object.assign(c.terms.stages[0], { noise: null }), /without noise/],
  ["local trust at half its sensitivity", privacy({ trust: "local" }), /another sensitivity/],
  ["distributed trust without a helper", privacy({ trust: "distributed" }), /has no helper/],
  ["correlated noise that grows", noise({ decays: [1, 1], scales: [0.9, 0.9] }), /cannot bound/],
  ["weights without a bound", (c) => Object.assign(c.terms.training, { weighting: "examples" }), /no bound/],
  ["a stage twice", (c) => c.terms.stages.push(c.terms.stages[0]), /twice/],
  ["other terms", (c) => Object.assign(c, { termsHash: "0".repeat(64) }), /other terms/],
  ["another clip", place({ clip: 100 }), /announces the clip/],
  ["no clip", place({ clip: null }), /announces the clip/],
  ["other noise", body('"multiplier":2.0', '"multiplier":0.1'), /other noise/],
  ["no charge", place({ charge: null }), /has not charged/],
  ["a row that is no charge", body("charged", "sealed"), /no charge/],
  ["a replayed charge", place({ round: 2 }), /another round's charge/],
  ["one round too many", (c) => c.toRound(7), /round 7 of a plan with 6/],
  ["a stage that is not paid for", place({ stage: "evaluate" }), /may not take/],
  ["a model of another size", (c) => Object.assign(c, { payload: c.payload.slice(4) }), /another size/],
  ["a longer answer", (c) => Object.assign(c.place.query, { length: 13 }), /another size/],
  ["a model that is not finite", (c) => c.payload.fill(255), /not finite/],
  ["an unknown key", place({ hint: 1 }), /"hint"/],
  [
    "sampled rounds",
    (c) => c.terms.requires.push("sampled-rounds", "secagg+"),
    /needs sampled-rounds, secagg\+/,
  ],
  ["another unit", privacy({ unit: "person" }), /privacy.unit = "person"/],
  ["an unknown setting", (c) => Object.assign(c.terms.training, { rate: 1 }), /"training.rate"/],
  ["a network without a graph", (c) => Object.assign(c.terms.model, { kind: "mlp" }), /serves no graph/],
  ["a rehearsal", (c) => Object.assign(c.terms.run, { rehearsal: true }), /--accept-rehearsal/],
];

for (const [name, change, message] of REFUSED) {
  test(`${name} is refused before any row is read`, async () => {
    const coordinator = new Scripted();
    change(coordinator);
    await assert.rejects(coordinator.client().visit(), message);
    assert.deepEqual([coordinator.reads, coordinator.answers], [0, []]);
  });
}

test("a replayed round, and closer or more participations than planned, are refused", async () => {
  const coordinator = new Scripted();
  coordinator.terms.stages[0].rounds = 20;
  const answered = [];
  for (const round of [2, 2, 1, 4, 5, 20]) {
    coordinator.toRound(round);
    const refused = await coordinator
      .quick()
      .visit()
      .then(() => null, String);
    if (refused) assert.match(refused, /may not take/);
    else answered.push(round);
  }
  assert.deepEqual([answered, coordinator.answers.length], [[2, 5], 2]);
});

test("a client that is held out does not train", async () => {
  const coordinator = new Scripted();
  coordinator.terms.data.holdout = { share: 1, by: "clients", key: coordinator.place.key };
  await assert.rejects(coordinator.client().visit(), /may not take/);
});

test("the terms are pinned, and a federation's runs add up", async () => {
  const coordinator = new Scripted();
  const { run, training } = coordinator.terms;
  const first = run.id;
  run.lasting = true;
  const visit = (maxEpsilon: number) => coordinator.client({ limits: { maxEpsilon } }).visit();
  await visit(5);
  training.lr *= 2;
  await assert.rejects(visit(5), /other terms than those that this client pinned/);
  run.id = "1".repeat(64);
  await assert.rejects(visit(5), /earlier runs.*over --max-epsilon/);
  const { epsilonLifetime, privacy } = await visit(9);
  assert.ok(privacy && epsilonLifetime && epsilonLifetime > Math.SQRT2 * privacy.epsilon);
  run.id = first;
  await assert.rejects(visit(99), /has left/);
});

test("limits and a refused consent stop the client before it checks in", async () => {
  const cases: [Limits, RegExp][] = [
    [{ maxEpsilon: 4.4 }, /costs ε = 4.45/],
    [{ maxEpsilon: Number.NaN }, /costs ε/],
    [{ maxDelta: 1e-6 }, /over --max-delta/],
    [{ requireSecureAggregation: true }, /has none/],
    [{ requireOwnNoise: true }, /only the coordinator/],
    [{}, /not accepted/],
  ];
  for (const [limits, message] of cases) {
    const coordinator = new Scripted();
    await assert.rejects(coordinator.client({ limits, consent: () => false }).visit(), message);
    assert.deepEqual(
      coordinator.heard.map(([{ type }]) => type),
      ["join"],
    );
  }
});

test("the helper's terms must give the noise that is claimed", async () => {
  const key = btoa("\t".padEnd(32, "\0"));
  const visit = async ({
    rounds = 6,
    batch = 4,
    bound = 1e6,
    multiplier = 2,
    seed = 0,
    helper = key,
    minGroup = 2,
  }) => {
    const coordinator = new Scripted();
    const { terms } = coordinator;
    noise({ decays: [], scales: [] })(coordinator);
    privacy({ trust: "distributed" })(coordinator);
    terms.stages[0].cohort = 4;
    const bytes = concat([
      await sha256(utf8(terms.run.id)),
      Uint8Array.of(1),
      bytesOf(Uint32Array.of(rounds, batch, bound)),
      Uint8Array.of(32, 0, 0, seed),
      bytesOf(Float64Array.of(multiplier)),
      new Uint8Array(seed),
    ]);
    terms.helper = { key, terms: Buffer.from(bytes).toString("base64") };
    await coordinator.client({ helper: { key: helper }, limits: { minGroup }, answerSeconds: 0 }).visit();
    return coordinator.answers[0][1].length;
  };
  assert.equal(await visit({}), 80 + 4 * 12);
  for (const lie of [{ rounds: 7 }, { batch: 2 }, { bound: 0 }, { multiplier: 0.1 }, { seed: 32 }]) {
    await assert.rejects(visit(lie), /gives the helper other terms/);
  }
  await assert.rejects(visit({ helper: btoa("k".repeat(32)) }), /has another one/);
  await assert.rejects(visit({ minGroup: 5 }), /sum of 4/);
});
