"""A run from its folder's opening to its summary, over any fleet."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Protocol

from msgspec.structs import replace as replace_field
from torch import nn

from hushfed.coordination.checkpoints import Checkpoints, seal_model
from hushfed.coordination.loop import ResumableFleet, Round, TrainingLoop
from hushfed.coordination.notes import outcome_notes
from hushfed.coordination.progress import Observer
from hushfed.coordination.setup import Setup, Stage
from hushfed.coordination.stages import Stages
from hushfed.coordination.warm_start import with_own_noise
from hushfed.errors import SpecError
from hushfed.privacy.statement import state as state_claim
from hushfed.rounds.plan import Plan
from hushfed.rounds.round import RoundState, run_round
from hushfed.rounds.secure_sum import secure_figures
from hushfed.runs.caveats import caveats
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import Chain, began_in_format_1
from hushfed.runs.opening import Opening, open_run
from hushfed.runs.reservation import allowance, population_of, reserved
from hushfed.runs.summary import Rounds, Stopped, Summary, write_summary


class RunFleet(ResumableFleet, Protocol):
    """A fleet over a whole run."""

    def for_stage(self, stage: Stage) -> AbstractContextManager[ResumableFleet]:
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
    # This and `allowance` may refuse the run, and so come before anything is written.
    hidden = secure_figures(setup.plan, setup.answer_length, began_in_format_1(folder))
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
            allowance(population, claim, setup.plan.affordable(spec.training.rounds))
        # A new run's folder comes after its fleet, so that a cluster that fails leaves none.
        fleet = stack.enter_context(open_fleet(setup.plan))
        ledger = ledger or stack.enter_context(opening)
        stack.callback(checkpoints.close)  # While the ledger's lock is still held.
        loop = TrainingLoop(setup, fleet, ledger, checkpoints, one_round)
        with (
            deferred_interrupts() as interrupted,
            reserved(spec, folder, ledger, loop.wanted) as reservation,
        ):
            fleet.begin(loop.kept, lambda: ledger.chain)
            stages = Stages(folder, ledger, reservation, fleet.for_stage, interrupted)
            if spec.scaling:
                setup = stages.scaled(setup)
                loop = TrainingLoop(setup, fleet, ledger, checkpoints, one_round)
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
    setup: Setup, loop: TrainingLoop, chain: Chain, stopped: Stopped, notes: tuple[str, ...]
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
