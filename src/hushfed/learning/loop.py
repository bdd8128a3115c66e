"""The reference engine: one client at a time, on its own copy of any module."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from threading import Lock
from typing import ClassVar

import torch
from torch import Tensor

from hushfed.data.clients import Block
from hushfed.learning.batches import batches, step_seed
from hushfed.learning.generators import forked_generators, seed_generators
from hushfed.learning.learner import Learner
from hushfed.learning.local_optimizer import LocalOptimizer
from hushfed.randomness import Words
from hushfed.spec.schema import Training
from hushfed.updates.updates import DenseUpdates

BLOCK_VALUES = 1 << 18
_GENERATOR_LOCK = Lock()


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
        module = learner.fresh_module(params)
        # Read back, since a half-precision module rounds what it was given.
        start = layout.read(module)
        weights = [module.get_parameter(name) for name in layout.parameters]
        optimizer = LocalOptimizer(self.training, [weight.data[None] for weight in weights])
        steps = batches(
            client.sizes, seed, self.training, pad=False, smallest=learner.smallest_batch
        )
        for step, batch in enumerate(steps):
            x, y = client.take(batch.positions)
            own = step_seed(seed[0], step)
            with _seeded(learner.device, own) if learner.draws_random else nullcontext():
                loss = learner.loss.mean(learner.forward(module, x[0]), learner.targets(y[0]))
            if loss.requires_grad:
                gradients = torch.autograd.grad(loss, weights, allow_unused=True)
                optimizer.step(
                    batch.clients, [g if g is None else g.to_dense()[None] for g in gradients]
                )
        return layout.read(module) - start


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Dropout draws from torch's one global generator, so forward passes take turns at it."""
    with _GENERATOR_LOCK, forked_generators(device):
        seed_generators(device, seed)
        yield
