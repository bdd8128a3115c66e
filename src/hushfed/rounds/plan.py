"""A spec that was checked and calibrated: its mechanism, and the claim that follows from that."""

from dataclasses import dataclass, replace
from functools import cached_property

from msgspec.structs import replace as replace_term

from hushfed.privacy.aborts import abort_chance
from hushfed.privacy.calibration import (
    affordable_rounds,
    least_multiplier,
    with_evaluation,
    with_filter,
    with_fitted_blt,
    with_multiplier,
    with_scale_stage,
)
from hushfed.privacy.choice import mechanism_of
from hushfed.privacy.claim import (
    Claim,
    Hiding,
    Inherited,
    Phase,
    Stage,
    claimed_min_cohort,
    trust_of,
)
from hushfed.privacy.mechanism import Mechanism
from hushfed.randomness import Randomness
from hushfed.secagg.helper import MOST_BATCH
from hushfed.secagg.sizing import policy_of, size_group
from hushfed.spec.facts import Facts
from hushfed.spec.rules import refuse
from hushfed.spec.schema import Spec
from hushfed.spec.stages import StageName, stage_rounds, stage_spec


@dataclass(frozen=True, kw_only=True)
class Plan:
    spec: Spec
    population: int
    claim: Claim | None = None

    @cached_property
    def mechanism(self) -> Mechanism:
        """The first round's."""
        return mechanism_of(self.spec, self.population, self.claim)

    @property
    def phases(self) -> dict[int, Mechanism]:
        """From each charge on at which the schedule changes something."""
        firsts = (1, *(change.first_charge for change in self.mechanism.schedule))
        return {first: self.mechanism.at_charge(first) for first in firsts}

    @property
    def group_size(self) -> int:
        """Of a secure sum in the first round, if all who are expected take part."""
        return self.mechanism.sampler.cohort // (self.spec.aggregation.buckets or 1)

    @property
    def charges_are_final(self) -> bool:
        """A seeded round can be replayed. Any other would get new noise, and cost ε again."""
        return self.claim is not None and self.spec.seed is None

    def affordable(self, charges: int) -> int:
        """How many of so many charges the budget pays for."""
        return affordable_rounds(self.claim, charges) if self.claim else charges

    def continuing(self, claim: Claim) -> "Plan":
        """This plan with the noise of the run that it resumes, which is never calibrated twice."""
        return replace(self, claim=claim)

    def of_stage(self, name: StageName) -> "Plan":
        """Under a seed, with draws of its own."""
        spec = stage_spec(self.spec, name, self.population)
        if spec.seed is not None:
            spec = replace_term(spec, seed=Randomness(spec.seed).derived_seed(f"stage/{name}"))
        stage = self.claim and self.claim.stage(name)
        claim = self.claim.of_stage(stage) if self.claim and stage else None
        return Plan(spec=spec, population=spec.population.size or 0, claim=claim)

    def draft_stage(self, name: StageName, after: int = 1) -> Stage:
        plan = self.of_stage(name)
        assert plan.mechanism.event
        return Stage(
            name=name, rounds=plan.spec.training.rounds, event=plan.mechanism.event, after=after
        )

    def draft_claim(self, inherited: Inherited | None) -> Claim | None:
        """The claim at the spec's own noise, or at 1 where that is still to be calibrated."""
        spec, privacy = self.spec, self.spec.privacy
        if privacy is None:
            return None
        events = ((first, mechanism.event) for first, mechanism in self.phases.items())
        first, *later = (Phase(first_charge=n, event=event) for n, event in events if event)
        return Claim(
            event=first.event,
            phases=tuple(later),
            delta=privacy.delta,
            budget=privacy.epsilon,
            amplification=privacy.amplification,
            max_participations=spec.training.max_participations,
            min_cohort=claimed_min_cohort(spec),
            unit=privacy.unit or "client",
            trust=trust_of(spec),
            hiding=Hiding.of(spec),
            inherited=inherited,
        )


