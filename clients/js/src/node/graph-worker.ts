// Node runs the same WebAssembly file as a browser, and reads it where a browser would fetch it.
import { readFileSync } from "node:fs";
import { env } from "onnxruntime-web";
import "../graph/worker.ts";

env.wasm.wasmBinary = readFileSync(new URL("./browser/ort-wasm-simd-threaded.wasm", import.meta.url));
