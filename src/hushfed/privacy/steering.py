"""What steers a run from its noised releases alone: the adaptive clip and the cohort controller."""

import math
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from torch import Tensor

from hushfed.updates.clipping import Floats, PartialSum

FIRST_RATE, LAST_RATE = 3.2, 0.2
LIMITS = (1e-12, 1e12)
FAR_TOO_HIGH = 0.6  # Of the way from the quantile to "nobody was clipped".


class AdaptiveClip(Struct, frozen=True, kw_only=True):
    """Follows a quantile γ of the norms by a noised count b̃ (Andrew et al. 2021).

    C ← C·exp(−η (b̃ − γ)). η starts high and halves whenever the quantile is crossed.
    """

    value: float
    rate: float = FIRST_RATE
    error: float = 0.0  # The last b̃ − γ.

    @staticmethod
    def of(stored: Floats) -> "AdaptiveClip":
        value, rate, error = stored.tolist()
        return AdaptiveClip(value=value, rate=rate, error=error)

    def as_array(self) -> Floats:
        return np.array([self.value, self.rate, self.error])

    def is_far_too_high(self, unclipped: float, quantile: float) -> bool:
        """Noise grows with the clip, so a step taken while it still comes down is mostly noise."""
        searching = self.rate == FIRST_RATE and self.error >= 0
        return searching and unclipped - quantile > FAR_TOO_HIGH * (1 - quantile)

    def after(self, unclipped: float, quantile: float) -> "AdaptiveClip":
        error = min(max(unclipped, 0.0), 1.0) - quantile
        rate = max(self.rate / 2, LAST_RATE) if error * self.error < 0 else self.rate
        value = min(max(self.value * math.exp(-rate * error), LIMITS[0]), LIMITS[1])
        return AdaptiveClip(value=value, rate=rate, error=error)


class Disagreement(NamedTuple):
    """Of a round's clipped updates. Both are means over the coordinates."""

    v_c: float  # The variance between clients.
    u_c: float  # The squared mean update.


def exact_disagreement(exact: PartialSum) -> Disagreement | None:
    """Outside any guarantee: it must steer nothing."""
    if not exact.weight or math.isnan(exact.squares):
        return None
    found = noised_disagreement(exact.total, 0.0, exact.weight, exact.squares / exact.weight)
    return found._replace(v_c=max(found.v_c, 0.0)) if math.isfinite(found.v_c) else None


def noised_disagreement(
    total: Tensor, deviation: float, count: float, mean_square: float
) -> Disagreement:
    """From a sum whose noise has this deviation. Unbiased, and so at times negative."""
    u_c = (float(total @ total) / len(total) - deviation**2) / count**2
    return Disagreement(v_c=mean_square / len(total) - u_c, u_c=u_c)


WARM_UP = 3
MEMORY = 0.7
MOST_GROWTH = 1.25


class Controller(Struct, frozen=True, kw_only=True):
    """Keeps the noisy mean's squared error, V/m + noise/m², at its first multiple of U.

    So the cohort grows as the clients come to disagree. V and U are noised, summed over the
    coordinates, and in units of the squared clip.
    """

    cohort: int
    rounds: int = 0
    variance: float = 0.0
    signal: float = 0.0
    error_to_signal: float | None = None

    @staticmethod
    def of(stored: Floats) -> "Controller":
        cohort, rounds, variance, signal, ratio = stored.tolist()
        return Controller(
            cohort=int(cohort),
            rounds=int(rounds),
            variance=variance,
            signal=signal,
            error_to_signal=None if math.isnan(ratio) else ratio,
        )

    def as_array(self) -> Floats:
        return np.array(astuple(self), dtype=np.float64)

    def after(self, variance: float, signal: float, noise: float, limit: int) -> "Controller":
        """`noise` is the expected squared norm of the noise on the sum."""
        rounds, cohort, ratio = self.rounds + 1, self.cohort, self.error_to_signal
        weight = max(1 / rounds, 1 - MEMORY)
        variance = self.variance + weight * (variance - self.variance)
        signal = self.signal + weight * (signal - self.signal)
        v, u = min(max(variance, 0.0), 1.0), min(max(signal, 1e-6), 1.0)
        if ratio is None and rounds >= WARM_UP:
            ratio = (v / cohort + noise / cohort**2) / u
        elif ratio is not None:
            wanted = (v + math.sqrt(v * v + 4 * ratio * u * noise)) / (2 * ratio * u)
            cohort = max(cohort, min(round(wanted), math.ceil(cohort * MOST_GROWTH), limit))
        return Controller(
            cohort=cohort, rounds=rounds, variance=variance, signal=signal, error_to_signal=ratio
        )
