"""Clipping and weighting: how much one client can move a sum."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushfed.updates.updates import DenseUpdates, PendingUpdates, Updates

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
SCORES = 3  # Values that travel beside an update under [evaluation].


class KnownNorms:
    """In two growing buffers. Arrays kept from each block would stop its memory being reused."""

    def __init__(self) -> None:
        self._members, self._norms = bytearray(), bytearray()

    def add(self, members: NDArray[np.int64], norms: Floats) -> None:
        self._members += np.asarray(members, np.int64).tobytes()
        self._norms += np.asarray(norms, np.float64).tobytes()

    @property
    def members(self) -> NDArray[np.int64]:
        return np.frombuffer(self._members, np.int64).copy()

    @property
    def norms(self) -> Floats:
        return np.frombuffer(self._norms).copy()


@dataclass(frozen=True, kw_only=True)
class PartialSum:
    """A partial sum with no noise yet: never log `total`. They add."""

    total: Tensor
    weight: float = 0.0
    included: int = 0
    clipped: int = 0
    squares: float = 0.0  # The weighted sum of the clipped updates' squared norms, or NaN.
    scores: Tensor | None = None  # The sum of the clients' scores on their held-out rows.
    garbled: bool = False  # A masked count is not whole, so some client's upload was garbage.
    # Each client's norm before the clip, where a simulation knows it.
    members: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    norms: Floats = field(default_factory=lambda: np.empty(0))

    @staticmethod
    def of(dimension: int, parts: Iterable["PartialSum"]) -> "PartialSum":
        """In float64 and in the given order, holding one part at a time."""
        total = np.zeros(dimension)
        weight, included, clipped, squares = 0.0, 0, 0, 0.0
        scores, known, garbled = None, KnownNorms(), False
        for part in parts:
            np.add(total, part.total.numpy(), out=total)  # Faster than torch at widening.
            weight += part.weight
            included += part.included
            clipped += part.clipped
            squares += part.squares
            garbled |= part.garbled
            if part.scores is not None:
                scores = part.scores if scores is None else scores + part.scores
            known.add(part.members, part.norms)
        return PartialSum(
            total=torch.from_numpy(total),
            weight=weight,
            included=included,
            clipped=clipped,
            squares=squares,
            scores=scores,
            garbled=garbled,
            members=known.members,
            norms=known.norms,
        )


@dataclass(frozen=True, kw_only=True)
class Uploads:
    """What leaves each client of a block, a line a client."""

    members: NDArray[np.int64]
    rows: Tensor  # Clipped and not yet weighted. Zero where the update is not counted.
    weights: Floats
    counted: Flags
    clipped: Flags
    scores: Tensor | None = None
    norms: Floats | None = None  # Before the clip. They are for a simulation's figures alone.

    def weighted_rows(self) -> Tensor:
        return self.rows * torch.from_numpy(self.weights)[:, None]

    def squares(self) -> Floats:
        norms = torch.linalg.vector_norm(self.rows, dim=1, dtype=torch.float64).numpy()
        return np.asarray(self.weights * norms**2)

    def partial_sum(self) -> PartialSum:
        total = PartialSum(
            total=self.weighted_rows().sum(0),
            weight=float(self.weights.sum()),
            included=int(self.counted.sum()),
            clipped=int(self.clipped.sum()),
            scores=None if self.scores is None else self.scores.sum(0),
        )
        if self.norms is None:
            return replace(total, squares=math.nan)
        squares = float(self.squares().sum())
        return replace(total, squares=squares, members=self.members, norms=self.norms)


@dataclass(frozen=True, kw_only=True)
class Clipper:
    clip: float | None = None
    weighting: Literal["equal", "examples", "capped"] = "equal"
    cap: float | None = None
    score_share: float = 0.0  # The norm of a client's scores beside its update, in clips.

    @property
    def sensitivity(self) -> float:
        """The most that adding or removing one client moves a sum's total and scores."""
        if self.clip is None or self.weighting == "examples":
            raise ValueError("this sum has no bound on one client's share")
        return self.clip * math.hypot(1, self.score_share)

    @property
    def score_scale(self) -> float:
        """What scores are multiplied by when they join an update in one vector."""
        return (self.clip or 1.0) * (self.score_share or 1.0)

    def partial_sum(self, updates: Updates, examples: NDArray[np.int64]) -> PartialSum:
        """Sum the updates, each shrunk to the clip as one vector and then weighted.

        A non-finite update counts as zero and has no weight.
        """
        weights, clip = self.weights(examples), self.clip or math.inf
        if isinstance(updates, PendingUpdates):
            norms, total = updates.clipped_sum(weights, clip)
        else:
            norms, total = self.clipped_sum(updates, weights)
        finite = np.isfinite(norms)
        weights, counted = weights[finite], norms[finite]
        return PartialSum(
            total=total,
            weight=float(weights.sum()),
            included=len(counted),
            clipped=int(np.count_nonzero(counted > clip)),
            squares=float(weights @ np.minimum(counted, self.clip or 1e150) ** 2),
            norms=norms,
        )

    def uploads(
        self, members: NDArray[np.int64], updates: Updates, examples: NDArray[np.int64]
    ) -> Uploads:
        """The rows whose weighted sum is `partial_sum`."""
        rows = updates.matrix().cpu()
        norms = DenseUpdates(rows).norms().numpy()
        finite, over, shrink = self._clipping(norms)
        rows = rows * _toward_zero(shrink, rows.dtype)[:, None]
        rows[torch.from_numpy(~finite)] = 0
        weights = self.weights(examples) * finite
        return Uploads(
            members=members, rows=rows, weights=weights, counted=finite, clipped=over, norms=norms
        )

    def clipped_sum(self, updates: Updates, weights: Floats) -> tuple[Floats, Tensor]:
        measured = updates.norms()
        norms = measured.cpu().numpy()
        finite, _, shrink = self._clipping(norms)
        narrow = _toward_zero(weights * finite * shrink, updates.dtype).to(measured.device)
        counted = None if finite.all() else torch.from_numpy(finite).to(measured.device)
        return norms, updates.weighted_sum(narrow, counted).cpu()

    def _clipping(self, norms: Floats) -> tuple[Flags, Flags, Floats]:
        """Which updates are finite, which are over the clip, and what shrinks each to it."""
        finite, shrink = np.isfinite(norms), np.ones_like(norms)
        over = finite & (norms > (self.clip or np.inf))
        shrink[over] = (self.clip or 0.0) / norms[over]
        return finite, over, shrink

    def weights(self, examples: NDArray[np.int64]) -> Floats:
        if self.weighting == "examples":
            return examples.astype(np.float64)
        if self.weighting == "capped" and self.cap is not None:
            return (examples / self.cap).clip(0, 1)
        return np.ones(len(examples))


def _toward_zero(weights: NDArray[np.float64], dtype: torch.dtype) -> Tensor:
    """Narrow the weights without letting one grow: a huge update's is tiny, and rounds coarsely."""
    narrow: NDArray[np.floating] = weights.astype(
        np.float64 if dtype == torch.float64 else np.float32
    )
    return torch.from_numpy(np.where(narrow > weights, np.nextafter(narrow, 0), narrow))
