"""The public side of buffered linear Toeplitz (BLT) correlated noise: its cost and its fit.

The run releases C·x + w for a lower-triangular Toeplitz C and independent noise w. The matrix has
c₀ = 1 and cᵢ = Σⱼ ωⱼ θⱼ^(i−1) (McMahan et al. 2024).
"""

import math
from functools import lru_cache
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

Reals = NDArray[np.float64]
Shares = Annotated[tuple[float, ...], Meta(min_length=1, max_length=8)]
FIT_WORK = 3_000_000  # Rounds times trials. It keeps a fit under a second or so.


class Blt(Struct, frozen=True, forbid_unknown_fields=True):
    decays: Shares  # θ
    scales: Shares  # ω

    def __post_init__(self) -> None:
        """The sensitivity is proven only for coefficients that never rise or turn negative."""
        within = all(0 <= value <= 1 for value in (*self.decays, *self.scales))
        if not (within and len(self.decays) == len(self.scales) and sum(self.scales) <= 1):
            raise ValueError("BLT's coefficients must fall from 1, and stay at or above 0")


# Every fit starts from these, which are those of federated-compute's accounting tests.
REFERENCE = Blt(
    (0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778),
    (0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734),
)


@lru_cache(maxsize=256)
def squared_sensitivity(
    rounds: int, separation: int, participations: int, blt: Blt = REFERENCE
) -> float:
    """The coefficients fall, so the worst client joins in the first round and then when it may."""
    if not rounds:
        return 0.0
    later = np.power(blt.decays, np.arange(rounds - 1)[:, None]) @ blt.scales
    return float(np.square(_shift(np.r_[1.0, later], separation, participations)).sum())


@lru_cache(maxsize=64)
def fitted(rounds: int, separation: int, participations: int, at_same_cost: bool) -> Blt:
    """With the least noise in the sums of the releases so far, at a given ε.

    Neither the last sum's variance nor the mean over all sums is above the reference's.
    `at_same_cost` stays within the reference's sensitivity, so a stated multiplier keeps its ε.
    """
    from scipy.optimize import minimize
    from scipy.special import expit, logit

    limits = separation, participations
    if rounds == 1:
        return REFERENCE
    cost = squared_sensitivity(rounds, *limits)
    own = _shift(np.eye(1, rounds)[0], *limits)

    def tried(free: Reals) -> tuple[Reals, Reals, Reals]:
        """θ, ω, and the squared sensitivity times the last and the mean variance."""
        decays, scales = np.split(expit(free), 2)
        later = _shift(np.r_[0.0, scales @ _powers(decays, rounds - 1)], *limits)
        factor = 1.0
        if at_same_cost:  # The squared sensitivity is a quadratic in a factor on ω.
            square, cross = float(later @ later), float(own @ later)
            factor = (math.sqrt(cross**2 + square * (cost - float(own @ own))) - cross) / square
        factor = min(factor, 0.999 / scales.sum())
        squared = cost if at_same_cost else np.square(own + factor * later).sum()
        return decays, factor * scales, squared * _variances(decays, factor * scales, rounds)

    start = logit(np.r_[REFERENCE.decays, REFERENCE.scales])
    before = tried(start)[2]

    def loss(free: Reals) -> float:
        gains = np.log(tried(free)[2] / before)
        return float(gains.sum() + 1e3 * np.square(np.maximum(gains + 1e-3, 0)).sum())

    # The first decay is so near 1 that no gradient would move it.
    nearer = np.minimum(start, math.log(100 * rounds))
    options = {"maxfun": min(FIT_WORK // rounds, 1000), "ftol": 1e-6}
    best = minimize(loss, nearer, method="L-BFGS-B", bounds=[(-20, 20)] * 8, options=options).x
    decays, scales, after = tried(best)
    found = Blt(tuple(decays.tolist()), tuple(scales.tolist()))
    return found if (after < before).all() else REFERENCE


def _shift(coefficients: Reals, separation: int, participations: int) -> Reals:
    """Row t is c(t) + c(t − b) + ..., so along each residue it is a moving sum."""
    rounds = len(coefficients)
    separation = min(separation, rounds)
    padded = np.concatenate([coefficients, np.zeros(-rounds % separation)])
    running = padded.reshape(-1, separation).cumsum(axis=0)
    moving = running.copy()
    moving[participations:] -= running[: max(len(running) - participations, 0)]
    return moving.ravel()[:rounds]


def _variances(decays: Reals, scales: Reals, rounds: int) -> Reals:
    """Of the noise in the sum of all releases, and its mean over the sums up to each round."""
    # The inverse of C is a BLT too, whose decays are these eigenvalues.
    roots = np.sqrt(scales)
    inverse_decays, vectors = np.linalg.eigh(np.diag(decays) - np.outer(roots, roots))
    inverse = -np.square(roots @ vectors) @ _powers(inverse_decays, rounds - 1)
    variances = np.square(np.r_[1.0, inverse].cumsum()).cumsum()
    return np.array([variances[-1], variances.mean()])


def _powers(bases: Reals, count: int) -> Reals:
    """Floored at e⁻²⁰⁰, since subnormal numbers are very slow."""
    logs = np.log(np.maximum(np.abs(bases), 1e-30))
    powers: Reals = np.exp(np.maximum(np.outer(logs, np.arange(count)), -200))
    powers[bases < 0, 1::2] *= -1
    return powers
