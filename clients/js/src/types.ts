// What an app gives to a client, and gets from it.

/** The JSON file that `hushfed enrol` writes. */
export interface Invitation {
  format: number;
  client: string;
  secret: string;
  address?: string;
  address_file?: string;
  certificate?: string;
  authority?: string;
}

export type Label = string | number | boolean;
export type Cell = Label | Date | null | undefined;

/**
 * A device's rows: objects, or arrays of which the first names the columns, or a CSV file. For a run on
 * arrays, `x` has the rows' values one row after another, and `y` has their targets.
 */
export type Data =
  | Record<string, Cell>[]
  | Cell[][]
  | { csv: string | Uint8Array }
  | { x: ArrayLike<number>; y: ArrayLike<Label> };

/** A run that breaks one of these is refused before consent is asked for. */
export interface Limits {
  /** Over all the runs that this state has joined. */
  maxEpsilon?: number;
  /** With `maxEpsilon`, the default is 1e-5. */
  maxDelta?: number;
  requireSecureAggregation?: boolean;
  /** The fewest answers in a masked sum. With `requireSecureAggregation`, the default is 3. */
  minGroup?: number;
  /** Refuse to trust the coordinator with the noise. */
  requireOwnNoise?: boolean;
  /** Join even a rehearsal, which is not private. */
  acceptRehearsal?: boolean;
}

export interface Guarantee {
  /** Of the whole run, as this client worked it out. In a rehearsal it does not hold. */
  epsilon: number;
  delta: number;
  unit: "client";
  trust: "central" | "distributed" | "local";
  rehearsal: boolean;
}

/** What a user is asked to accept. */
export interface Offer {
  name: string;
  purpose: string;
  /** The columns that are read. */
  reads: string[];
  /** The most answers that this client sends. */
  answers: number;
  /** The fewest answers that each is hidden among, or null if the coordinator sees each one. */
  maskedAmong: number | null;
  privacy: Guarantee | null;
  /** All of it, in sentences. */
  lines: string[];
}

export type Progress =
  | { step: "preparing" | "checking-in" | "finished" }
  | { step: "working" | "sending"; stage: "scale" | "train" | "evaluate"; round: number; rounds: number }
  | { step: "waiting" | "unreachable"; seconds: number };

export interface Options {
  invitation: Invitation;
  /** Called afresh for each round, and only once the client holds a place in it. */
  data?: () => Data | Promise<Data>;
  /** Asked once for each run, before any row is read. */
  consent?: (offer: Offer) => boolean | Promise<boolean>;
  /** Whether the device can spare a round now. The answer must not depend on its rows. */
  eligible?: () => boolean | Promise<boolean>;
  onProgress?: (progress: Progress) => void;
  /** helper.json, from the helper's own operator and never from the coordinator. */
  helper?: { key: string };
  limits?: Limits;
  /**
   * The seconds for which a request is retried, by default 180. Unless it is given, `run` waits through an
   * outage once the client has joined, and takes a week of silence as the end.
   */
  patience?: number;
  /**
   * Where the time of an answer is hidden, the seconds that the work on the rows may take. The default is 5,
   * and more for a network. The coordinator sees this time, so choose it without regard to the rows.
   */
  answerSeconds?: number;
  /** How a CSV file is written, where the terms do not say or say otherwise. */
  spelling?: { decimal?: "." | ","; time_format?: string; charset?: string; missing?: Label[] };
}

export interface Outcome {
  stopped: "waiting" | "finished" | "withdrawn" | "revoked";
  /** The run's name, or null before consent. */
  name: string | null;
  /** The coordinator's reason for waiting, such as "counted" or "full". */
  reason: string | null;
  /** When to visit again. It is advice. */
  comeBackSeconds: number | null;
  /** Why this visit sent zeros or could not reach the coordinator. It never leaves the device. */
  problem: string | null;
  /** The rounds of training that this client has answered. */
  rounds: number;
  privacy: Guarantee | null;
  epsilonSpent: number | null;
  /** With the earlier runs, if there are any and all have a guarantee. */
  epsilonLifetime: number | null;
}

export interface Prediction {
  /** A class, or an amount in the target's units. */
  value: Label;
  /** In the order of the run's classes. */
  probabilities?: number[];
  /** For a forecast: seconds since 1970, or in the unit of a time column of numbers. */
  time?: number;
}

/** `hushfed verify --receipt` takes it as a JSON file. */
export interface Receipt {
  format: 1;
  name: string;
  heads: string[];
}
