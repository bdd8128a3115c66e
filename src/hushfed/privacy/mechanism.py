"""One round's sampler, bound, noise and denominator as one object, from which its cost follows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hushfed.privacy import blt
from hushfed.privacy.disagreement import Disagreement, estimated
from hushfed.privacy.events import BltGaussian, Event, ExampleGaussian, LocalGaussian, SkellamSum
from hushfed.privacy.noise import add_noise, on_grid, standard_normal
from hushfed.privacy.receipt import Receipt
from hushfed.privacy.sampling import Sampler
from hushfed.randomness import Stream
from hushfed.updates.bounding import Bound, Tally

MOST_SCALAR_SHARE = 0.1  # Of a round's 1/z², for each scalar that travels with the update.


@dataclass(frozen=True, kw_only=True)
class Release:
    """All that may steer later rounds."""

    update: Tensor | None
    unclipped: float | None = None  # The share of clients within the clip.
    disagreement: Disagreement | None = None
    scores: tuple[float, ...] = ()  # The sum of the clients', with the update's noise.
    buffers: Tensor | None = None  # Secret: they would undo the noise.


@dataclass(frozen=True, kw_only=True)
class PlainMean:
    """The weighted mean of the updates that arrived. It guarantees nothing."""

    sampler: Sampler
    bound: Bound

    @property
    def event(self) -> Event | None:
        return None

    def denominator(self, tally: Tally) -> float:
        return tally.weight

    def release(self, tally: Tally, receipt: Receipt | None, stream: Stream) -> Release:
        _require_receipt(receipt, self.event)
        if not tally.weight:
            return Release(update=None)
        unclipped = 1 - tally.clipped / tally.included
        return Release(update=tally.total / tally.weight, unclipped=unclipped)


@dataclass(frozen=True, kw_only=True)
class ExampleLevel(PlainMean):
    """Each client has run DP-SGD, so whatever is done with its update is covered already."""

    multiplier: float
    clip: float  # Of one example's gradient.
    batch_rate: float
    steps: int
    recorded_as: type[ExampleGaussian] = ExampleGaussian

    @property
    def event(self) -> Event:
        return self.recorded_as(
            batch_rate=self.batch_rate,
            steps=self.steps,
            multiplier=self.multiplier,
            sampling=self.sampler.name,
            rate=self.sampler.rate,
        )


@dataclass(frozen=True, kw_only=True)
class _Noised:
    sampler: Sampler
    bound: Bound
    multiplier: float

    def denominator(self, tally: Tally) -> float:
        """The planned cohort. The realised count or weight would leak who answered."""
        return float(self.sampler.cohort)


@dataclass(frozen=True, kw_only=True)
class CentralGaussian(_Noised):
    """The coordinator sees the exact sum, adds noise to it and divides by a public constant.

    Each scalar that is asked for is a sum of values within ±½, with noise of its own. Update and
    scalars come from one cohort, so they are one Gaussian release.
    """

    quantile: float | None = None  # Given, the clients within the clip are counted.
    sums_squares: bool = False
    answering: float = 1.0  # The share of the invited who are expected to report. It is public.

    @property
    def event(self) -> Event:
        return self.sampler.event(self.multiplier)

    @property
    def scalar_deviation(self) -> float:
        """A twentieth of the cohort, unless that would take too much of the round's budget."""
        return max(self.sampler.cohort / 20, self.multiplier / 2 / math.sqrt(MOST_SCALAR_SHARE))

    @property
    def update_multiplier(self) -> float:
        scalars = (self.quantile is not None) + self.sums_squares
        return multiplier_beside(self.multiplier, scalars, self.scalar_deviation)

    def release(self, tally: Tally, receipt: Receipt | None, stream: Stream) -> Release:
        """An empty tally is noised and released like any other."""
        _require_receipt(receipt, self.event)
        clip, unclipped, disagreement = self.bound.sensitivity, None, None
        deviation, reports = self.update_multiplier * clip, self._expected_reports
        total = add_noise(tally.total, deviation, stream)
        if self.quantile is not None:
            within = tally.included - tally.clipped
            unclipped = self._noised_mean(within, tally.included, self.quantile, stream)
        if self.sums_squares:
            square = self._noised_mean(tally.squares / clip**2, tally.included, 0.5, stream)
            disagreement = estimated(total, deviation, reports, square * clip**2)
        update = total.div_(self.denominator(tally))
        return Release(update=update, unclipped=unclipped, disagreement=disagreement)

    @property
    def _expected_reports(self) -> float:
        return max(self.sampler.cohort * self.answering, 1.0)

    def _noised_mean(self, total: float, count: int, centre: float, stream: Stream) -> float:
        """Of values from 0 to 1. However few report, it errs only towards `centre`."""
        scale = 0.5 / max(centre, 1 - centre)
        centred = torch.tensor([scale * (total - centre * count)], dtype=torch.float64)
        noised = float(add_noise(centred, self.scalar_deviation, stream))
        return centre + noised / scale / self._expected_reports


