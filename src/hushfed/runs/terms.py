"""Whether a ledger's privacy terms are the ones that the stored spec asks for."""

import math

from hushfed.privacy.aborts import allows_for_aborts
from hushfed.privacy.claim import Claim, claimed_min_cohort, trust_of
from hushfed.privacy.events import BltGaussian, ExampleGaussian, LocalGaussian, SkellamSum
from hushfed.privacy.hiding import Hiding
from hushfed.runs.chain import Opened
from hushfed.spec.schema import Privacy, Spec, Training


def follows_spec(opened: Opened, spec: Spec) -> bool:
    claim, privacy, training = opened.claim, spec.privacy, spec.training
    if opened.rehearsal != (spec.seed is not None):
        return False
    if (opened.parent is None) != (spec.model.init is None):
        return False
    if claim is None or privacy is None:
        return claim is None and privacy is None
    return (
        (claim.delta, claim.budget) == (privacy.delta, privacy.epsilon)
        and (claim.unit, claim.trust) == (privacy.unit, trust_of(spec))
        and claim.hiding == Hiding.of(spec, rounds_down=opened.format == 1)
        and claim.amplification == privacy.amplification
        and claim.max_participations == training.max_participations
        and claim.min_cohort == claimed_min_cohort(spec)
        and privacy.noise_multiplier in (None, claim.event.multiplier)
        and (claim.filter is None) == (spec.controller is None)
        and (claim.inherited and claim.inherited.ledger_head)
        == (opened.parent and opened.parent.ledger_head)
        and _is_the_mechanism(claim, privacy)
        and _are_the_steps(claim, training)
        and _is_the_schedule(claim, spec)
        # In format 1 these are caveats.
        and (
            opened.format == 1 or (allows_for_aborts(claim, spec) and not claim.has_rate_from_data)
        )
        and (opened.format == 1 or claim.is_filtered_lineage)
    )


def _is_the_mechanism(claim: Claim, privacy: Privacy) -> bool:
    event, by_example = claim.event, privacy.unit == "example"
    separation = event.separation if isinstance(event, BltGaussian) else None
    return (
        isinstance(event, ExampleGaussian) == by_example
        and isinstance(event, LocalGaussian) == (privacy.trust == "local" and not by_example)
        and isinstance(event, SkellamSum) == (privacy.trust == "distributed" and not by_example)
        and separation == (privacy.min_separation if privacy.noise == "blt" else None)
    )


def _are_the_steps(claim: Claim, training: Training) -> bool:
    if not isinstance(event := claim.event, ExampleGaussian):
        return True
    rows = training.min_examples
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
