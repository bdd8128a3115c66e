"""What the scores of canaries and of controls say about ε."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from hushfed.privacy.second_accountant import gaussian_epsilon

Scores = NDArray[np.float64]
RISK = 0.025  # For each of the two rates, so a bound is wrong at most once in twenty.
MOST_SHIFT = 1e3


def estimate(present: Scores, absent: Scores, delta: float) -> float | None:
    """The ε of the Gaussian release that has this shift and spread. It is no bound."""
    shift, spread = max(present.mean() - absent.mean(), 0.0), absent.std()
    return gaussian_epsilon(shift / spread, delta) if shift < MOST_SHIFT * spread else None


def lower_bound(present: Scores, absent: Scores, delta: float) -> float:
    """Half of the trials pick a threshold, which is then fixed for the other half."""
    thresholds = np.quantile(present[::2], np.linspace(0, 0.999, 200))
    chosen = thresholds[np.argmax(_bounds(present[::2], absent[::2], thresholds, delta))]
    return max(float(_bounds(present[1::2], absent[1::2], np.array([chosen]), delta)[0]), 0.0)


def ceiling(present: int, absent: int, delta: float) -> float:
    """The lower bound from scores that never overlap."""
    return lower_bound(np.ones(present), np.zeros(absent), delta)


def _bounds(present: Scores, absent: Scores, thresholds: Scores, delta: float) -> Scores:
    """ε ≥ ln((TPR − δ) / FPR), with each rate at its Clopper–Pearson limit."""
    hits, alarms = (len(s) - np.sort(s).searchsorted(thresholds) for s in (present, absent))
    found = np.nan_to_num(betaincinv(hits, len(present) - hits + 1, RISK), nan=0.0)
    mistaken = np.nan_to_num(betaincinv(alarms + 1, len(absent) - alarms, 1 - RISK), nan=1.0)
    return np.asarray(np.log(np.maximum(found - delta, 1e-300) / mistaken))
