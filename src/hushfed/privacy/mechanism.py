"""Mechanisms: who is sampled, how answers are clipped and noised, and what a release costs.

A mechanism is a value that holds its own state. Sampling and releasing each give the next one.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushfed.privacy.blt import REFERENCE, Blt
from hushfed.privacy.claim import RenyiFilter
from hushfed.privacy.events import (
    BltGaussian,
    Event,
    ExampleGaussian,
    LocalGaussian,
    Receipt,
    SkellamSum,
)
from hushfed.privacy.noise import add_noise, on_grid, standard_normal
from hushfed.privacy.sampling import Cohort, Sampler, poisson_sample
from hushfed.privacy.steering import AdaptiveClip, Controller, Disagreement, noised_disagreement
from hushfed.randomness import Randomness, Stream
from hushfed.updates.clipping import SCORES, Clipper, PartialSum, Uploads

MOST_SCALAR_SHARE = 0.1  # Of a round's 1/z², for each scalar that travels with the update.
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Release:
    """A round's result, and all that may steer later rounds."""

    round: int
    mean: Tensor  # The noised sum of the clipped answers, over `count`.
    count: float  # The planned cohort where the sum is noised, and else the weight that arrived.
    deviation: float = 0.0  # Of the noise on each value of `mean`.
    spent: float = 0.0  # The share of a controller's budget that earlier rounds took.
    scores: tuple[float, ...] = ()  # The sum of the clients', with the same noise.
    unclipped: float | None = None  # The share of clients within the clip.
    disagreement: Disagreement | None = None
    swamped: bool = False  # An adaptive clip is still so high that `mean` is mostly noise.


