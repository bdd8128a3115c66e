"""The reference engine: one client at a time, on a copy of any module that no other has marked."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from hushfed.data.clients import Block, Indices
from hushfed.learning.batches import batches
from hushfed.learning.copying import Snapshot
from hushfed.learning.dropout import KeyedDropout
from hushfed.learning.generators import seeded_for
from hushfed.learning.learner import Learner
from hushfed.learning.local_optimizer import LocalOptimizer
from hushfed.learning.stack.stage import is_plain_sgd
from hushfed.randomness import Words
from hushfed.spec.schema import Training
from hushfed.updates.updates import DenseUpdates

BLOCK_VALUES = 1 << 20
# What a model draws. Dropout needs no seed for torch's generator and no turn at it, and in torch's
# own layers it needs no watch on each of the model's calls either.
Draws = Literal["in layers", "dropout", "anything"]
_Step = tuple[Indices, int]  # Its rows' positions, as `Block.take` wants them, and its seed.


class _Copy(NamedTuple):
    module: nn.Module
    tensors: list[Tensor]  # Those of the layout.
    rounds: bool  # In half precision, it rounds the weights that it is given.
    dropout: KeyedDropout
    snapshot: Snapshot


@dataclass(frozen=True)
class LoopEngine:
    name: ClassVar[str] = "loop"
    learner: Learner
    training: Training
    draws: Draws = "anything"

    def block_size(self, longest: int) -> int:
        return max(1, min(32, BLOCK_VALUES // self.learner.layout.size))

    def train(self, params: Tensor, block: Block, seeds: Words) -> DenseUpdates:
        learner, layout = self.learner, self.learner.layout
        starts = params.to(learner.device).expand(len(seeds), -1)
        shared = [*layout.split(starts[0]).values()] if params.ndim == 1 else None
        changes, own = starts.new_empty(starts.shape), None
        for place, steps in enumerate(self._steps(block.sizes, seeds)):
            if own is None or learner.local_state or not own.snapshot.holds():
                own = self._new_copy()
            start = starts[place]
            with torch.no_grad():
                torch._foreach_copy_(own.tensors, shared or [*layout.split(start).values()])
            if own.rounds:
                start = layout.read(own.module)
            self._train_one(own, block.select(slice(place, place + 1)), steps)
            learner.require_unchanged(own.module)
            torch.sub(layout.read(own.module), start, out=changes[place])
        return DenseUpdates(changes)

    def _steps(self, sizes: Indices, seeds: Words) -> list[list[_Step]]:
        """Each client's."""
        steps: list[list[_Step]] = [[] for _ in seeds]
        smallest = self.learner.smallest_batch
        for batch in batches(sizes, seeds, self.training, pad=False, smallest=smallest):
            rows = batch.positions[:, None]
            for own, some, seed in zip(
                steps[batch.clients], rows, batch.seeds.tolist(), strict=True
            ):
                own.append((some, seed))
        return steps

    def _new_copy(self) -> _Copy:
        module, layout, dropout = self.learner.fresh_module(), self.learner.layout, KeyedDropout(0)
        if self.draws == "in layers":
            dropout.take_over_layers(module)
        tensors = layout.tensors(module)
        rounds = any(tensor.dtype != layout.dtype for tensor in tensors)
        return _Copy(module, tensors, rounds, dropout, Snapshot(module, tensors))

    def _train_one(self, own: _Copy, client: Block, steps: Sequence[_Step]) -> None:
        learner, training, optimizer = self.learner, self.training, None
        weights = own.tensors[: len(learner.layout.parameters)]
        if training.proximal or not is_plain_sgd(training):
            optimizer = LocalOptimizer(training, [weight.data[None] for weight in weights])
        watches = learner.draws_random and self.draws != "in layers"
        for rows, seed in steps:
            x, y = client.take(rows)
            own.dropout.start_step(seed)
            with self._seeded(own.module, seed):
                with own.dropout if watches else nullcontext():
                    output = learner.forward(own.module, x[0])
                loss = learner.loss.fused_mean(output, learner.targets(y[0]))
                if not loss.requires_grad:
                    continue
                gradients = self._gradients(loss, weights)
            if optimizer:
                optimizer.step(slice(None), [g if g is None else g[None] for g in gradients])
            elif used := [p for p in zip(weights, gradients, strict=True) if p[1] is not None]:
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
        if self.draws != "anything" or not learner.draws_random:
            return nullcontext()
        own = learner.generators_of(module) if learner.draws_in_python else None
        return seeded_for(learner.device, seed, own)
