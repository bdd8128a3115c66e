"""The median and the trimmed mean, coordinate by coordinate."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hushfed.spec.schema import Aggregation
from hushfed.updates.clipping import PartialSum, Uploads

SORTED_VALUES = 1 << 18  # At a time.


def robust_sum(
    options: Aggregation, dimension: int, parts: Iterable[Uploads | PartialSum]
) -> PartialSum:
    """A sum whose mean is the rule's centre of the votes, which are all held in memory.

    Each counted upload is one vote, and so is the mean of each partial sum, which is a bucket's. No
    vote has a weight, since a hostile client could claim any.
    """
    votes: list[Tensor] = []

    def sums() -> Iterator[PartialSum]:
        for part in parts:
            if isinstance(part, Uploads):
                votes.append(part.rows[torch.from_numpy(part.counted)])
            elif part.weight > 0:
                votes.append(part.total[None] / part.weight)
            yield part.partial_sum() if isinstance(part, Uploads) else part

    plain = PartialSum.of(dimension, sums())
    if not (count := sum(map(len, votes))):
        return replace(plain, total=torch.zeros_like(plain.total), weight=0.0)
    cut = (count - 1) // 2
    if options.rule == "trimmed_mean":  # 0.29 × 100 is just below 29 in floating point.
        cut = min(cut, math.floor(options.trim * count + 1e-9))
    total = _middle(votes, count, cut) * plain.included
    # The variance between clients follows from `squares` and the plain mean, which is gone.
    return replace(plain, total=total, weight=float(plain.included), squares=math.nan)


def _middle(votes: list[Tensor], count: int, cut: int) -> Tensor:
    """Each coordinate's mean, without its `cut` lowest and highest values."""
    width, means = max(1, SORTED_VALUES // count), []
    for pieces in zip(*(rows.split(width, dim=1) for rows in votes), strict=True):
        columns = torch.cat(pieces).T.contiguous().numpy()
        columns.sort()
        means.append(columns[:, cut : count - cut].mean(axis=1, dtype=np.float64))
    return torch.from_numpy(np.concatenate(means))
