"""How a run or a search that began in format 1 was split, so that it resumes on the same rows.

It went by position, so one unit moved the others. No new run may use it.
"""

from dataclasses import dataclass

import numpy as np

from hushfed.data.clients import Array, Groups
from hushfed.data.holdout import Holdout
from hushfed.data.tags import NUMBERS, Tags
from hushfed.randomness import Randomness


@dataclass(frozen=True)
class HoldoutByPosition(Holdout):
    by_file: bool = False  # Whether each client's rows came in a file of their own.

    def units(self, ids: Array) -> Array:
        order = Randomness(self.seed).generator("holdout").permutation(len(ids))
        return np.argsort(order) < int(self.share * len(ids) + 0.5)

    def ranks(self, groups: Groups, ids: Array, rows: int) -> Array:
        draw = Randomness(self.seed).generator
        if not self.by_file:
            return draw("holdout").random(rows, np.float32)
        own = zip(ids.astype(str), groups.sizes, strict=True)
        rank = np.empty(rows)
        rank[groups.rows()] = np.concatenate([draw(f"holdout/{i}").random(n) for i, n in own])
        return rank

    def tags(self, ids: Array | None) -> Tags:
        return NUMBERS
