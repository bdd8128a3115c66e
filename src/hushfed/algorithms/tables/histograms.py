"""Histograms that find a column's values without a range, by zooming in from a logarithmic grid.

Each round's bins are the quantiles of what the round before it found, with a few more that probe
the tails. A bin holds its left edge, so the whole number k is the bin from k to k + 1.
"""

from dataclasses import dataclass

import numpy as np

from hushfed.algorithms.tables.answers import Answers, Arrays, Units, cells
from hushfed.algorithms.tables.method import NoisedSum, Question
from hushfed.data.clients import Array

POWERS = 2.0 ** np.r_[-64, -48:-16:8, -16:-8:4, -8:24:2, 24:48:4, 48:65:8, 80]
TINY = POWERS[0]  # Zero has a bin of its own, which ends here.
GRID = np.r_[-POWERS[::-1], 0.0, POWERS]
GAPS = 3
LEVELS = (np.arange(400) + 0.5) / 400


@dataclass(frozen=True)
class Histogram:
    """A distribution that is uniform inside each bin."""

    edges: Array
    shares: Array
    whole: bool

    def quantiles(self, levels: Array) -> Array:
        filled = np.flatnonzero(self.shares > 0)
        ends = np.cumsum(self.shares[filled])
        bins = np.searchsorted(ends, levels).clip(max=len(filled) - 1)
        inside = (1 - (ends[bins] - levels) / self.shares[filled[bins]]).clip(0, 1)
        return np.asarray(self.edges[filled[bins]] + inside * np.diff(self.edges)[filled[bins]])

    def values(self, levels: Array) -> Array:
        """The quantiles as values that the column can hold."""
        found = self.quantiles(levels.clip(1e-6, 1 - 1e-6))
        return np.floor(found) if self.whole else np.where(np.abs(found) <= TINY, 0.0, found)

    def finer_edges(self, bins: int, probes: Array) -> Array:
        """The edges of bins of equal share, and of probes at multiples of their width."""
        body = self.quantiles(np.linspace(0, 1, bins + 1))
        low, high = self.quantiles(np.array([0, 1]) + np.array([1, -1]) * max(1 / bins, 0.05))
        width = high - low if high - low > TINY else (body[-1] - body[0]) / 16
        width = max(width, 1.0) if self.whole or width <= TINY else width
        # A bin that spanned a gap would smear the values beside the gap across it.
        filled = np.flatnonzero(self.shares > 0)
        gaps = np.c_[self.edges[filled[:-1] + 1], self.edges[filled[1:]]]
        gaps = gaps[gaps[:, 1] - gaps[:, 0] > width / 4]
        gaps = gaps[np.argsort(gaps[:, 0] - gaps[:, 1])[:GAPS]]
        edges = np.r_[low - width * probes, body, high + width * probes, gaps.ravel()]
        if self.whole:
            return np.unique(np.round(edges))
        zero = (edges >= 0) & (edges <= TINY)
        return np.unique(np.r_[edges[~zero], [0.0, TINY] if zero.any() else []])


