"""Local training where the example is the privacy unit: DP-SGD inside each client."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hushfed.data.clients import Block, Clients, Groups, Indices
from hushfed.learning.engine import Engine
from hushfed.learning.local_optimizer import LocalOptimizer
from hushfed.privacy.mechanism import ExampleLevel
from hushfed.privacy.noise import add_noise
from hushfed.privacy.sampling import poisson_sample
from hushfed.randomness import Randomness, Stream
from hushfed.rounds.fleet import Train
from hushfed.spec.schema import Training
from hushfed.updates.bounding import Bound
from hushfed.updates.updates import DenseUpdates, Updates

# To an engine, an example is a client with one row, whose one such step is minus its gradient.
ONE_GRADIENT = Training(batch_size="full", lr=1.0)


@dataclass(frozen=True)
class PrivateSgd:
    """`engine` must train by ONE_GRADIENT."""

    engine: Engine
    mechanism: ExampleLevel
    training: Training
    randomness: Randomness  # The client's own, which the request has no say in.

    def block_size(self, longest: int) -> int:
        return 1

    def updates(
        self, request: Train, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        block, starts = clients.select(members), request.params.expand(len(members), -1)
        rows = [
            self._update(
                request.round, starts[place], block.select(slice(place, place + 1)), member
            )
            for place, member in enumerate(members.tolist())
        ]
        return DenseUpdates(torch.stack(rows)), block.sizes

    def _update(self, number: int, start: Tensor, client: Block, member: int) -> Tensor:
        mechanism = self.mechanism
        stream = self.randomness.stream(f"dp-sgd/{member}", number)
        params, rows = start.clone(), client.groups.rows()
        optimizer = LocalOptimizer(self.training, [params[None]])
        for _ in range(mechanism.steps):
            batch = rows[poisson_sample(len(rows), mechanism.batch_rate, stream)]
            total = self._clipped_sum(params, client, batch, stream)
            noised = add_noise(total, mechanism.multiplier * mechanism.clip, stream)
            gradient = noised.div_(-mechanism.batch_rate * len(rows))
            optimizer.step(slice(None), [gradient.to(params.dtype)[None]])
        return params - start

    def _clipped_sum(self, params: Tensor, client: Block, batch: Indices, stream: Stream) -> Tensor:
        bound, total = (
            Bound(clip=self.mechanism.clip),
            torch.zeros(len(params), dtype=torch.float64),
        )
        size = self.engine.block_size(1)
        for first in range(0, len(batch), size):
            rows = batch[first : first + size]
            examples = Block(client.x, client.y, Groups(rows, np.ones_like(rows)))
            updates = self.engine.train(params, examples, stream.words(len(rows)))
            total += bound.tally(updates, examples.sizes).total
        return total
