"""Finds a numeric target where the noise hides every bin of a fine histogram.

It weighs many candidates for the target's distribution by Bayes' rule, with the known noise. Each
round asks for a few bins, which the candidates that are still likely fill about equally.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from hushfed.algorithms.tables.answers import Arrays
from hushfed.algorithms.tables.histograms import LEVELS, Histogram, Zoom, column_cells
from hushfed.algorithms.tables.method import NoisedSum, Question
from hushfed.data.clients import Array

CANDIDATES = 100_000
SKEWS = (0.05, 0.5, 1.0)  # Deviations of the logarithm, so the first is nearly normal.
MISFIT = 0.04  # By so much a bin's share may differ from the best candidate's, without noise.
COMPARED = 300


@dataclass(frozen=True)
class Candidates:
    """Shifted lognormal distributions."""

    means: Array
    deviations: Array
    skews: Array

    def __getitem__(self, chosen: Array | int) -> "Candidates":
        return Candidates(self.means[chosen], self.deviations[chosen], self.skews[chosen])

    def below(self, edges: Array) -> Array:
        """Edges × candidates shares."""
        ratios = 1 + (edges[:, None] - self.means) / self._height
        return np.asarray(special.ndtr(np.log(ratios.clip(1e-9)) / self.skews + self.skews / 2))

    def quantiles(self, levels: Array) -> Array:
        ratios = np.exp(self.skews * (special.ndtri(levels) - self.skews / 2))
        return np.asarray(self.means + self._height * (ratios - 1))

    @cached_property
    def _height(self) -> Array:
        """Of the mean above the least value."""
        return np.asarray(self.deviations / np.sqrt(np.expm1(self.skews**2)))


@dataclass(frozen=True)
class Search(Zoom):
    """For the last column alone. `bounds` is the range that the spec gives it, if any."""

    bounds: tuple[float, float] | None = None

    def start(self) -> Arrays:
        return super().start() | {"evidence": np.zeros(CANDIDATES, np.float32)}

    def query(self, state: Arrays) -> Question:
        likely = self._likely(state["evidence"])
        values = likely.quantiles(LEVELS[10::20, None])
        edges = np.quantile(values, np.arange(1, self.bins) / self.bins)
        # Round 0 would count whole numbers apart.
        return self._question(np.tile(edges, (len(self.categories), 1)), int(state["round"]) + 1)

    def update(self, state: Arrays, release: NoisedSum) -> Arrays:
        asked = self.query(state).arrays
        seen = column_cells(asked, release.total, len(self.categories) - 1)[:-1] / release.cohort
        expected = np.diff(self._candidates.below(asked["edges"][-1]), axis=0, prepend=0, append=1)
        variance = (release.deviation / release.cohort) ** 2 + MISFIT**2
        misses = ((seen[:, None] - expected) ** 2).sum(axis=0) / variance
        evidence = (state["evidence"] - misses / 2).astype(np.float32)
        # The choice is the candidate whose mean would do the least harm if another were true.
        likely = self._likely(evidence)
        harm = np.log1p(((likely.means[:, None] - likely.means) / likely.deviations) ** 2)
        edges = likely[int(harm.sum(axis=1).argmin())].quantiles(LEVELS)
        columns = len(self.categories)
        return state | {
            "round": state["round"] + 1,
            "evidence": evidence,
            "edges": np.tile(edges, (columns, 1)),
            "shares": np.full((columns, len(edges) - 1), 1 / (len(edges) - 1)),
            "found": np.arange(columns) == columns - 1,
        }

    def centre_and_scale(self, found: Histogram, noise: float) -> tuple[float, float]:
        """A candidate has no stray tail to cut off."""
        return float(found.edges.mean()), float(found.edges.std()) or 1.0

    def _likely(self, evidence: Array) -> Candidates:
        """A sample in which each candidate appears as often as it is likely."""
        chances = np.cumsum(special.softmax(evidence.astype(np.float64)))
        return self._candidates[np.searchsorted(chances, (np.arange(COMPARED) + 0.5) / COMPARED)]

    @cached_property
    def _candidates(self) -> Candidates:
        """Most targets are of a size that people write down, and a few deviations above zero."""
        generator = np.random.default_rng(0)
        skews = generator.choice(SKEWS, CANDIDATES)
        if self.bounds:
            means = generator.uniform(*self.bounds, CANDIDATES)
            room = np.sqrt((means - self.bounds[0]) * (self.bounds[1] - means)).clip(1e-30)
            return Candidates(means, room * 2 ** -generator.exponential(2, CANDIDATES), skews)
        deviations = 2 ** generator.logistic(4, 4, CANDIDATES)
        above = generator.lognormal(1, 1.6, CANDIDATES)
        kinds = [above, -above, generator.normal(0, 0.7, CANDIDATES)]
        ratios = np.choose(generator.choice(3, CANDIDATES, p=[0.8, 0.03, 0.17]), kinds)
        return Candidates(ratios * deviations, deviations, skews)
