"""A run from its folder's opening to its summary, over any fleet."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

from msgspec.structs import replace as replace_field
from torch import nn

from hushfed.coordination.figures import Observer
from hushfed.coordination.interrupts import deferred_interrupts
from hushfed.coordination.notes import outcome_notes
from hushfed.coordination.saving import Checkpoints, Saved, seal_model
from hushfed.coordination.subject import Subject
from hushfed.coordination.training import Pause, RunFleet, Training
from hushfed.coordination.warm_start import with_own_noise
from hushfed.errors import SpecError
from hushfed.privacy.statement import state as state_claim
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure_forecast import secure_figures
from hushfed.runs.caveats import caveats
from hushfed.runs.chain import Chain
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import began_in_format_1
from hushfed.runs.opening import Opening, open_run
from hushfed.runs.reserving import Allowance, allowance, population_of, reserved
from hushfed.runs.summary import Rounds, Stopped, Summary, write_summary


def conduct(
    subject: Subject,
    folder: RunFolder,
    resume: bool,
    open_fleet: Callable[[Plan], AbstractContextManager[RunFleet]],
    observe: Observer | None = None,
    pause: Pause | None = None,
) -> tuple[nn.Module, Summary]:
    """Write all of a run's folder but the report. The fleet gets the plan that really runs."""
    checkpoints, spec, ledger = Checkpoints.of(folder, subject), subject.plan.spec, None
    parameters = subject.learner.layout.size
    hidden = secure_figures(subject.plan, parameters, began_in_format_1(folder))  # Or a refusal.
    _saved(subject, checkpoints)  # Refuses a wrong resume before the folder is touched.
    opening = open_run(folder, _opening(subject), resume)
    subject = replace(subject, plan=with_own_noise(subject.plan, subject.start))
    with ExitStack() as stack:
        if folder.ledger.exists():
            ledger = stack.enter_context(opening)
            if claim := ledger.chain.opened.claim:
                subject = replace(subject, plan=subject.plan.continuing(claim))
        elif (claim := subject.plan.claim) and (books := population_of(spec)):
            allowance(books, claim, subject.plan.affordable(spec.training.rounds))  # Or a refusal.
        # A new run's folder comes after its fleet, so that a cluster that fails leaves none.
        fleet = stack.enter_context(open_fleet(subject.plan))
        ledger = ledger or stack.enter_context(opening)
        training = Training(subject, fleet, ledger, checkpoints, _saved(subject, checkpoints))
        with (
            deferred_interrupts() as interrupted,
            reserved(spec, folder, ledger, training.wanted) as reservation,
        ):
            stopped = training.run(reservation, interrupted, observe or (lambda _: None), pause)
            module = subject.learner.fresh_module(training.state.params).eval()
            seal_model(folder, ledger, module, subject.interface, training.state.round)
            summary = _summary(subject, training, ledger.chain, stopped, reservation.allowed)
            summary = replace_field(summary, secure_aggregation=hidden)
            summary = fleet.conclude(summary, training.state)
            write_summary(folder.summary, summary)
    return module, summary


def _opening(subject: Subject) -> Opening:
    return Opening(
        spec=subject.plan.spec,
        claim=subject.plan.claim,
        code={role: user_code.source for role, user_code in subject.code.items()},
        start=subject.start,
        clients=subject.clients.training,
    )


def _saved(subject: Subject, checkpoints: Checkpoints) -> Saved | None:
    saved, rounds = checkpoints.load(), subject.plan.spec.training.rounds
    if saved and saved.state.round > rounds:
        raise SpecError(
            f"The run in {checkpoints.folder.path} is at round {saved.state.round}, past "
            f"training.rounds = {rounds}. Raise that, or choose another --out."
        )
    return saved


def _summary(
    subject: Subject, training: Training, chain: Chain, stopped: Stopped, allowed: Allowance
) -> Summary:
    state, privacy = training.state, None
    if claim := chain.claim:
        # Any client may have been in each round that was charged and is not in the state.
        joined = state.most_invitations + chain.priced - state.round
        privacy = state_claim(claim, chain.priced, chain.opened.rehearsal, joined)
    summary = Summary(
        name=subject.plan.spec.name,
        stopped=stopped,
        engine=subject.engine,
        engine_reason=subject.engine_reason,
        rounds=Rounds(completed=state.round - state.aborted, aborted=state.aborted),
        clients=subject.clients,
        quality=training.figures.quality(state, by_segment=True),
        client_quality=training.figures.client_quality(state),
        privacy=privacy,
        cost=training.cost,
        notes=(),
        ledger_head=chain.head,
    )
    notes = (*subject.notes, *allowed.notes, *outcome_notes(subject.plan.spec, state, summary))
    notes += tuple(caveat.text for caveat in caveats(chain, subject.plan.spec))
    return replace_field(summary, notes=notes)
