"""How many neighbours, shares and survivors a spec's groups need."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from hushfed.spec.schema import Spec

INSECURITY = 2.0**-40
FAILURE = 2.0**-30
# Up to here a ring is brittle: its threshold is so low that one more colluder breaks it.
COMPLETE_UP_TO = 64
FEWEST_HONEST = (
    2  # In a sum. Colluders subtract their own inputs, and one alone would be left bare.
)


@dataclass(frozen=True)
class Policy:
    """What each client pins before a run, and never takes from the coordinator."""

    max_dropout: float
    max_corrupt: float
    least: int = 2
    """The fewest survivors whose sum may be unmasked, however small the group."""
    signers: int = 0
    """The clients that have identities. Any number above 0 selects the signed mode."""
    rounds_down: bool = False
    """Whether a share of less than one client allows for no colluder, as in runs of format 1."""

    def __post_init__(self) -> None:
        if not (0 <= self.max_dropout < 1 and 0 <= self.max_corrupt < 1):
            raise ValueError("max_dropout and max_corrupt must be at least 0 and below 1.")

    @property
    def signed(self) -> bool:
        return self.signers > 0


@dataclass(frozen=True, kw_only=True)
class Sizing:
    clients: int
    neighbours: int
    threshold: int
    """The shares that rebuild a secret. On the complete graph a client holds one of its own."""
    corrupt: int
    """The clients that may pool all they know with the coordinator."""
    floor: int
    """The fewest uploads at which clients unmask."""

    @property
    def complete(self) -> bool:
        return self.neighbours == self.clients - 1

    @property
    def dropouts(self) -> int:
        return self.clients - self.floor

    @property
    def honest(self) -> int:
        """The fewest honest clients in any sum that is unmasked."""
        return self.floor - self.corrupt


@lru_cache(maxsize=4096)
def size_group(clients: int, policy: Policy) -> Sizing | None:
    """The sizing of a group, or None if no sum of it could hide a client."""
    # A lying coordinator picks the group, so it may seat every corrupt signer in it.
    pool = max(clients, policy.signers)
    corrupt = _share_of(pool, policy.max_corrupt)
    bears_one = _floor(pool, 0, policy) > FEWEST_HONEST
    if policy.max_corrupt and bears_one and not policy.rounds_down:
        corrupt = max(corrupt, 1)
    if (floor := _floor(clients, corrupt, policy)) > clients:
        return None
    neighbours, threshold = clients - 1, min(_majority(clients, corrupt), floor)
    if clients > COMPLETE_UP_TO and not policy.signed:
        neighbours, threshold = ring(clients, corrupt, clients - floor) or (neighbours, threshold)
    return Sizing(
        clients=clients, neighbours=neighbours, threshold=threshold, corrupt=corrupt, floor=floor
    )


def _floor(clients: int, corrupt: int, policy: Policy) -> int:
    survivors = clients - _share_of(clients, policy.max_dropout)
    floor = max(survivors, policy.least, corrupt + FEWEST_HONEST)
    return max(floor, _majority(clients, corrupt)) if policy.signed else floor


def _majority(clients: int, corrupt: int) -> int:
    return (clients + corrupt) // 2 + 1


def ring(clients: int, corrupt: int, dropouts: int) -> tuple[int, int] | None:
    """The fewest neighbours on a random ring, and the highest threshold, that meet both bounds.

    Security fails if some client has a threshold of corrupt neighbours, or if two runs of
    corrupt and missing clients cut the ring. Correctness fails if some client keeps fewer than
    a threshold of neighbours. Each is a union bound over the clients.
    """
    others, lost = clients - 1, corrupt + dropouts
    for neighbours in range(2, others, 2):
        too_few = clients * np.cumsum(_drawn(others, others - dropouts, neighbours))
        threshold = int(np.searchsorted(too_few, FAILURE, side="right"))
        exposed = clients * _drawn(others, corrupt, neighbours)[threshold:].sum()
        cut = clients * (lost / clients) ** (neighbours // 2) if lost >= neighbours else 0.0
        if threshold >= 2 and exposed + cut <= INSECURITY:
            return neighbours, threshold
    return None


def _drawn(total: int, marked: int, draws: int) -> NDArray[np.float64]:
    """The chance of 0, 1, ... marked ones among the draws. scipy.stats takes a second to load."""
    hits = np.arange(draws + 1)
    ways = _log_choose(marked, hits) + _log_choose(total - marked, draws - hits)
    return np.exp(ways - _log_choose(total, np.array(draws)))


def _log_choose(total: int, chosen: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.asarray(gammaln(total + 1) - gammaln(chosen + 1) - gammaln(total - chosen + 1))


def _share_of(clients: int, share: float) -> int:
    return math.floor(clients * share + 1e-9)  # 100 × 0.29 is 28.999… in floating point.


def policy_of(spec: Spec, population: int) -> Policy:
    options = spec.secure_aggregation
    assert options
    return Policy(
        max_dropout=options.max_dropout,
        max_corrupt=options.max_corrupt,
        least=max(spec.training.min_cohort // (spec.aggregation.buckets or 1), 2),
        signers=population if options.signed else 0,
    )


def most_clients(spec: Spec, population: int) -> int:
    """A public bound on any group. A Poisson cohort passes it less than once in 10³⁰ rounds."""
    training = spec.training
    if training.sampling == "all":
        return population
    later = (spec.schedule and spec.schedule.cohort) or ()
    cohort = max(training.cohort or 0, *later, spec.controller.max_cohort if spec.controller else 0)
    return cohort if training.sampling != "poisson" else cohort + 12 * math.isqrt(cohort) + 60


def worst_noise_surplus(spec: Spec, clients: int) -> float:
    """The most that a whole group's distributed noise can be, in times the variance needed."""
    options = spec.secure_aggregation
    assert options
    honest_share = 0.0 if options.signed else 1 - options.max_dropout - options.max_corrupt
    return 2 / max(honest_share, 2 / clients)
