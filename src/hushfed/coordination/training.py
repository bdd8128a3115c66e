"""A run's rounds, from its checkpoint to its last charge."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from threading import Event
from typing import Protocol

from hushfed.coordination.figures import Figures, Observer
from hushfed.coordination.saving import Checkpoints, Save, Saved
from hushfed.coordination.subject import Subject
from hushfed.errors import RunError
from hushfed.rounds.correlation import past_lost_rounds
from hushfed.rounds.draws import Draws
from hushfed.rounds.fleet import Fleet, Foresight
from hushfed.rounds.server import RoundCounts, run_round
from hushfed.rounds.server_optimizer import ServerOptimizer
from hushfed.rounds.state import State
from hushfed.runs.budget import LedgerBudget
from hushfed.runs.chain import Chain
from hushfed.runs.checkpoint import Arrays
from hushfed.runs.ledger import Ledger
from hushfed.runs.reserving import Reservation
from hushfed.runs.round_log import RoundLog
from hushfed.runs.summary import Cost, Stopped, Summary

# Waits, before a round is charged, until the fleet is ready or the event is set.
Pause = Callable[[Event], None]
CHECKPOINT_SECONDS = 1.0


class RunFleet(Fleet, Protocol):
    """A fleet over a whole run."""

    @property
    def foresight(self) -> Foresight | None: ...

    def begin(self, state: State, kept: Arrays, books: Callable[[], Chain]) -> None:
        """Before the first charge. `kept` is what it gave the checkpoint, if there is one."""

    def kept(self) -> Arrays:
        """What it needs to go on from here. They are written later, so they must not change."""

    def conclude(self, summary: Summary, state: State) -> Summary:
        """With its own figures added. The model is sealed by now."""


class Training:
    def __init__(
        self,
        subject: Subject,
        fleet: RunFleet,
        ledger: Ledger,
        checkpoints: Checkpoints,
        saved: Saved | None,
    ) -> None:
        self._fleet, self._ledger, self._checkpoints = fleet, ledger, checkpoints
        self._plan, self._spec = subject.plan, subject.plan.spec
        layout, rounds = subject.learner.layout, self._spec.training.rounds
        self._optimizer = ServerOptimizer(self._spec.server, rounds, layout.trainable_size)
        first = layout.read(subject.learner.module)
        start = saved or Saved(self._plan.first_state(first, fleet.roster), Cost(), {})
        state, self.cost, self._kept = start.state, start.cost, start.kept
        # A seeded round can be replayed. Any other round that was charged must not be lost.
        self._charges_are_final = self._plan.claim is not None and self._spec.seed is None
        lost = ledger.chain.charges - state.round if self._charges_are_final else 0
        self.state = state
        if self._is_stale():  # Format 1 charged the rounds after an early stop.
            lost = 0
        if lost and state.correlation and not saved:
            raise RunError(
                "Correlated noise goes on from the checkpoint, which is missing. "
                "Restore it, or choose another --out."
            )
        self.state = past_lost_rounds(self._plan, replace(state, lost=lost))
        self.figures, self._draws = Figures(subject), Draws(self._plan, fleet, fleet.foresight)
        self._withholds_statistics = subject.real and self._plan.claim is not None
        # The charges, in all, that the run's own budget pays for.
        self.wanted = self._plan.affordable(self._spec.training.rounds + lost)
        self._allow(self.wanted)

    def run(
        self, reservation: Reservation, interrupted: Event, observe: Observer, pause: Pause | None
    ) -> Stopped:
        """Until the reserved charges are made. The last state is on disk when it returns."""
        self._allow(reservation.allowed.charges)
        self._reservation = reservation
        self._fleet.begin(self.state, self._kept, lambda: self._ledger.chain)
        stopped = self._rounds(interrupted, observe, pause)
        started = time.perf_counter()
        self._save(self._checkpoints.save)
        self._add_cost(seconds=time.perf_counter() - started)
        return stopped

    def _allow(self, charges: int) -> None:
        self._budget = LedgerBudget(self._ledger, charges)
        self._last_round = max(charges - self.state.lost, self.state.round)
        sealed = self._ledger.chain.sealed
        if self._charges_are_final and sealed and sealed.rounds > self._last_round:
            raise RunError(
                f"The checkpoint is at round {self.state.round}, and the budget cannot take it "
                f"back to the saved model's round {sealed.rounds}. Restore the newer checkpoint."
            )

    def _rounds(self, interrupted: Event, observe: Observer, pause: Pause | None) -> Stopped:
        with (
            closing(RoundLog(self._checkpoints.folder.rounds, self.state.round)) as log,
            self._checkpoints.in_background(self._fleet) as save,
        ):
            self._save(self._checkpoints.save)
            observe(self.figures.progress(self.state, self._last_round))
            while self._can_go_on():
                if pause:
                    pause(interrupted)
                if interrupted.is_set():
                    return "interrupted"
                line = self._round(log, save)
                observe(self.figures.progress(self.state, self._last_round, line))
        if self._is_stale() and self.state.round < self._last_round:
            return "early"
        return "rounds" if self.state.round == self._spec.training.rounds else "budget"

    def _is_stale(self) -> bool:
        stopping, best = self._spec.early_stopping, self.state.best
        return bool(stopping and best and self.state.round - best[0] >= stopping.patience)

    def _can_go_on(self) -> bool:
        number, event = self.state.round + 1, self._plan.mechanism_for(self.state).event
        return (
            not self._is_stale()
            and number <= self._last_round
            and (not event or self._budget.covers(number, event))
        )

    def _round(self, log: RoundLog, save: Save) -> dict[str, object]:
        started = time.perf_counter()
        self._admit_new_clients(save)
        self.state, counts = run_round(
            self._plan, self._optimizer, self.state, self._fleet, self._budget, self._draws
        )
        if counts.aborted and not self._reservation.enter_abort():
            self._last_round = self.state.round
        if self._withholds_statistics:
            self.state = replace(self.state, rejected=0)
        self._add_cost(counts, time.perf_counter() - started)
        if self._spec.early_stopping:
            loss, best = self.figures.watched_loss(self.state), self.state.best
            if loss < (best[1] if best else math.inf):
                self.state = replace(self.state, best=(self.state.round, loss))
        figures = self.figures.for_log(self.state, self._last_round, not self._can_go_on())
        started = time.perf_counter()
        line = counts.line_without_statistics() if self._withholds_statistics else counts.line()
        line |= figures
        log.append(line)
        if self._charges_are_final or started - self._saved_at > CHECKPOINT_SECONDS:
            self._save(save)
        self._add_cost(seconds=time.perf_counter() - started)
        return line

    def _admit_new_clients(self, save: Save) -> None:
        before, self.state = self.state, self.state.grown_to(self._fleet.roster)
        # A lost round's cohort is worked out again from the checkpoint, so that needs this roster.
        if self.state is not before and self.state.correlation:
            self._save(save)
            self._checkpoints.wait()

    def _add_cost(self, counts: RoundCounts | None = None, seconds: float = 0.0) -> None:
        cost = self.cost
        self.cost = Cost(
            client_updates=cost.client_updates + (counts.completing if counts else 0),
            train_seconds=cost.train_seconds + seconds,
            bytes_up=cost.bytes_up + (counts.bytes_up if counts else 0),
            bytes_down=cost.bytes_down + (counts.bytes_down if counts else 0),
        )

    def _save(self, save: Save) -> None:
        save(Saved(self.state, self.cost, self._fleet.kept()), self._ledger.chain.head)
        self._saved_at = time.perf_counter()
