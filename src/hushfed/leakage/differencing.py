"""Two secure sums over the same inputs, one of them without one client, give that client away."""

from dataclasses import replace

import numpy as np
from msgspec.structs import replace as replace_key
from torch import Tensor, cosine_similarity

from hushfed.coordination.setup import LocalSetup
from hushfed.data.clients import Indices
from hushfed.privacy.calibration import with_multiplier
from hushfed.privacy.events import Receipt
from hushfed.randomness import Randomness
from hushfed.rounds.algorithm import Request
from hushfed.rounds.plan import Plan
from hushfed.runs.audit_record import Difference
from hushfed.simulation.runner import open_fleet
from hushfed.simulation.unrecorded import undisturbed
from hushfed.spec.schema import SecureAggregation

COHORT, TRIALS = 8, 5
FAINT = 1e-9  # Noise that no float32 shows.


def audit_differences(setup: LocalSetup, params: Tensor) -> tuple[Difference, ...]:
    """Without the spec's noise, and with it. Empty where there are too few clients."""
    spec = setup.plan.spec
    eligible = np.flatnonzero(setup.dataset.unit_counts >= spec.training.min_examples)
    if (cohort := min(len(eligible), COHORT)) < 3:
        return ()
    noisy = _summing(setup.plan, cohort)
    quiet = replace(noisy, claim=noisy.claim and with_multiplier(noisy.claim, FAINT))
    rng, plans = Randomness(spec.setup_seed).generator("differencing"), {False: quiet}
    plans |= {True: noisy} if noisy.claim else {}
    scores: dict[bool, list[tuple[float, float]]] = {noise: [] for noise in plans}
    for trial in range(TRIALS):
        group = rng.choice(eligible, cohort, replace=False)
        first, second = (
            Request.to_train(2 * trial + i, params, bytes([trial]) * 32) for i in (1, 2)
        )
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
        training=replace_key(
            spec.training, sampling="all", min_cohort=0, schedule="constant", warmup_rounds=0
        ),
        aggregation=replace_key(options, rule="mean", buckets=None),
        secure_aggregation=replace_key(
            secure, masks=False, max_corrupt=min(secure.max_corrupt, 0.3)
        ),
        **dict.fromkeys(("schedule", "controller", "evaluation", "compression")),
    )


def _sum(setup: LocalSetup, plan: Plan, request: Request, group: Indices) -> Tensor:
    """As it is released, times the divisor, which the coordinator knows."""
    mechanism = plan.mechanism.at_charge(request.round)
    with open_fleet(replace(setup, plan=plan), plan) as fleet:
        total = fleet.sum(request, np.sort(group), receipt := Receipt(mechanism.event)).total
    if plan.spec.helper_adds_noise:  # The coordinator would not add its own.
        return total.total
    release, _ = mechanism.release(total, receipt)
    return total.total if release is None else release.mean * release.count


def _own_update(setup: LocalSetup, plan: Plan, request: Request, client: Indices) -> Tensor:
    """The truth, which only the score sees."""
    with open_fleet(replace(setup, plan=plan), plan) as fleet:
        return fleet.call(request, client).plain_sum().total
