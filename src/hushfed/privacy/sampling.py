"""Who is invited to a round. Each sampler knows the event that its rounds cost."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from hushfed.privacy.events import (
    CheckInGaussian,
    Event,
    FixedGaussian,
    PoissonGaussian,
    UnsampledGaussian,
)
from hushfed.randomness import Stream
from hushfed.spec.schema import Spec

Cohort = NDArray[np.int64]
SamplerName = Literal["poisson", "fixed", "all", "check-in"]


def poisson_sample(count: int, rate: float, stream: Stream) -> Cohort:
    """Each number below `count`, independently."""
    if rate == 1:
        return np.arange(count)
    # The gaps between invited clients are geometric, so time follows the cohort.
    runs, last = [], -1.0
    while last < count:
        uniform = stream.uniform(int(1.2 * rate * count) + 16)
        gaps = np.floor(np.log(uniform) / math.log1p(-rate)) + 1
        runs.append(last + np.cumsum(gaps))
        last = runs[-1][-1]
    invited = np.concatenate(runs)
    return invited[invited < count].astype(np.int64)


@dataclass(frozen=True)
class _Sampler:
    population: int
    cohort: int

    @property
    def rate(self) -> float:
        return self.cohort / self.population


class Poisson(_Sampler):
    """Each client independently, at a rate that stays as planned whatever the roster does."""

    name: ClassVar[SamplerName] = "poisson"

    def draw(self, roster: int, stream: Stream) -> Cohort:
        return poisson_sample(roster, self.rate, stream)

    def event(self, multiplier: float) -> Event:
        return PoissonGaussian(rate=self.rate, multiplier=multiplier)

    def abort_probability(self, minimum: int, eligible: int, dropout: float) -> float:
        """The chance that fewer than `minimum` complete, with any one client taken away."""
        from scipy.stats import binom

        rate = self.rate * (1 - dropout)
        return float(binom.cdf(minimum - 1, eligible - 1, rate))


class Fixed(_Sampler):
    """Exactly `cohort` clients, without replacement."""

    name: ClassVar[SamplerName] = "fixed"

    def draw(self, roster: int, stream: Stream) -> Cohort:
        if self.cohort * 4 > roster:
            return np.sort(np.argsort(stream.words(roster))[: self.cohort])
        # Topping up with no more than is missing keeps every subset equally likely.
        chosen = np.empty(0, dtype=np.int64)
        while missing := self.cohort - len(chosen):
            chosen = np.union1d(chosen, (stream.words(missing) % roster).astype(np.int64))
        return chosen

    def event(self, multiplier: float) -> Event:
        return FixedGaussian(population=self.population, cohort=self.cohort, multiplier=multiplier)

    def abort_probability(self, minimum: int, eligible: int, dropout: float) -> float:
        """The chance that fewer than `minimum` complete, with any one client made ineligible."""
        from scipy.stats import binom, hypergeom

        able = np.arange(self.cohort + 1)
        chances = hypergeom.pmf(able, self.population, eligible - 1, self.cohort)
        return min(float(chances @ binom.cdf(minimum - 1, able, 1 - dropout)), 1.0)


class Everyone(_Sampler):
    name: ClassVar[SamplerName] = "all"

    def draw(self, roster: int, stream: Stream) -> Cohort:
        return np.arange(roster)

    def event(self, multiplier: float) -> Event:
        return UnsampledGaussian(multiplier=multiplier)


class CheckIn(_Sampler):
    """Nobody is invited. The fleet gives the places to the first who turn up, within `Turns`."""

    name: ClassVar[SamplerName] = "check-in"

    def draw(self, roster: int, stream: Stream) -> Cohort:
        return np.arange(0)

    def event(self, multiplier: float) -> Event:
        return CheckInGaussian(sampling=self.name, rate=self.rate, multiplier=multiplier)


@dataclass(frozen=True)
class Turns:
    """How often, and how close together, one unit may take a place in check-in rounds."""

    most: int
    separation: int

    @staticmethod
    def of(spec: Spec) -> "Turns":
        most = spec.training.max_participations or spec.training.rounds
        return Turns(most, spec.privacy.min_separation if spec.privacy else 1)

    def allow(self, joined: Any, last_round: Any, number: int) -> Any:
        """For one unit or an array of them. `last_round` is 0 before a unit's first."""
        return (joined < self.most) & (self.next_round(last_round) <= number)

    def next_round(self, last_round: Any) -> Any:
        return (last_round > 0) * (last_round + self.separation)


Sampler = Poisson | Fixed | Everyone | CheckIn
SAMPLERS: dict[str, type[Sampler]] = {
    kind.name: kind for kind in (Poisson, Fixed, Everyone, CheckIn)
}
