"""What releases cost together, as parts that compose. Accountants price a tuple of these."""

from collections import Counter
from typing import Annotated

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


Part = Sampled | Gaussian | Skellam | Filtered | FixedOrder | Aborts
Cost = tuple[Part, ...]


def gathered(cost: Cost) -> tuple[dict[PoissonGaussian | FixedGaussian, int], float, float]:
    """The count of each sampled event, the μ² of all that is not sampled, and the abort chance."""
    counts: Counter[PoissonGaussian | FixedGaussian] = Counter()
    mu_squared = sum(part.mu_squared for part in cost if isinstance(part, Gaussian))
    for part in cost:
        if isinstance(part, Sampled) and part.event.rate == 1:
            mu_squared += part.count * (part.event.sensitivity / part.event.multiplier) ** 2
        elif isinstance(part, Sampled) and part.count:
            counts[part.event] += part.count
    return counts, mu_squared, sum(part.probability for part in cost if isinstance(part, Aborts))


def skellams(cost: Cost) -> list[Skellam]:
    """`gathered` leaves these out. They have only a Rényi bound."""
    return [part for part in cost if isinstance(part, Skellam) and part.count]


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
