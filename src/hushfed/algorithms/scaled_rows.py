"""Any algorithm on privately scaled columns. The scale travels with each query."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from msgspec.structs import astuple
from torch import Tensor

from hushfed.data.clients import Clients, Indices
from hushfed.data.standard_form import ColumnScale, Scale, StandardClients
from hushfed.data.tags import Tags
from hushfed.errors import RunError
from hushfed.privacy.mechanism import Release
from hushfed.rounds.algorithm import Algorithm, ClientWork, Query, Request, State
from hushfed.rounds.memory import Memory
from hushfed.spec.schema import Encoding
from hushfed.updates.updates import Updates

SCALE = "column_scale"


def packed_scale(scale: Scale) -> Tensor:
    return torch.tensor(list(map(astuple, scale)), dtype=torch.float64)


def unpacked_scale(packed: Tensor | None, encoding: Encoding) -> Scale:
    if packed is None or packed.shape != (len(encoding.ranges) + len(encoding.numeric) + 1, 4):
        raise RunError("The coordinator sent a scale that does not fit the spec's columns.")
    return tuple(ColumnScale(*column) for column in packed.tolist())


@dataclass(frozen=True)
class WithScale(Algorithm):
    """The coordinator's side. A client wraps its work in `OnScaledRows`."""

    inner: Algorithm
    scale: Scale

    def start(self) -> State:
        return self.inner.start()

    def query(self, state: State) -> Query:
        query = self.inner.query(state)
        return replace(query, broadcast={**query.broadcast, SCALE: packed_scale(self.scale)})

    def update(self, state: State, release: Release) -> State:
        return self.inner.update(state, release)

    def client_work(self, tags: Tags, memory: Memory | None) -> ClientWork:
        return self.inner.client_work(tags, memory)


@dataclass(frozen=True)
class OnScaledRows:
    work: ClientWork
    encoding: Encoding
    feeding: Callable[[Clients], Clients]  # From scaled rows to what the work's engine takes.

    def block_size(self, longest: int) -> int:
        return self.work.block_size(longest)

    def updates(
        self, request: Request, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        broadcast = dict(request.query.broadcast)
        scale = unpacked_scale(broadcast.pop(SCALE, None), self.encoding)
        request = replace(request, query=replace(request.query, broadcast=broadcast))
        scaled = self.feeding(StandardClients(clients, self.encoding, scale))
        return self.work.updates(request, scaled, members)
