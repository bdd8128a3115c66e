import "../../src/graph/worker.ts";
