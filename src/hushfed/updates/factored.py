"""A linear layer's updates as factors and an embedding's as lines, never formed for one client."""

import math

import torch
from torch import Tensor

from hushfed import kernels
from hushfed.updates.updates import DenseUpdates

# Steps that cancel this many times more than unrelated ones would are multiplied out.
CANCELLATION = 8
# So are factors this large: scaled down to the clip, their partners could underflow.
LARGEST_FACTOR = 1e9
# The norms, which clients are multiplied out, and their updates.
Measured = tuple[Tensor, Tensor, DenseUpdates | None]


class FactoredUpdates:
    """`left` is (clients, rows, m) and `right` is (clients, rows, n).

    Rounding in the norm and in the sum grows with S = Σᵣ ‖leftᵣ‖ ‖rightᵣ‖, however small the
    update is. So each norm carries a margin in S, and a client whose S dwarfs its norm is
    multiplied out first: then the matrix that is measured is the one that is added.
    """

    def __init__(self, left: Tensor, right: Tensor, grams: Tensor | None = None) -> None:
        """`grams` stacks the two sides' `kernels.gram_matrices`, if they are known already."""
        self._left, self._right, self._grams = left, right, grams
        self._measured: Measured | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self._left.dtype

    def norms(self) -> Tensor:
        return self._measure()[0]

    def weighted_sum(self, weights: Tensor, counted: Tensor | None = None) -> Tensor:
        _, apart, dense = self._measure()
        left, right, factored = self._left, self._right, weights
        if dense is not None or counted is not None:
            kept = ~apart if counted is None else counted & ~apart
            left, right, factored = left[kept], right[kept], weights[kept]
        left = left * factored[:, None, None]
        total = kernels.product(left.flatten(0, 1).mT, right.flatten(0, 1)).flatten()
        if dense is not None:
            total += dense.weighted_sum(weights[apart], None if counted is None else counted[apart])
        return total

    def matrix(self) -> Tensor:
        return torch.bmm(self._left.mT, self._right).flatten(1)

    def _measure(self) -> Measured:
        # Not a cached_property, whose lock in Python 3.11 would make all threads take turns.
        self._measured = self._measured or self._measure_anew()
        return self._measured

    def _measure_anew(self) -> Measured:
        rows, sides = self._left.shape[1], (self._left, self._right)
        grams = list(map(kernels.gram_matrices, sides) if self._grams is None else self._grams)
        squared = (grams[0] * grams[1]).sum((1, 2))
        lengths = torch.stack([gram.diagonal(dim1=1, dim2=2) for gram in grams]).sqrt_()
        mass = lengths.prod(0).sum(1)
        terms = self._left.shape[2] + self._right.shape[2] + rows**2
        norms = (squared + terms * torch.finfo(torch.float64).eps * mass**2).sqrt_()
        tame = (mass <= CANCELLATION * math.sqrt(rows) * norms) & (
            lengths.amax((0, 2)) < LARGEST_FACTOR
        )
        norms += (rows + 2) * torch.finfo(self.dtype).eps / 2 * mass
        if tame.all():
            return norms, ~tame, None
        dense = DenseUpdates(torch.bmm(self._left[~tame].mT, self._right[~tame]).flatten(1))
        norms[~tame] = dense.norms()
        return norms, ~tame, dense


class LineUpdates:
    """Client c adds `values[c, i]` to line `indices[c, i]` of a table with so many `lines`.

    A client's repeats are added up first, so the lines that are measured are those that are summed.
    """

    def __init__(self, indices: Tensor, values: Tensor, lines: int) -> None:
        self._shape = len(indices), lines, values.shape[2]
        firsts = torch.arange(len(indices), device=indices.device)[:, None] * lines
        places, repeats = torch.unique(indices + firsts, return_inverse=True)
        self._owners, self._lines = places // lines, places % lines
        self._values = values.new_zeros(len(places), values.shape[2])
        self._values.index_put_((repeats.flatten(),), values.flatten(0, 1), accumulate=True)

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    def norms(self) -> Tensor:
        squares = DenseUpdates(self._values).norms().square()
        sums = squares.new_zeros(self._shape[0])
        return sums.index_put_((self._owners,), squares, accumulate=True).sqrt_()

    def weighted_sum(self, weights: Tensor, counted: Tensor | None = None) -> Tensor:
        values = self._values * weights[self._owners, None]
        if counted is not None:
            values = values.where(counted[self._owners, None], 0)
        table = values.new_zeros(self._shape[1:])
        return table.index_put_((self._lines,), values, accumulate=True).flatten()

    def matrix(self) -> Tensor:
        tables = self._values.new_zeros(self._shape)
        return tables.index_put_((self._owners, self._lines), self._values).flatten(1)
