"""The stored model: a curve for each column, and oblivious trees, in which a level has one split.

Both are given at the slots of the run's private scale.
"""

import numpy as np
import torch
from torch import Tensor, nn

from hushfed.algorithms.tables.answers import Arrays
from hushfed.algorithms.tables.scaling import positions
from hushfed.data.clients import Array

MODEL = ("intercept", "slope", "curves", "split_columns", "split_slots", "leaves")
SCALE = ("sources", "log_link", "categories", "knots", "shares", "centre", "scale", "low", "high")


class Trees(nn.Module):
    """It takes rows in cell form, and gives class logits or the target in its own units."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        for name in (*SCALE, *MODEL):
            self.register_buffer(name, torch.tensor(arrays[name]))

    @property
    def arrays(self) -> Arrays:
        return {name: buffer.numpy() for name, buffer in self.named_buffers()}

    def forward(self, cells: Tensor) -> Tensor:
        return torch.from_numpy(outputs_of(self.arrays, cells.double().numpy()))


def outputs_of(model: Arrays, values: Array) -> Array:
    margins: Array = model["intercept"] + model["slope"] * scores_of(model, model, values, {})
    if model["categories"][-1] == 0:
        centre, deviation = model["centre"][-1], model["scale"][-1]
        amounts = centre * ratios_of(margins) if model["log_link"] else centre + deviation * margins
        return np.asarray(amounts.clip(model["low"][-1], model["high"][-1]))
    return np.c_[np.zeros(len(margins)), margins] if model["categories"][-1] == 2 else margins


def ratios_of(margins: Array) -> Array:
    """Under a log link, the predictions over the target's centre."""
    return np.asarray(np.exp(margins.clip(-20, 20)))


def interpolate(table: Array, at: Array) -> Array:
    slots = at.astype(int)
    rises = np.diff(table, axis=0, append=0)
    return np.asarray(table[slots] + (at - slots)[:, None] * rises[slots])


def scores_of(scale: Arrays, model: Arrays, values: Array, memo: Arrays) -> Array:
    """Add up the curves and the trees. `memo` keeps the sum so far, since trees are only added."""
    if "scores" not in memo:
        at = np.array([positions(scale, values, each) for each in range(len(model["curves"]))])
        memo.clear()
        memo["slots"], memo["trees"] = at.astype(np.int8), np.array(0)
        memo["scores"] = np.zeros((len(values), len(model["intercept"])))
        for curve, places in zip(model["curves"], at, strict=True):
            memo["scores"] += interpolate(curve, places)
    for tree in range(int(memo["trees"]), len(model["leaves"])):
        one = slice(tree, tree + 1)
        leaves = leaves_of(memo["slots"], model["split_columns"][one], model["split_slots"][one])
        memo["scores"] += model["leaves"][tree].take(leaves[0], axis=0)
    memo["trees"] = np.array(len(model["leaves"]))
    return memo["scores"]


def leaves_of(slots: Array, split_columns: Array, split_slots: Array) -> Array:
    """Trees × rows leaves. A row goes right where the split has the bit of its slot."""
    leaves = np.zeros((len(split_columns), slots.shape[1]), np.int64)
    for columns, right in zip(split_columns.T, split_slots.T, strict=True):
        leaves = 2 * leaves + (right[:, None] >> slots[columns] & 1)
    return leaves
