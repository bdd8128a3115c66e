"""Gradient boosting from noised sums: an additive model, then random trees, then calibration.

- The additive model is a curve for each numeric column and a value for each category. It is fitted
  by gradient descent with momentum, and its iterates are averaged, so that the noise of its rounds
  averages out. Columns that prove to matter get more of the clip.
- The trees are oblivious: a level has one split. Splits are drawn at random from the private
  quantiles, so a round needs only sums over leaves (Maddock et al. 2022).
- Calibration refits the intercept and one slope with a wide clip, and last the intercept alone.
  That undoes the bias of clipping, and shrinks a model that is mostly noise towards the constant.
"""

from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from hushfed.algorithms.tables.additive import Basis
from hushfed.algorithms.tables.answers import Answers, Arrays, Units, cells
from hushfed.algorithms.tables.method import NoisedSum, Question
from hushfed.algorithms.tables.scaling import MISSING, SLOTS, tail_of
from hushfed.algorithms.tables.trees import MODEL, leaves_of, ratios_of, scores_of
from hushfed.data.clients import Array

# Weights in a unit's vector, beside a gradient of norm one.
VOTE = 0.2  # its vote on the next clip
LEAF_CURVATURE = 0.4
CALIBRATION_CURVATURE = 0.2

INTERCEPT_SHARE = 0.06  # of the additive model's squared norm
CLIPPED_SHARE = 0.25  # of the units, in a regression
WARM_UP = 0.35  # of the additive rounds, before the fit is trusted to say which columns matter
LEAST_SLOPE = 0.05  # A model that is mostly noise is nearly constant, and still ranks the rows.
NARROW = 10  # Up to so many columns, each curve gets all the detail that the power allows.


@dataclass(frozen=True)
class Settings:
    """What the plan fixes. `power` is units × μ for this stage: one over the noise on a mean."""

    additive_rounds: int
    tree_rounds: int
    calibration_rounds: int
    trees_per_round: int
    depth: int
    power: float

    @property
    def rounds(self) -> int:
        return self.additive_rounds + self.tree_rounds + self.calibration_rounds

    @property
    def fits(self) -> bool:
        """If not, the model is a constant."""
        return self.rounds > self.calibration_rounds

    @property
    def intercept_rounds(self) -> int:
        """The last of the calibration's."""
        return self.calibration_rounds * 3 // 7 if self.fits else self.calibration_rounds

    def as_array(self) -> Array:
        return np.array(astuple(self))

    @staticmethod
    def of(array: Array) -> "Settings":
        additive, trees, calibration, per_round, depth = map(int, array[:-1])
        return Settings(additive, trees, calibration, per_round, depth, float(array[-1]))


