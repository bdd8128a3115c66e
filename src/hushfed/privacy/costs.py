"""What releases cost together, as parts that compose. Accountants price a tuple of these."""

from collections import Counter
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from hushfed.privacy.events import FixedGaussian, PoissonGaussian

Amount = Annotated[float, Meta(ge=0)]
FILTER_ABORT_SHARE = 0.1  # Of δ. A fixed order sets it aside, whether or not a round can abort.


class _Part(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Sampled(_Part, frozen=True, tag="sampled/1"):
    """Releases whose samples stay secret."""

    event: PoissonGaussian | FixedGaussian
    count: Annotated[int, Meta(ge=0)]


class Gaussian(_Part, frozen=True, tag="gaussian/1"):
    """One Gaussian release; μ is its sensitivity over its deviation."""

    mu_squared: Amount


class Skellam(_Part, frozen=True, tag="skellam/1"):
    """Integer sums with Skellam noise of this variance, which one unit moves by these norms."""

    variance: Annotated[float, Meta(gt=0)]
    l2: Amount
    l1: Amount
    count: Annotated[int, Meta(ge=0)]


class Filtered(_Part, frozen=True, tag="renyi-filter/1"):
    """Releases chosen on the way, whose Rényi divergence at one order is within a bound."""

    order: Annotated[int, Meta(ge=2)]
    divergence: Amount


class FixedOrder(_Part, frozen=True, tag="fixed-order/1"):
    """Makes the whole a Rényi filter, so each part may be chosen after the earlier ones' results.

    The order and the split of δ must be fixed before the first of them (Feldman and Zrnic 2021).
    """

    order: Annotated[int, Meta(ge=2)]


class Aborts(_Part, frozen=True, tag="aborts/1"):
    """The chance that some round aborts, and so shows that its secret cohort was small."""

    probability: Amount


class Either(_Part, frozen=True, tag="either/1"):
    """Releases over two sets of units that share none. A unit pays for one of them.

    Whatever does not ask for `sides` counts both, which is the safe reading.
    """

    first: tuple[Sampled | Gaussian | Skellam, ...]
    second: tuple[Sampled | Gaussian | Skellam, ...]


Part = Sampled | Gaussian | Skellam | Filtered | FixedOrder | Aborts | Either
Cost = tuple[Part, ...]


def either(first: Cost, second: Cost) -> Cost:
    """Of two Gaussian releases, the one with the larger μ is the worse at every ε."""
    if is_gaussian(first) and is_gaussian(second):
        return max(first, second, key=lambda cost: gathered(cost)[1])
    return (msgspec.convert({"first": first, "second": second}, Either),)


def sides(cost: Cost) -> list[tuple[Cost, ...]]:
    """In groups that compose. A unit pays for one cost of each group."""
    rest = tuple(part for part in cost if not isinstance(part, Either))
    return [(rest,), *((part.first, part.second) for part in cost if isinstance(part, Either))]


def cases(cost: Cost) -> tuple[Cost, ...] | None:
    """What each kind of unit pays, for a single run that has two kinds."""
    (rest,), *groups = sides(cost)
    return tuple(rest + side for side in groups[0]) if len(groups) == 1 else None


def gathered(cost: Cost) -> tuple[dict[PoissonGaussian | FixedGaussian, int], float, float]:
    """The count of each sampled event, the μ² of all that is not sampled, and the abort chance."""
    counts: Counter[PoissonGaussian | FixedGaussian] = Counter()
    cost = _both(cost)
    mu_squared = sum(part.mu_squared for part in cost if isinstance(part, Gaussian))
    for part in cost:
        if isinstance(part, Sampled) and part.event.rate == 1:
            mu_squared += part.count * (part.event.sensitivity / part.event.multiplier) ** 2
        elif isinstance(part, Sampled) and part.count:
            counts[part.event] += part.count
    return counts, mu_squared, sum(part.probability for part in cost if isinstance(part, Aborts))


def skellams(cost: Cost) -> list[Skellam]:
    """`gathered` leaves these out. They have only a Rényi bound."""
    return [part for part in _both(cost) if isinstance(part, Skellam) and part.count]


def _both(cost: Cost) -> Cost:
    return tuple(part for group in sides(cost) for side in group for part in side)


def fixed_order(cost: Cost) -> int | None:
    return next((part.order for part in cost if isinstance(part, FixedOrder)), None)


def is_gaussian(cost: Cost) -> bool:
    """Whether it is one Gaussian release, which composes exactly under any adaptive choice."""
    counts, _, aborts = gathered(cost)
    return not (counts or aborts or skellams(cost) or filtered(cost))


def filtered(cost: Cost) -> Filtered | None:
    """All filters as one. A bound at one order holds at every lower one."""
    parts = [part for part in cost if isinstance(part, Filtered)]
    if not parts:
        return None
    return Filtered(min(part.order for part in parts), sum(part.divergence for part in parts))
