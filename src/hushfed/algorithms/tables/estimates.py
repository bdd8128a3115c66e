"""Figures with 95% intervals, overall and by segment, from noised sums."""

from typing import TypedDict

import numpy as np

from hushfed.algorithms.tables.answers import Units
from hushfed.algorithms.tables.method import NoisedSum
from hushfed.data.clients import Array

Z95 = 1.96
SEGMENTS_SHARE = 0.5


class Estimate(TypedDict):
    value: float
    low: float
    high: float


def estimate(
    value: float, low: float, high: float, least: float = -np.inf, most: float = np.inf
) -> Estimate:
    value, low, high = np.clip([value, min(low, value), max(high, value)], least, most).tolist()
    return {"value": value, "low": low, "high": high}


def segment_factors(block: Units, segments: int) -> Array:
    """Factors that count each row once overall and once in its segment, with norm one."""
    return np.asarray(
        np.c_[np.ones(len(block.values)), block.segments[:, None] == np.arange(segments)]
        * (_segment_weights(segments))
    )


def by_segment(release: NoisedSum, segments: int) -> tuple[Array, Array]:
    """The sums and their noise's deviation for all rows, and then for each segment."""
    weights = _segment_weights(segments)
    return (release.total.reshape(-1, segments + 1) / weights).T, release.deviation / weights


def absent_share(units: float, spread: float, population: float) -> float:
    """The share that sampling and dropout left out, whose absence widens an interval."""
    return float(np.clip(1 - (units + spread) / population, 0, 1))


def ratio(
    counts: Array, above: Array, below: Array, noise: float, absent: float
) -> tuple[Array, Array]:
    """Give `above @ counts / below @ counts` and half its interval, by the delta method."""
    divisor = max(below @ counts, noise)
    value = above @ counts / divisor
    variances = noise**2 + absent * counts.clip(0)
    return value, Z95 * np.sqrt((above - value[..., None] * below) ** 2 @ variances) / divisor


def _segment_weights(segments: int) -> Array:
    share = SEGMENTS_SHARE if segments else 0.0
    return np.asarray(np.sqrt(np.r_[1 - share, np.full(segments, share)]))
