"""The groups that a spec's secure sums are formed of: their rules, sizes and chance of failing."""

import math

import numpy as np

from hushfed.privacy.sampling import Fixed, Poisson
from hushfed.secagg.sizing import Policy, size_group
from hushfed.spec.schema import Spec

NEGLIGIBLE = 1e-40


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


def abort_probability(spec: Spec, sampler: Poisson | Fixed, eligible: int) -> float:
    """A bound on the chance that a round's sum fails, with or without any one client."""
    from scipy.stats import binom, hypergeom

    most, dropout = most_clients(spec, sampler.population), spec.population.dropout
    sizes, policy = np.arange(most + 1), policy_of(spec, sampler.population)
    if isinstance(sampler, Fixed):
        chances = hypergeom.pmf(
            sizes, sampler.population, [[eligible], [eligible - 1]], sampler.cohort
        )
        beyond = 0.0
    else:
        chances = binom.pmf(sizes, [[eligible], [eligible - 1]], sampler.rate)
        beyond = binom.sf(most, eligible, sampler.rate)
    failing = np.ones(len(sizes))
    for size in np.flatnonzero(chances.max(axis=0) > NEGLIGIBLE).tolist():
        if sizing := size_group(size, policy):
            failing[size] = binom.sf(sizing.dropouts, size, dropout)
            if not sizing.complete:  # A client loses too many neighbours, or the ring is cut.
                starved = binom.cdf(sizing.threshold - 1, sizing.neighbours, 1 - dropout)
                failing[size] += size * (starved + dropout ** (sizing.neighbours // 2))
    return min(float((chances @ failing).max() + beyond), 1.0)
