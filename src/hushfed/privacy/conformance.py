"""Whether a claim is the one that a spec asks for."""

import math

from hushfed.privacy.aborts import allows_for_aborts
from hushfed.privacy.claim import Claim, Hiding, claimed_min_cohort, trust_of
from hushfed.privacy.events import BltGaussian, ExampleGaussian, LocalGaussian, SkellamSum
from hushfed.spec.schema import Spec
from hushfed.spec.stages import allows_evaluation, stage_rounds, stage_spec


def follows_spec(claim: Claim, spec: Spec, format_1: bool = False) -> bool:
    """It does not use the mechanism that the claim was derived from, so it checks that too."""
    privacy, training = spec.privacy, spec.training
    return privacy is not None and (
        (claim.delta, claim.budget) == (privacy.delta, privacy.epsilon)
        and (claim.unit, claim.trust) == (privacy.unit, trust_of(spec))
        and claim.hiding == Hiding.of(spec, rounds_down=format_1)
        and claim.amplification == privacy.amplification
        and claim.max_participations == training.max_participations
        and claim.min_cohort == claimed_min_cohort(spec)
        and privacy.noise_multiplier in (None, claim.event.multiplier)
        and (claim.filter is None) == (spec.controller is None)
        and _is_the_mechanism(claim, spec)
        and _are_the_steps(claim, spec)
        and _is_the_schedule(claim, spec)
        and has_the_stages(claim, spec)
        # In format 1 these are caveats.
        and (format_1 or (allows_for_aborts(claim, spec) and not claim.has_rate_from_data))
        and (format_1 or claim.is_filtered_lineage)
    )


def _is_the_mechanism(claim: Claim, spec: Spec) -> bool:
    privacy = spec.privacy
    assert privacy
    event, by_dp_sgd = claim.event, privacy.is_within_clients
    separation = event.separation if isinstance(event, BltGaussian) else None
    return (
        isinstance(event, ExampleGaussian) == by_dp_sgd
        and isinstance(event, LocalGaussian) == (privacy.trust == "local" and not by_dp_sgd)
        and isinstance(event, SkellamSum)
        == (privacy.trust == "distributed" and not (by_dp_sgd or spec.uses_helper))
        and (claim.blt is None or separation is not None)
        and separation == (privacy.min_separation if privacy.noise == "blt" else None)
    )


def has_the_stages(claim: Claim, spec: Spec) -> bool:
    """Each has the run's own kind of noise, at any strength. No stage's is correlated."""
    if [(stage.name, stage.rounds) for stage in claim.stages] != list(stage_rounds(spec).items()):
        return False
    for stage in claim.stages:
        own, alone = stage_spec(spec, stage.name, 1), claim.of_stage(stage)
        if not (
            _is_the_mechanism(alone, own)
            and _are_the_steps(alone, own)
            and stage.event.sampling == own.training.sampling
            and (stage.held_out or stage.event.rate == claim.event.rate)
            and (allows_evaluation(spec) if stage.held_out else stage.after == 1)
        ):
            return False
    return True


def _are_the_steps(claim: Claim, spec: Spec) -> bool:
    if not isinstance(event := claim.event, ExampleGaussian):
        return True
    if not spec.trains_by_fedavg:
        return (event.batch_rate, event.steps) == (1, 1)
    training, rows = spec.training, spec.training.min_examples
    batch = rows if training.batch_size == "full" else training.batch_size
    if claim.has_rate_from_data and event.batch_rate < 1:
        rows = max(rows, round(batch / event.batch_rate))
    return (event.batch_rate, event.steps) == (
        min(batch / rows, 1),
        training.local_epochs * math.ceil(rows / batch),
    )


def _is_the_schedule(claim: Claim, spec: Spec) -> bool:
    training, schedule = spec.training, spec.schedule
    if tuple(p.first_charge for p in claim.phases) != (schedule.from_round if schedule else ()):
        return False
    events, first = [claim.event, *(phase.event for phase in claim.phases)], claim.event
    size, cohort = spec.population.size, training.cohort if training.sampling != "all" else None
    cohorts = [cohort, *((schedule and schedule.cohort) or [cohort] * len(claim.phases))]
    factors = [1.0, *((schedule and schedule.noise) or [1.0] * len(claim.phases))]
    rate_each = 1 / size if size else first.rate / (cohort or 1)
    return len(events) == len(cohorts) == len(factors) and all(
        event.sampling == training.sampling
        and math.isclose(event.rate, planned * rate_each if planned else 1)
        and math.isclose(event.multiplier, first.multiplier * factor)
        for event, planned, factor in zip(events, cohorts, factors, strict=True)
    )
