"""Threads that take jobs in order of urgency. The caller is one of them while it waits."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Event
from typing import Any

import torch

from hushfed.rounds.fleet import Done

Jobs = deque[tuple[Future[Any], Callable[[], object]]]


class Pool:
    def __init__(self, threads: int) -> None:
        self._others = ThreadPoolExecutor(
            max(threads - 1, 1), initializer=torch.set_num_threads, initargs=(1,)
        )
        self._held: Jobs = deque()
        self._open: Jobs = deque()
        self._for_lull: Jobs = deque()
        self._winding_down = False
        self._news = Event()

    def hold(self, work: Callable[[], Done], first: bool = False) -> Callable[[], Done]:
        """It starts, once, ahead of the next job or when its result is asked for.

        The caller never runs it, so no Ctrl-C can break it off.
        """
        future: Future[Done] = Future()
        self._held.insert(0 if first else len(self._held), (future, work))

        def result() -> Done:
            try:
                if not future.done():
                    self.start_held()
                return future.result()
            except BaseException:  # Not even Ctrl-C may have the ledger settled under a charge.
                self.start_held()
                wait([future])
                raise

        return result

    def start_held(self) -> None:
        if self._held:
            self._others.submit(self._work_off)

    def submit(self, work: Callable[[], Done], last: bool = False) -> Future[Done]:
        future = _added(self._open, work)
        if last:
            self._winding_down = True
        self._others.submit(self._work_off)
        self._news.set()
        return future

    def work_until(self, future: Future[Done]) -> Done:
        future.add_done_callback(lambda _: self._news.set())
        while True:
            self._news.clear()
            if future.done():
                return future.result()
            if not _run_first(self._open):
                self._news.wait()

    def in_lull(self, work: Callable[[], Done]) -> Callable[[], Done]:
        """An idle thread takes it once a `last` job has been submitted, or else the caller."""
        self._winding_down = False
        future = _added(self._for_lull, work)
        return lambda: work() if future.cancel() else future.result()

    def close(self) -> None:
        self._for_lull.clear()
        self._others.shutdown()

    def _work_off(self) -> None:
        while (
            _run_first(self._held)
            or _run_first(self._open)
            or (self._winding_down and _run_first(self._for_lull))
        ):
            pass


def _added(jobs: Jobs, work: Callable[[], Done]) -> Future[Done]:
    future: Future[Done] = Future()
    jobs.append((future, work))
    return future


def _run_first(jobs: Jobs) -> bool:
    try:
        future, work = jobs.popleft()
    except IndexError:
        return False
    try:
        if future.set_running_or_notify_cancel():
            future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
        if isinstance(error, KeyboardInterrupt):
            raise
    return True
