import assert from "node:assert/strict";
import { test } from "node:test";
import { scaleOfRanges } from "../src/data/encoding.ts";
import { readExamples } from "../src/data/examples.ts";
import { readTerms } from "../src/protocol/terms.ts";
import { frameOf, messageIn, partsOf, type Up } from "../src/protocol/wire.ts";
import type { Data } from "../src/types.ts";
import { floats, golden, goldenJson, Scripted } from "./scripted.ts";

const expected = goldenJson("visit/expected.json");
const form = readTerms(golden("visit/terms.json")).data;
const examples = (data: Data) => readExamples(data, form, "home-7", scaleOfRanges(form));

test("each golden frame of check-in rounds is read, or written alike", () => {
  for (const name of ["noted", "refusal", "come-back", "finished", "place"]) {
    assert.deepEqual(messageIn(golden(`${name}.frame`)), partsOf(golden(`${name}.frame`)));
    assert.equal(messageIn(golden(`${name}.frame`))[0].type, name);
  }
  for (const name of ["join", "check-in", "fetch", "accept", "withdraw"]) {
    const [header, payload] = partsOf(golden(`${name}.frame`));
    assert.deepEqual(frameOf(header as Up, payload), golden(`${name}.frame`));
  }
});

test("the client says what the golden visit has", async () => {
  const coordinator = new Scripted();
  coordinator.termsBytes = golden("visit/terms.json");
  const client = coordinator.client();
  const outcome = await client.visit();
  const [, checkIn, [answer, values]] = coordinator.heard;
  const [header, payload] = partsOf(golden("visit/answer.frame"));
  assert.deepEqual(checkIn, partsOf(golden("visit/check-in.frame")));
  assert.deepEqual(answer, header);
  assert.equal(values.length, payload.length);
  for (const [at, value] of floats(payload).entries()) assert.ok(Math.abs(floats(values)[at] - value) < 1e-7);
  assert.ok(Math.abs((outcome.privacy?.epsilon ?? 0) / expected.epsilon - 1) < 1e-6);
  assert.deepEqual(await client.receipt(), { format: 1, name: "golden", heads: [expected.head] });
});

test("a table gives the golden numbers, however it is written", async () => {
  const european =
    'Export\r\n\r\nTariff;KWH;area;Heat  Pump\r\nflat;10,0;120;no\r\n" Night ";1.000,5;N/A;YES\r\nday;30;70;yes\r\nflat;1;1;\r\nTotal;1.041,5;191;no\r\n';
  const rows = [
    [10, 120, "flat", "no"],
    [55, null, "night", "yes"],
    [30, 70, undefined, "yes"],
  ];
  const names = ["kWh", "area", "tariff", "heat pump"];
  for (const data of [
    { csv: golden("visit/rows.csv") },
    { csv: european },
    { csv: Buffer.from(`\uFEFF${european}`, "utf16le") },
    [names, ...rows],
    rows.map((row) => Object.fromEntries(names.map((name, at) => [name, row[at]]))),
  ]) {
    const { x, y } = await examples(data);
    assert.deepEqual([[...x], [...y]], [expected.inputs.flat(), expected.targets]);
  }
});

test("what cannot be read is named", async () => {
  const head = "kWh,area,tariff,heat pump\n";
  for (const [csv, message] of [
    [`${head}"1,234",1,flat,no`, /decimal mark or a thousands mark/],
    [`${head}ten,1,flat,no`, /"kWh" has "ten"/],
    [`${head}1,1,flat,maybe`, /"maybe" is not among/],
    [`${head}1,5,1,flat,no`, /more fields than the header/],
    ["kWh,tariff,heat pump\n1,flat,no", /no column "area"/],
  ] as const) {
    await assert.rejects(examples({ csv }), message);
  }
});
