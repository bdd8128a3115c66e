"""The fused engine for plain chains, with all of a client's training in one compiled call."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hushfed import kernels
from hushfed.data.clients import Array, Block, Groups
from hushfed.learning.batches import batch_width, epoch_orders
from hushfed.learning.calling import CPU
from hushfed.learning.stack.engine import StackEngine
from hushfed.learning.stack.stage import is_plain_sgd, pull_back
from hushfed.randomness import Words
from hushfed.updates.updates import DenseUpdates, Updates

CACHED_WEIGHTS = 1 << 17  # Past this, a copy for each client costs more than factors do.
BLOCK_VALUES = 1 << 21
BLOCK_PRODUCTS = 1 << 28  # Of its forward passes: about 10 ms, so that threads end together.
WIDEST_BATCH = 512  # Past this, a step's activations leave the cache.
MOST_VALUES = 1 << 26  # Of one client's rows and their orders.


@dataclass(frozen=True)
class CompiledEngine(StackEngine):
    """A block that does not suit the kernel goes through the stages."""

    layers: tuple[kernels.Layer, ...]

    def block_size(self, longest: int) -> int:
        if not self.suits(longest):
            return super().block_size(longest)
        row = sum(layer.size * layer.output_length for layer in self.layers)
        by_work = max(2, BLOCK_PRODUCTS // (row * longest * self.training.local_epochs))
        by_memory = BLOCK_VALUES // (self.learner.layout.size + self._values(longest))
        return max(1, min(by_work, by_memory))

    def train(self, params: Tensor, block: Block, seeds: Words) -> Updates:
        training, longest = self.training, int(block.sizes[0])
        if not self.suits(longest):
            return super().train(params, block, seeds)
        x, y, groups = self._as_the_kernel_reads(block)
        slots = groups.starts.repeat(training.local_epochs * groups.sizes)
        slots = slots + epoch_orders(groups.sizes, seeds, training)
        changes = kernels.train(
            self.layers,
            params.contiguous().expand(len(seeds), -1),
            x=x,
            y=y,
            rows=slots if groups.order is None else groups.order[slots].astype(np.int64),
            sizes=groups.sizes.astype(np.int64),
            loss=self.learner.loss.name,
            batch=batch_width(training, longest),
            epochs=training.local_epochs,
            lr=training.lr,
            pull=pull_back(training),
        )
        return DenseUpdates(changes)

    def suits(self, longest: int) -> bool:
        narrow = batch_width(self.training, longest) <= WIDEST_BATCH
        fits = narrow and self._values(longest) <= MOST_VALUES
        # A Ray worker may lack what the driver has.
        return fits and self.learner.device == CPU and kernels.library() is not None

    def _values(self, rows: int) -> int:
        first = self.layers[0]
        return rows * (first.inputs * first.length + 4 * self.training.local_epochs)

    def _as_the_kernel_reads(self, block: Block) -> tuple[Array, Array, Groups]:
        x, y, learner = block.x, block.y, self.learner
        wanted = (x, np.float32), (y, np.int64 if learner.classifies else np.float32)
        if all(array.dtype == dtype and array.flags.c_contiguous for array, dtype in wanted):
            return x, y, block.groups
        rows = block.groups.rows()
        x, y = learner.inputs(x[rows]).numpy(), learner.targets(y[rows]).numpy()
        return x, y, Groups.consecutive(block.sizes)


def compiled(engine: StackEngine, typical: int) -> CompiledEngine | None:
    """Where the kernel can train the model, and is the faster for clients of so many rows."""
    learner, plain, layout = engine.learner, engine.chain.plain, engine.learner.layout
    able = is_plain_sgd(engine.training) and learner.loss.by_row and layout.dtype == torch.float32
    factored = engine.factored_weights(typical)
    if not (plain and able) or engine.factoring == "always" or factored > CACHED_WEIGHTS:
        return None
    found = CompiledEngine(**vars(engine), layers=tuple(plain))
    return found if found.suits(typical) else None
