"""The features of the additive model that boosting starts with."""

from dataclasses import dataclass

import numpy as np

from hushfed.algorithms.tables.answers import Arrays
from hushfed.algorithms.tables.scaling import MISSING, SLOTS, positions
from hushfed.algorithms.tables.trees import interpolate
from hushfed.data.clients import Array

MOST_FEATURES = 2000  # Shared equally among the columns.


@dataclass(frozen=True)
class Basis:
    """The additive model's features: each column's smoothest curves, with mean 0 and variance 1.

    They are the principal components, under the column's private shares, of a prior that has a
    straight line, a random walk over the ranks, and a little of its own for each slot.
    """

    columns: Array
    shapes: Array
    variances: Array

    @classmethod
    def of(cls, scale: Arrays, power: float) -> "Basis":
        columns, shapes, variances = [np.zeros(0, int)], [np.zeros((0, SLOTS))], [np.zeros(0)]
        known: dict[bytes, tuple[Array, Array]] = {}  # Until a run has scaled them, most are alike.
        for column in np.flatnonzero(scale["found"][:-1]).tolist():
            key = b"".join(scale[n][column].tobytes() for n in ("shares", "knots", "categories"))
            if key not in known:
                known[key] = _components(scale, column, power)
            own_shapes, own_variances = known[key]
            columns.append(np.full(len(own_shapes), column))
            shapes.append(own_shapes)
            variances.append(own_variances)
        return cls(np.concatenate(columns), np.concatenate(shapes), np.concatenate(variances))

    def features(self, scale: Arrays, values: Array) -> Array:
        features = np.ones((len(values), len(self.columns) + 1))
        for column in np.unique(self.columns):
            own = np.flatnonzero(self.columns == column)
            at = positions(scale, values, column)
            features[:, own[0] + 1 : own[-1] + 2] = interpolate(self.shapes[own].T, at)
        return features

    def curves(self, coefficients: Array, columns: int) -> Array:
        curves = np.zeros((columns, SLOTS, coefficients.shape[1]))
        np.add.at(curves, self.columns, self.shapes[:, :, None] * coefficients[:, None, :])
        return curves


def _components(scale: Arrays, column: int, power: float) -> tuple[Array, Array]:
    """One column's shapes and their variances."""
    shares = scale["shares"][column]
    centring = np.eye(SLOTS) - shares
    prior = centring @ _prior(scale, column, power) @ centring.T
    roots = np.sqrt(shares)
    values, vectors = np.linalg.eigh(roots[:, None] * prior * roots)
    kept = np.flatnonzero(values > np.clip(5 / power, 0.002, 0.08))
    kept = kept[-max(MOST_FEATURES // len(scale["found"]), 2) :]
    shapes = (prior @ (roots[:, None] * vectors[:, kept]) / values[kept]).T
    return shapes, values[kept] ** (0.5 + 0.5 / (1 + power / 300))


def _prior(scale: Arrays, column: int, power: float) -> Array:
    if scale["categories"][column]:
        return 1.5 * np.eye(SLOTS)
    count = np.isfinite(scale["knots"][column]).sum()
    knots, shares = scale["knots"][column, :count], scale["shares"][column, :count]
    shares = shares / shares.sum()
    line = knots - shares @ knots
    # Where noise is large the knots may have missed much of the column, so the line ends early.
    line = (line / np.sqrt(shares @ line**2)).clip(-1.5 - power / 150, 1.5 + power / 150)
    line -= shares @ line
    ranks = np.cumsum(shares) - shares / 2
    centring = np.eye(count) - shares
    walk = centring @ -np.abs(ranks[:, None] - ranks) @ centring.T
    prior = np.zeros((SLOTS, SLOTS))
    prior[:count, :count] = 0.3 * np.outer(line, line) + 1.5 * walk + 0.15 * np.eye(count)
    prior[MISSING, MISSING] = 1.0
    return prior
