"""Private evaluation of a final model on held-out units, in two rounds.

The first round finds where the scores or errors lie, and the second measures them there (Cormode
and Markov, arXiv:2210.12526). Intervals come from redrawing the noise around the released sums.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import interpolate, optimize, special

from hushfed.algorithms.tables.answers import Answers, Arrays, Units, cells
from hushfed.algorithms.tables.estimates import (
    Estimate,
    absent_share,
    by_segment,
    estimate,
    ratio,
    segment_factors,
)
from hushfed.algorithms.tables.histograms import Histogram, significant
from hushfed.algorithms.tables.method import NoisedSum, Question
from hushfed.data.clients import Array

REACH = 4  # In rough deviations: how far from its rough centre a target counts towards the mean.
DRAWS = 400
LEAST_SIGNAL = 8  # Figures are given where the units number this many deviations of their noise.

# A score is its log odds less the constant's. A weak model's scores all lie near zero.
SCORE_EDGES = 0.2 * np.sinh(np.linspace(-4.6, 4.6, 24))
MOST_GAIN = 4.0  # A row's log loss counts as at most this far from the constant's.
OUTCOME, GAIN, SCORES = np.sqrt([0.3, 0.4, 0.3])

SIZE_EDGES = np.r_[0, 2.0 ** np.arange(-20, 15)]
SUM_WEIGHTS = np.sqrt([0.06, 0.36, 0.36, 0.07, 0.07, 0.04, 0.04])


@dataclass(frozen=True)
class ClassifierEvaluation:
    """A row's values are its logits and its label. `constant` has the constant guess's chances.

    With more than two classes, AUC and PR-AUC are one class against the rest, weighted by share.
    """

    constant: Array
    segments: int
    population: float

    def start(self) -> Arrays:
        return {"round": np.array(0)}

    def query(self, state: Arrays) -> Question:
        arrays = {"round": state["round"]}
        length = 2 * len(self.constant) + 1 + len(self._scored) * (len(SCORE_EDGES) - 1)
        if state["round"] == 1:
            arrays["edges"] = self._edges(state)
            length = 2 * (arrays["edges"].size + len(self._scored))
        return Question(arrays, length * (self.segments + 1), 1.0)

    def answer(self, query: Question, block: Units) -> Answers:
        chances = np.nan_to_num(special.softmax(block.values[:, :-1], axis=1)).clip(
            1e-12, 1 - 1e-12
        )
        labels, scored = block.values[:, -1].astype(int), self._scored
        scores = special.logit(chances[:, scored]) - special.logit(self.constant[scored])
        length = query.length // (self.segments + 1)
        if query.arrays["round"] == 0:
            gains = np.log(chances[np.arange(len(labels)), labels] / self.constant[labels])
            outcomes, first = (
                2 * labels + (chances.argmax(axis=1) == labels),
                2 * len(self.constant),
            )
            bins = np.searchsorted(SCORE_EDGES[1:-1], scores)
            bins += first + 1 + np.arange(len(scored)) * (len(SCORE_EDGES) - 1)
            weights = np.c_[
                np.full(len(labels), OUTCOME),
                GAIN * (gains / MOST_GAIN).clip(-1, 1),
                np.full(bins.shape, SCORES / np.sqrt(len(scored))),
            ]
            features = cells(np.c_[outcomes, np.full(len(labels), first), bins], weights, length)
        else:
            edges = query.arrays["edges"]
            bins = (scores[:, :, None] > edges).sum(axis=2)
            bins += (2 * np.arange(len(scored)) + (labels[:, None] == scored)) * (
                edges.shape[1] + 1
            )
            features = cells(bins, len(scored) ** -0.5, length)
        return Answers(block.members, features, segment_factors(block, self.segments))

    def update(self, state: Arrays, release: NoisedSum) -> Arrays:
        return _keep(state, release, self.segments)

    def quality(
        self, state: Arrays, segment: int | None = None
    ) -> tuple[dict[str, Estimate], dict[str, Estimate]]:
        """The model's measures and the constant's, or none where the noise drowns them.

        The model beats the constant where the interval of `log_loss_gain` is above zero.
        """
        group, classes = 0 if segment is None else segment + 1, len(self.constant)
        sums, noise = state["first"][group], state["first_noise"][group]
        outcomes, absent = sums[: 2 * classes] / OUTCOME, self._absent(state)
        if outcomes.sum() < LEAST_SIGNAL * noise / OUTCOME * np.sqrt(2 * classes):
            return {}, {}
        generator = np.random.default_rng(0)
        drawn = _redraw(outcomes, noise / OUTCOME, absent * outcomes, generator)
        units = drawn.sum(axis=1)
        shares = drawn.reshape(-1, classes, 2).sum(axis=2) / units[:, None]
        gain = sums[2 * classes] / GAIN * MOST_GAIN
        gains = _redraw(gain, noise / GAIN * MOST_GAIN, absent * 2 * gain, generator) / units
        constant_loss = -shares @ np.log(self.constant)
        counts, noise = self._counts(state, group)
        ranking = _ranking(_redraw(counts, noise, absent * counts, generator))
        weights = shares[0, self._scored].clip(1e-6)
        auc, pr_auc, auc_doubt, pr_doubt = ranking @ weights / weights.sum()
        model = {
            "auc": _interval(auc, 0, 1, auc_doubt[0]),
            "pr_auc": _interval(pr_auc, 0, 1, pr_doubt[0]),
            "log_loss": _interval(constant_loss - gains, 0),
            "log_loss_gain": _interval(gains),
            "accuracy": _interval(drawn[:, 1::2].sum(axis=1) / units, 0, 1),
        }
        return model, {
            "auc": estimate(0.5, 0.5, 0.5),
            "pr_auc": _interval(shares[:, self._scored] @ weights / weights.sum(), 0, 1),
            "log_loss": _interval(constant_loss, 0),
            "accuracy": _interval(shares[:, self.constant.argmax()], 0, 1),
        }

    def calibration(self, state: Arrays) -> dict[int, list[tuple[float, float, Estimate]]]:
        """Give, for each class, ranges of predicted probability and the share observed in each."""
        counts, noise = self._counts(state, 0)
        curves: dict[int, list[tuple[float, float, Estimate]]] = {}
        for label, edges, bins in zip(self._scored, self._edges(state), counts, strict=True):
            ends = np.r_[0, special.expit(edges + special.logit(self.constant[label])), 1].tolist()
            curve = curves[int(label)] = []
            for low, high, pair in zip(ends[:-1], ends[1:], bins.T, strict=True):
                if pair.sum() > 4 * noise:
                    found = ratio(pair, np.eye(2)[1], np.ones(2), noise, self._absent(state))
                    share, margin = map(float, found)
                    curve.append((low, high, estimate(share, share - margin, share + margin, 0, 1)))
        return curves

    def _edges(self, state: Arrays) -> Array:
        """Cut the scores so that the bins hold as much of a class as of the rest."""
        classes, scored = len(self.constant), self._scored
        counts = state["first"][0, 2 * classes + 1 :].reshape(len(scored), -1)
        signal = state["first"][0, : 2 * classes].sum() / OUTCOME / state["first_noise"][0]
        rarer = np.minimum(self.constant, 1 - self.constant)[scored] @ self.constant[scored]
        rarer /= self.constant[scored].sum() * np.sqrt(len(scored))
        bins = int(np.clip(1.3 * np.sqrt(max(signal * rarer, 0)), 4, 24))
        middles, edges = (SCORE_EDGES[1:] + SCORE_EDGES[:-1]) / 2, []
        for label, seen in zip(scored, counts / state["first_noise"][0], strict=True):
            share = self.constant[label]
            chances = special.expit(middles + special.logit(share))
            seen = significant(seen, np.full(len(seen), 2.2)) + 1e-3
            mixed = seen * (chances / share + (1 - chances) / (1 - share))
            found = Histogram(SCORE_EDGES, mixed / mixed.sum(), whole=False)
            edges.append(found.quantiles(np.arange(1, bins) / bins))
        return np.array(edges)

    def _counts(self, state: Arrays, group: int) -> tuple[Array, float]:
        scored = len(self._scored)
        counts = state["second"][group].reshape(scored, 2, -1)
        return counts * np.sqrt(scored), state["second_noise"][group] * np.sqrt(scored)

    def _absent(self, state: Arrays) -> float:
        outcomes = state["first"][0, : 2 * len(self.constant)] / OUTCOME
        spread = state["first_noise"][0] / OUTCOME * np.sqrt(len(outcomes))
        return absent_share(outcomes.sum(), spread, self.population)

    @property
    def _scored(self) -> Array:
        return np.array([1]) if len(self.constant) == 2 else np.arange(len(self.constant))


@dataclass(frozen=True)
class RegressorEvaluation:
    """A row's values are its prediction and its target. `centre` is the constant guess, and `scale`
    any rough deviation of the target.
    """

    centre: float
    scale: float
    segments: int
    population: float

    def start(self) -> Arrays:
        return {"round": np.array(0)}

    def query(self, state: Arrays) -> Question:
        arrays, length = {"round": state["round"]}, 3 * len(SIZE_EDGES)
        if state["round"] == 1:
            arrays["clamps"], length = self._clamps(state), len(SUM_WEIGHTS)
        return Question(arrays, length * (self.segments + 1), 1.0)

    def answer(self, query: Question, block: Units) -> Answers:
        target = ((block.values[:, -1] - self.centre) / self.scale).clip(-1e6, 1e6)
        errors = np.nan_to_num((block.values[:, 0] - block.values[:, -1]) / self.scale)
        errors = errors.clip(-1e6, 1e6)
        # The gain on the constant is summed row by row: for a weak model it is small in each.
        gains = target**2 - errors**2
        factors = segment_factors(block, self.segments)
        if query.arrays["round"] == 0:
            bins = np.searchsorted(SIZE_EDGES[1:], np.c_[errors**2, np.abs(gains), target**2])
            features = cells(bins + len(SIZE_EDGES) * np.arange(3), 3**-0.5, 3 * len(SIZE_EDGES))
            return Answers(block.members, features, factors)
        sums = np.c_[
            np.ones(len(gains)), errors**2, gains, abs(errors), abs(target), errors, target
        ]
        return Answers(
            block.members, (sums / query.arrays["clamps"]).clip(-1, 1) * SUM_WEIGHTS, factors
        )

    def update(self, state: Arrays, release: NoisedSum) -> Arrays:
        return _keep(state, release, self.segments)

    def quality(
        self, state: Arrays, segment: int | None = None
    ) -> tuple[dict[str, Estimate], dict[str, Estimate]]:
        """The model's measures and the constant's, or none where the noise drowns them.

        The model beats the constant where the interval of `r2` is above zero.
        """
        group, clamps = 0 if segment is None else segment + 1, self._clamps(state)
        sums = state["second"][group] / SUM_WEIGHTS * clamps
        noise = state["second_noise"][group] / SUM_WEIGHTS * clamps
        if sums[0] < LEAST_SIGNAL * noise[0]:
            return {}, {}
        everyone = state["second"][0, 0] / SUM_WEIGHTS[0]
        spread = state["second_noise"][0] / SUM_WEIGHTS[0]
        absent = absent_share(everyone, spread, self.population)
        generator = np.random.default_rng(0)
        drawn = _redraw(sums, noise, absent * sums[0] * np.r_[0, clamps[1:] ** 2 / 16], generator)
        # Allow for as many units beyond the clamps as the noise of the first round could hide.
        hidden = 2 * state["first_noise"][0] * np.sqrt(3) * sums[0] / everyone
        beyond = generator.exponential(hidden, (DRAWS, 1)) * (generator.random((DRAWS, 1)) < 0.5)
        # They lie the further out, the heavier the errors' tails are than a normal's.
        heavy = np.clip(sums[1] * sums[0] / max(sums[3], noise[3]) ** 2 * 2 / np.pi, 1, 2) ** 3
        drawn[1:] += beyond * clamps * np.array([0, heavy, 0.5, 0.3, 0.3, 0, 0])
        squares, gains, size, constant_size, bias, offset = (drawn[:, 1:] / drawn[:, :1]).T
        squares = np.maximum(squares, size**2)
        constant_squares = np.maximum(squares + gains, constant_size**2)
        variances = np.maximum(constant_squares - offset**2, constant_squares / 4) + 1e-12
        model = {
            "rmse": _interval(self.scale * np.sqrt(squares)),
            "mae": _interval(self.scale * size, 0),
            "r2": _interval(1 - squares / variances),
            "bias": _interval(self.scale * bias),
        }
        return model, {
            "rmse": _interval(self.scale * np.sqrt(constant_squares)),
            "mae": _interval(self.scale * constant_size, 0),
            "r2": _interval(1 - constant_squares / variances),
        }

    def _clamps(self, state: Arrays) -> Array:
        """Clamp each sum a little beyond the last sizes that stand out from the noise."""
        ends = []
        for counts in state["first"][0].reshape(3, -1) / state["first_noise"][0]:
            seen = np.flatnonzero(counts > 3.5)
            last = seen[-1] if len(seen) else np.convolve(counts, np.ones(3), "same").argmax()
            while last + 1 < len(counts) and counts[last + 1] > 1.5:
                last += 1
            ends.append(3 * max(SIZE_EDGES[last], SIZE_EDGES[1]))
        squares, gains, target = ends
        return np.array([1, squares, gains, *(1.3 * np.sqrt([squares, target, squares, target]))])


Evaluation = ClassifierEvaluation | RegressorEvaluation


@dataclass(frozen=True)
class AfterConstant:
    """One more round first, which finds the constant guess where no earlier release has it."""

    rough: Evaluation

    def start(self) -> Arrays:
        return self.rough.start()

    def query(self, state: Arrays) -> Question:
        if "constant" in state:
            asked = self.exact(state).query(state)
            return replace(asked, arrays=asked.arrays | {"constant": state["constant"]})
        rough = self.rough
        return Question(
            {}, len(rough.constant) if isinstance(rough, ClassifierEvaluation) else 2, 1.0
        )

    def answer(self, query: Question, block: Units) -> Answers:
        if "constant" in query.arrays:
            return self.exact(query.arrays).answer(query, block)
        rough, target = self.rough, block.values[:, -1:]
        if isinstance(rough, ClassifierEvaluation):
            shares = 1.0 * (target == np.arange(len(rough.constant)))
        else:
            at = ((target - rough.centre) / rough.scale / REACH).clip(-1, 1)
            shares = np.c_[1 - at, 1 + at] / 2
        return Answers(block.members, shares, np.ones_like(target))

    def update(self, state: Arrays, release: NoisedSum) -> Arrays:
        if "constant" in state:
            return self.exact(state).update(state, release)
        counts = release.total.clip(release.deviation / 2)
        return state | {"constant": counts / counts.sum()}

    def exact(self, state: Arrays) -> Evaluation:
        rough, shares = self.rough, state["constant"]
        if isinstance(rough, ClassifierEvaluation):
            return replace(rough, constant=shares)
        return replace(rough, centre=rough.centre + rough.scale * REACH * (shares[1] - shares[0]))


def _keep(state: Arrays, release: NoisedSum, segments: int) -> Arrays:
    name = "first" if state["round"] == 0 else "second"
    sums, noise = by_segment(release, segments)
    return state | {name: sums, f"{name}_noise": noise, "round": state["round"] + 1}


def _redraw(
    sums: Array, noise: Array | float, sampling: Array, generator: np.random.Generator
) -> Array:
    """The sums, and after them draws of what other noise and cohorts might have given."""
    draws = generator.normal(size=(DRAWS + 1, *np.shape(sums)))
    draws[0] = 0
    return sums + draws * np.sqrt(noise**2 + np.maximum(sampling, 0))


def _interval(
    draws: Array, least: float = -np.inf, most: float = np.inf, doubt: float = 0.0
) -> Estimate:
    low, high = np.quantile(draws[1:], [0.025, 0.975])
    return estimate(draws[0], low - doubt, high + doubt, least, most)


def _ranking(counts: Array) -> Array:
    """AUC, PR-AUC and the doubt that bins leave in each, from … × 2 × bins counts.

    The curves are interpolated smoothly: straight lines would count each bin as a tie.
    """
    ends = np.cumsum(np.insert(counts[..., ::-1], 0, 0, axis=-1), axis=-1)
    ends = np.apply_along_axis(lambda each: optimize.isotonic_regression(each).x, -1, ends)
    ends[..., 0] = 0
    ends = ends.clip(0)
    bins = np.arange(ends.shape[-1])
    finer = np.linspace(0, bins[-1], 8 * bins[-1] + 1)
    smooth = _areas(interpolate.pchip_interpolate(bins, ends, finer, axis=-1))
    return np.asarray(np.r_[smooth, np.abs(smooth - _areas(ends)) / 2])


def _areas(ends: Array) -> Array:
    false, true = np.moveaxis(ends, -2, 0)
    recall = true / true[..., -1:].clip(1e-9)
    auc = np.trapezoid(recall, false / false[..., -1:].clip(1e-9), axis=-1)
    precision = true[..., 1:] / (true + false)[..., 1:].clip(1e-9)
    return np.array([auc, (np.diff(recall) * precision).sum(axis=-1)])
