"""A pool of threads that can hold jobs back until other work begins."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import torch

from hushfed.rounds.fleet import Done


class Pool(ThreadPoolExecutor):
    def __init__(self, threads: int) -> None:
        super().__init__(threads, initializer=torch.set_num_threads, initargs=(1,))
        self._held: deque[tuple[Future[Any], Callable[[], object]]] = deque()

    def hold(self, work: Callable[[], Done]) -> Callable[[], Done]:
        """It starts, once, with the next job or offer, or when its result is asked for."""
        future: Future[Done] = Future()
        self._held.append((future, work))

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

    def offer(self, work: Callable[[], Done]) -> Future[Done]:
        """For a thread to take after the held jobs: one more beside them would starve them."""
        future: Future[Done] = Future()

        def run() -> None:
            self._run_held()
            _settle(future, work)

        super().submit(run)
        return future

    def start_held(self) -> None:
        if self._held:
            super().submit(self._run_held)

    def submit(self, work: Callable[..., Done], /, *args: Any, **kwargs: Any) -> Future[Done]:
        self.start_held()
        return super().submit(work, *args, **kwargs)

    def _run_held(self) -> None:
        """A job is taken only here, where no Ctrl-C can come between taking and running it."""
        with suppress(IndexError):  # Another thread may take the last one.
            while True:
                _settle(*self._held.popleft())


def _settle(future: Future[Done], work: Callable[[], Done]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
