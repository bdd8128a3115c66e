import { setFlagsFromString } from "node:v8";
import "../../src/graph/worker.ts";

// Or V8 spends seconds on optimising the runtime's code for its start, which runs once.
setFlagsFromString("--wasm-tiering-budget=200000000");
