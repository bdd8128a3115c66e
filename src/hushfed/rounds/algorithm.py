"""What an algorithm is: a query that each client answers, and an update from the noised mean."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hushfed.data.clients import Array, Clients, Indices
from hushfed.data.fields import fields
from hushfed.data.tags import Tags
from hushfed.errors import HushfedError, ModelError, first_line
from hushfed.learning.inputs import Inputs, as_tensor
from hushfed.learning.usercode import own_line
from hushfed.privacy.mechanism import Release
from hushfed.rounds.memory import Memory
from hushfed.updates.updates import DenseUpdates, Updates

State = dict[str, Tensor]
PARAMS = "params"  # In a state or a broadcast: the trained values of the spec's model, flat.
BLOCK_VALUES = 1 << 21
MOST_VALUES = 1 << 30


@dataclass(frozen=True)
class Query:
    """What a round asks of each client. All of it is public."""

    length: int  # Of an answer.
    broadcast: Mapping[str, Tensor] = field(default_factory=dict)
    clip: float | None = None  # The L2 norm that answers are cut to, in place of aggregation.clip.
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if not (isinstance(self.length, int) and 0 < self.length <= MOST_VALUES):
            raise ModelError(f"A query's length cannot be {self.length!r}. Give 1 to 2^30 values.")
        if self.clip is not None and not 1e-12 <= self.clip <= 1e12:
            raise ModelError(f"A query's clip cannot be {self.clip!r}. Give 1e-12 to 1e12.")


@dataclass(frozen=True)
class Request:
    """A query as it is sent in one round, with the clip that holds in that round."""

    round: int
    query: Query
    key: bytes  # Seeds each client's own draws, such as its batch order.

    @staticmethod
    def to_train(number: int, params: Tensor, key: bytes, clip: float | None = None) -> "Request":
        return Request(number, Query(len(params), {PARAMS: params}, clip, params.dtype), key)

    @property
    def params(self) -> Tensor:
        return self.query.broadcast[PARAMS]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.query.broadcast.values())

    def starting_from(self, params: Tensor) -> "Request":
        return replace(self, query=replace(self.query, broadcast={PARAMS: params}))


@dataclass(frozen=True, kw_only=True)
class Client:
    """One privacy unit, as its own computation sees it."""

    x: Inputs  # Its encoded rows: a tensor, or a dictionary of them where the inputs have names.
    y: Tensor
    round: int
    generator: torch.Generator  # It repeats under a seed.
    state: State  # Its own, kept from round to round. Change it in place.


def as_rows(x: Array) -> Inputs:
    """Rows as an algorithm gets them, in the type that they are stored in."""
    return {name: as_rows(part) for name, part in fields(x).items()} or as_tensor(np.array(x))


class ClientWork(Protocol):
    """What a block of clients does with a request, before the clip."""

    def block_size(self, longest: int) -> int:
        """How many clients to ask at once, when the largest has `longest` rows."""

    def updates(
        self, request: Request, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        """The members' answers and counts of examples. They are sorted largest first."""


class Algorithm:
    """A federated computation. The clip, the noise and the masks are applied outside it.

    So nothing that it does can weaken a run's guarantee. A state is a dictionary of tensors, which
    is saved after each round. If it has "params", those are the trained values of the spec's
    model. If not, the state itself is the run's result.
    """

    def start(self) -> State:
        raise NotImplementedError

    def query(self, state: State) -> Query:
        raise NotImplementedError

    def answer(self, query: Query, client: Client) -> Tensor:
        """On a client: `query.length` values from its rows. One that is not finite zeroes all."""
        raise NotImplementedError

    def update(self, state: State, release: Release) -> State:
        """On the coordinator, after each round that was not aborted."""
        raise NotImplementedError

    def predict(self, state: State, x: Inputs) -> Tensor:
        """For `predict`, where the state has no "params": a line for each of these encoded rows."""
        raise ModelError(
            f'The state of {type(self).__name__} has no "params", so only the algorithm can apply '
            "it. Give it a method predict(state, x)."
        )

    def client_work(self, tags: Tags, memory: Memory | None) -> ClientWork:
        """Built-in algorithms override this to answer for a whole block at once."""
        return OneByOne(self, tags, memory)


@dataclass(frozen=True)
class OneByOne:
    """Each client gets copies of the algorithm and the query, so none can leave anything behind."""

    algorithm: Algorithm
    tags: Tags
    memory: Memory | None  # None where the units are rows, which keep nothing.

    def block_size(self, longest: int) -> int:
        return 64

    def updates(
        self, request: Request, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        block, query = clients.select(members), request.query
        answers = torch.empty(len(members), query.length, dtype=query.dtype)
        for place, seed in enumerate(self.tags.seeds(request.key, members).tolist()):
            own, member = block.select(slice(place, place + 1)), int(members[place])
            x, y = own.take(np.arange(own.sizes[0])[None])
            client = Client(
                x=as_rows(x[0]),
                y=torch.tensor(y[0]),
                round=request.round,
                generator=torch.Generator().manual_seed(seed >> 1),
                state=self.memory.state_of(member) if self.memory else {},
            )
            answers[place] = self._answer(query, client)
            if self.memory and answers[place].isfinite().all():
                self.memory.keep_state(member, client.state)
        return DenseUpdates(answers), block.sizes

    def _answer(self, query: Query, client: Client) -> Tensor:
        own = replace(query, broadcast={name: t.clone() for name, t in query.broadcast.items()})
        try:
            answer = torch.as_tensor(copy.deepcopy(self.algorithm).answer(own, client)).detach()
        except HushfedError:
            raise
        except Exception as error:
            raise ModelError(
                f"The algorithm's answer failed ({first_line(error)}{own_line(error)}). Mend it."
            ) from error
        if answer.numel() != query.length:
            raise ModelError(
                f"The algorithm's answer has {answer.numel():,} values, and its query asks for "
                f"{query.length:,}. Make the two agree."
            )
        return answer.flatten()
