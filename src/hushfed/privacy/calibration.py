"""The noise that a budget needs, the rounds that it buys, and the orders of Rényi filters."""

import math
from bisect import bisect_right
from collections.abc import Callable

from msgspec.structs import replace

from hushfed.privacy.accounting import PLD_MIN_MULTIPLIER, divergences, epsilon_of, renyi_conversion
from hushfed.privacy.blt import REFERENCE, fitted, squared_sensitivity
from hushfed.privacy.claim import Claim, RenyiFilter, Stage
from hushfed.privacy.costs import (
    FILTER_ABORT_SHARE,
    Aborts,
    Cost,
    FixedOrder,
    filtered,
    fixed_order,
)
from hushfed.privacy.events import BltGaussian, Event, ExampleGaussian

LEAST_NOISE, MOST_NOISE = 1e-3, 1e6


def with_multiplier(claim: Claim, multiplier: float) -> Claim:
    """The first charge gets this noise, and the later phases keep their ratios to it."""
    phases = tuple(
        replace(p, event=replace(p.event, multiplier=_scaled(p.event, claim.event, multiplier)))
        for p in claim.phases
    )
    stages = tuple(
        replace(s, event=replace(s.event, multiplier=_scaled(s.event, claim.event, multiplier)))
        for s in claim.stages
    )
    return replace(
        claim, event=replace(claim.event, multiplier=multiplier), phases=phases, stages=stages
    )


def with_fitted_blt(claim: Claim, rounds: int, calibrates: bool) -> Claim:
    """A stated multiplier keeps the ε that the reference gives it, in the rounds that it buys."""
    if not isinstance(claim.event, BltGaussian):
        return claim
    rounds = rounds if calibrates else max(affordable_rounds(claim, rounds), 1)
    found = fitted(rounds, claim.separation, claim.most_participations(rounds), not calibrates)
    return replace(claim, blt=None if found == REFERENCE else found)


def with_scale_stage(claim: Claim, stage: Stage, rounds: int, share: float) -> Claim:
    """With the noise at which the stage takes about this share of the whole μ²."""
    event, joined = claim.event, float(claim.most_participations(rounds))
    if isinstance(event, ExampleGaussian):
        joined *= event.steps * event.batch_rate**2
    if isinstance(event, BltGaussian):
        joined = squared_sensitivity(rounds, event.separation, int(joined), claim.blt or REFERENCE)
    own = claim.of_stage(stage).most_participations(stage.rounds)
    ratio = math.sqrt(own / joined * (1 - share) / share)
    # A few sampled rounds with less noise than the rest would cost far more than their share.
    multiplier = event.multiplier * (max(ratio, 1) if claim.amplified else ratio)
    noised = replace(stage.event, multiplier=float(f"{multiplier:.5g}"))
    return replace(claim, stages=(replace(stage, event=noised),))


def with_evaluation(claim: Claim, stage: Stage) -> Claim:
    """With the least noise at which a held-out unit pays no more than one that trains."""
    spent = claim.epsilon(stage.after)

    def noised(multiplier: float) -> Claim:
        event = replace(stage.event, multiplier=multiplier)
        return replace(claim, stages=(*claim.stages, replace(stage, event=event)))

    least = least_meeting(lambda z: min(noised(z).held_out_epsilon(stage.after) - spent, 1e9))
    return noised(least or MOST_NOISE)


def _scaled(event: Event, first: Event, multiplier: float) -> float:
    return float(f"{event.multiplier / first.multiplier * multiplier:.12g}")


def least_multiplier(claim: Claim, rounds: int, budget: float) -> float | None:
    """The least noise whose ε over `rounds` is within the budget."""
    return least_meeting(lambda z: min(with_multiplier(claim, z).epsilon(rounds) - budget, 1e9))


