"""Lets Ctrl-C and SIGTERM end a run between two rounds, where nothing charged is lost."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

STOPPING = b"Stopping after this round. Press Ctrl-C again to stop at once.\n"
CLEAR_LINE = b"\r\x1b[K"


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """The event is set by the first signal. A second one interrupts at once."""
    asked = threading.Event()

    def handle(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()
        # Not through sys.stderr, which the interrupted code may be in the middle of writing to.
        with suppress(OSError):
            os.write(2, (CLEAR_LINE if os.isatty(2) else b"") + STOPPING)

    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    # An ignored signal stays ignored, and a handler from outside Python could not be put back.
    ours = [number for number in signals if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, handle) for number in ours}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
