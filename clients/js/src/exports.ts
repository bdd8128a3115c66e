// What both entry points export.
export type { Cancellable } from "./client.ts";
export {
  CheatError,
  DeniedError,
  HushfedError,
  InputError,
  OutageError,
  UnsupportedError,
} from "./errors.ts";
export { roundedUp } from "./privacy/epsilon.ts";
export type * from "./types.ts";
