"""Lets a pool's idle threads join a kernel call, so that none waits for the last block."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

Offer = Callable[[Callable[[], None]], Future[None]]  # Gives a job to a pool.
_helpers: ContextVar[tuple[Offer, int] | None] = ContextVar("helpers", default=None)


@contextmanager
def helped_by(offer: Offer, helpers: int) -> Iterator[None]:
    token = _helpers.set((offer, helpers))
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
        (offer_to_pool, helpers), job = available, partial(lambda _: work(), memory)
        offers = [offer_to_pool(job) for _ in range(min(helpers, pieces - 1))]
    try:
        work()
    finally:
        for taken in [offer for offer in offers if not offer.cancel()]:
            taken.result()
