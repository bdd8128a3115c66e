"""What `init` writes for a forecast: a window that fits the readings, and how to train on it."""

import numpy as np

from hushfed.data.table import Table
from hushfed.data.times import holds_dates, row_times
from hushfed.errors import DataError
from hushfed.spec.loading import Raw
from hushfed.spec.sections.data import MAX_READINGS, natural_period

PERIODS = 7
WINDOWS_OF_A_SHORT_SERIES = 16
ROUNDS, LARGEST_COHORT = 30, 2000
CLIP = 0.05  # Below most clients' gradients, so that each adds as much signal as it may.
LARGEST_STEP = 0.3
EVEN_BUDGET = 250  # Units times ε, at which the noise is about as large as the signal.


def window_for(table: Table, horizon: int) -> Raw:
    """Seven periods of the past, or as many as leave half of a usual client's readings."""
    client = table.options.client
    codes = table.codes(client).codes if client else np.zeros(len(table), np.int32)
    order = np.lexsort((times := row_times(table, spaced=True), codes))
    waits = np.diff(times[order])[np.diff(codes[order]) == 0]
    readings = int(np.median(np.bincount(codes))) if len(codes) else 0
    if not (waits > 0).any() or (spare := readings - horizon) < 1:
        raise DataError(
            f"A usual client of {table.name} has {readings:,} readings, or all at one time, which "
            f"is too few to forecast {horizon:,}. Lower --horizon, or check --client and --time."
        )
    step = float(np.quantile(waits[waits > 0], 0.5, method="lower"))
    period = (natural_period(step) if holds_dates(table) else None) or 1
    period = period if period <= min(spare, MAX_READINGS) else 1
    length = period * max(1, min(PERIODS, spare // (2 * period), MAX_READINGS // period))
    # A little over a period, so that forecasts start at every time of it in turn.
    periods = max(1, horizon // (PERIODS * period))  # Or a long horizon would be copied often.
    stride = periods * period + (max(1, period // 24) if period > 1 else 0)
    stride = max(1, min(stride, (spare - length) // WINDOWS_OF_A_SHORT_SERIES))
    step = int(step) if step.is_integer() else step
    return {"length": length, "horizon": horizon, "period": period, "stride": stride, "step": step}


def forecaster_training(units: int, epsilon: float | None) -> Raw:
    """Clipped full-batch gradient descent. Its steps shrink where they would be mostly noise."""
    signal = 1.0 if epsilon is None else 1 / (1 + (EVEN_BUDGET / (units * epsilon)) ** 2)
    cohort = {"cohort": LARGEST_COHORT} if units > 2 * LARGEST_COHORT else {}
    rate = float(f"{LARGEST_STEP * signal / CLIP:.2g}")
    return {
        "training": {"rounds": ROUNDS, **cohort, "batch_size": "full", "lr": 1.0},
        "server": {"lr": rate, "momentum": 0.5, "schedule": "linear"},
        "aggregation": {"clip": CLIP, "weighting": "equal"},
    }
