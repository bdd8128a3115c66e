"""A run from its folder's opening to its summary, over any fleet."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any, Protocol

from msgspec.structs import replace as replace_field
from torch import nn

from hushfed.coordination.checkpoints import Checkpoints, Saved, seal_model
from hushfed.coordination.notes import outcome_notes
from hushfed.coordination.progress import Figures, Observer
from hushfed.coordination.setup import Setup, Stage
from hushfed.coordination.stages import StageFleet, Stages, still_open
from hushfed.coordination.warm_start import with_own_noise
from hushfed.errors import RunError, SpecError
from hushfed.privacy.events import Budget
from hushfed.privacy.statement import state as state_claim
from hushfed.rounds.algorithm import PARAMS, Algorithm, State
from hushfed.rounds.fleet import RoundLeftOpen
from hushfed.rounds.plan import Plan
from hushfed.rounds.round import RoundCounts, RoundState, run_round
from hushfed.rounds.secure_sum import secure_figures
from hushfed.runs.caveats import caveats
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import Chain, Ledger, LedgerBudget, began_in_format_1
from hushfed.runs.opening import Opening, open_run
from hushfed.runs.reservation import Reservation, allowance, population_of, reserved
from hushfed.runs.round_log import RoundLog, read_round_log
from hushfed.runs.summary import Cost, Rounds, Stopped, Summary, write_summary

CHECKPOINT_SECONDS = 1.0
Round = Callable[[Algorithm, RoundState, Any, Budget, Plan], tuple[RoundState, RoundCounts]]


class RunFleet(StageFleet, Protocol):
    """A fleet over a whole run."""

    def for_stage(self, stage: Stage) -> AbstractContextManager[StageFleet]:
        """The same clients, or the held-out ones, for a stage before or after the run's rounds."""

    def conclude(self, summary: Summary, state: RoundState) -> Summary:
        """With its own figures added. The model is sealed by now."""


def run_training(
    setup: Setup,
    folder: RunFolder,
    resume: bool,
    open_fleet: Callable[[Plan], AbstractContextManager[RunFleet]],
    observe: Observer | None = None,
    one_round: Round = run_round,
) -> tuple[nn.Module, Summary]:
    """Write all of a run's folder but the report. The fleet gets the plan that really runs."""
    spec, ledger = setup.plan.spec, None
    hidden = secure_figures(
        setup.plan, setup.answer_length, began_in_format_1(folder)
    )  # Or a refusal.
    opening = open_run(folder, _opening(setup), resume)
    setup = replace(setup, plan=with_own_noise(setup.plan, setup.start))
    with ExitStack() as stack:
        checkpoints = Checkpoints(folder, setup)
        _require_resumable(checkpoints, spec.training.rounds)  # Before the folder is touched.
        if folder.ledger.exists():
            ledger = stack.enter_context(opening)
            if claim := ledger.chain.opened.claim:
                setup = replace(setup, plan=setup.plan.continuing(claim))
        elif (claim := setup.plan.claim) and (population := population_of(spec)):
            allowance(
                population, claim, setup.plan.affordable(spec.training.rounds)
            )  # Or a refusal.
        # A new run's folder comes after its fleet, so that a cluster that fails leaves none.
        fleet = stack.enter_context(open_fleet(setup.plan))
        ledger = ledger or stack.enter_context(opening)
        stack.callback(checkpoints.close)  # While the ledger's lock is still held.
        loop = _Loop(setup, fleet, ledger, checkpoints, one_round)
        with (
            deferred_interrupts() as interrupted,
            reserved(spec, folder, ledger, loop.wanted) as reservation,
        ):
            fleet.begin(loop.kept, lambda: ledger.chain)
            stages = Stages(folder, ledger, reservation, fleet.for_stage, interrupted)
            if spec.scaling:
                setup = stages.scaled(setup)
                loop = _Loop(setup, fleet, ledger, checkpoints, one_round)
            stopped = loop.run(reservation, interrupted, observe or (lambda _: None))
            server, quality = loop.chosen.server, None
            if spec.privacy and spec.privacy.evaluate and stopped != "interrupted":
                quality = stages.private_quality(setup, server)
                stopped = stopped if "evaluate" not in stages.unfinished else "interrupted"
            module = setup.result(server)
            statistics = setup.methods.statistics(server) if spec.task_is_statistics else None
            seal_model(
                folder, ledger, module, setup.interface, loop.state.round, quality, statistics
            )
            notes = (*reservation.allowed.notes, *stages.notes)
            summary = replace_field(
                _summary(setup, loop, ledger.chain, stopped, notes),
                secure_aggregation=hidden,
                private_quality=quality,
                stage_costs=stages.costs or None,
            )
            summary = fleet.conclude(summary, loop.chosen)
            write_summary(folder.summary, summary)
    return module, summary


