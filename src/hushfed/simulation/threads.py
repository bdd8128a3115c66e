"""Trains blocks on this machine's cores, with one result for any number of threads."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch

from hushfed.data.clients import Clients, Indices
from hushfed.kernels.sharing import helped_by
from hushfed.rounds.algorithm import Request
from hushfed.rounds.client import ClientSide
from hushfed.updates.clipping import PartialSum, Uploads

Done = TypeVar("Done")


@dataclass(frozen=True)
class ThreadWorkers:
    """Each block runs on one thread, which idle ones help. Sums add in the blocks' order."""

    side: ClientSide
    clients: Clients
    pool: ThreadPoolExecutor
    threads: int
    in_process = True

    def sum(self, request: Request, blocks: list[Indices]) -> PartialSum:
        parts = self._each(self.side.partial_sum, request, blocks)
        if len(blocks) == 1:
            parts = iter(only := list(parts))
            if only[0].total.dtype == torch.float64:  # It is its own sum.
                return only[0]
        return PartialSum.of(request.query.length, parts)

    def uploads(self, request: Request, blocks: list[Indices]) -> Iterator[Uploads]:
        return self._each(self.side.uploads, request, blocks)

    def _each(
        self,
        work: Callable[[Request, Clients, Indices], Done],
        request: Request,
        blocks: list[Indices],
    ) -> Iterator[Done]:
        def helped(block: Indices) -> Done:
            with helped_by(self.pool.submit, self.threads - 1):
                return work(request, self.clients, block)

        if self.threads == 1 or len(blocks) == 1:
            yield from map(helped, blocks)
            return
        pending: deque[Future[Done]] = deque()
        for block in blocks:
            pending.append(self.pool.submit(helped, block))
            if len(pending) > 3 * self.threads:  # Memory follows the threads, not the cohort.
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def thread_workers(
    side: ClientSide, clients: Clients, threads: int | None
) -> Iterator[ThreadWorkers]:
    threads = threads or usable_cores()
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield ThreadWorkers(side, clients, pool, threads)
    finally:
        pool.shutdown(cancel_futures=True)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
