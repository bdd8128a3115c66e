"""The reference engine: one client at a time, on its own copy of any module."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from hushfed.data.clients import Block, Indices
from hushfed.learning.batches import batches
from hushfed.learning.dropout import KeyedDropout
from hushfed.learning.generators import seeded_for
from hushfed.learning.learner import Learner
from hushfed.learning.local_optimizer import LocalOptimizer
from hushfed.learning.stack.stage import is_plain_sgd
from hushfed.randomness import Words
from hushfed.spec.schema import Training
from hushfed.updates.updates import DenseUpdates

BLOCK_VALUES = 1 << 20


@dataclass(frozen=True)
class LoopEngine:
    name: ClassVar[str] = "loop"
    learner: Learner
    training: Training
    only_dropout: bool = False  # Nothing else draws, so no generator needs a seed or a turn.

    def block_size(self, longest: int) -> int:
        return max(1, min(32, BLOCK_VALUES // self.learner.layout.size))

    def train(self, params: Tensor, block: Block, seeds: Words) -> DenseUpdates:
        learner, layout = self.learner, self.learner.layout
        starts = params.to(learner.device).expand(len(seeds), -1)
        shared = [*layout.split(starts[0]).values()] if params.ndim == 1 else None
        steps: list[list[tuple[Indices, int]]] = [[] for _ in seeds]
        smallest = learner.smallest_batch
        for batch in batches(block.sizes, seeds, self.training, pad=False, smallest=smallest):
            rows = block.groups.select(batch.clients).rows_at(batch.positions)
            for own, *step in zip(steps[batch.clients], rows, batch.seeds.tolist(), strict=True):
                own.append(tuple(step))
        changes = starts.new_empty(starts.shape)
        for place, own in enumerate(steps):
            with learner.working_copy() as module:
                tensors, start = layout.tensors(module), starts[place]
                with torch.no_grad():
                    torch._foreach_copy_(tensors, shared or [*layout.split(start).values()])
                if any(tensor.dtype != layout.dtype for tensor in tensors):
                    start = layout.read(module)  # It has rounded what it was given.
                self._train_one(module, tensors[: len(layout.parameters)], block, own)
                torch.sub(layout.read(module), start, out=changes[place])
        return DenseUpdates(changes)

    def _train_one(
        self,
        module: nn.Module,
        weights: Sequence[Tensor],
        block: Block,
        steps: Sequence[tuple[Indices, int]],
    ) -> None:
        """Each step has its rows and its seed."""
        learner, training, optimizer = self.learner, self.training, None
        if training.proximal or not is_plain_sgd(training):
            optimizer = LocalOptimizer(training, [weight.data[None] for weight in weights])
        for rows, seed in steps:
            x, targets = block.x[rows], learner.targets(block.y[rows])
            with self._seeded(module, seed):
                with KeyedDropout(seed) if learner.draws_random else nullcontext():
                    output = learner.forward(module, x)
                loss = learner.loss.mean(output, targets)
                if not loss.requires_grad:
                    continue
                gradients = self._gradients(loss, weights)
            if optimizer:
                optimizer.step(slice(None), [g if g is None else g[None] for g in gradients])
            elif used := [
                pair for pair in zip(weights, gradients, strict=True) if pair[1] is not None
            ]:
                with torch.no_grad():
                    torch._foreach_add_(*zip(*used, strict=True), alpha=-training.lr)

    def _gradients(self, loss: Tensor, weights: Sequence[Tensor]) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [*torch.autograd.grad(loss, weights, allow_unused=True)]
        for name, hooks in self.learner.gradient_hooks.items():
            place = self.learner.layout.parameters.index(name)
            if (gradient := gradients[place]) is not None:
                gradients[place] = hooks.applied(weights[place], gradient)
        return [g.to_dense() if g is not None and g.is_sparse else g for g in gradients]

    def _seeded(self, module: nn.Module, seed: int) -> AbstractContextManager[None]:
        learner = self.learner
        if self.only_dropout or not learner.draws_random:
            return nullcontext()
        own = learner.generators_of(module) if learner.draws_in_python else None
        return seeded_for(learner.device, seed, own)
