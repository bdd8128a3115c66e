"""The engines for plain chains, with all of a client's training in one compiled call."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushfed import kernels
from hushfed.data.clients import Array, Block, Groups, Indices
from hushfed.data.placement import DiskClients
from hushfed.kernels.factoring import sum_factors, train_factors
from hushfed.kernels.training import BlockTraining, Floats, InFile, Layer, Weights
from hushfed.learning.batches import batch_width
from hushfed.learning.engine import Engine
from hushfed.learning.inputs import CPU
from hushfed.learning.stack.dense import stays_factored
from hushfed.learning.stack.engine import StackEngine
from hushfed.learning.stack.stage import is_plain_sgd, pull_back
from hushfed.randomness import Words
from hushfed.updates.clipping import Clipper
from hushfed.updates.factored import CANCELLATION, LARGEST_FACTOR, FactoredUpdates
from hushfed.updates.updates import DenseUpdates, JoinedUpdates, PendingUpdates, Updates

CACHED_WEIGHTS = 1 << 17  # Past this, a copy for each client costs more than factors do.
FEW_ROWS, WEIGHTS_A_ROW = 8, 1 << 11  # With so few rows, as under DP-SGD, it does much sooner.
BLOCK_VALUES = 1 << 23  # Threads share a block, so it need not be small.
SUMMED_BLOCKS = 4  # No more, since a block of diverged clients does hold all their factors.
WIDEST_BATCH = 512  # Past this, a step's activations leave the cache.
MOST_VALUES = 1 << 26  # Of one client's rows and their order.


@dataclass(frozen=True)
class CompiledEngine(StackEngine):
    """Each block goes to the faster of two kernels or, if they do not suit it, to the stages."""

    layers: tuple[Layer, ...]

    def block_size(self, longest: int) -> int:
        if not self.suits(longest) or self.keeps_factors(longest):
            return super().block_size(longest)
        return max(1, BLOCK_VALUES // (self.learner.layout.size + self._values(longest)))

    def train(self, params: Tensor, block: Block, seeds: Words) -> Updates:
        if not self.suits(int(block.sizes[0])):
            return super().train(params, block, seeds)
        x, y, groups, learner = block.x, block.y, block.groups, self.learner
        if not (x.flags.c_contiguous and self._takes(x.dtype, y)):
            rows, groups = groups.rows(), Groups.consecutive(groups.sizes)
            x, y = learner.inputs(x[rows]).numpy(), learner.targets(y[rows]).numpy()
        elif groups.order is not None:  # The block's own part of it is quick to check.
            groups = Groups.consecutive(groups.sizes, groups.rows().astype(np.int64))
        return self._in_kernel(params, x, y, groups, seeds)

    def train_from_file(
        self, params: Tensor, clients: DiskClients, members: Indices, seeds: Words
    ) -> Updates:
        """The kernel reads each client as it comes to it, so the rows are still in the cache."""
        x, groups = clients.x, clients.groups.select(members)
        longest, takes = int(groups.sizes[0]), self._takes(x.dtype, clients.y)
        if not (takes and self.suits(longest)) or self.keeps_factors(longest):
            return self.train(params, clients.select(members), seeds)
        inputs = InFile(x.file, x.file.number, x.offset, x.shape)
        return self._in_kernel(params, inputs, clients.y, groups, seeds)

    def suits(self, longest: int) -> bool:
        narrow = batch_width(self.training, longest) <= WIDEST_BATCH
        fits = narrow and self._values(longest) <= MOST_VALUES
        # A Ray worker may lack what the driver has.
        return fits and self.learner.device == CPU and kernels.library() is not None

    def keeps_factors(self, longest: int) -> bool:
        """That kernel factors every layer, so the layers that gain must outweigh the others."""
        if len(self.layers) > len(self.chain.dense):
            return False
        weights, widths = self.lasting_factors(longest)
        outweigh = 2 * widths >= sum(layer.inputs + layer.outputs for layer in self.layers)
        rows = self.training.local_epochs * longest
        least = rows * WEIGHTS_A_ROW if rows <= FEW_ROWS else CACHED_WEIGHTS
        return self.factoring == "always" or (weights > least and outweigh)

    def lasting_factors(self, longest: int) -> tuple[int, int]:
        """The weights and the widths of the layers whose factors need not be multiplied out."""
        shapes = [shape for shape in self._factored(longest) if stays_factored(*shape)]
        return sum(m * n for m, n, _ in shapes), sum(m + n for m, n, _ in shapes)

    def _values(self, rows: int) -> int:
        first = self.layers[0]
        return rows * (first.inputs * first.length + 6)

    def _takes(self, inputs: np.dtype[Any], y: Array) -> bool:
        targets = np.int64 if self.learner.classifies else np.float32
        return bool(inputs == np.float32 and y.dtype == targets and y.flags.c_contiguous)

    def _in_kernel(
        self, params: Tensor, x: Array | InFile, y: Array, groups: Groups, seeds: Words
    ) -> Updates:
        training = self.training
        job = BlockTraining(
            layers=self.layers,
            x=x,
            y=y,
            order=groups.order,
            firsts=groups.starts.astype(np.int64),
            sizes=groups.sizes.astype(np.int64),
            seeds=np.ascontiguousarray(seeds),
            loss=self.learner.loss.name,
            batch=batch_width(training, int(groups.sizes[0])),
            epochs=training.local_epochs,
            lr=training.lr,
            pull=pull_back(training),
        )
        return kernel_updates(job, self.keeps_factors(int(groups.sizes[0])), params)


def summed_block_size(engine: Engine, longest: int) -> int:
    """For a block whose clipped sum alone is wanted. Its factors are then never all in memory."""
    lean = (
        isinstance(engine, CompiledEngine)
        and engine.suits(longest)
        and engine.keeps_factors(longest)
        and engine.lasting_factors(longest)[0] > 0
    )
    return engine.block_size(longest) * (SUMMED_BLOCKS if lean else 1)


def compiled(engine: StackEngine, typical: int) -> CompiledEngine | None:
    """Where the kernels can train the model, and are the faster for clients of so many rows."""
    learner, plain, layout = engine.learner, engine.chain.plain, engine.learner.layout
    able = is_plain_sgd(engine.training) and learner.loss.is_plain and layout.dtype == torch.float32
    if not (plain and able):
        return None
    found = CompiledEngine(**vars(engine), layers=tuple(plain))
    if found.keeps_factors(typical):
        found = replace(found, name="factored")
    elif engine.factoring == "always" or found.lasting_factors(typical)[0] > CACHED_WEIGHTS:
        return None
    return found if found.suits(typical) else None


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
