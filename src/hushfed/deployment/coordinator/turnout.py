"""How many clients a sampled round waits for, and whether a run got the updates that it planned."""

from bisect import bisect_left

from hushfed.rounds.plan import Plan
from hushfed.runs.summary import Summary
from hushfed.secagg.sizing import policy_of, size_group

TOLERABLE_ABORTS = 0.01
UNLIKELY = 1e-3


def fewest_present(plan: Plan) -> int:
    """Over half of the units that the plan counts on, and enough that an abort is no likelier.

    It follows from the plan alone, and is compared with the whole roster, never with a cohort.
    """
    from scipy.stats import binom, hypergeom

    spec, population, sampler = plan.spec, plan.population, plan.mechanism.sampler
    counted_on = int(population * (1 - spec.population.expected_dropout))
    least = spec.training.min_cohort
    if spec.secure_aggregation:
        policy = policy_of(spec, population)
        group = next((n for n in range(2, population) if size_group(n, policy)), population)
        least = max(least, group * (spec.aggregation.buckets or 1))

    def aborts(present: int) -> float:
        if sampler.name == "fixed":
            return float(hypergeom.cdf(least - 1, population, present, sampler.cohort))
        return float(binom.cdf(least - 1, present, sampler.rate))

    allowed = plan.claim.abort_probability if plan.claim else 0.0
    tolerable = max(allowed or TOLERABLE_ABORTS, 2 * aborts(counted_on))
    likely = bisect_left(range(counted_on), True, key=lambda n: aborts(n) <= tolerable)
    return min(max(counted_on // 2 + 1, least, likely), population)


def shortfall(plan: Plan, summary: Summary) -> str | None:
    """Says so where under half of the planned updates came, and chance does not explain it."""
    from scipy.stats import binom

    spec, population = plan.spec, plan.population
    rounds = summary.rounds.completed + summary.rounds.aborted
    if spec.checks_in or not rounds:  # Its rounds close only when they are full.
        return None
    cohorts = [mechanism.sampler.cohort for mechanism in plan.phases.values()]
    most = min(spec.training.max_participations or rounds, rounds)
    apart = spec.privacy.min_separation if spec.privacy else 1
    invited = min(rounds * min(cohorts) / (1 + (apart > 1)), population * most)
    expected, got = invited * (1 - spec.population.expected_dropout), summary.cost.client_updates
    trials = population * rounds
    if got >= expected / 2 or binom.cdf(got, trials, min(expected / trials, 1)) > UNLIKELY:
        return None
    return (
        f"The run got {got:,} updates, and its plan expects {round(expected):,} at the stated "
        "dropout. The model has far less signal than was planned. Check that the clients are "
        "eligible and have training.min_examples rows, or state a higher population.dropout."
    )
