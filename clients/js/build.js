// Bundles the package into dist/, or with `--tests` the tests into build/.
import { chmodSync, copyFileSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const RUNTIME = "node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.wasm";
const BUNDLED = ["@hpke/core", "valibot"];

const common = { bundle: true, format: "esm", target: "es2023" };
const forNode = { ...common, platform: "node" };
const wasmOnly = { alias: { "onnxruntime-web": "onnxruntime-web/wasm" } };
const graphWorker = { "graph-worker": "src/graph/worker.ts" };

if (process.argv.includes("--tests")) {
  const tests = readdirSync("test", { recursive: true }).filter((name) => name.endsWith(".ts"));
  const entryPoints = Object.fromEntries(tests.map((name) => [name.slice(0, -3), `test/${name}`]));
  rmSync("build", { recursive: true, force: true });
  await build({
    ...forNode,
    external: ["onnxruntime-web"],
    entryPoints: { ...entryPoints, ...graphWorker },
    outdir: "build",
  });
} else {
  rmSync("dist", { recursive: true, force: true });
  await build({
    ...forNode,
    entryPoints: {
      index: "src/node/index.ts",
      worker: "src/node/worker.ts",
      cli: "src/node/cli.ts",
      "graph-worker": "src/node/graph-worker.ts",
    },
    ...wasmOnly,
    outdir: "dist",
  });
  await build({
    ...common,
    entryPoints: { index: "src/browser/index.ts", worker: "src/browser/worker.ts", ...graphWorker },
    outdir: "dist/browser",
    minify: true,
    ...wasmOnly,
    external: ["node:*"],
  });
  await build({
    ...common,
    entryPoints: ["example/page.ts"],
    outdir: "example",
    alias: { hushfed: "./hushfed/index.js" },
    external: ["./hushfed/index.js"],
  });
  copyFileSync(RUNTIME, "dist/browser/ort-wasm-simd-threaded.wasm");
  chmodSync("dist/cli.js", 0o755);
  const licences = BUNDLED.map((name) => {
    const file = readdirSync(`node_modules/${name}`).find((each) => each.startsWith("LICENSE"));
    return `${name}\n\n${readFileSync(`node_modules/${name}/${file}`, "utf8")}`;
  });
  writeFileSync("dist/LICENSES.txt", [readFileSync("../../LICENSE", "utf8"), ...licences].join("\n\n"));
}