class Change(NamedTuple):
    """One step of a schedule."""

    first_charge: int
    cohort: int
    multiplier: float


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """The weighted mean of the answers that arrived. It guarantees nothing; its subclasses do."""

    public_divisor: ClassVar[bool] = False  # No weight or count of answers reaches the mean.
    noises_uploads: ClassVar[bool] = False  # Each upload has noise in it, and so has no bound.
    sends_counts: ClassVar[bool] = True  # The coordinator may learn exact counts of clipping.
    replays_cohorts: ClassVar[bool] = False  # A resume works lost cohorts out from the state.

    sampler: Sampler
    clipper: Clipper
    randomness: Randomness  # Each party's own, in which no request has a say.
    multiplier: float = 0.0
    schedule: tuple[Change, ...] = ()
    min_cohort: int = 0
    max_participations: int | None = None
    quantile: float = 0.5  # That an adaptive clip follows.

    round: int = 1  # The one that it is about to run.
    lost: int = 0  # Rounds that were charged and then lost in a crash. Anyone may have been in one.
    invitations: NDArray[np.unsignedinteger] = field(default_factory=lambda: np.zeros(0, np.uint8))
    adaptive_clip: AdaptiveClip | None = None

    @property
    def event(self) -> Event | None:
        """What this round's release costs."""
        return None

    @property
    def clip(self) -> float | None:
        """The largest L2 norm of one privacy unit's answer."""
        return self.clipper.clip

    @property
    def fits(self) -> bool:
        """False once a filter has no room for this round."""
        return True

    @property
    def shared_multiplier(self) -> float:
        """Of the noise that is in a secure sum before the coordinator sees it."""
        return 0.0

    @property
    def dp_sgd(self) -> "DpSgd | None":
        """Given where the units are inside the clients, who then sample, clip and noise them."""
        return None

    def with_clip(self, clip: float | None) -> Self:
        """Noise is a multiple of the clip, so any clip costs the same."""
        return self if clip is None else replace(self, clipper=replace(self.clipper, clip=clip))

    def with_roster(self, roster: int) -> Self:
        """With room for the clients who have enrolled since. The same object if there are none."""
        more = 0 if self.sampler.name == "check-in" else roster - len(self.invitations)
        return replace(self, invitations=np.pad(self.invitations, (0, more))) if more > 0 else self

    def sample(self) -> tuple[Cohort, Self]:
        """This round's cohort, and the mechanism that has counted it."""
        stream = self.randomness.stream("cohort", self.round)
        invited = self.sampler.draw(len(self.invitations), stream)
        if limit := self.max_participations:
            invited = invited[self.invitations[invited] < limit - self.lost]
        return invited, self._counting(invited)

    def client_noise(self, uploads: Uploads, round_number: int) -> Uploads:
        """What a client does to its clipped answer before it leaves."""
        return uploads

    def aborts(self, completing: int, total: PartialSum, failed: bool) -> bool:
        """Under a claim this must not depend on what the answers held."""
        return failed or (completing if self.event else total.included) < self.min_cohort

    def denominator(self, total: PartialSum) -> float:
        return float(self.sampler.cohort) if self.public_divisor else total.weight

    def noise_on_sum(self, reports: float) -> float:
        """The deviation on each value of a sum of so many answers, in clips."""
        return self.multiplier

    def release(self, total: PartialSum, receipt: Receipt) -> tuple[Release | None, Self]:
        """An empty sum is noised like any other. None where nothing is noised and nothing came."""
        if receipt.event != self.event:
            raise ValueError("a release needs a receipt for its own event")
        receipt.wait()
        if not (count := self.denominator(total)):
            return None, self.skip()
        scale = self.clipper.score_scale
        if scored := bool(self.clipper.score_share):  # Scores and answer are one vector.
            scores = total.total.new_zeros(SCORES) if total.scores is None else total.scores * scale
            total = replace(total, total=torch.cat([total.total, scores]))
        release, after = self._release(total, count, self.randomness.stream("noise", self.round))
        if scored:
            scores = release.mean[-SCORES:] * count / scale
            release = replace(release, mean=release.mean[:-SCORES], scores=tuple(scores.tolist()))
        if (clip := self.adaptive_clip) and release.unclipped is not None:
            swamped = bool(self.event) and clip.is_far_too_high(release.unclipped, self.quantile)
            clip = clip.after(release.unclipped, self.quantile)
            release = replace(release, swamped=swamped)
            after = replace(after, adaptive_clip=clip).with_clip(clip.value)
        return release, after.skip()

    def skip(self) -> Self:
        """The next round's mechanism, with no release in this one."""
        return replace(self, round=self.round + 1)._on_schedule()

    def after_lost_rounds(self, lost: int) -> Self:
        return replace(self, lost=lost)._on_schedule()

    def at_charge(self, charge: int) -> Self:
        """Where only the schedule has had a say."""
        return replace(self, round=charge)._on_schedule()

    def state(self) -> Arrays:
        """For the checkpoint, which is secret. They are written later, so they never change."""
        clip = {"clip": self.adaptive_clip.as_array()} if self.adaptive_clip else {}
        return {"invitations": self.invitations, **clip}

    def restored(self, completed: int, state: Mapping[str, NDArray[Any]]) -> Self:
        clip = AdaptiveClip.of(state["clip"]) if "clip" in state else None
        found = replace(
            self, round=completed + 1, invitations=state["invitations"], adaptive_clip=clip
        )
        return found.with_clip(clip.value if clip else None)._on_schedule()

    def _release(self, total: PartialSum, count: float, stream: Stream) -> tuple[Release, Self]:
        """Where the coordinator adds no noise."""
        unclipped = None if self.event else 1 - total.clipped / total.included
        return self._mean(total.total, count, total.included, unclipped=unclipped), self

    def _mean(self, total: Tensor, count: float, reports: float, **more: Any) -> Release:
        deviation = self.multiplier and self.noise_on_sum(reports) * self._sensitivity / count
        return Release(
            round=self.round, mean=total / count, count=count, deviation=deviation, **more
        )

    @property
    def _sensitivity(self) -> float:
        return self.clipper.sensitivity

    def _counting(self, invited: Cohort) -> Self:
        """In the narrowest type, since the counts are saved in each round."""
        most = np.min_scalar_type(int(self.invitations[invited].max(initial=0)) + 1)
        counts = self.invitations.astype(np.promote_types(self.invitations.dtype, most))
        counts[invited] += 1
        return replace(self, invitations=counts)

    def _on_schedule(self) -> Self:
        """It goes by charges, so a lost round cannot shift what was priced."""
        due = [change for change in self.schedule if change.first_charge <= self.round + self.lost]
        if not due:
            return self
        sampler = replace(self.sampler, cohort=due[-1].cohort)
        return replace(self, sampler=sampler, multiplier=due[-1].multiplier)


