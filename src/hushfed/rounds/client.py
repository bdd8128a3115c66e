"""The client half of a round. The unit of work is a block; a real client is a block of one."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hushfed.data.clients import Clients, Indices
from hushfed.data.placement import DiskClients
from hushfed.data.tags import NUMBERS, Tags
from hushfed.learning.engine import Engine
from hushfed.learning.stack.compiled import CompiledEngine, summed_block_size
from hushfed.privacy.noise import add_noise
from hushfed.randomness import Randomness
from hushfed.rounds.fleet import Train
from hushfed.rounds.memory import Memory
from hushfed.updates.bounding import Bound, Tally, Uploads
from hushfed.updates.updates import Updates

BLOCK_VALUES = 1 << 21

# For each member, how the request's model does on its held-out rows: a line of norm at most 1.
Scorer = Callable[[Train, Indices], Tensor]


class Trainer(Protocol):
    """What clients do with a request before the clip."""

    def block_size(self, longest: int) -> int: ...

    def updates(
        self, request: Train, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        """The members' updates and counts of examples. They are sorted largest first."""


class Readied(NamedTuple):
    """A block's training, which lacks only the weights."""

    key: bytes
    members: Indices
    examples: Indices
    train: Callable[[Tensor], Updates]


@dataclass(frozen=True)
class LocalTraining:
    engine: Engine
    tags: Tags = NUMBERS
    readied: Readied | None = None

    def block_size(self, longest: int) -> int:
        return summed_block_size(self.engine, longest)

    def updates(
        self, request: Train, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        ready = self.readied
        if not (ready and ready.key == request.key and ready.members is members):
            ready = self.ready(request.key, clients, members)
        return ready.train(request.params), ready.examples

    def ready(self, key: bytes, clients: Clients, members: Indices) -> Readied:
        engine, seeds = self.engine, self.tags.seeds(key, members)
        if not isinstance(engine, CompiledEngine):
            block = clients.select(members)
            return Readied(key, members, block.sizes, lambda at: engine.train(at, block, seeds))
        if isinstance(clients, DiskClients):
            train = engine.ready_from_file(clients, members, seeds)
            return Readied(key, members, clients.sizes[members], train)
        block = clients.select(members)
        return Readied(key, members, block.sizes, engine.ready(block, seeds))


@dataclass(frozen=True)
class FewAtOnce:
    """Blocks that stay small when each client's update is written out."""

    trainer: Trainer
    dimension: int

    def block_size(self, longest: int) -> int:
        return max(1, min(self.trainer.block_size(longest), BLOCK_VALUES // self.dimension))

    def updates(
        self, request: Train, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        return self.trainer.updates(request, clients, members)


@dataclass(frozen=True, kw_only=True)
class ClientHalf:
    trainer: Trainer
    bound: Bound
    scorer: Scorer | None = None
    memory: Memory = field(default_factory=Memory)  # The trainer's. Each round changes it.

    @property
    def trains_in_kernel(self) -> bool:
        trainer = self.trainer
        return isinstance(trainer, LocalTraining) and isinstance(trainer.engine, CompiledEngine)

    def block_size(self, longest: int) -> int:
        return self.trainer.block_size(longest)

    def readied(self, key: bytes, clients: Clients, members: Indices) -> "ClientHalf":
        """The same, but quicker for these members under this key."""
        if not (isinstance(self.trainer, LocalTraining) and self.trains_in_kernel):
            return self
        ready = self.trainer.ready(key, clients, members)
        return replace(self, trainer=replace(self.trainer, readied=ready))

    def train(self, request: Train, clients: Clients, members: Indices) -> Tally:
        """The sum of `uploads`, without a row for each client."""
        tally = self._bound(request).tally(*self.trainer.updates(request, clients, members))
        scores = self.scorer(request, members).sum(0) if self.scorer else None
        return replace(tally, members=members, scores=scores)

    def uploads(self, request: Train, clients: Clients, members: Indices) -> Uploads:
        """What leaves each of these clients, who are sorted largest first."""
        updates, examples = self.trainer.updates(request, clients, members)
        uploads = self._bound(request).uploads(members, updates, examples)
        return replace(uploads, scores=self.scorer(request, members) if self.scorer else None)

    def _bound(self, request: Train) -> Bound:
        adapts = request.clip is not None and self.bound.clip is not None
        return replace(self.bound, clip=request.clip) if adapts else self.bound


@dataclass(frozen=True, kw_only=True)
class LocallyNoised(ClientHalf):
    """Each client adds noise of its own, also to an update that counted as zero."""

    multiplier: float
    randomness: Randomness  # The client's own, which the request has no say in.

    def train(self, request: Train, clients: Clients, members: Indices) -> Tally:
        return self.uploads(request, clients, members).tally()

    def uploads(self, request: Train, clients: Clients, members: Indices) -> Uploads:
        exact = super().uploads(replace(request, clip=None), clients, members)
        deviation = self.multiplier * self.bound.sensitivity
        rows, scores = exact.weighted_rows(), exact.scores
        for place, member in enumerate(members.tolist()):
            stream = self.randomness.stream(f"local-noise/{member}", request.round)
            rows[place] = add_noise(rows[place], deviation, stream)
            if scores is not None:
                scores[place] = add_noise(scores[place], deviation / self.bound.score_scale, stream)
        everyone = np.ones(len(members), dtype=bool)
        return Uploads(  # Nothing else may leave a client.
            members=members,
            rows=rows.to(torch.promote_types(exact.rows.dtype, torch.float32)),
            weights=everyone.astype(np.float64),
            counted=everyone,
            clipped=~everyone,
            scores=scores,
        )
