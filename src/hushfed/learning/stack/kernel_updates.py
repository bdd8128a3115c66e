"""A block's updates from the kernels, which make them only when their use is known."""

from functools import partial

import numpy as np
from torch import Tensor

from hushfed.kernels.factoring import sum_factors, train_factors
from hushfed.kernels.training import BlockTraining, Floats, Weights
from hushfed.learning.stack.dense import stays_factored
from hushfed.updates.clipping import Clipper
from hushfed.updates.factored import CANCELLATION, LARGEST_FACTOR, FactoredUpdates
from hushfed.updates.updates import DenseUpdates, JoinedUpdates, PendingUpdates, Updates


def kernel_updates(job: BlockTraining, keeps_factors: bool, params: Tensor) -> Updates:
    starts = np.ascontiguousarray(params.numpy())
    if not keeps_factors or job.stride_of(starts):
        return PendingUpdates(
            lambda: DenseUpdates(job.changes(starts)), partial(job.clipped_sum, starts)
        )
    if not any(_kept(job)):  # Gram matrices would cost more than the products.
        return _factored(job, starts)
    return PendingUpdates(partial(_factored, job, starts), partial(_factored_sum, job, starts))


def _kept(job: BlockTraining) -> list[bool]:
    rows = job.epochs * int(job.sizes[0])
    return [stays_factored(layer.inputs, layer.outputs, rows) for layer in job.layers]


def _factored(job: BlockTraining, start: Weights) -> Updates:
    parts: dict[int, Updates] = {}
    for layer, change in zip(job.layers, train_factors(job, start, _kept(job)), strict=True):
        factors = FactoredUpdates(change.steps, change.inputs, change.grams)
        parts[layer.weights] = DenseUpdates(factors.matrix()) if change.grams is None else factors
        if layer.biases >= 0:
            parts[layer.biases] = DenseUpdates(change.biases)
    return JoinedUpdates([parts[place] for place in sorted(parts)])


def _factored_sum(
    job: BlockTraining, start: Weights, weights: Floats, clip: float
) -> tuple[Floats, Tensor]:
    """The rare client whose factors cannot be trusted trains again, to be multiplied out."""
    norms, total = sum_factors(job, start, weights, clip, (CANCELLATION, LARGEST_FACTOR))
    if (left_out := np.isnan(norms)).any():
        again = _factored(job.of_some(left_out), start)
        norms[left_out], rest = Clipper(clip=clip).clipped_sum(again, weights[left_out])
        total += rest
    return norms, total