@dataclass(frozen=True, kw_only=True)
class CentralGaussian(Mechanism):
    """DP-FedAvg's: the coordinator adds noise to the exact sum, and divides by a public constant.

    Each scalar that is asked for is a sum of values within ±½, with noise of its own. Answers and
    scalars come from one cohort, so they are one Gaussian release.
    """

    public_divisor: ClassVar[bool] = True
    answering: float = 1.0  # The share of the invited who are expected to report. It is public.

    @property
    def event(self) -> Event:
        return self.sampler.event(self.multiplier)

    @property
    def scalar_deviation(self) -> float:
        """A twentieth of the cohort, unless that would take too much of the round's budget."""
        return max(self.sampler.cohort / 20, self.multiplier / 2 / math.sqrt(MOST_SCALAR_SHARE))

    def noise_on_sum(self, reports: float) -> float:
        return multiplier_beside(self.multiplier, self._scalars, self.scalar_deviation)

    def _release(self, total: PartialSum, count: float, stream: Stream) -> tuple[Release, Self]:
        noised, unclipped = add_noise(total.total, self._deviation, stream), None
        if self.adaptive_clip:
            within = total.included - total.clipped
            unclipped = self._noised_mean(within, total.included, self.quantile, stream)
        return self._mean(noised, count, count, unclipped=unclipped), self

    @property
    def _scalars(self) -> int:
        return int(self.adaptive_clip is not None)

    @property
    def _deviation(self) -> float:
        return self.noise_on_sum(0) * self._sensitivity

    @property
    def _expected_reports(self) -> float:
        return max(self.sampler.cohort * self.answering, 1.0)

    def _noised_mean(self, total: float, count: int, centre: float, stream: Stream) -> float:
        """Of values from 0 to 1. However few report, it errs only towards `centre`."""
        scale = 0.5 / max(centre, 1 - centre)
        centred = torch.tensor([scale * (total - centre * count)], dtype=torch.float64)
        noised = float(add_noise(centred, self.scalar_deviation, stream))
        return centre + noised / scale / self._expected_reports


@dataclass(frozen=True, kw_only=True)
class ControlledGaussian(CentralGaussian):
    """The same, with a cohort that follows the releases under a Rényi filter."""

    max_cohort: int
    filter: RenyiFilter | None  # None while the claim is still being calibrated.
    controller: Controller
    spent: float = 0.0

    @property
    def fits(self) -> bool:
        return self.filter is None or self.spent + self.filter.share(self.event) <= 1

    def state(self) -> Arrays:
        own = {"controller": self.controller.as_array(), "spent": np.array([self.spent])}
        return super().state() | own

    def restored(self, completed: int, state: Mapping[str, NDArray[Any]]) -> Self:
        found = super().restored(completed, state)
        return found._steered(Controller.of(state["controller"]), float(state["spent"][0]))

    def _release(self, total: PartialSum, count: float, stream: Stream) -> tuple[Release, Self]:
        assert self.filter
        release, _ = super()._release(total, count, stream)
        clip, size = self._sensitivity, len(total.total)
        square = self._noised_mean(total.squares / clip**2, total.included, 0.5, stream) * clip**2
        found = noised_disagreement(
            release.mean * count, self._deviation, self._expected_reports, square
        )
        variance, signal = (size * value / clip**2 for value in found)
        noise = size * self.noise_on_sum(0) ** 2
        controller = self.controller.after(variance, signal, noise, self.max_cohort)
        after = self._steered(controller, self.spent + self.filter.share(self.event))
        return replace(release, disagreement=found, spent=self.spent), after

    @property
    def _scalars(self) -> int:
        return super()._scalars + 1

    def _steered(self, controller: Controller, spent: float) -> Self:
        sampler = replace(self.sampler, cohort=controller.cohort)
        return replace(self, sampler=sampler, controller=controller, spent=spent)


