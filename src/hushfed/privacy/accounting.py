"""The first accountant. This is the only module that speaks dp-accounting's language."""

import logging
import math
from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from hushfed.privacy.costs import (
    FILTER_ABORT_SHARE,
    Aborts,
    Cost,
    Skellam,
    cases,
    filtered,
    fixed_order,
    gathered,
    sides,
    skellams,
)
from hushfed.privacy.events import FixedGaussian, PoissonGaussian

# Below these, floating-point error swamps a privacy loss distribution (PLD).
PLD_MIN_DELTA = 1e-10
PLD_MIN_DELTA_A_ROUND = 1e-14
PLD_MIN_MULTIPLIER = 0.3
PLD_MOST_ROUNDS = 300_000  # Beyond this, one composition takes seconds and a gigabyte.
# dp-accounting's default Rényi orders, in the steps in which they are tried.
RENYI_ORDERS = (
    tuple(1 + tenths / 10 for tenths in range(1, 100)),
    tuple(range(11, 32)),
    tuple(range(32, 64)),
    (128,),
    (256,),
    (512, 1024),
)
WHOLE_ORDERS = (*range(2, 64), 80, 96, 128, 192, 256, 512, 1024)
# The share of δ that aborted rounds may cost.
ABORT_SHARE = 0.5


@lru_cache(maxsize=1024)
def epsilon_of(cost: Cost, delta: float) -> float:
    """An upper bound on ε, exact where nothing is sampled. Infinite if aborts do not fit in δ."""
    import dp_accounting  # A second to import, so only runs with [privacy] pay for it.

    _validate(cost, delta)
    counts, mu_squared, aborts = gathered(cost)
    if order := fixed_order(cost):
        epsilon = _at_order(cost, order, delta)
        return epsilon if aborts <= filter_aborts(epsilon, delta) else math.inf
    if each := cases(cost):
        return max(epsilon_of(case, delta) for case in each)
    if aborts:
        # An abort shows that the cohort was small, which costs (1 + e^ε) · P(abort).
        rest = tuple(part for part in cost if not isinstance(part, Aborts))
        if aborts > (tolerable := tolerable_aborts(rest, delta)):
            return math.inf
        return epsilon_of(rest, delta * (1 - ABORT_SHARE * aborts / tolerable))
    with np.errstate(all="ignore"):
        if not (counts or _needs_renyi(cost)):
            return mu_squared and float(dp_accounting.get_epsilon_gaussian(mu_squared**-0.5, delta))
        if _uses_pld(cost, delta):
            epsilon = float(_composed_pld(cost).get_epsilon_for_delta(delta))
            if math.isfinite(epsilon):
                return epsilon
    # Every order gives a bound. The high ones are slow, so they wait until ε is still falling.
    least = math.inf
    for orders in _orders(cost):
        epsilon, best = dp_accounting.rdp.compute_epsilon(orders, divergences(cost, orders), delta)
        least = min(least, float(epsilon))
        if epsilon > least or best < orders[-1]:
            break
    return least


def delta_of(cost: Cost, epsilon: float, scale: float) -> float:
    """An upper bound on δ at this ε, by the method that suits a δ of about `scale`."""
    from dp_accounting.pld.privacy_loss_mechanism import GaussianPrivacyLoss
    from dp_accounting.rdp.rdp_privacy_accountant import compute_delta

    if each := cases(cost):
        return max(delta_of(case, epsilon, scale) for case in each)
    counts, mu_squared, aborts = gathered(cost)
    with np.errstate(all="ignore"):
        if not (counts or _needs_renyi(cost)):
            delta = mu_squared and GaussianPrivacyLoss(mu_squared**-0.5).get_delta_for_epsilon(
                epsilon
            )
        elif _uses_pld(cost, scale):
            delta = _composed_pld(cost).get_delta_for_epsilon(epsilon)
        else:
            # The high orders are slow, and only a small ε needs them.
            reach = 4 * math.log(1 / scale) / epsilon
            first, *later = _orders(cost)
            steps = [first, *(orders for orders in later if orders[0] <= reach)]
            delta = min(compute_delta(o, divergences(cost, o), epsilon)[0] for o in steps)
    return min(float(delta) + aborts * (1 + math.exp(min(epsilon, 700))), 1.0)


def gaussian_mu(epsilon: float, delta: float) -> float:
    """The μ of the one Gaussian release that spends this budget."""
    import dp_accounting

    return float(1 / dp_accounting.get_sigma_gaussian(epsilon, delta))


def tolerable_aborts(cost: Cost, delta: float) -> float:
    """The chance of any abort at which aborts use up their share of δ."""
    if order := fixed_order(cost):
        return filter_aborts(_at_order(cost, order, delta), delta)
    # The ε at the least δ that can be left bounds the ε in the aborts' cost.
    odds = math.exp(-epsilon_of(cost, delta * (1 - ABORT_SHARE)))
    return ABORT_SHARE * delta * odds / (1 + odds)


def filter_aborts(epsilon: float, delta: float) -> float:
    """The same under a fixed order."""
    odds = math.exp(-epsilon)
    return FILTER_ABORT_SHARE * delta * odds / (1 + odds)


def renyi_conversion(order: int, delta: float) -> float:
    """ε less the divergence at this order (Canonne, Kamath and Steinke 2020)."""
    return math.log1p(-1 / order) - math.log(delta * order) / (order - 1)


