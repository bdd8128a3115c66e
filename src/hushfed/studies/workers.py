"""Runs trials side by side on this machine. Each has a process, since torch's seed is global."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

from hushfed.coordination.setup import in_own_units
from hushfed.data.folds import Folds, load_folds
from hushfed.errors import RunError
from hushfed.simulation.cluster.environment import variables
from hushfed.simulation.threads import usable_cores
from hushfed.spec.extras import require_extra
from hushfed.spec.schema import Spec
from hushfed.studies.trials import Score, Trial, Workers, prepare, score

_folds: Folds  # In a worker's process.


def open_workers(
    spec: Spec, folds: Folds, trials: int, scratch: Path
) -> AbstractContextManager[Workers]:
    if spec.run.backend == "ray":
        require_extra("ray", 'run.backend = "ray"')
        with variables():  # Importing Ray sets some.
            from hushfed.studies.cluster import ray_workers
        return ray_workers(spec.run, folds)
    cores = spec.run.threads or usable_cores()
    if (count := 1 if spec.run.device == "cuda" else min(cores, trials)) == 1:
        return _this_process(folds, cores, scratch)
    return _processes(spec, folds, count, cores // count, scratch)


@contextmanager
def _this_process(folds: Folds, threads: int, scratch: Path) -> Iterator[Workers]:
    """On a thread of its own, which Ctrl-C does not reach."""
    closed = threading.Event()

    def stop_if_closed(_: object) -> None:
        if closed.is_set():
            raise RunError("The trial was abandoned.")

    def run(trial: Trial) -> Score:
        return score(prepare(trial, folds, threads), folds, trial.fold, scratch, stop_if_closed)

    with ThreadPoolExecutor(1) as pool:
        try:
            yield Workers(1, lambda trial: pool.submit(run, trial))
        finally:
            closed.set()


@contextmanager
def _processes(
    spec: Spec, folds: Folds, count: int, threads: int, scratch: Path
) -> Iterator[Workers]:
    # Not forked: this process already has threads, torch's and polars' among them.
    context = multiprocessing.get_context("spawn")
    lifeline, held = context.Pipe(duplex=False)
    arguments = (lifeline, spec, folds.count, folds.format_1, folds.whole.clients.fingerprint())
    try:
        with lifeline, ProcessPoolExecutor(count, context, _start, arguments) as pool, held:
            # A worker that cannot start should fail before a trial is in the journal.
            for started in [pool.submit(os.getpid) for _ in range(count)]:
                started.result()
            yield Workers(count, lambda trial: pool.submit(_run, trial, threads, scratch))
    except BrokenExecutor:
        raise RunError(
            "A worker process was lost. The usual cause is too little memory, as each holds the "
            "data: lower run.threads, then continue with --resume."
        ) from None


def _start(lifeline: Connection, spec: Spec, count: int, format_1: bool, fingerprint: int) -> None:
    global _folds
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # What Ctrl-C stops is up to the driver.
    threading.Thread(target=_end_with, args=(lifeline,), daemon=True).start()
    _folds = load_folds(spec if format_1 else in_own_units(spec), count, format_1)
    if _folds.whole.clients.fingerprint() != fingerprint:
        raise RunError("The data has changed since the search was planned. Restore it.")


def _end_with(lifeline: Connection) -> None:
    """The driver's end closes when it is done, and when it is killed."""
    lifeline.poll(None)
    os._exit(0)


def _run(trial: Trial, threads: int, scratch: Path) -> Score:
    return score(prepare(trial, _folds, threads), _folds, trial.fold, scratch)