@dataclass(frozen=True, kw_only=True)
class CorrelatedGaussian(Mechanism):
    """DP-FTRL with BLT noise: each round's noise cancels part of the earlier rounds'.

    Its limits on participation must hold for a round that was charged and lost too. So cohorts
    follow from a key in the state, and a resume works them out again. No noise follows from it.
    """

    public_divisor: ClassVar[bool] = True
    replays_cohorts: ClassVar[bool] = True

    separation: int
    key: bytes
    blt: Blt = REFERENCE
    position: int = 0  # The charges that the noise has been through, lost rounds included.
    # For each client, the first position that it may join.
    next_allowed: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    buffers: Tensor | None = None  # Secret: they would undo the noise.

    @property
    def event(self) -> Event:
        return BltGaussian(separation=self.separation, **_unamplified(self))

    def with_roster(self, roster: int) -> Self:
        if (grown := super().with_roster(roster)) is self:
            return self
        more = roster - len(self.next_allowed)
        return replace(grown, next_allowed=np.pad(self.next_allowed, (0, more)))

    def sample(self) -> tuple[Cohort, Self]:
        """From those whom the limits allow. The guarantee does not rest on how it is drawn."""
        allowed = self.next_allowed <= self.position
        if limit := self.max_participations:
            allowed &= self.invitations < limit
        if len(invited := np.flatnonzero(allowed)):
            cohort = min(self.sampler.cohort, len(invited))
            sampler = replace(self.sampler, population=len(invited), cohort=cohort)
            stream = Randomness(int.from_bytes(self.key)).stream("cohort", self.position + 1)
            invited = invited[sampler.draw(len(invited), stream)]
        next_allowed = self.next_allowed.copy()
        next_allowed[invited] = min(self.position + self.separation, np.iinfo(np.int32).max)
        counted = self._counting(invited)
        return invited, replace(counted, position=self.position + 1, next_allowed=next_allowed)

    def aborts(self, completing: int, total: PartialSum, failed: bool) -> bool:
        """Later rounds cancel this one's noise, so a failed sum is released as an empty one."""
        return False

    def after_lost_rounds(self, lost: int) -> Self:
        """The buffers move on without those rounds' noise, which the model never got.

        The run is still C·x + w with fresh w in every round, seen or not, but with some of the
        entries of C set to zero. None is negative, so the sensitivity cannot grow.
        """
        now = super().after_lost_rounds(lost)
        decays = torch.tensor(self.blt.decays, dtype=torch.float64)
        while now.position + 1 < now.round + lost:
            buffers = None if now.buffers is None else decays[:, None] * now.buffers
            now = replace(now.sample()[1], buffers=buffers)
        return now

    def state(self) -> Arrays:
        buffers = {} if self.buffers is None else {"noise_buffers": self.buffers.numpy()}
        return (
            super().state()
            | buffers
            | {
                "noise_key": np.frombuffer(self.key, np.uint8),
                "noise_position": np.array([self.position]),
                "next_allowed": self.next_allowed,
            }
        )

    def restored(self, completed: int, state: Mapping[str, NDArray[Any]]) -> Self:
        return replace(
            super().restored(completed, state),
            key=state["noise_key"].tobytes(),
            position=int(state["noise_position"][0]),
            next_allowed=state["next_allowed"],
            buffers=torch.tensor(state["noise_buffers"]) if "noise_buffers" in state else None,
        )

    def _release(self, total: PartialSum, count: float, stream: Stream) -> tuple[Release, Self]:
        decays, scales = torch.tensor([self.blt.decays, self.blt.scales], dtype=torch.float64)
        size = len(total.total)
        buffers = decays.new_zeros(len(decays), size) if self.buffers is None else self.buffers
        # A shorter answer counts as padded with zeros, whose noised values are not released.
        buffers = torch.nn.functional.pad(buffers, (0, max(size - buffers.shape[1], 0)))
        # xₜ = wₜ − Σⱼ ωⱼSⱼ, then Sⱼ ← θⱼSⱼ + xₜ.
        noise = standard_normal(buffers.shape[1], stream) - scales @ buffers
        after = replace(self, buffers=torch.addcmul(noise, decays[:, None], buffers))
        noised = on_grid(total.total, noise[:size], self.multiplier * self._sensitivity)
        return self._mean(noised, count, count), after


