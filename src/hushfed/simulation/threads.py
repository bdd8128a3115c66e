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
from hushfed.rounds.client import ClientHalf
from hushfed.rounds.fleet import Train
from hushfed.updates.bounding import Tally, Uploads

Done = TypeVar("Done")


@dataclass(frozen=True)
class ThreadWorkers:
    """Each block runs on one thread, and the tallies are added in the blocks' order."""

    half: ClientHalf
    clients: Clients
    pool: ThreadPoolExecutor
    threads: int

    def train(self, request: Train, blocks: list[Indices]) -> Tally:
        return Tally.sum(len(request.params), self._each(self.half.train, request, blocks))

    def uploads(self, request: Train, blocks: list[Indices]) -> Iterator[Uploads]:
        return self._each(self.half.uploads, request, blocks)

    def _each(
        self, work: Callable[[Train, Clients, Indices], Done], request: Train, blocks: list[Indices]
    ) -> Iterator[Done]:
        if self.threads == 1 or len(blocks) == 1:
            yield from (work(request, self.clients, block) for block in blocks)
            return
        pending: deque[Future[Done]] = deque()
        for block in blocks:
            pending.append(self.pool.submit(work, request, self.clients, block))
            if len(pending) > 2 * self.threads:  # Memory follows the threads, not the cohort.
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def thread_workers(
    half: ClientHalf, clients: Clients, threads: int | None
) -> Iterator[ThreadWorkers]:
    threads = threads or usable_cores()
    with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        yield ThreadWorkers(half, clients, pool, threads)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
