"""A method on tables, written in NumPy for a block of units, as an `Algorithm`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from hushfed.algorithms.tables.answers import Answers, Arrays, Units
from hushfed.data.clients import Array, Block, Clients, Groups, Indices, checksum
from hushfed.data.tags import Tags
from hushfed.privacy.mechanism import Release
from hushfed.rounds.algorithm import Algorithm, ClientWork, Query, Request, State
from hushfed.rounds.memory import Memory
from hushfed.updates.updates import DenseUpdates, Updates

GIVEN = "given_"
BLOCK_ROWS = 1 << 15
LEAST_DEVIATION = 0.05  # The methods weigh sums against their noise, also where there is none.


@dataclass(frozen=True)
class Question:
    """What is broadcast, the length of an answer, and the norm that it is cut to."""

    arrays: Arrays
    length: int
    clip: float


@dataclass(frozen=True)
class NoisedSum:
    total: Array
    deviation: float  # Of the noise on each value.
    cohort: float  # The units that are expected in it.
    round: int


class Method(Protocol):
    def start(self) -> Arrays: ...

    def query(self, state: Arrays) -> Question: ...

    def answer(self, query: Question, block: Units) -> Answers: ...

    def update(self, state: Arrays, release: NoisedSum) -> Arrays: ...


# From what a method was given, and some units: their rows' values and segments, unit after unit.
Reader = Callable[[Arrays, Block], tuple[Array, Array]]


def cells_of(_: Arrays, block: Block) -> tuple[Array, Array]:
    """The columns in cell form, and the target in place of the segment."""
    rows = block.groups.rows()
    values = block.x[rows]
    segments, values[:, -1] = values[:, -1].copy(), block.y[rows]
    return values, segments


@dataclass(frozen=True)
class OnTables(Algorithm):
    """`given` holds earlier releases and settings, from which `make` builds the method.

    It is kept in the state and sent with each query, so a client needs nothing from before.
    """

    make: Callable[[Arrays], Method]
    given: Arrays
    read: Reader = cells_of
    stands_for: float = 1.0  # The units that one answer counts as.
    _made: dict[int, Method] = field(default_factory=dict, compare=False)

    def start(self) -> State:
        return _tensors(self._method(self.given).start(), self.given)

    def query(self, state: State) -> Query:
        own, given = split(state)
        asked = self._method(given).query(own)
        return Query(asked.length, _tensors(asked.arrays, given), asked.clip, torch.float64)

    def update(self, state: State, release: Release) -> State:
        (own, given), count = split(state), release.count * self.stands_for
        deviation = max(release.deviation * count, LEAST_DEVIATION)
        noised = NoisedSum(release.mean.double().numpy() * count, deviation, count, release.round)
        return _tensors(self._method(given).update(own, noised), given)

    def client_work(self, tags: Tags, memory: Memory | None) -> ClientWork:
        return _BlockWork(self._method, self.read)

    def _method(self, given: Arrays) -> Method:
        key = checksum(*(np.atleast_1d(given[name]) for name in sorted(given)))
        if (method := self._made.get(key)) is None:
            self._made.clear()
            method = self._made[key] = self.make(given)
        return method


def split(tensors: Mapping[str, Tensor]) -> tuple[Arrays, Arrays]:
    """A state or a broadcast, as the method's own arrays and those that it was given."""
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    given = {n.removeprefix(GIVEN): a for n, a in arrays.items() if n.startswith(GIVEN)}
    return {n: a for n, a in arrays.items() if not n.startswith(GIVEN)}, given


def _tensors(own: Arrays, given: Arrays) -> State:
    arrays = own | {GIVEN + name: array for name, array in given.items()}
    return {name: torch.from_numpy(np.array(array, order="C")) for name, array in arrays.items()}


@dataclass
class _BlockWork:
    """Where the same block comes in the next round, its rows are not gathered again."""

    method: Callable[[Arrays], Method]
    read: Reader
    kept: dict[bytes, tuple[int, Clients, Units]] = field(default_factory=dict)

    def block_size(self, longest: int) -> int:
        return max(1, BLOCK_ROWS // max(longest, 1))

    def updates(
        self, request: Request, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        block, (own, given), query = (
            clients.select(members),
            split(request.query.broadcast),
            request.query,
        )
        asked = Question(own, query.length, query.clip or 1.0)
        try:
            with np.errstate(all="ignore"):
                units = self._units(request.round, clients, members, block, given)
                answers = self.method(given).answer(asked, units)
                if answers.length == query.length and answers.norms().shape == members.shape:
                    return answers, block.sizes
        except (ArithmeticError, LookupError, TypeError, ValueError):
            # A query could be made to fail on chosen values. Only their own unit may drop out.
            if len(members) > 1:
                each = (self.updates(request, clients, one)[0] for one in members[:, None])
                return DenseUpdates(torch.cat([one.matrix() for one in each])), block.sizes
        failed = torch.full((len(members), query.length), torch.nan, dtype=torch.float64)
        return DenseUpdates(failed), block.sizes

    def _units(
        self, number: int, clients: Clients, members: Indices, block: Block, given: Arrays
    ) -> Units:
        last, owner, units = self.kept.pop(members.tobytes(), (0, None, None))
        if units is None or owner is not clients or last != number - 1:
            (values, segments), sizes = self.read(given, block), block.sizes
            starts = np.r_[0, np.cumsum(sizes)]
            weights = 1 / sizes[Groups.consecutive(sizes).owners()]
            shares = sparse.csr_array(
                (weights, np.arange(len(values)), starts), (len(sizes), len(values))
            )
            units = Units(values, shares, segments)
        for key, (used, *_) in list(self.kept.items()):
            if used < number - 1:
                self.kept.pop(key, None)
        if isinstance(clients, Block):  # Rows that are loaded on demand must not stay.
            self.kept[members.tobytes()] = number, clients, units
        return units
