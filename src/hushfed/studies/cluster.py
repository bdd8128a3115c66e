"""Runs trials as Ray tasks of one core each."""

import pickle
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from hushfed.data.folds import Folds
from hushfed.errors import RunError, first_line
from hushfed.simulation.cluster.crew import free_seats
from hushfed.simulation.cluster.messages import pack_code
from hushfed.simulation.cluster.session import session
from hushfed.simulation.threads import usable_cores
from hushfed.spec.schema import Run
from hushfed.studies.trials import Score, Trial, Workers, prepare, score


@contextmanager
def ray_workers(run: Run, folds: Folds) -> Iterator[Workers]:
    calls: list[Any] = []

    def submit(trial: Trial) -> Future[Score]:
        # Set up here, since the workers need not have the user's files.
        setup: Any = prepare(trial, folds, threads=1)
        calls.append(task.remote(pack_code(replace(setup, dataset=None)), rows, trial.fold))
        future: Future[Score] = calls[-1].future()
        return future

    with session(run.address, run.threads or usable_cores()):
        try:
            if not (cores := sum(seat.threads for seat in free_seats(run.threads))):
                raise RunError("The Ray cluster has no free core. Free some, then use --resume.")
            # Ray's own retries would train again, with new noise, and not be in the journal.
            task = ray.remote(_run).options(num_cpus=1, max_retries=0)
            rows = ray.put(folds.portable())
            yield Workers(cores, submit)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            raise RunError(
                f"A trial failed on Ray ({first_line(cause)}). Mend that, then use --resume."
            ) from error
        finally:
            for call in ray.wait(calls, num_returns=len(calls), timeout=0)[1] if calls else ():
                ray.cancel(call, force=True)


def _run(setup: bytes, folds: Folds, fold: int) -> Score:
    return score(pickle.loads(setup), folds, fold, None)
