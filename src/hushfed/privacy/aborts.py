"""The chance that a round with a secret cohort aborts, from public terms."""

import numpy as np

from hushfed.privacy.claim import Claim
from hushfed.privacy.sampling import Fixed, Poisson
from hushfed.secagg.sizing import most_clients, policy_of, size_group
from hushfed.spec.schema import Spec

NEGLIGIBLE = 1e-40


def abort_chance(spec: Spec, population: int, eligible: int) -> float:
    """The highest of any round of a sampled run, where so many of the population can answer."""
    training, dropout = spec.training, spec.population.expected_dropout
    cohorts = (training.cohort or population, *((spec.schedule and spec.schedule.cohort) or ()))
    kind = Fixed if training.sampling == "fixed" else Poisson
    return max(
        secure_sum_failure(spec, sampler, eligible)
        if spec.secure_aggregation
        else sampler.abort_probability(training.min_cohort, eligible, dropout)
        for sampler in (kind(population, cohort) for cohort in cohorts)
    )


def allows_for_aborts(claim: Claim, spec: Spec) -> bool:
    """Whether the claim sets at least as much aside as the spec calls for."""
    if not (claim.amplified and claim.min_cohort):
        return True
    population = spec.population.size or round((spec.training.cohort or 0) / claim.event.rate)
    # A chance can round to zero, and an allowance of zero would leave an abort unpaid for.
    return 0 < claim.abort_probability >= abort_chance(spec, population, population) * (1 - 1e-9)


def secure_sum_failure(spec: Spec, sampler: Poisson | Fixed, eligible: int) -> float:
    """A bound on the chance that a round's sum fails, with or without any one client."""
    from scipy.stats import binom, hypergeom

    most, dropout = most_clients(spec, sampler.population), spec.population.expected_dropout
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
