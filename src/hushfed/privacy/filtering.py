"""Sets up Rényi filters (Feldman and Zrnic 2021): of a controller, a population and a lineage."""

import math

from msgspec.structs import replace

from hushfed.privacy.accounting import divergences, epsilon_of, renyi_conversion
from hushfed.privacy.calibration import least_meeting, with_multiplier
from hushfed.privacy.claim import Claim, RenyiFilter
from hushfed.privacy.costs import (
    FILTER_ABORT_SHARE,
    Aborts,
    Cost,
    FixedOrder,
    filtered,
    fixed_order,
)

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
    claim: Claim, rounds: int, top_rate: float, calibrate: bool, order: int | None = None
) -> Claim | None:
    """One order and one bound, both fixed before the first round.

    The order suits a rate midway to `top_rate`. The noise is the least with which `rounds` at the
    first rate would fit, so a growing cohort ends the run sooner. None if no noise would do.
    A population's `order` or the lineage's takes the choice away.
    """
    fixed = max(order or 0, fixed_order(claim.before) or 0)

    def best(claim: Claim) -> Claim:
        middle = replace(claim.event, rate=math.sqrt(claim.event.rate * top_rate))
        options = [_filter(claim, order, rounds) for order in ((fixed,) if fixed else ORDERS)]
        return replace(claim, filter=min(options, key=lambda option: option.share(middle)))

    def excess(multiplier: float) -> float:
        found = best(with_multiplier(claim, multiplier))
        return min(found.filter.share(found.event) * rounds, 1e9) - 1 if found.filter else 1e9

    multiplier = least_meeting(excess) if calibrate else claim.event.multiplier
    return None if multiplier is None else best(with_multiplier(claim, multiplier))


def _filter(claim: Claim, order: int, rounds: int) -> RenyiFilter:
    own = fixed_order(claim.before)  # A lineage is priced at its own order, which is no higher.
    delta, priced = claim.delta * (1 - FILTER_ABORT_SHARE if own else 1), own or order
    spent = float(divergences(claim.before, (priced,))[0]) + renyi_conversion(priced, delta)
    room = max((claim.budget or 0) * (1 - MARGIN) - spent, 0.0)
    return RenyiFilter(order=order, divergence=room, most_charges=rounds)
