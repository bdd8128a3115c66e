"""Trains blocks on this machine's cores, with one result for any number of threads."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from hushfed.data.clients import Clients, Indices
from hushfed.kernels.sharing import helped_by
from hushfed.rounds.client import ClientHalf
from hushfed.rounds.fleet import Done, Train, at_once
from hushfed.simulation.pool import Pool
from hushfed.updates.bounding import Tally, Uploads

Work = Callable[[Train, Clients, Indices], Done]


@dataclass
class ThreadWorkers:
    """Each block runs on one thread, which idle ones help. Tallies add in the blocks' order."""

    half: ClientHalf
    clients: Clients
    pool: Pool
    threads: int

    @property
    def spare(self) -> "ThreadWorkers | None":
        return self if self.threads > 1 else None

    def prepare(self, work: Callable[[], Done]) -> Callable[[], Done]:
        return at_once(work) if self.threads == 1 else self._held(work, first=False)

    def meanwhile(self, work: Callable[[], Done], long: bool) -> Callable[[], Done]:
        """Long work fills the wait for the server's step.

        The rest goes before the checkpoint, whose thread would contend with it for Python's lock.
        """
        return (
            self.pool.in_lull(work)
            if long and self.half.trains_in_kernel
            else self._held(work, first=True)
        )

    def expect(self, key: bytes, block: Indices) -> None:
        self.half = self.half.readied(key, self.clients, block)

    def train(self, request: Train, blocks: list[Indices]) -> Tally:
        tallies = self._each(self.half.train, request, blocks)
        if len(blocks) == 1:
            tallies = iter(only := list(tallies))
            if only[0].total.dtype == torch.float64:  # It is its own sum.
                return only[0]
        return Tally.sum(len(request.params), tallies)

    def uploads(self, request: Train, blocks: list[Indices]) -> Iterator[Uploads]:
        return self._each(self.half.uploads, request, blocks)

    def _held(self, work: Callable[[], Done], first: bool) -> Callable[[], Done]:
        """A kernel leaves Python's lock free. Begun before it, `work` would delay it."""
        result = self.pool.hold(work, first)
        if not self.half.trains_in_kernel:
            self.pool.start_held()
        return result

    def _each(self, work: Work[Done], request: Train, blocks: list[Indices]) -> Iterator[Done]:
        def helped(block: Indices) -> Done:
            with helped_by(partial(self.pool.submit, last=block is blocks[-1]), self.threads - 1):
                return work(request, self.clients, block)

        if self.threads == 1 or len(blocks) == 1:
            yield from map(helped, blocks)
            return
        pending: deque[Future[Done]] = deque()
        for block in blocks:
            pending.append(self.pool.submit(partial(helped, block), last=block is blocks[-1]))
            if len(pending) > 3 * self.threads:  # Memory follows the threads, not the cohort.
                yield self.pool.work_until(pending.popleft())
        while pending:
            yield self.pool.work_until(pending.popleft())


@contextmanager
def thread_workers(
    half: ClientHalf, clients: Clients, threads: int | None
) -> Iterator[ThreadWorkers]:
    threads = threads or usable_cores()
    with closing(Pool(threads)) as pool:
        yield ThreadWorkers(half, clients, pool, threads)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