@dataclass(frozen=True)
class Boosting:
    """The train stage. `scale` is the result of the scale stage, with the target last."""

    scale: Arrays
    settings: Settings

    def start(self) -> Arrays:
        clip = {0: 1.0, 2: 0.6}.get(self._classes, 0.8)
        base = self._constant(clip if self.settings.fits else np.inf)
        outputs, depth = len(base), self.settings.depth
        coefficients = np.zeros((len(self._basis.columns) + 1, outputs))
        return {
            "round": np.array(0),
            "clip": np.array(clip),
            "base": np.array(base),
            "coefficients": coefficients,
            "velocity": coefficients,
            "average": coefficients,
            "gains": np.zeros((2, self._columns)),
            "curvature": np.zeros((3, outputs)),
            "weight": self._base_curvatures,
            "intercept": np.array(base),
            "slope": np.array(1.0),
            "curves": np.zeros((self._columns, SLOTS, outputs)),
            "split_columns": np.zeros((0, depth), np.int64),
            "split_slots": np.zeros((0, depth), np.int64),
            "leaves": np.zeros((0, 2**depth, outputs)),
        }

    def query(self, state: Arrays) -> Question:
        outputs = len(state["base"])
        arrays = {name: state[name] for name in ("round", "clip")}
        if self._is_additive(state):
            arrays |= {name: state[name] for name in ("base", "coefficients")}
            arrays["weights"] = self._feature_weights(state)
            # An eigenvector's sign depends on the machine, so clients do not work these out.
            arrays |= {"basis_columns": self._basis.columns, "basis_shapes": self._basis.shapes}
            return Question(arrays, state["coefficients"].size + 1, float(np.hypot(1, VOTE)))
        arrays |= {name: state[name] for name in MODEL}
        if self._is_trees(state):
            arrays["new_columns"], arrays["new_slots"] = self._draw_splits(state)
            leaves = self.settings.trees_per_round * 2**self.settings.depth
            return Question(arrays, leaves * (outputs + 1) + 1, float(np.hypot(1, VOTE)))
        arrays["clip"] = np.array(self._wide_clip(state))
        # An infinite spread zeroes the scores in the answer, so the residual gets the whole clip.
        arrays["spread"] = np.array(np.inf if self._is_intercept(state) else self._spread(state))
        return Question(arrays, 5 * outputs, 1.0)

    def answer(self, query: Question, block: Units) -> Answers:
        asked, target = query.arrays, block.values[:, -1]
        if self._is_additive(asked):
            if "features" not in block.memo:
                basis = Basis(asked["basis_columns"], asked["basis_shapes"], np.zeros(0))
                block.memo["features"] = basis.features(self.scale, block.values)
            features = block.memo["features"]
            residuals, _ = self._slopes(asked["base"] + features @ asked["coefficients"], target)
            answers = Answers(block.members, features * asked["weights"], residuals / asked["clip"])
            return _with_vote(answers)
        scores = scores_of(self.scale, asked, block.values, block.memo)
        residuals, curvatures = self._slopes(asked["intercept"] + asked["slope"] * scores, target)
        if self._is_trees(asked):
            count, size = len(asked["new_columns"]), 2**self.settings.depth
            leaves = leaves_of(block.memo["slots"], asked["new_columns"], asked["new_slots"])
            features = cells(leaves.T + size * np.arange(count), count**-0.5, count * size)
            weight = LEAF_CURVATURE * curvatures.mean(axis=1) / self._most_curvature
            return _with_vote(
                Answers(block.members, features, np.c_[residuals / asked["clip"], weight])
            )
        scores = (scores / asked["spread"]).clip(-4, 4)
        residuals = residuals / asked["clip"]
        curvatures = curvatures * self._curvature_weight
        sums = [
            residuals,
            residuals * scores,
            curvatures,
            curvatures * scores,
            curvatures * scores**2 / 2,
        ]
        return Answers(block.members, np.hstack(sums), np.ones((len(target), 1)))

    def update(self, state: Arrays, release: NoisedSum) -> Arrays:
        units = release.cohort * float(self.scale["attendance"])
        mean, noise = release.total / units, release.deviation / units
        if self._is_additive(state):
            moved = self._descend(state, mean[:-1], noise, units) | self._next_clip(
                state, mean[-1], noise
            )
        elif self._is_trees(state):
            moved = self._grow(state, mean[:-1], noise, units) | self._next_clip(
                state, mean[-1], noise
            )
        elif self._is_intercept(state):
            moved = self._recentre(state, mean, noise)
        else:
            moved = self._calibrate(state, mean, noise)
        after = state | moved | {"round": np.array(release.round)}
        if self._is_trees(state) and not self._is_trees(after):
            return after | self._before_calibration(after)
        return after

    # The additive model

    def _feature_weights(self, state: Arrays) -> Array:
        """Share the clip among the features, so that a typical row has norm one."""
        basis = self._basis
        squares = (state["average"][1:] ** 2).sum(axis=1)
        sizes = _relative(np.sqrt(np.bincount(basis.columns, squares, self._columns)))
        known = min(1.0, int(state["round"]) / (WARM_UP * self.settings.additive_rounds)) * 0.7
        squares = basis.variances * (1 - known + known * sizes)[basis.columns]
        return np.asarray(
            np.sqrt(np.r_[INTERCEPT_SHARE, (1 - INTERCEPT_SHARE) * squares / squares.sum()])
        )

    def _descend(self, state: Arrays, mean: Array, noise: float, units: float) -> Arrays:
        rounds, done = self.settings.additive_rounds, int(state["round"]) + 1
        # The distance travelled regularises the fit, so it grows as the noise falls.
        power = (
            self.settings.power * self.scale["attendance"] * np.sqrt(rounds / self.settings.rounds)
        )
        distance = 0.4 * power / self._base_curvature**0.75 / len(state["base"]) ** 0.25
        # The features' covariance has a trace of one, so this rate is stable for any table.
        rate = min(distance / rounds, 1.5 / self._most_curvature)
        momentum = min(1 - rate * rounds / distance, 0.92)
        gradient = mean.reshape(state["coefficients"].shape) * state["clip"]
        weights = self._feature_weights(state)
        velocity = momentum * state["velocity"] + rate * weights[:, None] * gradient
        # Each coefficient is pulled to zero as far as its error outweighs its likely size.
        errors = (noise * state["clip"] / weights) ** 2 / rounds + self._sampling_variance(
            state
        ) / units
        ridge = errors / self._base_curvature / self._signal(state) / self._narrowness
        ridge *= (done > WARM_UP * rounds) / (1 + 200 / self.settings.power)
        coefficients = (state["coefficients"] + velocity) / (1 + rate * weights**2 * ridge)[:, None]
        velocity = coefficients - state["coefficients"]
        average = state["average"] + (coefficients - state["average"]) * 3 / (done + 2)
        return {
            "velocity": velocity,
            "coefficients": coefficients,
            "average": average,
            "intercept": state["base"] + average[0],
            "curves": self._basis.curves(average[1:], self._columns),
        }

    def _signal(self, state: Arrays) -> Array:
        """Guess each coefficient's true square from itself, its column and all columns."""
        basis = self._basis
        squares = (state["average"][1:] ** 2).mean(axis=1)
        of_columns = np.bincount(basis.columns, squares) / np.bincount(
            basis.columns, basis.variances
        ).clip(1e-9)
        pooled = 0.85 * of_columns[basis.columns] + 0.15 * squares.sum() / max(
            basis.variances.sum(), 1e-9
        )
        return np.asarray(np.r_[np.inf, 0.3 * squares + 0.7 * pooled * basis.variances + 1e-12])

    def _sampling_variance(self, state: Arrays) -> float:
        return self._base_curvature if self._classes else 0.7 * float(state["clip"]) ** 2

    def _next_clip(self, state: Arrays, vote: float, noise: float) -> Arrays:
        """Follow the residuals of a regression down. Those of a classification are bounded."""
        if self._classes:
            return {}
        step = (vote / VOTE + 1 - 2 * CLIPPED_SHARE) / (1 + (noise / VOTE / 0.2) ** 2)
        # Where most targets are one value, a clip that followed them would ignore all the others.
        least = max(2 * self.scale["shares"][-1].max() ** 2, 0.05)
        # A heavy tail holds most of the squared error, so it is let in as the power allows.
        tail, widest = tail_of(self.scale) - 3, 2 if self.scale["log_link"] else 100
        least = max(least, min(tail * min(self.settings.power / 5000, 4), widest))
        return {"clip": (state["clip"] * np.exp(0.4 * step)).clip(least, max(least, 20.0))}

    # The trees

    def _draw_splits(self, state: Arrays) -> tuple[Array, Array]:
        """Draw each level's column by its importance, and its split by the column's shares."""
        generator = np.random.default_rng(int(state["round"]))
        shares = self.scale["shares"][:-1]
        gains, draws = state["gains"]
        importance = _relative(np.sqrt(self._variances(state))) + 0.3 * _relative(
            gains / (draws + 1)
        )
        chances = (importance**1.6 + 0.1) * (self.scale["found"][:-1] + 1e-9)
        shape = (self.settings.trees_per_round, self.settings.depth)
        columns = generator.choice(self._columns, shape, p=chances / chances.sum())
        slots = np.zeros(shape, np.int64)
        for place, column in np.ndenumerate(columns):
            order = np.arange(SLOTS)
            if self.scale["categories"][column]:
                effects = state["curves"][column, :, generator.integers(len(state["base"]))]
                order = np.argsort(effects + generator.normal(0, effects.std() / 2 or 1, SLOTS))
            elif generator.random() < 0.5:
                order = np.roll(order, 1)  # Missing values go with the low ones.
            below = np.cumsum(shares[column, order])[:-1].clip(0, 1)
            odds = (shares[column, order[1:]] > 0) * below * (1 - below) + 1e-12
            first = 1 + generator.choice(SLOTS - 1, p=odds / odds.sum())
            slots[place] = (1 << order[first:]).sum()
        return columns, slots

    def _grow(self, state: Arrays, mean: Array, noise: float, units: float) -> Arrays:
        """Take a Newton step in each leaf, damped where the noise outweighs the leaf."""
        columns, slots = self._draw_splits(state)
        count, depth = columns.shape
        sums = mean.reshape(count, 2**depth, -1) * np.sqrt(count)
        noise = max(noise, 0.5 / units) * np.sqrt(count)  # Small leaves are damped without it too.
        gradients = sums[..., :-1] * state["clip"]
        curvatures = sums[..., -1:].clip(0) / LEAF_CURVATURE * self._most_curvature
        damping = noise * (5 * np.sqrt(len(state["base"]) / count) + 1 / LEAF_CURVATURE)
        steps = gradients / (curvatures + damping * self._most_curvature)
        # A tree counts as far as its sums stand out from their error. The trees of a round may all
        # fit the same thing, so their mean rate must stay below two.
        errors = (noise * state["clip"]) ** 2 + self._sampling_variance(state) / units / 2**depth
        evidence = (gradients**2).mean(axis=(1, 2)) / errors
        evidence = (evidence + evidence.mean()) / 2 + 1e-12
        rates = (4 * (1 - 0.92 / evidence)).clip(0, 1.9)[:, None, None]
        # Averaging the iterates of boosting is the same as giving later trees less weight.
        done = (state["round"] - self.settings.additive_rounds) / self.settings.tree_rounds
        leaves = steps * rates / count * (1 - done / 2)
        gains = state["gains"].copy()
        for level in range(depth):
            pairs = (count, 2**level, 2, -1, steps.shape[-1])
            left, right = np.moveaxis(steps.reshape(pairs), 2, 0)
            weight = curvatures.reshape(*pairs[:-1], 1).min(axis=2)
            np.add.at(
                gains[0], columns[:, level], (weight * (left - right) ** 2).sum(axis=(1, 2, 3))
            )
            np.add.at(gains[1], columns[:, level], 1)
        return {
            "gains": gains,
            "split_columns": np.r_[state["split_columns"], columns],
            "split_slots": np.r_[state["split_slots"], slots],
            "leaves": np.r_[state["leaves"], leaves],
        }

    # Calibration

    def _before_calibration(self, state: Arrays) -> Arrays:
        """Where noise is large, calibration starts near the constant."""
        slope = 1 / (1 + 30 / (self.settings.power * self._rarity))
        intercept = self._constant() + slope * (state["intercept"] - state["base"])
        return {"slope": np.array(slope), "intercept": intercept}

    def _calibrate(self, state: Arrays, mean: Array, noise: float) -> Arrays:
        """Take a Newton step on the intercept and the slope, averaged with the earlier ones."""
        done = int(state["round"]) + 1 - self.settings.additive_rounds - self.settings.tree_rounds
        sums, spread, reach = mean.reshape(5, -1), self._spread(state), self._wide_clip(state)
        gradient, along = sums[:2] * reach
        measured = sums[2:] * np.array([[1], [1], [2]]) / self._curvature_weight
        curvature = state["curvature"] + (measured - state["curvature"]) / done**0.7
        # Curvature that is mostly noise gives way to the constant's.
        doubt = noise / self._curvature_weight / np.sqrt(done)
        trust = 1 / (1 + (3 * doubt / self._base_curvatures) ** 2)
        weight = np.maximum(trust * curvature[0] + (1 - trust) * self._base_curvatures, doubt)
        weight = np.maximum(weight, self._base_curvatures / 10)
        centre = (trust * curvature[1] / weight).clip(-2, 2)
        second = (trust * curvature[2] + (1 - trust) * self._base_curvatures).sum()
        variance = max(second - weight @ centre**2, second / 4, 2 * doubt)
        error = noise * reach * np.sqrt((1 + centre**2).sum()) / variance / spread
        step = (along - centre * gradient).sum() / variance / spread
        # Each step is cut as far as its noise outweighs how wrong the value can be.
        slope = (state["slope"] + step / (done**0.8 + 2 * error**2)).clip(LEAST_SLOPE, 2.5)
        wrong = 0.05 * (1 + 2 * state["slope"] * spread) / np.sqrt(self._base_curvatures)
        gain = 1 / (done**0.8 + (noise * reach / weight / wrong) ** 2)
        shift = gain * (gradient / weight).clip(-2, 2) - (slope - state["slope"]) * spread * centre
        return {
            "curvature": curvature,
            "weight": weight,
            "slope": np.array(slope),
            "intercept": state["intercept"] + shift,
        }

    def _recentre(self, state: Arrays, mean: Array, noise: float) -> Arrays:
        """Move the intercept by the mean residual, as far as that stands out from its noise."""
        done = state["round"] + 1 - self.settings.rounds + self.settings.intercept_rounds
        reach = self._wide_clip(state)
        # A heavy tail was clipped until now, and a constant has had no calibration.
        doubtful = not self._classes and (tail_of(self.scale) > 2.7 or not self.settings.fits)
        wrong = (0.3 if doubtful else 0.1) * np.sqrt(self._base_curvatures)
        gain = 1 / (done + (noise * reach / wrong) ** 2)
        step = gain * mean.reshape(5, -1)[0] * reach / state["weight"]
        return {"intercept": state["intercept"] + (np.arcsinh(step) if self._classes else step)}

    def _wide_clip(self, state: Arrays) -> float:
        reach = self.settings.power**0.75 / 25
        if self._classes and self._is_intercept(state):
            return 1.0 if self._classes == 2 else np.sqrt(2)  # No residual is longer.
        if self._classes:
            return float(np.clip(reach / 2, 1, 2))
        if self.scale["log_link"]:  # Its residuals are short, and a slope's error is multiplied.
            return float(np.clip(reach * state["clip"] / 2, 3 * state["clip"], 8))
        # A target with light tails needs no wide clip, and is spared its noise.
        seen = self.scale["knots"][-1][self.scale["shares"][-1, :MISSING] > 0.01]
        extent = np.abs(seen - self.scale["centre"][-1]).max() / self.scale["scale"][-1]
        return float(min(np.clip(reach, 3, 30) * state["clip"], max(extent**2, 4 * state["clip"])))

    @property
    def _curvature_weight(self) -> float:
        return CALIBRATION_CURVATURE / self._most_curvature

    def _spread(self, state: Arrays) -> float:
        """Guess the deviation of the model's scores, from the model alone."""
        leaves = state["leaves"]
        rounds = leaves.reshape(-1, self.settings.trees_per_round, *leaves.shape[1:])
        trees = np.sqrt((rounds**2).mean(axis=(1, 2, 3))).sum() * np.sqrt(
            self.settings.trees_per_round
        )
        guess = np.sqrt(self._variances(state).sum() / len(state["base"]) + trees**2)
        most = max(8 * self._base_curvature, 0.8) if self._classes else state["clip"].clip(1)
        return float(np.clip(guess, 0.05, most))

    # What all three share

    def _slopes(self, margins: Array, target: Array) -> tuple[Array, Array]:
        """The loss's negative gradient and its curvature, for each row and output."""
        if self.scale["log_link"]:
            # Large predictions get a relative error, as in gamma regression, and small ones an
            # absolute error, as in Poisson regression.
            ratios, seen = ratios_of(margins), (target / self.scale["centre"][-1]).clip(0, 1e6)
            residuals = (seen[:, None] - ratios) * 1.5 / (ratios + 0.5)
            return residuals, np.ones_like(margins)
        if not self._classes:
            scaled = (target - self.scale["centre"][-1]) / self.scale["scale"][-1]
            return scaled.clip(-1e6, 1e6)[:, None] - margins, np.ones_like(margins)
        if self._classes == 2:
            chances = special.expit(margins)
            return target[:, None] - chances, chances * (1 - chances)
        chances = special.softmax(margins, axis=1)
        # Classes that take from each other curve the loss more than each does alone.
        return (target[:, None] == np.arange(self._classes)) - chances, 1.5 * chances * (
            1 - chances
        )

    def _variances(self, state: Arrays) -> Array:
        return np.asarray(np.einsum("cs,csk->c", self.scale["shares"][:-1], state["curves"] ** 2))

    def _constant(self, clip: float = np.inf) -> Array:
        """The margins of the best constant, where each row's residual is cut to `clip`."""
        if not self._classes:
            return np.zeros(1)
        shares = self.scale["shares"][-1, : self._classes]
        residuals = np.linalg.norm(np.eye(self._classes) - shares, axis=1)
        residuals /= np.sqrt(2) if self._classes == 2 else 1
        logits = np.log(shares / np.maximum(residuals / clip, 1))
        return np.asarray(logits[1:] - logits[0] if self._classes == 2 else logits)

    def _is_additive(self, state: Arrays) -> bool:
        return bool(state["round"] < self.settings.additive_rounds)

    def _is_trees(self, state: Arrays) -> bool:
        return bool(state["round"] < self.settings.additive_rounds + self.settings.tree_rounds)

    def _is_intercept(self, state: Arrays) -> bool:
        return bool(state["round"] >= self.settings.rounds - self.settings.intercept_rounds)

    @property
    def _narrowness(self) -> float:
        """The share of the power that is left where many columns share the clip."""
        return min(1.0, float(np.sqrt(NARROW / self._columns)))

    @property
    def _rarity(self) -> float:
        """The share of the power that is left where few rows have a class."""
        return self._base_curvature / self._most_curvature

    @property
    def _classes(self) -> int:
        return int(self.scale["categories"][-1])

    @property
    def _columns(self) -> int:
        return len(self.scale["categories"]) - 1

    @property
    def _most_curvature(self) -> float:
        return 0.25 if self._classes else 1.0

    @property
    def _base_curvatures(self) -> Array:
        shares = self.scale["shares"][-1, int(self._classes == 2) : self._classes]
        return np.maximum(shares * (1 - shares), 0.01) if self._classes else np.ones(1)

    @property
    def _base_curvature(self) -> float:
        return max(float(self._base_curvatures.max()), 0.02)

    @cached_property
    def _basis(self) -> Basis:
        return Basis.of(self.scale, self.settings.power * self._narrowness * self._rarity)


def _with_vote(answers: Answers) -> Answers:
    """Shorten each unit's vector to norm one, and add its vote on whether the clip is too small."""
    norms = answers.norms().numpy()
    members = answers.members.copy()
    members.data /= np.repeat(np.maximum(norms, 1), np.diff(members.indptr))
    return replace(answers, members=members, extra=np.where(norms > 1, VOTE, -VOTE)[:, None])


def _relative(values: Array) -> Array:
    return values / (values.mean() or 1.0)
