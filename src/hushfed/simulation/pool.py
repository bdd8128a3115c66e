"""A pool of threads that can hold a job back until other work begins."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from hushfed.rounds.fleet import Done


class Pool(ThreadPoolExecutor):
    def __init__(self, threads: int) -> None:
        super().__init__(threads, initializer=torch.set_num_threads, initargs=(1,))
        self._held: list[tuple[Future[Any], Callable[[], object]]] = []

    def hold(self, work: Callable[[], Done]) -> Callable[[], Done]:
        """It starts, once, with the next job or when its result is asked for."""
        future: Future[Done] = Future()
        self._held.append((future, work))

        def result() -> Done:
            try:
                self.start_held()
                return future.result()
            except BaseException:  # Not even Ctrl-C may have the ledger settled under a charge.
                self.start_held()
                wait([future])
                raise

        return result

    def start_held(self) -> None:
        if self._held:
            super().submit(self._run_held)

    def submit(self, work: Callable[..., Done], /, *args: Any, **kwargs: Any) -> Future[Done]:
        self.start_held()
        return super().submit(work, *args, **kwargs)

    def _run_held(self) -> None:
        """A job is taken only here, where no Ctrl-C can come between taking and running it."""
        while self._held:
            future, work = self._held.pop()
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
