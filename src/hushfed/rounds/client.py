"""A client's side of a round: answer, clip, and add its own noise. The same simulated and real.

The unit of work is a block of clients, and a real client is a block of one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from hushfed.data.clients import Block, Clients, Indices
from hushfed.data.tags import Tags
from hushfed.data.units import Persons, largest_first, units_inside
from hushfed.privacy.mechanism import DpSgd, Mechanism
from hushfed.rounds.algorithm import BLOCK_VALUES, Algorithm, ClientWork, Request
from hushfed.rounds.memory import Memory
from hushfed.updates.clipping import SCORES, Clipper, PartialSum, Uploads
from hushfed.updates.updates import DenseUpdates, Updates

# For each member, how the request's model does on its held-out rows: a line of norm at most 1.
Scorer = Callable[[Request, Indices], Tensor]


@dataclass(frozen=True, kw_only=True)
class ClientSide:
    work: ClientWork
    mechanism: Mechanism
    scorer: Scorer | None = None
    memory: Memory = field(default_factory=Memory)  # The work's. Each round may change it.
    writes_out: bool = False  # Each client's answer is held whole, so blocks must stay small.

    def block_size(self, longest: int, length: int) -> int:
        size = self.work.block_size(longest)
        return max(1, min(size, BLOCK_VALUES // length)) if self.writes_out else size

    def partial_sum(self, request: Request, clients: Clients, members: Indices) -> PartialSum:
        """The sum of `uploads`, without a row for each client where the mechanism needs none."""
        if not self.mechanism.sends_counts:
            return self.uploads(request, clients, members).partial_sum()
        clipper = self.mechanism.with_clip(request.query.clip).clipper
        total = clipper.partial_sum(*self.work.updates(request, clients, members))
        scores = self.scorer(request, members).sum(0) if self.scorer else None
        return replace(total, members=members, scores=scores)

    def uploads(self, request: Request, clients: Clients, members: Indices) -> Uploads:
        """What leaves each of these clients, who are sorted largest first."""
        mechanism = self.mechanism.with_clip(request.query.clip)
        clipped = mechanism.clipper.uploads(members, *self.work.updates(request, clients, members))
        scored = replace(clipped, scores=self.scorer(request, members) if self.scorer else None)
        return mechanism.client_noise(scored, request.round)

    def zeros(self, request: Request, members: Indices) -> Uploads:
        return zero_uploads(self.mechanism, request, members, scored=self.scorer is not None)


def zero_uploads(mechanism: Mechanism, request: Request, members: Indices, scored: bool) -> Uploads:
    """What leaves clients that hold a place in a check-in round and have no answer.

    It is what a failed answer becomes: zeros with no weight, and any noise of their own.
    """
    mechanism, query = mechanism.with_clip(request.query.clip), request.query
    failed = torch.full((len(members), query.length), torch.nan, dtype=query.dtype)
    uploads = mechanism.clipper.uploads(members, DenseUpdates(failed), np.ones_like(members))
    scores = torch.zeros(len(members), SCORES, dtype=torch.float64) if scored else None
    return mechanism.client_noise(replace(uploads, scores=scores), request.round)


@dataclass(frozen=True)
class NoisedWithinClients:
    """Each unit inside a client answers alone and is clipped, and the client noises their mean."""

    algorithm: Algorithm
    mechanism: DpSgd
    persons: Persons | None  # None where the units are single rows.

    def block_size(self, longest: int) -> int:
        return 1

    def updates(
        self, request: Request, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        mechanism, means, counts = self.mechanism.with_clip(request.query.clip), [], []
        for member in members.tolist():
            units, tags = units_inside(clients, member, self.persons)
            total = self._clipped_sum(request, units, tags, Clipper(clip=mechanism.clip))
            stream = mechanism.randomness.stream(f"dp-sgd/{member}", request.round)
            counts.append(len(units.sizes))
            means.append(mechanism.noised(total, stream) / max(counts[-1], 1))
        return DenseUpdates(torch.stack(means).to(request.query.dtype)), np.array(counts)

    def _clipped_sum(self, request: Request, units: Block, tags: Tags, clipper: Clipper) -> Tensor:
        work, length = self.algorithm.client_work(tags, None), request.query.length
        blocks = largest_first(
            units,
            np.arange(len(units.sizes)),
            lambda longest: max(1, min(work.block_size(longest), BLOCK_VALUES // length)),
        )
        sums = (clipper.partial_sum(*work.updates(request, units, some)) for some in blocks)
        return PartialSum.of(length, sums).total
