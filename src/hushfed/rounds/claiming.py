"""Settles a claim's noise, filter and abort allowance, or refuses the spec."""

from dataclasses import replace

from msgspec.structs import replace as replace_term

from hushfed.privacy.aborts import abort_chance
from hushfed.privacy.calibration import affordable_rounds, least_multiplier, with_multiplier
from hushfed.privacy.claim import Claim
from hushfed.privacy.filtering import with_filter
from hushfed.privacy.sampling import Sampler
from hushfed.spec.facts import Facts
from hushfed.spec.rules import refuse
from hushfed.spec.schema import Spec


def settled(claim: Claim, spec: Spec, facts: Facts, samplers: list[Sampler]) -> Claim:
    """`samplers` has one for each phase of the run."""
    rounds, budget = spec.training.rounds, claim.budget
    calibrates = spec.privacy is not None and spec.privacy.noise_multiplier is None

    def with_noise(claim: Claim) -> Claim:
        if not calibrates or budget is None:
            return claim
        multiplier = least_multiplier(claim, rounds, budget)
        refuse(spec, replace(facts, noise_exists=multiplier is not None))
        return with_multiplier(claim, multiplier or 0.0)

    if spec.controller:
        top_rate = spec.controller.max_cohort / samplers[0].population
        filtered = with_filter(claim, rounds, top_rate, calibrates, facts.ledger_order)
        refuse(spec, replace(facts, noise_exists=filtered is not None))
        claim = filtered or claim
        fits = affordable_rounds(claim, rounds) > 0 and claim.epsilon(1) <= (budget or 0)
        refuse(spec, replace(facts, filter_admits_a_round=fits))
        return claim
    claim = with_noise(claim)
    if claim.amplified and claim.min_cohort:
        # Judged at the ε that was asked for: more noise would make any abort rate "fit".
        tolerable = claim.tolerable_abort_probability(max(affordable_rounds(claim, rounds), 1))
        ceiling = _abort_ceiling(spec, samplers, facts, tolerable)
        claim = with_noise(replace_term(claim, abort_probability=ceiling))
    if not affordable_rounds(claim, rounds):
        refuse(spec, replace(facts, first_round_epsilon=claim.epsilon(1)))
    return claim


def _abort_ceiling(spec: Spec, samplers: list[Sampler], facts: Facts, tolerable: float) -> float:
    """A bound on the chance of an abort, from public terms alone.

    The ledger and the noise depend on it, and the true chance would give away the exact number
    of eligible clients. So the data can only get the plan refused, and the bound leaves room.
    """

    population = samplers[0].population
    stated = abort_chance(spec, population, population)
    ceiling = min(max(10 * stated, tolerable / 10_000), 0.99 * tolerable)
    # More clients than were stated make a minimum easier to reach, and a secure sum overflow.
    eligible = population if facts.eligible is None else facts.eligible
    true = abort_chance(
        spec, population, eligible if spec.secure_aggregation else min(eligible, population)
    )
    refuse(spec, replace(facts, abort_cost_fits=max(true, stated) <= ceiling))
    return ceiling
