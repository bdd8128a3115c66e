// Training and prediction with the graphs that a coordinator serves.
import { Network } from "./network.ts";

export { GRAPH_LIMITS, type GraphLimits, GraphRefused } from "./limits.ts";
export type { Network, NetworkOptions, Predicted, Rows } from "./network.ts";
export type { Training } from "./training.ts";

export const STEP_FILE = "step.onnx";
export const FORWARD_FILE = "forward.onnx";
export const openNetwork = Network.open;
