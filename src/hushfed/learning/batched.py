"""The batched engine: a block of clients steps together under vmap, each on its own weights."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.func import vmap

from hushfed.data.clients import Block
from hushfed.learning.batches import Batch, batch_width, batches
from hushfed.learning.learner import Learner
from hushfed.learning.local_optimizer import LocalOptimizer
from hushfed.learning.losses import row_weights
from hushfed.learning.mapping import call_each
from hushfed.randomness import Words
from hushfed.spec.schema import Training
from hushfed.updates.updates import DenseUpdates, JoinedUpdates

BLOCK_VALUES = 1 << 21


@dataclass(frozen=True)
class BatchedEngine:
    """`pad` is sound only where no row's loss depends on the other rows of its batch."""

    name: ClassVar[str] = "batched"
    learner: Learner
    training: Training
    pad: bool
    row_values: int  # Inputs and activations for one row.

    def block_size(self, longest: int) -> int:
        activations = batch_width(self.training, longest) * self.row_values
        values = self.learner.layout.size + activations + longest
        return max(1, BLOCK_VALUES * self.learner.block_scale // values)

    def train(self, params: Tensor, block: Block, seeds: Words) -> JoinedUpdates:
        with self.learner.working_copy() as module:
            return self._train(module, params, block, seeds)

    def _train(
        self, module: nn.Module, params: Tensor, block: Block, seeds: Words
    ) -> JoinedUpdates:
        learner, layout = self.learner, self.learner.layout
        start = layout.split(torch.atleast_2d(params).to(learner.device))
        own = {name: module.get_buffer(name)[None] for name in learner.changing_buffers} | start
        stacked = {name: t.expand(len(seeds), *t.shape[1:]).clone() for name, t in own.items()}
        optimizer = LocalOptimizer(self.training, [stacked[name] for name in layout.parameters])
        smallest = learner.smallest_batch
        for batch in batches(block.sizes, seeds, self.training, pad=self.pad, smallest=smallest):
            state = {name: tensor[batch.clients].detach() for name, tensor in stacked.items()}
            weights = [state[name].requires_grad_() for name in layout.parameters]
            loss = self._total_loss(module, state, block, batch)
            optimizer.step(batch.clients, torch.autograd.grad(loss, weights, allow_unused=True))
        changes = (stacked[name].sub_(start[name]) for name in layout.names)
        return JoinedUpdates([DenseUpdates(change.reshape(len(seeds), -1)) for change in changes])

    def _total_loss(
        self, module: nn.Module, state: dict[str, Tensor], block: Block, batch: Batch
    ) -> Tensor:
        """The sum of the clients' mean losses: its gradient for a client is that client's own."""
        learner = self.learner
        x, y = block.select(batch.clients).take(batch.positions)
        outputs = call_each(learner, module, state, learner.inputs(x))
        targets = learner.targets(y)
        if not learner.loss.by_row:
            losses: Tensor = vmap(learner.loss.mean)(outputs, targets)
            return losses.sum()
        rows = learner.loss.rows(outputs, targets.flatten(0, 1)).view(batch.positions.shape)
        return (rows * row_weights(batch.counts, rows)).sum()
