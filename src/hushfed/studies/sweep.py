"""A search, from its plan to its files."""

import os
import shutil
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from hushfed.privacy.statement import rounded_up
from hushfed.report.wording import count, figure
from hushfed.runs.measures import title_of
from hushfed.studies import reservation
from hushfed.studies.cost import Bill, bill_for
from hushfed.studies.folder import SweepFolder
from hushfed.studies.grid import label
from hushfed.studies.identity import identity_of
from hushfed.studies.journal import Journal, open_journal
from hushfed.studies.planning import Search
from hushfed.studies.results import Ranking, Results, gather, ranking_of, write_results
from hushfed.studies.trials import Score, Trial, Workers
from hushfed.studies.workers import open_workers

Say = Callable[[str], None]
STOPPING = b"Stopping after the trials that are running. Press Ctrl-C again to stop at once.\n"


def run_search(
    search: Search, folder: SweepFolder, resume: bool, say: Say, metric: str | None = None
) -> Results:
    spec, trials, identity = search.spec, search.trials, identity_of(search)
    resumed = folder.journal.exists()
    folder.refuse_overwrite(resume)
    ranking = ranking_of(search, folder, metric)
    with ExitStack() as stack, ExitStack() as machines:
        journal = stack.enter_context(open_journal(folder.journal, identity)) if resumed else None
        pending = [trial for trial in trials if not (journal and journal.score(trial))]
        bill = _bill(search, journal, pending)
        if pending:
            reservation.check(spec, bill, journal.tokens if journal else ())
            opening = open_workers(spec, search.folds, len(pending), folder.scratch)
            workers = machines.enter_context(opening)
        if journal is None:  # After the workers, so that a cluster that fails leaves no folder.
            folder.refuse_overwrite(resume=False)
            folder.make()
            journal = stack.enter_context(open_journal(folder.journal, identity))
        stack.callback(shutil.rmtree, folder.scratch, ignore_errors=True)
        if pending:
            reservation.reserve(spec, bill, journal, folder.path, settled=False)
            folder.scratch.mkdir(exist_ok=True)
            cost = f", at ε = {rounded_up(bill.price.epsilon)} in all" if bill else ""
            say(f"Searching {spec.name}: {count(len(pending), 'trial')} to run{cost}")
            _run(pending, workers, journal, partial(_report, search, journal, say, ranking))
        results = gather(search, journal, bill, ranking)
        write_results(folder, results, search.points[results.rows[0].point].spec)
        if pending:
            reservation.reserve(spec, bill, journal, folder.path, settled=True)
    return results


def _bill(search: Search, journal: Journal | None, pending: list[Trial]) -> Bill | None:
    """For the attempts so far and those to come. A seeded one only repeats itself."""
    attempts, rehearsal = search.trials, search.spec.seed is not None
    if journal and not rehearsal:
        attempts = [t for t in search.trials for _ in range(journal.attempts(t))] + pending
    return bill_for(attempts, search.folds.count, rehearsal)


def _report(
    search: Search, journal: Journal, say: Say, ranking: Ranking | None, trial: Trial, score: Score
) -> None:
    done = [journal.score(each) is not None for each in search.trials]
    where = f"{label(search.points[trial.point].settings)}, fold {trial.fold + 1}"
    found = "diverged"
    if figures := score.metrics:
        wanted = ranking.measure if ranking else "log_loss"
        shown = wanted if wanted in figures else "loss"
        found = f"{title_of(shown)} {figure(shown, figures[shown])}"
    say(f"{sum(done)}/{len(done)}  {where}: {found}")


def _run(
    trials: list[Trial], workers: Workers, journal: Journal, report: Callable[[Trial, Score], None]
) -> None:
    """After a failure or Ctrl-C, the trials that are running are paid for, so they may finish."""
    waiting = deque(trials)
    running: dict[Future[Score], Trial] = {}
    stops: list[BaseException] = []
    with _first_interrupt_into(stops):
        while running or (waiting and not stops):
            try:
                while waiting and not stops and len(running) < workers.count:
                    journal.begin(trial := waiting.popleft())
                    running[workers.submit(trial)] = trial
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    trial = running.pop(future)
                    journal.finish(trial, future.result())
                    report(trial, future.result())
            except Exception as error:
                stops.append(error)
    if stops:
        raise stops[0]


@contextmanager
def _first_interrupt_into(stops: list[BaseException]) -> Iterator[None]:
    """Raised where it lands, it could part a trial from its entry in the journal."""

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, before)
        stops.append(KeyboardInterrupt())
        with suppress(OSError):  # Not through sys.stderr, which may be in the middle of a line.
            os.write(2, STOPPING)

    before = signal.getsignal(signal.SIGINT)
    if not (callable(before) and threading.current_thread() is threading.main_thread()):
        yield
        return
    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