def _at_order(cost: Cost, order: int, delta: float) -> float:
    if (bound := filtered(cost)) and bound.order < order:
        return math.inf
    spent = float(divergences(cost, (order,))[0])
    return spent and max(spent + renyi_conversion(order, delta * (1 - FILTER_ABORT_SHARE)), 0.0)


def divergences(cost: Cost, orders: tuple[float, ...]) -> Any:
    """The Rényi divergence at each order, none of which may be above a filter's."""
    return sum(
        np.max([_divergences(side, orders) for side in group], axis=0) for group in sides(cost)
    )


def _divergences(cost: Cost, orders: tuple[float, ...]) -> Any:
    counts, mu_squared, _ = gathered(cost)
    total = np.array(orders) * mu_squared / 2 + (
        bound.divergence if (bound := filtered(cost)) else 0
    )
    total += sum(_skellam_renyi(part, orders) for part in skellams(cost))
    return total + sum(_one_round_renyi(event, orders) * count for event, count in counts.items())


def _skellam_renyi(part: Skellam, orders: tuple[float, ...]) -> Any:
    """Agarwal, Kairouz and Liu's bound. It is for whole orders, and so holds for those below."""
    order, squared = np.ceil(orders), part.l2**2
    surplus = np.minimum(
        ((2 * order - 1) * squared + 6 * part.l1) / (4 * part.variance**2),
        3 * part.l1 / (2 * part.variance),
    )
    return part.count * (order * squared / (2 * part.variance) + surplus)


def _needs_renyi(cost: Cost) -> bool:
    return bool(fixed_order(cost) or filtered(cost) or skellams(cost))


def _orders(cost: Cost) -> Iterator[tuple[float, ...]]:
    if order := fixed_order(cost):
        yield (order,)
    elif bound := filtered(cost):
        yield (bound.order,)
    else:
        yield from [WHOLE_ORDERS] if skellams(cost) else RENYI_ORDERS


def _uses_pld(cost: Cost, delta: float) -> bool:
    counts, mu_squared, _ = gathered(cost)
    return (
        not _needs_renyi(cost)
        and all(
            isinstance(e, PoissonGaussian) and e.multiplier >= PLD_MIN_MULTIPLIER for e in counts
        )
        and delta >= max(PLD_MIN_DELTA, sum(counts.values()) * PLD_MIN_DELTA_A_ROUND)
        and mu_squared <= 100
        and sum(counts.values()) <= PLD_MOST_ROUNDS
        # Past this ε is in the hundreds, and the grid takes gigabytes.
        and sum(count * (e.rate / e.multiplier) ** 2 for e, count in counts.items()) <= 400
    )


def _validate(cost: Cost, delta: float) -> None:
    # dp-accounting answers ε = 0 to NaN and to δ > 1.
    counts, mu_squared, aborts = gathered(cost)
    events = all(0 < event.multiplier < math.inf and 0 < event.rate < 1 for event in counts)
    if not (0 < delta < 1 and events and mu_squared >= 0 and aborts >= 0):
        raise ValueError(f"cannot account for {cost} at δ = {delta}")


@lru_cache(maxsize=2)
def _composed_pld(cost: Cost) -> Any:
    counts, mu_squared, _ = gathered(cost)
    releases = [(event.rate, event.multiplier, count) for event, count in counts.items()]
    releases += [(1.0, mu_squared**-0.5, 1)] if mu_squared else []
    # One round's loss spreads over about rate / multiplier. A grid a hundred times finer
    # adds under 0.01% to ε, always upwards, and keeps the cost flat as ε grows.
    spread = min(rate / multiplier for rate, multiplier, _ in releases)
    # The floor bounds the grid's size, which is what takes the time at very low rates.
    least = min(multiplier for _, multiplier, _ in releases)
    grid = max(spread / 100, 1e-4 * (0.8 / least) ** (2 if least < 0.8 else 1))
    plds = (_rounds_pld(rate, z, grid, count) for rate, z, count in releases)
    return reduce(lambda first, second: first.compose(second), plds)


@lru_cache(maxsize=32)
def _rounds_pld(rate: float, multiplier: float, grid: float, count: int) -> Any:
    """Kept, since a search over one run's rounds prices the other runs again and again."""
    return _one_round_pld(rate, multiplier, grid).self_compose(count)


@lru_cache(maxsize=32)
def _one_round_pld(rate: float, multiplier: float, grid: float) -> Any:
    from dp_accounting.pld import privacy_loss_distribution

    return privacy_loss_distribution.from_gaussian_mechanism(
        multiplier, sampling_prob=rate, value_discretization_interval=grid
    )


@lru_cache(maxsize=4096)
def _one_round_renyi(event: PoissonGaussian | FixedGaussian, orders: tuple[float, ...]) -> Any:
    import dp_accounting

    # It warns about each order that it skips, which costs tightness only.
    logging.getLogger("absl").setLevel(logging.ERROR)
    # Unlike its PLD accountant, its Rényi one does not double the sensitivity under replace-one.
    gaussian = dp_accounting.GaussianDpEvent(event.multiplier / event.sensitivity)
    if isinstance(event, FixedGaussian):
        relation = dp_accounting.NeighboringRelation.REPLACE_ONE
        sampled = dp_accounting.SampledWithoutReplacementDpEvent(
            event.population, event.cohort, gaussian
        )
    else:
        relation = dp_accounting.NeighboringRelation.ADD_OR_REMOVE_ONE
        sampled = dp_accounting.PoissonSampledDpEvent(event.rate, gaussian)
    return dp_accounting.rdp.RdpAccountant(orders, relation).compose(sampled).rdp
