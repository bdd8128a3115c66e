"""The reference engine: one client at a time, on its own copy of any module."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from hushfed.data.clients import Block
from hushfed.learning.batches import batches, step_seed
from hushfed.learning.generators import seeded_for
from hushfed.learning.learner import Learner
from hushfed.learning.local_optimizer import LocalOptimizer
from hushfed.randomness import Words
from hushfed.spec.schema import Training
from hushfed.updates.updates import DenseUpdates

BLOCK_VALUES = 1 << 18


@dataclass(frozen=True)
class LoopEngine:
    name: ClassVar[str] = "loop"
    learner: Learner
    training: Training

    def block_size(self, longest: int) -> int:
        return max(1, min(32, BLOCK_VALUES // self.learner.layout.size))

    def train(self, params: Tensor, block: Block, seeds: Words) -> DenseUpdates:
        starts, alone = params.expand(len(seeds), -1), (slice(i, i + 1) for i in range(len(seeds)))
        updates = [self._train_one(starts[i.start], block.select(i), seeds[i]) for i in alone]
        return DenseUpdates(torch.stack(updates))

    def _train_one(self, params: Tensor, client: Block, seed: Words) -> Tensor:
        learner, layout = self.learner, self.learner.layout
        with learner.working_copy(params) as module:
            # Read back, since a half-precision module rounds what it was given.
            start = layout.read(module)
            weights = {name: module.get_parameter(name) for name in layout.parameters}
            optimizer = LocalOptimizer(self.training, [w.data[None] for w in weights.values()])
            steps = batches(
                client.sizes, seed, self.training, pad=False, smallest=learner.smallest_batch
            )
            for step, batch in enumerate(steps):
                x, y = client.take(batch.positions)
                with ExitStack() as drawing:
                    if learner.draws_random:
                        drawing.enter_context(_seeded(learner, module, step_seed(seed[0], step)))
                    loss = learner.loss.mean(learner.forward(module, x[0]), learner.targets(y[0]))
                    if not (learner.needs_loop or learner.gradient_hooks):
                        drawing.close()  # Only a hook or a gradient of the user's own draws too.
                    if loss.requires_grad:
                        optimizer.step(batch.clients, self._gradients(loss, weights))
            return layout.read(module) - start

    def _gradients(self, loss: Tensor, weights: Mapping[str, Tensor]) -> list[Tensor | None]:
        found = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
        gradients: dict[str, Tensor | None] = dict(zip(weights, found, strict=True))
        for name, hooks in self.learner.gradient_hooks.items():
            if (gradient := gradients.get(name)) is not None:
                gradients[name] = hooks.applied(weights[name], gradient)
        return [g if g is None else g.to_dense()[None] for g in gradients.values()]


def _seeded(learner: Learner, module: nn.Module, seed: int) -> AbstractContextManager[None]:
    own = learner.generators_of(module) if learner.draws_in_python else None
    return seeded_for(learner.device, seed, own)
