// Bundles the package into dist/, or with `--tests` the tests into build/.
import { readdirSync } from "node:fs";
import { build } from "esbuild";

const forNode = { bundle: true, format: "esm", platform: "node", external: ["onnxruntime-web"] };

if (process.argv.includes("--tests")) {
  const entryPoints = readdirSync("test", { recursive: true })
    .filter((name) => name.endsWith(".ts"))
    .map((name) => `test/${name}`);
  await build({ ...forNode, entryPoints, outdir: "build", outbase: "test" });
}
