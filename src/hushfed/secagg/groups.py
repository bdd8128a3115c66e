"""The groups that a spec's secure sums are formed of: their rules and sizes."""

import math

from hushfed.secagg.sizing import Policy
from hushfed.spec.schema import Spec


def policy_of(spec: Spec, population: int) -> Policy:
    options = spec.secure_aggregation
    assert options
    return Policy(
        max_dropout=options.max_dropout,
        max_corrupt=options.max_corrupt,
        least=max(spec.training.min_cohort // (spec.aggregation.buckets or 1), 2),
        signers=population if options.signed else 0,
    )


def most_clients(spec: Spec, population: int) -> int:
    """A public bound on any group. A Poisson cohort passes it less than once in 10³⁰ rounds."""
    training = spec.training
    if training.sampling == "all":
        return population
    later = (spec.schedule and spec.schedule.cohort) or ()
    cohort = max(training.cohort or 0, *later, spec.controller.max_cohort if spec.controller else 0)
    return cohort if training.sampling == "fixed" else cohort + 12 * math.isqrt(cohort) + 60


def worst_noise_surplus(spec: Spec, clients: int) -> float:
    """The most that a whole group's distributed noise can be, in times the variance needed."""
    options = spec.secure_aggregation
    assert options
    honest_share = 0.0 if options.signed else 1 - options.max_dropout - options.max_corrupt
    return 2 / max(honest_share, 2 / clients)
