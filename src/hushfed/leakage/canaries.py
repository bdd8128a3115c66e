"""An empirical ε: canaries go through the plan's real sampler, clip, sum and noise."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from msgspec.structs import replace as replace_key

from hushfed.coordination.setup import LocalSetup
from hushfed.leakage import canary_bounds
from hushfed.leakage.canary_bounds import Scores
from hushfed.leakage.canary_clients import with_canaries
from hushfed.leakage.unrecorded import next_state, seeds, undisturbed
from hushfed.rounds.algorithm import PARAMS
from hushfed.rounds.plan import Plan
from hushfed.runs.release_record import Canaries
from hushfed.simulation.runner import open_fleet
from hushfed.spec.schema import Aggregation, Server

CANARIES, CONTROLS = 10_000, 2_000_000
# Work is counted in values that are noised, and a call's overhead as so many of them.
WORK, ROUND, UPLOAD = 5e8, 30_000, 4_000


@dataclass(frozen=True)
class _Design:
    canaries: int
    controls: int  # Weights that nobody pushes: each is a canary that was left out.
    rounds: int
    runs: int


def audit_canaries(setup: LocalSetup, effort: float) -> Canaries | None:
    if (claim := setup.plan.claim) is None:
        return None
    mechanism = (plan := _bare(setup.plan)).mechanism
    by_rows = (
        mechanism.noises_uploads and not mechanism.dp_sgd
    ) or plan.spec.secure_aggregation is not None
    design = _design(plan, by_rows, effort)
    width = design.canaries + design.controls
    setup = with_canaries(replace(setup, plan=plan), design.canaries, width, by_rows)
    runs = np.stack(
        [
            _released(setup, replace(plan, spec=replace_key(plan.spec, seed=seed)), design.rounds)
            for seed in seeds(plan.spec.seed, design.runs)
        ]
    )
    present, absent = runs[:, : design.canaries].ravel(), runs[:, design.canaries :].ravel()
    return Canaries(
        claimed=replace_key(claim, inherited=None).epsilon(design.rounds),
        rounds=design.rounds,
        estimate=canary_bounds.estimate(present, absent, claim.delta),
        lower_bound=canary_bounds.lower_bound(present, absent, claim.delta),
        ceiling=canary_bounds.ceiling(len(present), len(absent), claim.delta),
        canaries=len(present),
        controls=len(absent),
    )


def _bare(plan: Plan) -> Plan:
    """The mechanism alone: whatever comes before the clip or after the noise can only hide more."""
    spec, options = plan.spec, plan.spec.aggregation
    training = replace_key(
        spec.training,
        algorithm=None,
        optimizer="sgd",
        lr=1.0,
        momentum=0.0,
        proximal=0.0,
        min_examples=1,
    )
    sections = dict.fromkeys(("evaluation", "compression", "personalisation"))
    if plan.mechanism.dp_sgd:  # One client holds them all, in every round.
        batch = spec.training.batch_size if spec.trains_by_fedavg else "full"
        epochs = spec.training.local_epochs if spec.trains_by_fedavg else 1
        training = replace_key(
            training,
            sampling="all",
            min_cohort=0,
            batch_size=batch,
            local_epochs=epochs,
            min_examples=spec.training.min_examples,
        )
        plan, sections["secure_aggregation"] = replace(plan, population=1), None
    return undisturbed(
        plan,
        training=training,
        server=Server(),
        aggregation=Aggregation(
            weighting="equal",
            clip=options.clip,
            initial_clip=options.initial_clip,
            clip_quantile=options.clip_quantile,
        ),
        **sections,
    )


def _design(plan: Plan, by_rows: bool, effort: float) -> _Design:
    """Half of the work goes to rounds and runs, and half to more controls."""
    mechanism, half = plan.mechanism, WORK * effort / 2
    canaries, passes, overhead = min(plan.population, CANARIES), 1, ROUND
    if dp_sgd := mechanism.dp_sgd:
        canaries, passes, overhead = CANARIES, dp_sgd.steps, ROUND * dp_sgd.steps
    elif by_rows:
        canaries, passes = min(canaries, CANARIES // 10), mechanism.sampler.cohort
        overhead += UPLOAD * passes
    least = overhead + 2 * canaries * passes
    rounds = max(min(int(half / least), plan.affordable(plan.spec.training.rounds)), 1)
    runs = max(min(int(half / least / rounds), -(-CANARIES // canaries)), 2)
    controls = int(min(half / passes / rounds, CONTROLS * min(effort, 10)) / runs)
    return _Design(canaries, max(controls, canaries), rounds, runs)


def _released(setup: LocalSetup, plan: Plan, rounds: int) -> Scores:
    """The sum of one run's releases, each in units of its own clip."""
    zeros = torch.zeros(setup.learner.layout.size)
    setup, total = replace(setup, plan=plan), np.zeros(len(zeros))
    state = setup.first_state(plan.population)
    with open_fleet(setup, plan) as fleet:
        for _ in range(rounds):
            mechanism, state = (
                state.mechanism,
                replace(state, server=state.server | {PARAMS: zeros}),
            )
            if (after := next_state(setup, fleet, state)) is None:
                break
            total += after.params.numpy() * (
                mechanism.sampler.cohort / (mechanism.clipper.clip or 1)
            )
            state = after
    return total