class _Loop:
    """A run's rounds, from its checkpoint to its last charge."""

    def __init__(
        self,
        setup: Setup,
        fleet: RunFleet,
        ledger: Ledger,
        checkpoints: Checkpoints,
        one_round: Round,
    ) -> None:
        self._fleet, self._ledger, self._checkpoints = fleet, ledger, checkpoints
        self._algorithm, self._one_round, self._spec = setup.algorithm, one_round, setup.plan.spec
        self._is_real = setup.is_real  # Real clients answer a check-in round only once.
        self._plan = setup.plan
        saved, claim = checkpoints.load(setup.plan.mechanism), setup.plan.claim
        start = saved or Saved(setup.first_state(fleet.roster), Cost(), {})
        self.state, self.cost, self.kept, self._best = (
            start.state,
            start.cost,
            start.kept,
            start.best,
        )
        self._best_server, self._rewinds = start.best_server, start.rewinds
        rewinds = ledger.chain.rewinds[start.rewinds :]
        self._back_to = checkpoints.earlier(ledger.chain, rewinds[-1]) if rewinds else None
        # A seeded round can be replayed. Any other round that was charged must not be lost.
        self._charges_are_final = claim is not None and self._spec.seed is None
        watches = self._spec.early_stopping and setup.hooks.metrics
        sees_releases = self._spec.training.algorithm or setup.server_optimizer or watches
        if self._spec.checks_in and self._charges_are_final and sees_releases:
            self._one_round = partial(run_round, on_noised=self._close_round)
        # Format 1 charged the rounds after an early stop.
        unsaved = self._charges_are_final and not self._is_stale()
        lost, mechanism = (
            ledger.chain.charges - self.state.round if unsaved else 0,
            self.state.mechanism,
        )
        if self._spec.checks_in:
            sealed, log = ledger.chain.sealed, read_round_log(checkpoints.folder.rounds)
            shown = max(sealed.rounds if sealed else 0, log[-1]["round"] if log else 0)
            lost = still_open(lost, shown > self.state.round)
        if lost and mechanism.replays_cohorts and not saved:
            raise RunError(
                "Correlated noise goes on from the checkpoint, which is missing. "
                "Restore it, or choose another --out."
            )
        self.state = replace(self.state, mechanism=mechanism.after_lost_rounds(lost))
        self.figures, self._withholds_statistics = (
            Figures(setup),
            setup.is_real and claim is not None,
        )
        # The charges, in all, that the run's own budget pays for.
        self.wanted = setup.plan.affordable(self._spec.training.rounds + lost)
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
            while self._can_go_on():
                self._fleet.wait_until_ready(interrupted)
                if interrupted.is_set():
                    break
                try:
                    line = self._round(log, reservation)
                except RoundLeftOpen:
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
        if self._spec.checks_in and (self._charges_are_final or self._is_real):
            self._save(wait=True)  # Until then the round is open, and would get other noise.
        figures = self.figures.for_log(self.state, self._last_round, not self._can_go_on())
        with self._timed():
            line = counts.line_without_statistics() if self._withholds_statistics else counts.line()
            log.append(line := line | figures)
            if self._charges_are_final or time.perf_counter() - self._saved_at > CHECKPOINT_SECONDS:
                self._save()
        return line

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
        if self._charges_are_final and sealed and sealed.rounds > self._last_round:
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


def _opening(setup: Setup) -> Opening:
    return Opening(
        spec=setup.plan.spec,
        claim=setup.plan.claim,
        code={role: user_code.source for role, user_code in setup.code.items()},
        start=setup.start,
        clients=setup.clients.training,
    )


def _require_resumable(checkpoints: Checkpoints, rounds: int) -> None:
    if (found := checkpoints.read()) and found[0].round > rounds:
        raise SpecError(
            f"The run in {checkpoints.folder.path} is at round {found[0].round}, past "
            f"training.rounds = {rounds}. Raise that, or choose another --out."
        )


def _summary(
    setup: Setup, loop: _Loop, chain: Chain, stopped: Stopped, notes: tuple[str, ...]
) -> Summary:
    spec, state, privacy = setup.plan.spec, loop.chosen, None
    if claim := chain.claim:
        # Any client may have been in each round that was charged and is not in the state.
        joined = int(state.mechanism.invitations.max(initial=0)) + chain.priced - state.round
        counted = None if spec.checks_in else joined  # There the fleet keeps the counts.
        privacy = state_claim(claim, chain.priced, chain.opened.rehearsal, counted)
    summary = Summary(
        name=spec.name,
        stopped=stopped,
        engine=setup.engine[0],
        engine_reason=setup.engine[1],
        rounds=Rounds(
            completed=state.round - state.aborted, aborted=state.aborted, skipped=state.skipped
        ),
        clients=setup.clients,
        quality=loop.figures.quality(state, by_segment=True),
        client_quality=loop.figures.client_quality(state),
        privacy=privacy,
        cost=loop.cost,
        notes=(),
        ledger_head=chain.head,
    )
    notes = (*setup.notes, *notes, *outcome_notes(spec, state, summary))
    return replace_field(summary, notes=(*notes, *(caveat.text for caveat in caveats(chain, spec))))


STOPPING = b"Stopping after this round. Press Ctrl-C again to stop at once.\n"
CLEAR_LINE = b"\r\x1b[K"


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """The event is set by the first signal. A second one interrupts at once."""
    asked = threading.Event()

    def handle(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()
        # Not through sys.stderr, which the interrupted code may be in the middle of writing to.
        with suppress(OSError):
            os.write(2, (CLEAR_LINE if os.isatty(2) else b"") + STOPPING)

    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    # An ignored signal stays ignored, and a handler from outside Python could not be put back.
    ours = [number for number in signals if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, handle) for number in ours}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
