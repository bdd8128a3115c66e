"""A block of units' rows, and their answers as products that are never written out."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from hushfed.data.clients import Array

Arrays = dict[str, Array]
# Terms that cancel leave rounding errors in the sum, so a norm is at least this share of theirs.
CANCELLATION = 1e-6


@dataclass(frozen=True)
class Units:
    """`values` is rows × columns in cell form, with any target last.

    `members` is units × rows, and each unit's weights add up to one. `memo` keeps work from round
    to round, and only saves time.
    """

    values: Array
    members: sparse.csr_array
    segments: Array
    memo: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class Answers:
    """A vector for each unit.

    It is the weighted sum, over the unit's rows, of the outer product of `features` and `factors`,
    flattened, and followed by the unit's row of `extra`.
    """

    members: sparse.csr_array
    features: Array | sparse.csr_array
    factors: Array
    extra: Array | None = None
    dtype = torch.float64

    @property
    def length(self) -> int:
        extra = 0 if self.extra is None else self.extra.shape[1]
        return int(self.features.shape[1] * self.factors.shape[1] + extra)

    def norms(self) -> Tensor:
        return torch.from_numpy(self._norms)

    def weighted_sum(self, weights: Tensor, counted: Tensor | None = None) -> Tensor:
        if counted is not None:
            return weights[counted] @ self.matrix()[counted]
        of_rows = weights.numpy() @ self.members
        total = (self.features.T @ (self.factors * of_rows[:, None])).ravel()
        if self.extra is not None:
            total = np.append(total, weights.numpy() @ self.extra)
        return torch.from_numpy(total)

    def matrix(self) -> Tensor:
        parts = [
            part if isinstance(part, np.ndarray) else part.toarray() for part in self._by_factor()
        ]
        rows = np.stack(parts, axis=2).reshape(self.members.shape[0], -1)
        return torch.from_numpy(rows if self.extra is None else np.hstack([rows, self.extra]))

    @cached_property
    def _norms(self) -> Array:
        norms = self.members @ np.sqrt(_squares(self.features) * _squares(self.factors))
        if np.diff(self.members.indptr).max(initial=0) > 1:
            exact = np.sqrt(sum(map(_squares, self._by_factor())))
            norms = np.maximum(exact, CANCELLATION * norms)
        return np.asarray(norms if self.extra is None else np.sqrt(norms**2 + _squares(self.extra)))

    def _by_factor(self) -> list[Array | sparse.csr_array]:
        weights, rows, starts = self.members.data, self.members.indices, self.members.indptr
        return [
            sparse.csr_array((weights * factor[rows], rows, starts), self.members.shape)
            @ self.features
            for factor in self.factors.T
        ]


def cells(indices: Array, weights: Array | float, length: int) -> sparse.csr_array:
    """The rows × length matrix that has `weights` at each row's `indices`.

    A coordinator's query decides the indices, so they may repeat or lie outside.
    """
    rows, count = indices.shape
    data = np.broadcast_to(weights, indices.shape).astype(np.float64).ravel()
    places = indices.ravel().clip(0, length - 1)
    matrix = sparse.csr_array((data, places, np.arange(rows + 1) * count), (rows, length))
    matrix.sum_duplicates()
    return matrix


def _squares(matrix: Array | sparse.csr_array) -> Array:
    if isinstance(matrix, np.ndarray):
        return np.asarray(np.einsum("ij,ij->i", matrix, matrix))
    squared = sparse.csr_array((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)
    return np.asarray(squared @ np.ones(matrix.shape[1]))
