"""The updates of a block of clients, without saying how they are held."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FEW_VALUES = 1 << 14
RUN = 64  # Squares that are summed in float32 before float64 takes over.


class Updates(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...

    def norms(self) -> Tensor:
        """Each client's norm in float64, never below the true one, and finite only if it is."""

    def weighted_sum(self, weights: Tensor, counted: Tensor | None = None) -> Tensor:
        """The flat sum. Given `counted`, the other clients add nothing, not even NaN."""

    def matrix(self) -> Tensor:
        """A row for each client. Only for what cannot do without: it may be large."""


@dataclass(frozen=True)
class DenseUpdates:
    rows: Tensor  # (clients, values)

    @property
    def dtype(self) -> torch.dtype:
        return self.rows.dtype

    def norms(self) -> Tensor:
        rows = self.rows
        if rows.numel() <= FEW_VALUES or rows.dtype != torch.float32 or not rows.is_cpu:
            return _norms(rows)
        norms = _norm_ceilings(rows.numpy())
        for client in np.flatnonzero(~np.isfinite(norms)):  # It may only have overflowed.
            norms[client] = _norms(rows[client])
        return torch.from_numpy(norms)

    def weighted_sum(self, weights: Tensor, counted: Tensor | None = None) -> Tensor:
        return weights @ self.rows if counted is None else weights[counted] @ self.rows[counted]

    def matrix(self) -> Tensor:
        return self.rows


# From weights and a clip: each client's norm, and the sum that `Clipper.tally` would make.
ClippedSum = Callable[[NDArray[np.float64], float], tuple[NDArray[np.float64], Tensor]]


class PendingUpdates:
    """Trained on first use. Where only their clipped sum is wanted, none is ever stored."""

    dtype = torch.float32

    def __init__(self, train: Callable[[], Updates], clipped_sum: ClippedSum) -> None:
        self._train, self.clipped_sum = train, clipped_sum
        self._updates: Updates | None = None

    def matrix(self) -> Tensor:
        return self._trained().matrix()

    def norms(self) -> Tensor:
        return self._trained().norms()

    def weighted_sum(self, weights: Tensor, counted: Tensor | None = None) -> Tensor:
        return self._trained().weighted_sum(weights, counted)

    def _trained(self) -> Updates:
        self._updates = self._updates or self._train()
        return self._updates


@dataclass(frozen=True)
class JoinedUpdates:
    """Consecutive stretches of the flat update."""

    parts: Sequence[Updates]

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    def norms(self) -> Tensor:
        return _norms(torch.stack([part.norms() for part in self.parts], dim=1))

    def weighted_sum(self, weights: Tensor, counted: Tensor | None = None) -> Tensor:
        return torch.cat([part.weighted_sum(weights, counted) for part in self.parts])

    def matrix(self) -> Tensor:
        return torch.cat([part.matrix() for part in self.parts], dim=1)


def _norm_ceilings(rows: NDArray[np.float32]) -> NDArray[np.float64]:
    """At most 4e-6 above the float64 norms, in a fraction of the time that widening takes.

    In any order, a float32 sum of RUN squares is low by at most RUN roundings, plus underflow.
    """
    whole, limits = rows.shape[1] // RUN * RUN, np.finfo(np.float32)
    runs, rest = rows[:, :whole].reshape(len(rows), -1, RUN), rows[:, whole:]
    with np.errstate(all="ignore"):
        squares = np.vecdot(runs, runs).sum(axis=1, dtype=np.float64) + np.vecdot(rest, rest)
    rounding, underflow = (RUN + 1) * float(limits.eps) / 2, rows.shape[1] * float(limits.tiny)
    return np.asarray(np.sqrt(squares * (1 + rounding) + underflow))


def _norms(values: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(values, dim=-1, dtype=torch.float64)
    return norms