@dataclass(frozen=True)
class Zoom:
    """The rounds that locate numeric columns and count categories.

    `categories` has each column's number of categories, and 0 for a numeric one. `weights` has
    each column's relative share of the budget. Categories are counted in the last round only.
    """

    categories: tuple[int, ...]
    weights: tuple[float, ...]
    rounds: int
    bins: int
    probes: tuple[float, ...]

    def start(self) -> Arrays:
        columns = len(self.categories)
        return {
            "round": np.array(0),
            "edges": np.tile(GRID, (columns, 1)),
            "shares": np.zeros((columns, len(GRID) - 1)),
            "whole": np.zeros(columns, bool),
            "found": np.zeros(columns, bool),
        }

    def query(self, state: Arrays) -> Question:
        edges = state["edges"]
        if state["round"] > 0:
            edges = np.full((len(edges), self.bins + 2 * (len(self.probes) + GAPS + 1)), np.inf)
            for column in np.flatnonzero(np.equal(self.categories, 0)).tolist():
                finer = histogram(state, column).finer_edges(self.bins, np.array(self.probes))
                edges[column, : len(finer)] = finer
        return self._question(edges, int(state["round"]))

    def _question(self, edges: Array, number: int) -> Question:
        # A numeric column has a cell beyond each outer edge, and every column one for missing. The
        # first round counts whole numbers and fractions apart.
        numeric = (edges.shape[1] + 1) * (2 if number == 0 else 1)
        sizes = np.array([count or numeric for count in self.categories]) + 1
        asked = np.equal(self.categories, 0) | (number == self.rounds - 1)
        weights = np.array(self.weights) * asked
        arrays = {
            "round": np.array(number),
            "edges": edges,
            "starts": np.r_[0, np.cumsum(sizes)],
            "weights": np.sqrt(weights / (weights.sum() or 1)),
        }
        return Question(arrays, int(sizes.sum()), 1.0)

    def answer(self, query: Question, block: Units) -> Answers:
        edges, starts = query.arrays["edges"], query.arrays["starts"]
        indices = np.empty((len(block.values), len(self.categories)), np.int64)
        for column, values in enumerate(block.values.T[: len(self.categories)]):
            cell = values
            if not self.categories[column]:
                cell = np.searchsorted(edges[column], values, side="right")
                if query.arrays["round"] == 0:
                    cell += (len(GRID) + 1) * (values == np.floor(values))
            missing = starts[column + 1] - 1
            indices[:, column] = np.where(np.isfinite(values), starts[column] + cell, missing)
        features = cells(indices, query.arrays["weights"], int(starts[-1]))
        return Answers(block.members, features, np.ones((len(indices), 1)))

    def update(self, state: Arrays, release: NoisedSum) -> Arrays:
        asked = self.query(state).arrays
        edges, whole, found = asked["edges"], state["whole"].copy(), state["found"].copy()
        shares = np.zeros((len(edges), edges.shape[1] - 1))
        for column in np.flatnonzero(np.equal(self.categories, 0)).tolist():
            counts = column_cells(asked, release.total, column)[:-1] / release.deviation
            if state["round"] == 0:
                kept, whole[column] = _on_grid(counts)
            else:
                bins = np.isfinite(edges[column]).sum() - 1
                expected = _expected(histogram(state, column), edges[column, : bins + 1])
                kept = significant(
                    counts[1 : bins + 1], np.where(expected > 0.01, 2.7, _surprise(counts))
                )
                # Bins that are each too faint may still hold much together.
                faint = (kept == 0) & (expected > 0.01)
                together = counts[1 : bins + 1][faint].sum()
                if together > 1.8 * np.sqrt(faint.sum()):
                    kept[faint] = counts[1 : bins + 1][faint].clip(0)
                    kept[faint] *= together / kept[faint].sum()
                kept = kept if kept.any() else expected
            found[column] |= kept.any() and self.weights[column] > 0
            if not kept.any():
                kept = 1.0 * ((GRID[:-1] >= 1 / 4) & (GRID[:-1] < 256))
            shares[column, : len(kept)] = kept / kept.sum()
        moved = {"edges": edges, "shares": shares, "whole": whole, "found": found}
        return state | moved | {"round": state["round"] + 1}

    def centre_and_scale(self, found: Histogram, noise: float) -> tuple[float, float]:
        """A mean and deviation that a far tail, or noise that looks like one, cannot ruin."""
        sample = found.values(LEVELS)
        level = np.clip(8 * noise, 0.05, 0.3)
        low, high = found.values(np.array([level, 1 - level]))
        if high > low:
            reach = (high - low) * (1 + 4 * level)
            sample = sample.clip(low - reach, high + reach)
        return float(sample.mean()), float(sample.std()) or 1.0


def histogram(state: Arrays, column: int) -> Histogram:
    """What is known of a numeric column, with the noise in its empty bins taken out."""
    edges = state["edges"][column]
    edges = edges[np.isfinite(edges)]
    return Histogram(edges, state["shares"][column, : len(edges) - 1], bool(state["whole"][column]))


def column_cells(asked: Arrays, total: Array, column: int) -> Array:
    """A column's cells of a sum, still times the column's weight. Missing is the last."""
    return total[..., asked["starts"][column] : asked["starts"][column + 1]]


def count_units(asked: Arrays, total: Array) -> tuple[float, float]:
    """Estimate how many units answered, and its deviation as a multiple of the noise's."""
    sums = np.add.reduceat(total, asked["starts"][:-1])
    sizes, weights = np.diff(asked["starts"]), asked["weights"]
    precision = (weights**2 / sizes).sum()
    return float((sums * weights / sizes).sum() / precision), float(precision**-0.5)


def _on_grid(counts: Array) -> tuple[Array, bool]:
    fractions, wholes = counts.reshape(2, -1)[:, 1:-1]
    zero = GRID[:-1] == 0
    # A column rarely holds very large, very small or negative values, so those need more evidence.
    usual = (GRID[:-1] >= 2.0**-4) & (GRID[:-1] < 2.0**18)
    bars = np.where(usual | zero, _surprise(counts) - 1.1, _surprise(counts) + 0.2)
    can_be_whole = (GRID[1:] > 1) | (GRID[:-1] <= -1)
    kept_fractions = significant(fractions * ~zero, bars)
    kept_wholes = significant(wholes * can_be_whole, bars) * can_be_whole
    kept_wholes[zero] = significant(wholes[zero], bars[zero])
    whole = (
        kept_wholes.any()
        and kept_fractions.max() < 4
        and kept_wholes[~zero].sum() >= (2 * kept_fractions.sum())
    )
    return kept_wholes + kept_fractions * (not whole), bool(whole)


def _surprise(counts: Array) -> float:
    """The bar for a bin that should be empty: higher where the signal can afford it."""
    return float(np.clip(3.5 + counts[counts > 4].sum() / 50, 3.7, 5.0))


def significant(counts: Array, bars: Array) -> Array:
    """Keep the bins, then the runs of bins, that stand `bars` deviations above noise of one."""
    kept = np.where(counts > bars, counts, 0.0)
    for width in (2, 4, 8):
        while width <= len(counts):
            window = np.ones(width)
            sums = np.convolve(np.where(kept > 0, -np.inf, counts), window, "valid")
            margins = sums / np.sqrt(width) - np.convolve(bars, window / width, "valid") - 0.2
            first = int(margins.argmax())
            if margins[first] <= 0:
                break
            kept[first : first + width] = sums[first] / width
    return kept


def _expected(known: Histogram, edges: Array) -> Array:
    return np.diff(np.interp(edges, known.edges, np.r_[0, np.cumsum(known.shares)]))
