"""Runs a chain's stages forwards and backwards over a block of clients."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hushfed.data.clients import Block
from hushfed.learning.batches import Batch, batch_width, batches
from hushfed.learning.learner import Learner
from hushfed.learning.stack.chain import Chain
from hushfed.learning.stack.dense import stays_factored, uses_factors
from hushfed.learning.stack.stage import Factoring, Job, Stage, Step, is_plain_sgd
from hushfed.randomness import Words
from hushfed.spec.schema import Training
from hushfed.updates.updates import JoinedUpdates, Updates

BLOCK_VALUES = 1 << 22


@dataclass(frozen=True)
class StackEngine:
    name: str
    learner: Learner
    training: Training
    chain: Chain
    factoring: Factoring

    def block_size(self, longest: int) -> int:
        values = self.learner.layout.size + longest
        values += batch_width(self.training, longest) * self.chain.row_values
        for inputs, outputs, rows in self._factored(longest):
            values += rows * (inputs + outputs) - inputs * outputs * stays_factored(
                inputs, outputs, rows
            )
        # The more clients share a product, the less each pays for passes over the whole model.
        shares_most = 2 * self.factored_weights(longest) > self.learner.layout.size > values
        return max(1, (1 + shares_most) * BLOCK_VALUES * self.learner.block_scale // values)

    def factored_layers(self, longest: int) -> int:
        return len(self._factored(longest))

    def factored_weights(self, longest: int) -> int:
        return sum(inputs * outputs for inputs, outputs, _ in self._factored(longest))

    def train(self, params: Tensor, block: Block, seeds: Words) -> Updates:
        layout, starts = self.learner.layout, torch.atleast_2d(params).to(self.learner.device)
        job = self._job(layout.split(starts), len(seeds), int(block.sizes[0]))
        if len(starts) > 1:
            job = replace(job, factoring="never")
        with torch.no_grad():
            stages = [layer(job) for layer in self.chain.layers]
            steps = batches(block.sizes, seeds, self.training, pad=self.learner.loss.by_row)
            for number, batch in enumerate(steps):
                step = Step(batch.clients, batch.seeds, shared=number == 0 and len(starts) == 1)
                self._step(stages, block, batch, step)
            parts = {name: part for stage in stages for name, part in stage.updates().items()}
        return JoinedUpdates([parts[name] for name in layout.names])

    def _step(self, stages: list[Stage], block: Block, batch: Batch, step: Step) -> None:
        learner, first_trained = self.learner, self.chain.first_trained
        x, y = block.select(batch.clients).take(batch.positions)
        values = learner.inputs(x)
        for stage in stages:
            values = stage.forward(values, step)
        scale = -self.training.lr if is_plain_sgd(self.training) else 1.0
        gradient = learner.loss.gradient(values, learner.targets(y), batch.counts, scale)
        for stage in reversed(stages[first_trained + 1 :]):
            earlier = stage.backward(gradient, step)
            stage.learn(gradient, step)
            gradient = earlier
        stages[first_trained].learn(gradient, step)

    def _factored(self, longest: int) -> list[tuple[int, int, int]]:
        job = self._job({}, 1, longest)
        shapes = [(inputs, outputs, job.rows * each) for inputs, outputs, each in self.chain.dense]
        return [shape for shape in shapes if uses_factors(*shape, job)]

    def _job(self, start: dict[str, Tensor], clients: int, longest: int) -> Job:
        epochs = self.training.local_epochs
        return Job(
            start=start,
            training=self.training,
            clients=clients,
            steps=epochs * -(-longest // batch_width(self.training, longest)),
            rows=epochs * longest,
            # Unpadded batches of unequal clients would not line up in the factors.
            factoring=self.factoring if self.learner.loss.by_row else "never",
        )
