/** What a client allows one graph. The sizes are those in `learning/exported/graphs.py`. */
export const GRAPH_LIMITS = {
  bytes: 2 ** 24,
  nodes: 50_000,
  /** In all of its tensors together. */
  values: 2 ** 27,
  multiplications: 2 ** 32,
  /** To start the runtime and load both graphs. */
  loadingSeconds: 120,
  /** For one batch of made-up rows. */
  stepSeconds: 5,
  /** For one round's work on the client's rows. */
  roundSeconds: 300,
};

export type GraphLimits = typeof GRAPH_LIMITS;

/** The coordinator's graph will not be run on this client's rows. */
export class GraphRefused extends Error {
  override name = "GraphRefused";

  constructor(cause: string) {
    super(`The run's model is refused: its graph ${cause}.`);
  }
}

export function demand(holds: unknown, cause: string): asserts holds {
  if (!holds) throw new GraphRefused(cause);
}
