"""Round after round, from a checkpoint to the last charge that the budget pays for."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace as replace_field

from hushfed.coordination.checkpoints import Checkpoints, Saved
from hushfed.coordination.progress import Figures, Observer
from hushfed.coordination.setup import Setup
from hushfed.errors import RunError
from hushfed.privacy.events import Budget
from hushfed.rounds.algorithm import PARAMS, Algorithm, State
from hushfed.rounds.fleet import Fleet, RoundLeftOpen
from hushfed.rounds.plan import Plan
from hushfed.rounds.round import RoundCounts, RoundState, run_round
from hushfed.runs.checkpoint import Arrays
from hushfed.runs.ledger import Chain, Ledger, LedgerBudget
from hushfed.runs.reservation import Reservation
from hushfed.runs.round_log import RoundLog, read_round_log
from hushfed.runs.summary import Cost, Stopped

CHECKPOINT_SECONDS = 1.0
Round = Callable[[Algorithm, RoundState, Any, Budget, Plan], tuple[RoundState, RoundCounts]]
Outcome = TypeVar("Outcome")


class ResumableFleet(Fleet, Protocol):
    def begin(self, kept: Arrays, ledger: Callable[[], Chain]) -> None:
        """Before the first charge. `kept` is what it gave the checkpoint, if there is one."""

    def kept(self) -> Arrays:
        """What it needs to go on from here. They are written later, so they must not change."""

    def wait_until_ready(self, interrupted: Event) -> None:
        """Before each charge. It gives up when the event is set."""


def lost_rounds(plan: Plan, unsaved: int, released: bool) -> int:
    """How many of the rounds that the ledger has and the checkpoint lacks cannot be run again.

    A check-in round is saved before its result is used, so an unsaved one is still open, unless
    the folder shows that it was `released`.
    """
    if not (unsaved and plan.charges_are_final):
        return 0
    if not plan.spec.checks_in:
        return unsaved
    if unsaved > 1 or released:
        raise RunError(
            "The checkpoint is older than the ledger, and a check-in round cannot be given out "
            "twice. Restore the newer checkpoint."
        )
    return 0


def unless_interrupted(
    fleet: ResumableFleet, interrupted: Event, one_round: Callable[[], Outcome]
) -> Outcome | None:
    """Run it once the fleet is ready. None if it was not begun, or was left open."""
    fleet.wait_until_ready(interrupted)
    if interrupted.is_set():
        return None
    try:
        return one_round()
    except RoundLeftOpen:
        return None


class TrainingLoop:
    """A run's own rounds, with their log, early stopping and any rewind."""

    def __init__(
        self,
        setup: Setup,
        fleet: ResumableFleet,
        ledger: Ledger,
        checkpoints: Checkpoints,
        one_round: Round,
    ) -> None:
        plan, spec = setup.plan, setup.plan.spec
        self._fleet, self._ledger, self._checkpoints = fleet, ledger, checkpoints
        self._plan, self._spec, self._algorithm = plan, spec, setup.algorithm
        self._withholds_statistics = setup.is_real and plan.claim is not None
        # Until it is saved a check-in round is open: it would get other noise, or other answers.
        self._saves_at_once = spec.checks_in and (plan.charges_are_final or setup.is_real)
        watches = spec.early_stopping and setup.hooks.metrics
        sees_releases = spec.training.algorithm or setup.server_optimizer or watches
        if spec.checks_in and plan.charges_are_final and sees_releases:
            one_round = partial(run_round, on_noised=self._close_round)
        self._one_round = one_round

        saved = checkpoints.load(plan.mechanism)
        start = saved or Saved(setup.first_state(fleet.roster), Cost(), {})
        self.state, self.cost, self.kept = start.state, start.cost, start.kept
        self._best, self._best_server, self._rewinds = start.best, start.best_server, start.rewinds
        rewinds = ledger.chain.rewinds[start.rewinds :]
        self._back_to = checkpoints.earlier(ledger.chain, rewinds[-1]) if rewinds else None

        # Format 1 charged the rounds after an early stop.
        unsaved = 0 if self._is_stale() else ledger.chain.charges - self.state.round
        lost = lost_rounds(plan, unsaved, spec.checks_in and self._last_shown() > self.state.round)
        if lost and self.state.mechanism.replays_cohorts and not saved:
            raise RunError(
                "Correlated noise goes on from the checkpoint, which is missing. "
                "Restore it, or choose another --out."
            )
        self.state = replace(self.state, mechanism=self.state.mechanism.after_lost_rounds(lost))
        self.figures = Figures(setup)
        # The charges, in all, that the run's own budget pays for.
        self.wanted = plan.affordable(spec.training.rounds + lost)
        self._allow(self.wanted)

    def run(self, reservation: Reservation, interrupted: Event, observe: Observer) -> Stopped:
        """Until the reserved charges are made. The last state is on disk when it returns."""
        self._allow(reservation.allowed.charges)
        # An open round's answers are to the model that was sent out, so that round closes first.
        charged = self._ledger.chain.charges > self.state.round or not self._plan.claim
        if not (self._spec.checks_in and charged and self._can_go_on()):
            self._go_back()
        with closing(RoundLog(self._checkpoints.folder.rounds, self.state.round)) as log:
            self._save(wait=True)
            observe(self.figures.progress(self.state, self._last_round))
            one_round = partial(self._round, log, reservation)
            while self._can_go_on():
                if (line := unless_interrupted(self._fleet, interrupted, one_round)) is None:
                    break
                observe(self.figures.progress(self.state, self._last_round, line))
        with self._timed():
            self._save(wait=True)
        if self._can_go_on():
            return "interrupted"
        if self._is_stale() and self.state.round < self._last_round:
            return "early"
        return "rounds" if self.state.round == self._spec.training.rounds else "budget"

    @property
    def chosen(self) -> RoundState:
        """The last state, which under early stopping has the best round's model."""
        return replace(self.state, server=self._back_to or self.state.server | self._best_server)

    def _round(self, log: RoundLog, reservation: Reservation) -> dict[str, object]:
        sent = self.state.server
        with self._timed():
            self._admit_new_clients()
            self.state, counts = self._one_round(
                self._algorithm, self.state, self._fleet, self._budget, self._plan
            )
            if counts.aborted and not reservation.enter_abort():
                self._last_round = self.state.round
            if self._withholds_statistics:
                self.state = replace(self.state, rejected=0)
        self.cost = self.cost.after(counts.completing, counts.bytes_up, counts.bytes_down)
        if self._back_to is not None:
            self._go_back()
        elif self._spec.early_stopping:
            self._keep_if_best(sent, by_clients=self._spec.early_stopping.watch == "clients")
        if self._saves_at_once:
            self._save(wait=True)
        figures = self.figures.for_log(self.state, self._last_round, not self._can_go_on())
        with self._timed():
            line = counts.line_without_statistics() if self._withholds_statistics else counts.line()
            log.append(line := line | figures)
            is_due = time.perf_counter() - self._saved_at > CHECKPOINT_SECONDS
            if is_due or self._plan.charges_are_final:
                self._save()
        return line

    def _last_shown(self) -> int:
        """The last round whose result the saved model or the log shows."""
        sealed, log = self._ledger.chain.sealed, read_round_log(self._checkpoints.folder.rounds)
        return max(sealed.rounds if sealed else 0, log[-1]["round"] if log else 0)

    def _go_back(self) -> None:
        """Carry out the ledger's last rewind, unless that was done."""
        if self._back_to is not None:
            self.state, self._back_to = replace(self.state, server=self._back_to), None
            self._rewinds, self._best, self._best_server = len(self._ledger.chain.rewinds), None, {}

    def _close_round(self, state: RoundState) -> None:
        """A user's code could show a release and then fail. An open round would give another."""
        self.state = state
        self._save(wait=True)

    def _keep_if_best(self, sent: State, by_clients: bool) -> None:
        loss, server = self.figures.watched_loss(self.state), self.state.server
        if loss < (self._best[1] if self._best else math.inf):
            if self._spec.trains_by_fedavg:  # Clients score the model that they were sent.
                scores = {"scores": server["scores"]} if "scores" in server else {}
                server = scores | {PARAMS: (sent if by_clients else server)[PARAMS]}
            self._best = (self.state.round, loss)
            self._best_server = {name: tensor.clone() for name, tensor in server.items()}

    def _allow(self, charges: int) -> None:
        self._budget = LedgerBudget(self._ledger, charges)
        self._last_round = max(charges - self.state.mechanism.lost, self.state.round)
        sealed = self._ledger.chain.sealed
        if self._plan.charges_are_final and sealed and sealed.rounds > self._last_round:
            raise RunError(
                f"The checkpoint is at round {self.state.round}, and the budget cannot take it "
                f"back to the saved model's round {sealed.rounds}. Restore the newer checkpoint."
            )

    def _is_stale(self) -> bool:
        stopping, best = self._spec.early_stopping, self._best
        return bool(stopping and best and self.state.round - best[0] >= stopping.patience)

    def _can_go_on(self) -> bool:
        number, event = self.state.round + 1, self.state.mechanism.event
        return (
            not self._is_stale()
            and number <= self._last_round
            and (not event or self._budget.covers(number, event))
        )

    def _admit_new_clients(self) -> None:
        mechanism = self.state.mechanism
        if (grown := mechanism.with_roster(self._fleet.roster)) is not mechanism:
            self.state = replace(self.state, mechanism=grown)
            if mechanism.replays_cohorts:  # From the checkpoint, so that needs this roster.
                self._save(wait=True)

    def _save(self, wait: bool = False) -> None:
        saved = Saved(
            self.state, self.cost, self._fleet.kept(), self._best, self._best_server, self._rewinds
        )
        self._checkpoints.save(saved, self._ledger.chain)
        if wait:
            self._checkpoints.wait()
        self._saved_at = time.perf_counter()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds = self.cost.train_seconds + time.perf_counter() - started
        self.cost = replace_field(self.cost, train_seconds=seconds)
