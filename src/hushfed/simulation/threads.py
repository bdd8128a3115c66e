"""Trains blocks on this machine's cores, with one result for any number of threads."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

from hushfed.data.clients import Clients, Indices
from hushfed.kernels.sharing import helped_by
from hushfed.rounds.client import ClientHalf
from hushfed.rounds.fleet import Done, Train, at_once
from hushfed.simulation.pool import Pool
from hushfed.updates.bounding import Tally, Uploads


@dataclass(frozen=True)
class ThreadWorkers:
    """Each block runs on one thread, which idle ones help. Tallies add in the blocks' order."""

    half: ClientHalf
    clients: Clients
    pool: Pool
    threads: int

    def prepare(self, work: Callable[[], Done]) -> Callable[[], Done]:
        """A kernel leaves Python's lock free. Begun before it, `work` would delay it."""
        if self.threads == 1:
            return at_once(work)
        result = self.pool.hold(work)
        if not self.half.trains_in_kernel:
            self.pool.start_held()
        return result

    def train(self, request: Train, blocks: list[Indices]) -> Tally:
        return Tally.sum(len(request.params), self._each(self.half.train, request, blocks))

    def uploads(self, request: Train, blocks: list[Indices]) -> Iterator[Uploads]:
        return self._each(self.half.uploads, request, blocks)

    def _each(
        self, work: Callable[[Train, Clients, Indices], Done], request: Train, blocks: list[Indices]
    ) -> Iterator[Done]:
        def helped(block: Indices) -> Done:
            with helped_by(self.pool.offer, self.threads - 1):
                return work(request, self.clients, block)

        if self.threads == 1 or len(blocks) == 1:
            yield from map(helped, blocks)
            return
        pending: deque[Future[Done]] = deque()
        for block in blocks:
            pending.append(self.pool.submit(helped, block))
            if len(pending) > 2 * self.threads:  # Memory follows the threads, not the cohort.
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def thread_workers(
    half: ClientHalf, clients: Clients, threads: int | None
) -> Iterator[ThreadWorkers]:
    threads = threads or usable_cores()
    with Pool(threads) as pool:
        yield ThreadWorkers(half, clients, pool, threads)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
