"""Column statistics with intervals, in two rounds after `Zoom` has located the columns.

The first round is a histogram, which gives the shares, the quantiles and a clamp. The second sums
the clamped values and their squares. No private method can see a tail that holds fewer units than
the noise, so the intervals of the mean and the deviation have an allowance for one.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import optimize

from hushfed.algorithms.tables.answers import Answers, Arrays, Units
from hushfed.algorithms.tables.estimates import (
    Z95,
    Estimate,
    absent_share,
    by_segment,
    estimate,
    ratio,
    segment_factors,
)
from hushfed.algorithms.tables.histograms import (
    TINY,
    Zoom,
    column_cells,
    count_units,
    histogram,
    significant,
)
from hushfed.algorithms.tables.method import NoisedSum, Question
from hushfed.data.clients import Array

LEVELS = (0.1, 0.25, 0.5, 0.75, 0.9)
PROBES = tuple(2.0 ** np.array([-3, -2, -1, 0, 1, 2, 3, 4, 5, 7]))
LEAST_SIGNAL = 5  # A figure is given where its units number this many deviations of their noise.


@dataclass(frozen=True)
class Statistics:
    """The stage that describes the columns. `located` is the last state of the `Zoom` stage."""

    located: Arrays
    categories: tuple[int, ...]
    bins: int
    segments: int
    population: float

    def start(self) -> Arrays:
        return {"round": np.array(0)}

    def query(self, state: Arrays) -> Question:
        if state["round"] == 0:
            counting = self._counting
            arrays = counting.arrays | {"round": state["round"]}
            return Question(arrays, counting.length * (self.segments + 1), 1.0)
        clamps = np.array([self._clamp(state, column) for column in self._numeric])
        arrays = {"round": state["round"], "clamps": clamps}
        return Question(arrays, 3 * len(clamps) * (self.segments + 1), 1.0)

    def answer(self, query: Question, block: Units) -> Answers:
        factors = segment_factors(block, self.segments)
        if query.arrays["round"] == 0:
            counting = replace(query, arrays=query.arrays | {"round": np.array(1)})
            return replace(self._zoom.answer(counting, block), factors=factors)
        low, high = query.arrays["clamps"].T
        values = block.values[:, self._numeric]
        at = (values.clip(low, high) - low) / (high - low)
        # These three add up to one, so they give the count too, and their norm is at most one.
        parts = np.stack([(1 - at) ** 2, 2 * at * (1 - at), at**2], axis=2)
        parts[~np.isfinite(values)] = 0
        return Answers(block.members, parts.reshape(len(at), -1) / np.sqrt(len(low)), factors)

    def update(self, state: Arrays, release: NoisedSum) -> Arrays:
        name = "counts" if state["round"] == 0 else "moments"
        sums, noise = by_segment(release, self.segments)
        return state | {name: sums, f"{name}_noise": noise, "round": state["round"] + 1}

    def describe(self, state: Arrays, segment: int | None = None) -> list[dict[str, Any]]:
        """Each column's figures. Those that the noise drowns are left out."""
        group = 0 if segment is None else segment + 1
        asked = self._counting.arrays
        units, spread = count_units(asked, state["counts"][0])
        absent = absent_share(units, spread * state["counts_noise"][0], self.population)
        described: list[dict[str, Any]] = []
        for column, categories in enumerate(self.categories):
            counts, noise = self._counts(state, column, group)
            figures: dict[str, Any] = {}
            described.append(figures)
            if not _stands_out(counts, noise):
                continue
            (figures["missing"],) = _shares(counts, np.eye(len(counts))[-1:], noise, absent)
            counts = counts[:-1]
            if not _stands_out(counts, noise):
                continue
            if categories:
                figures["shares"] = _shares(counts, np.eye(categories), noise, absent)
            elif self.located["found"][column]:
                figures |= self._distribution(state, column, counts, noise, absent)
                if "moments" in state:  # Their round may have been lost.
                    figures |= self._moments(state, column, group, absent)
        return described

    def _distribution(
        self, state: Arrays, column: int, counts: Array, noise: float, absent: float
    ) -> dict[str, Any]:
        edges, whole = self._edges(column), self.located["whole"][column]
        before = np.tri(len(edges), len(counts))
        below, margins = ratio(counts, before, np.ones(len(counts)), noise, absent)
        rising = optimize.isotonic_regression(below).x
        quantiles = {}
        for level in LEVELS:
            low = edges[np.flatnonzero(below + margins < level).max(initial=0)]
            high = edges[np.flatnonzero(below - margins >= level).min(initial=len(edges) - 1)]
            found = np.array([np.interp(level, rising, edges), low, high - whole])
            found = np.floor(found) if whole else np.where(np.abs(found) <= TINY, 0.0, found)
            quantiles[str(level)] = estimate(*found)
        first, last = self._seen(state, column)
        shares = _shares(counts, np.eye(len(counts))[first + 1 : last + 1], noise, absent)
        drawn = {"edges": edges[first : last + 1].tolist(), "shares": shares}
        return {"quantiles": quantiles, "histogram": drawn}

    def _moments(
        self, state: Arrays, column: int, group: int, absent: float
    ) -> dict[str, Estimate]:
        scale = np.sqrt(len(self._numeric))
        sums = state["moments"][group].reshape(-1, 3)[self._numeric.index(column)] * scale
        noise, units = state["moments_noise"][group] * scale, max(sums.sum(), 1.0)
        first, second = np.array([0, 0.5, 1]), np.array([0, 0, 1])
        mean, mean_margin = ratio(sums, first, np.ones(3), noise, 0)
        variance, margin = ratio(sums, second - 2 * mean * first + mean**2, np.ones(3), noise, 0)
        positive, reach = max(float(variance), 0), np.array([mean, 1 - mean]).clip(0, 1)
        mean_margin = np.hypot(mean_margin, Z95 * np.sqrt(absent * positive / units))
        margin = np.hypot(margin, Z95 * reach.max() * np.sqrt(absent * positive / units) / 2)

        # Allow for as many units beyond each clamp as the noise could hide. They lie the further
        # out, the further the clamp is from the bulk of the column.
        low, high = self._clamp(state, column)
        bulk = np.diff(histogram(self.located, column).quantiles(np.array([0.1, 0.9])))[0]
        further = (
            reach * np.clip(reach * (high - low) / max(bulk, TINY) / 2, 0.5, 8) * [low != 0, 1]
        )
        hidden = state["counts_noise"][0] * np.sqrt(len(self.categories)) / self._units(state)
        down, up = hidden * np.minimum(further, 5 * reach)
        wider = hidden * ((reach + further) ** 2 - reach**2).sum()
        means = np.array([mean, mean - mean_margin - down, mean + mean_margin + up])
        variances = np.array([variance, variance - margin, positive + margin + wider])
        return {
            "mean": estimate(*(low + (high - low) * means)),
            "deviation": estimate(*((high - low) * np.sqrt(variances.clip(0)))),
        }

    def _clamp(self, state: Arrays, column: int) -> tuple[float, float]:
        """Reach well past the last bins that stand out, but not across zero."""
        found = histogram(self.located, column)
        low, high = self._edges(column)[list(self._seen(state, column))]
        high -= found.whole
        median = found.values(np.array([0.5]))[0].clip(low, high)
        if high - low <= TINY:
            return low - (low != 0), low + 1
        wide = low - (median - low) / 2, high + (high - median) / 2
        return max(wide[0], 0.0) if low >= 0 else wide[0], wide[1]

    def _seen(self, state: Arrays, column: int) -> tuple[int, int]:
        """The first and last edge of the bins that stand out from the noise."""
        counts, noise = self._counts(state, column, 0)
        inside = counts[1:-2] / noise
        seen = np.flatnonzero(significant(inside, np.full(len(inside), 5.0)))
        if len(seen) == 0:
            seen = np.array([inside.argmax()])
        first, last = int(seen[0]), int(seen[-1])
        first -= int(first > 0 and inside[first - 1] > 3)
        last += int(last + 1 < len(inside) and inside[last + 1] > 3)
        return first, last + 1

    def _counts(self, state: Arrays, column: int, group: int) -> tuple[Array, float]:
        asked = self._counting.arrays
        counts = column_cells(asked, state["counts"][group], column) / asked["weights"][column]
        if not self.categories[column]:
            counts = np.r_[counts[: len(self._edges(column)) + 1], counts[-1]]
        return counts, state["counts_noise"][group] / asked["weights"][column]

    def _units(self, state: Arrays) -> float:
        return max(count_units(self._counting.arrays, state["counts"][0])[0], 1.0)

    def _edges(self, column: int) -> Array:
        edges = self._counting.arrays["edges"][column]
        return np.asarray(edges[np.isfinite(edges)])

    @property
    def _numeric(self) -> list[int]:
        return [column for column, count in enumerate(self.categories) if not count]

    @property
    def _zoom(self) -> Zoom:
        return Zoom(self.categories, (1.0,) * len(self.categories), 2, self.bins, PROBES)

    @cached_property
    def _counting(self) -> Question:
        """The histogram is one more round of zooming, with finer bins and tails."""
        return self._zoom.query(self.located | {"round": np.array(1)})


def _stands_out(counts: Array, noise: float) -> bool:
    return bool(counts.sum() > LEAST_SIGNAL * noise * np.sqrt(len(counts)))


def _shares(counts: Array, chosen: Array, noise: float, absent: float) -> list[Estimate]:
    shares, margins = ratio(counts, chosen, np.ones(len(counts)), noise, absent)
    return [
        estimate(share, share - margin, share + margin, 0, 1)
        for share, margin in zip(shares, margins, strict=True)
    ]
