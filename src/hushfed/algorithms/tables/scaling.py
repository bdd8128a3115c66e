"""The scale stage: each column's centre, scale, clamp and knots, from private histograms.

Every column becomes at most `SLOTS` slots: a numeric column's knots or the commonest categories,
and last a slot for missing values. Models are stored as values at those slots. A feature with more
categories goes on in further columns, and `sources` gives the feature behind each column.
"""

from dataclasses import dataclass

import numpy as np

from hushfed.algorithms.tables.answers import Answers, Arrays, Units
from hushfed.algorithms.tables.histograms import (
    LEVELS,
    Histogram,
    Zoom,
    column_cells,
    count_units,
    histogram,
)
from hushfed.algorithms.tables.method import NoisedSum, Question
from hushfed.data.clients import Array

SLOTS = 63  # A set of slots fits in a signed 64-bit integer.
MISSING = SLOTS - 1
KEPT = MISSING - 1  # The categories that fit beside a slot for the rest.
SKEWED = 0.75  # The deviation over the mean.
# The noise hides thin tails, so knots go on beyond what was seen, by these multiples of its width.
TAILS = np.array([0.25, 1.0, 4.0])
TAIL_SHARES = np.array([5e-3, 1e-3, 1e-4])


@dataclass(frozen=True)
class Scaling:
    """The scale stage."""

    zoom: Zoom
    parts: int = 1  # The most columns that one feature's categories fill.
    knots: int = 20  # The most that a numeric column gets inside its range.

    def start(self) -> Arrays:
        return self.zoom.start()

    def query(self, state: Arrays) -> Question:
        return self.zoom.query(state)

    def answer(self, query: Question, block: Units) -> Answers:
        return self.zoom.answer(query, block)

    def update(self, state: Arrays, release: NoisedSum) -> Arrays:
        asked = self.zoom.query(state).arrays
        latest = {"starts": asked["starts"], "weights": asked["weights"], "total": release.total}
        noise = {"deviation": np.array(release.deviation), "cohort": np.array(release.cohort)}
        return self.zoom.update(state, release) | latest | noise

    def scale(self, state: Arrays) -> Arrays:
        """From the last round that came through."""
        deviation, cohort = float(state["deviation"]), float(state["cohort"])
        units, spread = count_units(state, state["total"])
        # Dropout is believed as far as the count stands out from its noise.
        doubt = (spread * deviation / cohort / 0.2) ** 2
        attendance = np.clip((units / cohort + doubt) / (1 + doubt), 0.05, 1.1)
        counts, target = np.array(self.zoom.categories), len(self.zoom.categories) - 1
        further = [
            (source, part)
            for source in range(target)
            for part in range(1, min(self.parts, -(-counts[source] // KEPT)))
        ]
        parts = [*((source, 0) for source in range(target)), *further, (target, 0)]
        sources, columns = np.array(parts)[:, 0], len(parts)
        scale = {
            "attendance": np.array(attendance),
            "sources": sources[:-1],
            "categories": counts[sources],
            "found": (state["found"] | (counts * self.zoom.weights > 0))[sources],
            "centre": np.zeros(columns),
            "scale": np.ones(columns),
            "low": np.zeros(columns),
            "high": np.zeros(columns),
            "knots": np.full((columns, MISSING), np.inf),
            "shares": np.zeros((columns, SLOTS)),
        }
        for column, (source, part) in enumerate(parts):
            seen, noise = column_cells(state, state["total"], source), 1.0
            if whole := state["weights"][source] * attendance * cohort:
                seen, noise = seen / whole, deviation / whole
            else:
                seen = np.zeros_like(seen)
            missing = min(seen[-1], 0.99) if seen[-1] > 2.5 * noise else 0.0
            if categories := counts[source]:
                # The shares add up to one, which takes a part of the noise out.
                most = 2 * noise / np.sqrt(categories)
                excess = np.clip((seen[:-1].sum() + missing - 1) / categories, -most, most)
                knots, shares = _commonest(seen[:-1] - excess, noise, part)
            else:
                found = histogram(state, source)
                knots, shares = _knots(found, self.knots)
                scale["centre"][column], scale["scale"][column] = self.zoom.centre_and_scale(
                    found, noise
                )
                scale["low"][column], scale["high"][column] = knots[0], knots[-1]
                if source == target and found.values(LEVELS[:1]) >= 0:
                    # A count or a price is never predicted to be negative.
                    scale["low"][column] = max(knots[0], 0.0)
            scale["knots"][column, : len(knots)] = knots
            scale["shares"][column, : len(shares)] = shares / shares.sum() * (1 - missing)
            scale["shares"][column, MISSING] = missing
        return scale | {"log_link": np.array(int(_suits_log_link(scale)))}


def tail_of(scale: Arrays) -> float:
    """How many deviations from its centre a numeric target's outermost percentile lies."""
    knots = scale["knots"][-1]
    body = knots[np.isfinite(knots)][len(TAILS) : -len(TAILS)]
    return float(np.abs(body - scale["centre"][-1]).max() / scale["scale"][-1])


def _suits_log_link(scale: Arrays) -> bool:
    """A skewed amount is mostly a product of its causes, so a model fits its logarithm."""
    if scale["categories"][-1] or scale["low"][-1] < 0 or not scale["found"][:-1].any():
        return False
    # Zeros drive the logarithm far down, and the fit then overshoots at the other end.
    few_zeros = scale["shares"][-1].max() < min(0.1 * (tail_of(scale) - 1.5), 0.4)
    return bool(few_zeros and scale["scale"][-1] > SKEWED * scale["centre"][-1] > 0)


def positions(scale: Arrays, rows: Array, column: int) -> Array:
    """Each row's slot in a column, plus how far it lies towards the next knot."""
    values, knots = rows[:, scale["sources"][column]], scale["knots"][column]
    knots = knots[np.isfinite(knots)]
    if scale["categories"][column]:
        slots = np.searchsorted(knots, values).clip(max=len(knots) - 1)
        found = np.where(knots[slots] == values, slots, len(knots))
    else:
        found = np.interp(values, knots, np.arange(len(knots)))
    return np.where(np.isfinite(values), found, MISSING)


def _commonest(seen: Array, noise: float, part: int) -> tuple[Array, Array]:
    """Choose the categories that get a slot. The rest share the slot after them."""
    # A share that the noise hides is small rather than zero.
    shares = (seen + np.hypot(seen, min(1.5 * noise, 2 / len(seen)))) / 2 + 1e-9
    if len(seen) < MISSING:
        return np.arange(len(seen)), shares
    kept = np.sort(np.argsort(-seen)[part * KEPT : (part + 1) * KEPT])
    return kept, np.r_[shares[kept], max(1 - shares[kept].sum(), noise)]


def _knots(found: Histogram, count: int) -> tuple[Array, Array]:
    """Place knots at quantiles and in the tails, and give each the share that lies nearest."""
    sample = found.values(LEVELS)
    body = np.unique(found.values(np.linspace(0.01, 0.99, count)))
    if found.whole and body[-1] - body[0] < count:
        body = np.arange(body[0], body[-1] + 1)
    width = body[-1] - body[0] or 1.0
    knots = np.r_[body[0] - width * TAILS[::-1], body, body[-1] + width * TAILS]
    nearest = np.searchsorted((knots[1:] + knots[:-1]) / 2, sample)
    shares = np.bincount(nearest, minlength=len(knots)) / len(sample)
    return knots, shares + np.r_[TAIL_SHARES[::-1], np.full(len(body), 1e-3), TAIL_SHARES]
