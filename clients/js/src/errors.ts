export class HushfedError extends Error {
  override name = "HushfedError";
}

/** Something that the app or its user can mend, such as an option, a file or a limit. */
export class InputError extends HushfedError {
  override name = "InputError";
}

/** The run needs something that this client does not have. */
export class UnsupportedError extends InputError {
  override name = "UnsupportedError";
}

/** The coordinator has left the terms or the protocol. */
export class CheatError extends HushfedError {
  override name = "CheatError";
}

/** The coordinator did not answer in time. */
export class OutageError extends HushfedError {
  override name = "OutageError";
}

/** The coordinator refused a request. */
export class DeniedError extends HushfedError {
  override name = "DeniedError";
  readonly code: string;

  constructor(message: string, code: string) {
    super(message);
    this.code = code;
  }
}

export function cheat(how: string): never {
  throw new CheatError(
    `Refused: the coordinator ${how}. Nothing was sent in answer. Tell the operator, and keep this client's state.`,
  );
}

export function unsupported(what: string): never {
  throw new UnsupportedError(
    `This run needs ${what}, which the JavaScript client does not support. Join it with the Python client.`,
  );
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** Another party's text on one line, so that it cannot pass for ours or steer a terminal. */
export function oneLine(text: string | null): string {
  return (text ?? "").replace(/[\s\p{Cc}\p{Bidi_Control}]+/gu, " ").trim();
}
