// Trains and predicts for each case in a file that tests/javascript/test_graphs.py writes.
import { createHash } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { openNetwork } from "../../src/graph/index.ts";

function pinned(base64: string) {
  const content = Buffer.from(base64, "base64");
  return { content, sha256: createHash("sha256").update(content).digest("hex") };
}

// `node --test` runs every file of a folder, and gives it no arguments.
const [cases, results] = process.argv.slice(2);
if (cases) {
  const found = [];
  for (const { step, forward, sizes, rounds, ...given } of JSON.parse(readFileSync(cases, "utf8"))) {
    const [params, x, y] = [given.params, given.x, given.y].map((values) => Float32Array.from(values));
    const network = await openNetwork({ step: pinned(step), forward: pinned(forward), ...sizes });
    const rows = { x, y, count: y.length / sizes.targetWidth };
    const changes = [];
    for (const { seed, ...round } of rounds) {
      changes.push([...(await network.train(params, rows, { ...round, seed: BigInt(seed) }))]);
    }
    found.push({ changes, predictions: [...(await network.predict(params, x)).predictions] });
    await network.close();
  }
  writeFileSync(results, JSON.stringify(found));
}
