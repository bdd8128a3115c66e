"""Fitted BLT beside the reference set, at the same ε: python -m benchmarks.blt

The errors come from the matrices' own recurrence, and not from the fit's formula.
"""

import json
import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.signal import lfilter

from hushfed.privacy.blt import REFERENCE, Blt, fitted, squared_sensitivity


def plans() -> Iterator[tuple[int, int, int]]:
    for rounds in (10, 30, 100, 300, 1000, 3000):
        for separation in (b for b in (1, 3, 10, 30, 100, 300) if b <= rounds):
            most = -(-rounds // separation)
            for participations in sorted({1, min(5, most), most}):
                yield rounds, separation, participations


def errors(blt: Blt, rounds: int, separation: int, participations: int) -> NDArray[np.float64]:
    """The deviation of the noise in the sum of all releases, and its RMS over the rounds."""
    later = np.power(blt.decays, np.arange(rounds - 1)[:, None]) @ blt.scales
    variances = np.square(lfilter([1.0], np.r_[1.0, later], np.ones(rounds))).cumsum()
    squared = squared_sensitivity(rounds, separation, participations, blt)
    return np.asarray(np.sqrt(squared * np.array([variances[-1], variances.mean()])))


if __name__ == "__main__":
    ratios, seconds = [], []
    for plan in plans():
        started = time.thread_time()
        found = fitted(*plan, at_same_cost=False)
        seconds.append(time.thread_time() - started)
        ratios.append(errors(found, *plan) / errors(REFERENCE, *plan))
    spread = np.quantile(ratios, [0, 0.5, 1], axis=0).T.round(3).tolist()
    figures = {"plans": len(ratios), "last_sum": spread[0], "all_sums": spread[1]}
    print(json.dumps(figures | {"longest_fit_seconds": round(max(seconds), 2)}))