def least_meeting(excess: Callable[[float], float]) -> float | None:
    """The least multiplier, to five digits, at which `excess` is not above zero."""
    from scipy.optimize import brentq

    # Small multipliers are the slow ones to account for, so the search comes down gently.
    low = high = 1.0
    while excess(high) > 0:
        if high == MOST_NOISE:
            return None
        low, high = high, min(high * 4, MOST_NOISE)
    while excess(low) <= 0:
        if low == LEAST_NOISE:
            return low
        low, high = max(low * 0.7, LEAST_NOISE), low
    if low < PLD_MIN_MULTIPLIER <= high and excess(PLD_MIN_MULTIPLIER) <= 0:
        # ε jumps where the accountant changes method, and a root search would crawl to the jump.
        high = math.nextafter(PLD_MIN_MULTIPLIER, 0)
        if excess(high) > 0:
            return PLD_MIN_MULTIPLIER
    root: float = brentq(excess, low, high, rtol=1e-5)
    digits = 4 - math.floor(math.log10(root))
    multiplier, step = round(root, digits), 10.0**-digits
    while excess(multiplier) > 0:
        multiplier, step = min(round(multiplier + step, digits), high), step * 2
    return multiplier


def affordable_rounds(claim: Claim, most: int) -> int:
    """The most releases, up to `most`, that stay within the claim's budget."""
    if claim.filter:  # At the first rate, which is the lowest.
        return min(
            most, claim.filter.most_charges, int(1 / max(claim.filter.share(claim.event), 1e-9))
        )
    if claim.budget is None or claim.epsilon(most) <= claim.budget:
        return most
    return bisect_right(range(1, most), claim.budget, key=claim.epsilon)


ORDERS = (*range(2, 33), 40, 48, 64, 96, 128, 192, 256)
MARGIN = 1e-9  # Keeps the ε of a full filter under the budget, whatever the rounding.


def order_for_cap(epsilon: float, delta: float) -> int:
    """The order at which a cap admits the most Gaussian noise. Stored ledgers depend on it."""
    kept = delta * (1 - FILTER_ABORT_SHARE)
    return max((*ORDERS, 512, 1024), key=lambda a: (epsilon - renyi_conversion(a, kept)) / a)


def order_for_lineage(first: Cost, delta: float) -> int:
    """The best order for a model's first run and one more like it."""
    if bound := filtered(first):
        return bound.order
    twice = tuple(part for part in first if not isinstance(part, Aborts)) * 2
    best, least = ORDERS[0], math.inf
    for order in ORDERS:  # ε falls and then rises, and the high orders are slow.
        if (epsilon := epsilon_of((FixedOrder(order), *twice), delta)) >= least:
            break
        best, least = order, epsilon
    return best


def with_filter(
    claim: Claim,
    rounds: int,
    top_rate: float,
    calibrate: bool,
    order: int | None = None,
    room: float = math.inf,
) -> Claim | None:
    """One order and one bound, both fixed before the first round.

    The order suits a rate midway to `top_rate`. The noise is the least with which `rounds` at the
    first rate would fit, so a growing cohort ends the run sooner. None if no noise would do.
    A bound holds at its own order and below, so a population's `order` or the lineage's is the
    least that may be chosen. A higher one has a larger bound, which must fit the population's
    `room`.
    """
    fixed = max(order or 0, fixed_order(claim.before) or 0, ORDERS[0])
    orders = (fixed, *(a for a in ORDERS if a > fixed))
    least, *higher = (_filter(claim, a, rounds, in_ledger=bool(order)) for a in orders)
    options = [least, *(option for option in higher if option.divergence <= room)]

    def best(claim: Claim) -> Claim:
        middle = replace(claim.event, rate=math.sqrt(claim.event.rate * top_rate))
        return replace(claim, filter=min(options, key=lambda option: option.share(middle)))

    def excess(multiplier: float) -> float:
        found = best(with_multiplier(claim, multiplier))
        return min(found.filter.share(found.event) * rounds, 1e9) - 1 if found.filter else 1e9

    multiplier = least_meeting(excess) if calibrate else claim.event.multiplier
    return None if multiplier is None else best(with_multiplier(claim, multiplier))


def _filter(claim: Claim, order: int, rounds: int, in_ledger: bool) -> RenyiFilter:
    own = fixed_order(claim.before)  # A lineage is priced at its own order, which is no higher.
    delta, priced = claim.delta * (1 - FILTER_ABORT_SHARE if own or in_ledger else 1), own or order
    spent = float(divergences(claim.before, (priced,))[0]) + renyi_conversion(priced, delta)
    room = max((claim.budget or 0) * (1 - MARGIN) - spent, 0.0)
    return RenyiFilter(order=order, divergence=room, most_charges=rounds)
