"""Skellam noise: the difference of two Poisson draws, from a cryptographic stream.

NumPy's sampler cannot be given such a stream, so its method (Hörmann's transformed rejection)
is written here over arrays. It works in float64: near to the law, and no proof of it.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln, pdtrc

from hushfed.errors import InputError
from hushfed.randomness import Stream

MOST_RATE = 1e12
_REJECTION_FROM = 10
_BATCH = 1 << 13  # Its arrays stay in the processor's cache.


def skellam(stream: Stream, variance: float, count: int) -> NDArray[np.int64]:
    """Integers of mean 0. Sums of such draws are Skellam too, and their variances add."""
    if not 0 <= variance <= 2 * MOST_RATE:
        raise InputError(
            f"Skellam noise needs a variance from 0 to {2 * MOST_RATE:g}, not {variance:g}. "
            "Use less noise or a smaller scale."
        )
    draws = poisson(stream, variance / 2, 2 * count)
    return draws[:count] - draws[count:]


def poisson(stream: Stream, rate: float, count: int) -> NDArray[np.int64]:
    if rate < _REJECTION_FROM:
        # Inversion from the upper tail, where the stream's uniforms are finest.
        above = pdtrc(np.arange(64), rate)
        return np.searchsorted(-above, -stream.uniform(count)).astype(np.int64)
    draws, filled = np.empty(count, np.int64), 0
    while filled < count:
        missing = count - filled
        accepted = _accepted(stream, rate, min(_BATCH, missing + missing // 3 + 8))[:missing]
        draws[filled : filled + len(accepted)] = accepted
        filled += len(accepted)
    return draws


def _accepted(stream: Stream, rate: float, tries: int) -> NDArray[np.float64]:
    b = 0.931 + 2.53 * math.sqrt(rate)
    a = -0.059 + 0.02483 * b
    u, v = stream.uniform(2 * tries).reshape(2, tries)
    u -= 0.5
    edge = np.maximum(0.5 - np.abs(u), 2.0**-64)
    whole = math.floor(rate)  # Kept out of the sum, whose fraction a large rate would blur.
    draws = np.floor((2 * a / edge + b) * u + (rate - whole + 0.43)) + whole
    keep = (edge >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
    unsure = np.flatnonzero(~keep & (draws >= 0))
    hat = (1.1239 + 1.1328 / (b - 3.4)) / (a / edge[unsure] ** 2 + b)
    keep[unsure] = np.log(v[unsure] * hat) <= log_poisson(draws[unsure], rate)
    return draws[keep]


def log_poisson(draws: NDArray[np.float64], rate: float) -> NDArray[np.float64]:
    """The log of the probability, in a form whose terms do not cancel at a large rate."""
    if rate < 1e4:
        return np.asarray(draws * math.log(rate) - rate - gammaln(draws + 1))
    draws = np.maximum(draws, 1)  # Either has a chance below exp(-9,000).
    excess = draws - rate
    stirling = 0.5 * np.log(2 * np.pi * draws) + 1 / (12 * draws)
    return np.asarray(excess - draws * np.log1p(excess / rate) - stirling)
