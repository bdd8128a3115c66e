"""The mechanism that a spec asks for."""

import math
from dataclasses import replace
from typing import Any

from hushfed.privacy.blt import REFERENCE
from hushfed.privacy.claim import Claim
from hushfed.privacy.events import ExampleGaussian
from hushfed.privacy.mechanism import (
    CentralGaussian,
    Change,
    ControlledGaussian,
    CorrelatedGaussian,
    DistributedSkellam,
    DpSgd,
    HelpedCorrelatedGaussian,
    HelpedGaussian,
    LocalNoise,
    Mechanism,
)
from hushfed.privacy.sampling import SAMPLERS
from hushfed.privacy.steering import AdaptiveClip, Controller
from hushfed.randomness import Randomness
from hushfed.spec.schema import Spec
from hushfed.updates.clipping import Clipper

SCORE_SHARE = 1 / 3  # Of the clip, which takes 5% more noise.


def mechanism_of(spec: Spec, population: int, claim: Claim | None) -> Mechanism:
    """The first round's. Without a claim, at the spec's noise or else at 1, to draft one from."""
    options, training, privacy = spec.aggregation, spec.training, spec.privacy
    adaptive = AdaptiveClip(value=options.initial_clip) if options.clip == "adaptive" else None
    clip = options.initial_clip if options.clip == "adaptive" else options.clip
    share = SCORE_SHARE if spec.evaluation else 0.0
    clipper = Clipper(clip=clip, weighting=options.weighting, cap=options.cap, score_share=share)
    first, *later = _schedule(spec, population, claim)
    randomness = Randomness(spec.seed)
    common: dict[str, Any] = {
        "sampler": SAMPLERS[training.sampling](population, first.cohort),
        "clipper": clipper,
        "randomness": randomness,
        "multiplier": first.multiplier,
        "schedule": tuple(later),
        "min_cohort": training.min_cohort,
        "max_participations": training.max_participations,
        "quantile": options.clip_quantile,
        "adaptive_clip": adaptive,
    }
    if privacy is None or clip is None:
        return Mechanism(**common)
    if privacy.is_within_clients:
        common["clipper"] = replace(clipper, clip=None)
        return DpSgd(**common, unit_clip=clip, **_batches(spec, claim))
    if privacy.trust == "local":
        return LocalNoise(**common)
    if privacy.trust == "distributed" and not spec.uses_helper:
        return DistributedSkellam(**common)
    if privacy.noise == "blt":
        kind = HelpedCorrelatedGaussian if spec.helper_adds_noise else CorrelatedGaussian
        key, blt = randomness.key("correlation"), (claim and claim.blt) or REFERENCE
        return kind(**common, separation=privacy.min_separation, key=key, blt=blt)
    if spec.helper_adds_noise:
        return HelpedGaussian(**common)
    common["answering"] = 1 if spec.checks_in else 1 - spec.population.expected_dropout
    if spec.controller is None:
        return CentralGaussian(**common)
    return ControlledGaussian(
        **common,
        max_cohort=spec.controller.max_cohort,
        filter=claim.filter if claim else None,
        controller=Controller(cohort=first.cohort),
    )


def _schedule(spec: Spec, population: int, claim: Claim | None) -> list[Change]:
    training, schedule = spec.training, spec.schedule
    cohort = (training.cohort if training.sampling != "all" else None) or population
    firsts = schedule.from_round if schedule else ()
    cohorts = (schedule and schedule.cohort) or [cohort] * len(firsts)
    factors = (schedule and schedule.noise) or [1.0] * len(firsts)
    stated = (spec.privacy.noise_multiplier or 1.0) if spec.privacy else 0.0
    return [
        Change(first, size, claim.event_at(first).multiplier if claim else stated * factor)
        for first, size, factor in zip(
            (1, *firsts), (cohort, *cohorts), (1.0, *factors), strict=True
        )
    ]


def _batches(spec: Spec, claim: Claim | None) -> dict[str, Any]:
    """One rate and one count of steps for all clients, so that all have one cost."""
    if claim and claim.has_rate_from_data:
        event = claim.event
        assert isinstance(event, ExampleGaussian)
        return {"batch_rate": event.batch_rate, "steps": event.steps, "recorded_as": type(event)}
    training, rows = spec.training, spec.training.min_examples
    if not spec.trains_by_fedavg:  # One answer from each unit.
        return {"batch_rate": 1.0, "steps": 1}
    batch = rows if training.batch_size == "full" else min(training.batch_size, rows)
    return {"batch_rate": batch / rows, "steps": training.local_epochs * math.ceil(rows / batch)}
