"""Results go to standard output, as JSON or as lines; all else goes to standard error."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
# Control characters but the newline, and those that end a line or reverse what follows.
CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def show(record: object, lines: Iterable[str], as_json: bool) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(record)) if as_json else printable("\n".join(lines)))


def fail(message: str, status: int, as_json: bool) -> int:
    problems = message.split("\n")
    listed = f"{len(problems)} problems:" + "".join(f"\n- {problem}" for problem in problems)
    print(printable(f"Error: {listed if problems[1:] else message}"), file=sys.stderr)
    if as_json:
        print(json.dumps({"ok": False, "error": message}))
    return status


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """For wherever the user's code runs: what it prints must not spoil the JSON."""
    stdout = sys.stdout
    stdout.flush()
    # The descriptor too, since a native library or a child process writes straight to it.
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def printable(text: str) -> str:
    """A name from a spec or a table cannot steer the terminal, or fail on a narrow encoding."""
    text = CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
