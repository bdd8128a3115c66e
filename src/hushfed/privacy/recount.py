"""A run's cost worked out again for the second accountant, with none of the claim's arithmetic."""

import math
from collections import Counter

import numpy as np
from msgspec.structs import replace

from hushfed.privacy.blt import DECAYS, SCALES
from hushfed.privacy.claim import Claim
from hushfed.privacy.costs import Aborts, Cost, Filtered, Gaussian, Sampled, Skellam
from hushfed.privacy.events import (
    LEAST_SKELLAM_STEPS,
    BltGaussian,
    Event,
    ExampleGaussian,
    FixedGaussian,
    PoissonGaussian,
    SkellamSum,
)


def recount_secret(claim: Claim, charges: int) -> Cost:
    """For someone who never learns the cohorts."""
    if claim.filter:
        return (Filtered(claim.filter.order, claim.filter.divergence),)
    return tuple(
        Sampled(event, count)
        for event, count in Counter(_events(claim, charges)).items()
        if isinstance(event, PoissonGaussian | FixedGaussian)
    )


def recount_known(claim: Claim, charges: int, participations: int) -> Cost:
    """For someone who knows that a client joined so many of the rounds."""
    event = claim.event
    if isinstance(event, ExampleGaussian):
        step = PoissonGaussian(rate=event.batch_rate, multiplier=event.multiplier)
        return (Sampled(step, event.steps),) * participations
    if isinstance(event, SkellamSum):
        squared = LEAST_SKELLAM_STEPS**2
        once = Skellam(event.multiplier**2 * squared, LEAST_SKELLAM_STEPS, squared, 1)
        return (replace(once, count=participations),)
    if isinstance(event, BltGaussian):
        return (
            Gaussian(_blt_shift(charges, event.separation, participations) / event.multiplier**2),
        )
    events = _events(claim, max(charges, participations))
    each = sorted(((e.sensitivity / e.multiplier) ** 2 for e in events), reverse=True)
    return (Gaussian(math.fsum(each[:participations])),)


def recount_aborts(claim: Claim, charges: int) -> Cost:
    return (Aborts(claim.abort_probability),) * charges if claim.abort_probability else ()


def _events(claim: Claim, charges: int) -> list[Event]:
    events = [claim.event] * charges
    for phase in claim.phases:
        events[phase.first_charge - 1 :] = [phase.event] * (charges - phase.first_charge + 1)
    return events


def _blt_shift(rounds: int, separation: int, participations: int) -> float:
    """Runs the worst client's rounds through the buffers, as the mechanism would."""
    from scipy.signal import lfilter

    joined = np.zeros(rounds)
    joined[: separation * participations : separation] = 1
    buffers = (lfilter([0, w], [1, -t], joined) for w, t in zip(SCALES, DECAYS, strict=True))
    return float(np.square(joined + sum(buffers)).sum()) if rounds else 0.0