def make_plan(spec: Spec, facts: Facts, inherited: Inherited | None = None) -> Plan:
    refuse(spec, facts)
    plan = Plan(spec=spec, population=spec.population.size or facts.clients or 0)
    if spec.uses_helper:
        batches = [each.group_size for each in (plan, *map(plan.of_stage, stage_rounds(spec)))]
        refuse(spec, replace(facts, batches_fit=2 <= min(batches) <= max(batches) <= MOST_BATCH))
    elif spec.secure_aggregation:
        fits = size_group(plan.group_size, policy_of(spec, plan.population)) is not None
        refuse(spec, replace(facts, group_hides=fits))
    draft = plan.draft_claim(inherited)
    if draft is None or spec.privacy is None:
        return plan
    rounds, scaling = spec.training.rounds, spec.scaling
    draft = with_fitted_blt(draft, rounds, calibrates=spec.privacy.noise_multiplier is None)
    if scaling and scaling.share:
        draft = with_scale_stage(draft, plan.draft_stage("scale"), rounds, scaling.share)
    claim = _settled(draft, plan, facts)
    if spec.privacy.evaluate:
        claim = with_evaluation(
            claim, plan.draft_stage("evaluate", affordable_rounds(claim, rounds))
        )
    return plan.continuing(claim)


def _settled(claim: Claim, plan: Plan, facts: Facts) -> Claim:
    """With its noise, its filter and its allowance for aborts, or a refusal."""
    spec, budget = plan.spec, claim.budget
    rounds = spec.training.rounds
    calibrates = spec.privacy is not None and spec.privacy.noise_multiplier is None

    def with_noise(claim: Claim) -> Claim:
        if not calibrates or budget is None:
            return claim
        multiplier = least_multiplier(claim, rounds, budget)
        refuse(spec, replace(facts, noise_exists=multiplier is not None))
        return with_multiplier(claim, multiplier or 0.0)

    if spec.controller:
        top_rate = spec.controller.max_cohort / plan.population
        filtered = with_filter(
            claim, rounds, top_rate, calibrates, facts.ledger_order, facts.ledger_room
        )
        refuse(spec, replace(facts, noise_exists=filtered is not None))
        claim = filtered or claim
        fits = affordable_rounds(claim, rounds) > 0 and claim.epsilon(1) <= (budget or 0)
        refuse(spec, replace(facts, filter_admits_a_round=fits))
        return claim

    claim = with_noise(claim)
    if claim.amplified and claim.min_cohort:
        # Judged at the ε that was asked for: more noise would make any abort rate "fit".
        tolerable = claim.tolerable_abort_probability(max(affordable_rounds(claim, rounds), 1))
        claim = with_noise(
            replace_term(claim, abort_probability=_abort_ceiling(plan, facts, tolerable))
        )
    if not affordable_rounds(claim, rounds):
        refuse(spec, replace(facts, first_round_epsilon=claim.epsilon(1)))
    return claim


def _abort_ceiling(plan: Plan, facts: Facts, tolerable: float) -> float:
    """A bound on the chance of an abort, from public terms alone.

    The ledger and the noise depend on it, and the true chance would give away the exact number
    of eligible clients. So the data can only get the plan refused, and the bound leaves room.
    """
    spec, population = plan.spec, plan.population
    stated = abort_chance(spec, population, population)
    floor = min(tolerable, facts.ledger_aborts / spec.training.rounds) / 10_000
    ceiling = min(max(10 * stated, floor), 0.99 * tolerable)
    # More clients than were stated make a minimum easier to reach, and a secure sum overflow.
    eligible = facts.eligible if facts.eligible is not None else population
    true = abort_chance(
        spec, population, eligible if spec.secure_aggregation else min(eligible, population)
    )
    refuse(spec, replace(facts, abort_cost_fits=max(true, stated) <= ceiling))
    return ceiling