class _WithHelper(Mechanism):
    """A helper's noise is in the secure sum already, and the coordinator adds as much again.

    Each knows its own noise and not the other's, so a release costs what either noise alone does.
    """

    sends_counts: ClassVar[bool] = False

    @property
    def shared_multiplier(self) -> float:
        return self.multiplier

    def noise_on_sum(self, reports: float) -> float:
        return math.sqrt(2) * self.multiplier


class HelpedGaussian(_WithHelper, CentralGaussian):
    @property
    def _deviation(self) -> float:
        return self.multiplier * self._sensitivity


class HelpedCorrelatedGaussian(_WithHelper, CorrelatedGaussian):
    """Each of the two keeps buffers of its own."""


class LocalNoise(Mechanism):
    """Each client noises its own clipped answer, also one that counted as zero."""

    public_divisor: ClassVar[bool] = True
    noises_uploads: ClassVar[bool] = True
    sends_counts: ClassVar[bool] = False

    @property
    def event(self) -> Event:
        return LocalGaussian(**_unamplified(self))

    def noise_on_sum(self, reports: float) -> float:
        return self.multiplier * math.sqrt(reports)

    def client_noise(self, uploads: Uploads, round_number: int) -> Uploads:
        deviation = self.multiplier * self._sensitivity
        rows, scores = uploads.weighted_rows(), uploads.scores
        for place, member in enumerate(uploads.members.tolist()):
            stream = self.randomness.stream(f"local-noise/{member}", round_number)
            rows[place] = add_noise(rows[place], deviation, stream)
            if scores is not None:
                scores[place] = add_noise(
                    scores[place], deviation / self.clipper.score_scale, stream
                )
        everyone = np.ones(len(rows), dtype=bool)
        return Uploads(  # Nothing else may leave a client.
            members=uploads.members,
            rows=rows.to(torch.promote_types(uploads.rows.dtype, torch.float32)),
            weights=everyone.astype(np.float64),
            counted=everyone,
            clipped=~everyone,
            scores=scores,
        )


class DistributedSkellam(Mechanism):
    """The clients' shares of the noise are in the secure sum already."""

    public_divisor: ClassVar[bool] = True
    sends_counts: ClassVar[bool] = False

    @property
    def event(self) -> Event:
        return SkellamSum(**_unamplified(self))

    @property
    def shared_multiplier(self) -> float:
        return self.multiplier


@dataclass(frozen=True, kw_only=True)
class DpSgd(Mechanism):
    """Each client samples, clips and noises its own units, so all that it sends is covered."""

    noises_uploads: ClassVar[bool] = True

    unit_clip: float
    batch_rate: float
    steps: int
    recorded_as: type[ExampleGaussian] = ExampleGaussian

    @property
    def event(self) -> Event:
        return self.recorded_as(batch_rate=self.batch_rate, steps=self.steps, **_unamplified(self))

    @property
    def clip(self) -> float:
        return self.unit_clip

    @property
    def dp_sgd(self) -> "DpSgd":
        return self

    def with_clip(self, clip: float | None) -> Self:
        return self if clip is None else replace(self, unit_clip=clip)

    def noise_on_sum(self, reports: float) -> float:
        return self.multiplier * math.sqrt(reports)

    def batch(self, units: int, stream: Stream) -> Cohort:
        return poisson_sample(units, self.batch_rate, stream)

    def noised(self, clipped_sum: Tensor, stream: Stream, steps: int = 1) -> Tensor:
        """`clipped_sum` is over the batches of so many steps."""
        return add_noise(clipped_sum, self.multiplier * self.unit_clip * math.sqrt(steps), stream)

    @property
    def _sensitivity(self) -> float:
        return self.unit_clip


def multiplier_beside(multiplier: float, scalars: int, deviation: float) -> float:
    """The z_u at which 1/z² = 1/z_u² + scalars / (2σ)², so that the round still costs z."""
    share = scalars * (multiplier / 2 / deviation) ** 2
    if share >= 1:
        raise ValueError("the scalars alone would cost the whole round")
    return multiplier / math.sqrt(1 - share)


def _unamplified(mechanism: Mechanism) -> dict[str, Any]:
    sampler = mechanism.sampler
    return {"multiplier": mechanism.multiplier, "sampling": sampler.name, "rate": sampler.rate}
