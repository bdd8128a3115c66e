"""Outputs with a class for each position. They are too large to keep, so each batch is reduced."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hushfed.data.clients import Array
from hushfed.data.sequences import PADDING
from hushfed.learning.inputs import forward_batches
from hushfed.learning.learner import Learner
from hushfed.learning.losses import SEQUENCE_LOSSES, position_losses

BATCH_POSITIONS = 256


def sequence_batches(
    module: nn.Module, x: Array, integers: bool, positions: tuple[int, ...]
) -> Iterator[Tensor]:
    return forward_batches(module, x, integers, BATCH_POSITIONS // math.prod(positions))


def sequence_sums(learner: Learner, params: Tensor, x: Array, y: Array) -> Array:
    """A line a row, summed over its positions that have a target: loss, hits, and their count."""
    with learner.working_copy(params) as module:
        return _sums(learner, module, x, y)


def _sums(learner: Learner, module: nn.Module, x: Array, y: Array) -> Array:
    sums, start = [], 0
    for output in sequence_batches(module, x, learner.integer_inputs, y.shape[1:]):
        target = learner.targets(y[start : start + len(output)]).cpu()
        start += len(output)
        counts = (target != PADDING).flatten(1).sum(1)
        scores = output.movedim(1, -1) if learner.classes_first else output
        best, guess = scores.max(-1)
        hits = ((guess == target) & ~best.isnan()).flatten(1).sum(1)
        if learner.loss in SEQUENCE_LOSSES:
            losses = position_losses(scores, target).view(len(output), -1).double().sum(1)
        else:
            rows: Iterable[Any] = output.split(1)
            if learner.loss.takes_whole:
                places = range(start - len(output), start)
                rows = (learner.outputs(module, x[i : i + 1]) for i in places)
            means = [learner.loss.mean(*row) for row in zip(rows, target.split(1), strict=True)]
            losses = torch.where(counts > 0, torch.stack(means).detach().double() * counts, 0)
        sums.append(torch.stack([losses, hits, counts], 1))
    return torch.cat(sums).numpy()