class _NoisedByClients(_Noised):
    @property
    def event(self) -> Event:
        raise NotImplementedError

    def release(self, tally: Tally, receipt: Receipt | None, stream: Stream) -> Release:
        _require_receipt(receipt, self.event)
        return Release(update=tally.total / self.denominator(tally))


class LocalNoise(_NoisedByClients):
    """Each client has noised its own clipped update, so the sum needs no more."""

    @property
    def event(self) -> Event:
        sampler = self.sampler
        return LocalGaussian(multiplier=self.multiplier, sampling=sampler.name, rate=sampler.rate)


class SharedSkellam(_NoisedByClients):
    """The clients' shares of the noise are in the secure sum already."""

    @property
    def event(self) -> Event:
        sampler = self.sampler
        return SkellamSum(multiplier=self.multiplier, sampling=sampler.name, rate=sampler.rate)


@dataclass(frozen=True, kw_only=True)
class CorrelatedGaussian(_Noised):
    """BLT: each round's noise cancels part of the earlier rounds', so less of it piles up."""

    separation: int
    buffers: Tensor | None = None

    @property
    def event(self) -> Event:
        return BltGaussian(
            separation=self.separation,
            multiplier=self.multiplier,
            sampling=self.sampler.name,
            rate=self.sampler.rate,
        )

    def release(self, tally: Tally, receipt: Receipt | None, stream: Stream) -> Release:
        _require_receipt(receipt, self.event)
        decays, scales = torch.tensor([blt.DECAYS, blt.SCALES], dtype=torch.float64)
        size = len(tally.total)
        buffers = decays.new_zeros(len(decays), size) if self.buffers is None else self.buffers
        # xₜ = wₜ − Σⱼ ωⱼSⱼ, then Sⱼ ← θⱼSⱼ + xₜ.
        noise = standard_normal(size, stream) - scales @ buffers
        buffers = torch.addcmul(noise, decays[:, None], buffers)
        noised = on_grid(tally.total, noise, self.multiplier * self.bound.sensitivity)
        return Release(update=noised.div_(self.denominator(tally)), buffers=buffers)

    def after_lost_round(self) -> Tensor | None:
        """The buffers one round on, without that round's noise, which the model never got.

        The run is still C·x + w with fresh w in every round, seen or not, but with some of the
        entries of C set to zero. None is negative, so the sensitivity cannot grow.
        """
        decays = torch.tensor(blt.DECAYS, dtype=torch.float64)
        return None if self.buffers is None else decays[:, None] * self.buffers


Mechanism = PlainMean | CentralGaussian | LocalNoise | SharedSkellam | CorrelatedGaussian


def multiplier_beside(multiplier: float, scalars: int, deviation: float) -> float:
    """The z_u at which 1/z² = 1/z_u² + scalars / (2σ)², so that the round still costs z."""
    share = scalars * (multiplier / 2 / deviation) ** 2
    if share >= 1:
        raise ValueError("the scalars alone would cost the whole round")
    return multiplier / math.sqrt(1 - share)


def _require_receipt(receipt: Receipt | None, event: Event | None) -> None:
    if (receipt and receipt.event) != event:
        raise ValueError("a release needs a receipt for its own event")
