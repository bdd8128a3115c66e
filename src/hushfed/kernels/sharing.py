"""Lets a pool's idle threads join a kernel call, so that none waits for the last block."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar

_helpers: ContextVar[tuple[Executor, int] | None] = ContextVar("helpers", default=None)


@contextmanager
def helped_by(pool: Executor, helpers: int) -> Iterator[None]:
    token = _helpers.set((pool, helpers))
    try:
        yield
    finally:
        _helpers.reset(token)


def share(work: Callable[[], None], pieces: int, memory: object) -> None:
    """Each call of `work` must take pieces until none is left.

    A helper holds on to `memory`, all that the work points to: it may outlive an interrupted call.
    """
    offers = []
    if available := _helpers.get():
        pool, helpers = available
        offers = [pool.submit(lambda _: work(), memory) for _ in range(min(helpers, pieces - 1))]
    try:
        work()
    finally:
        for taken in [offer for offer in offers if not offer.cancel()]:
            taken.result()
