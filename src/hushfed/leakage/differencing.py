"""Two secure sums over the same inputs, one of them without one client, give that client away."""

from dataclasses import replace

import numpy as np
from msgspec.structs import replace as replace_key
from torch import Tensor, cosine_similarity

from hushfed.data.clients import Indices
from hushfed.leakage.unrecorded import undisturbed
from hushfed.privacy.calibration import with_multiplier
from hushfed.privacy.receipt import Receipt
from hushfed.randomness import Randomness
from hushfed.rounds.collecting import collect
from hushfed.rounds.fleet import Train
from hushfed.rounds.plan import Plan
from hushfed.runs.release_record import Difference
from hushfed.simulation.runner import open_fleet
from hushfed.simulation.setup import Setup
from hushfed.spec.schema import SecureAggregation

COHORT, TRIALS = 8, 5
FAINT = 1e-9  # Noise that no float32 shows.


def audit_differences(setup: Setup, params: Tensor) -> tuple[Difference, ...]:
    """Without the spec's noise, and with it. Empty where there are too few clients."""
    spec = setup.plan.spec
    eligible = np.flatnonzero(setup.dataset.clients.sizes >= spec.training.min_examples)
    if (cohort := min(len(eligible), COHORT)) < 3:
        return ()
    noisy = _summing(setup.plan, cohort)
    quiet = replace(noisy, claim=noisy.claim and with_multiplier(noisy.claim, FAINT))
    rng, plans = Randomness(spec.setup_seed).generator("differencing"), {False: quiet}
    plans |= {True: noisy} if noisy.claim else {}
    scores: dict[bool, list[tuple[float, float]]] = {noise: [] for noise in plans}
    for trial in range(TRIALS):
        group = rng.choice(eligible, cohort, replace=False)
        first, second = (Train(2 * trial + i, params, bytes([trial]) * 32) for i in (1, 2))
        for noise, plan in plans.items():
            others = _sum(setup, plan, second, group[1:])
            guess = _sum(setup, plan, first, group) - others
            truth = _own_update(setup, quiet, first, group[:1])
            score, prior = (float(cosine_similarity(g, truth, 0, 1e-30)) for g in (guess, others))
            scores[noise].append((score, prior))
    return tuple(
        Difference(
            noise=noise,
            cohort=cohort,
            score=float(np.mean(found, axis=0)[0]),
            spread=float(np.std(found, axis=0, ddof=1)[0]),
            prior_only=float(np.mean(found, axis=0)[1]),
            clients=TRIALS,
        )
        for noise, found in scores.items()
    )


def _summing(plan: Plan, cohort: int) -> Plan:
    """A secure sum of any two or more of `cohort` clients, with the plan's clip and noise."""
    spec, options = plan.spec, plan.spec.aggregation
    secure = spec.secure_aggregation or SecureAggregation()
    return undisturbed(
        replace(plan, population=cohort),
        training=replace_key(spec.training, sampling="all", min_cohort=0),
        aggregation=replace_key(options, rule="mean", buckets=None),
        secure_aggregation=replace_key(
            secure, masks=False, max_corrupt=min(secure.max_corrupt, 0.3)
        ),
        **dict.fromkeys(("schedule", "controller", "evaluation", "compression")),
    )


def _sum(setup: Setup, plan: Plan, request: Train, group: Indices) -> Tensor:
    """As it is released, times the divisor, which the coordinator knows."""
    mechanism = plan.mechanism
    with open_fleet(replace(setup, plan=plan), plan) as fleet:
        tally = collect(plan, request, fleet.call(request, np.sort(group))).tally
    receipt = Receipt(mechanism.event) if mechanism.event else None
    noise = Randomness(plan.spec.seed).stream("noise", request.round)
    update = mechanism.release(tally, receipt, noise).update
    return tally.total if update is None else update * mechanism.denominator(tally)


def _own_update(setup: Setup, plan: Plan, request: Train, client: Indices) -> Tensor:
    """The truth, which only the score sees."""
    with open_fleet(replace(setup, plan=plan), plan) as fleet:
        return fleet.call(request, client).tally().total
