"""One worker process: it keeps its clients' rows, trains them on threads, and adds sums."""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain

import numpy as np

from hushfed.data.clients import Array, Block, Groups, Indices
from hushfed.learning.torch_settings import own_torch_settings
from hushfed.simulation.cluster.messages import Packed, pack, unpack_request
from hushfed.simulation.cluster.tree import Children, Shares, arrivals
from hushfed.simulation.threads import thread_workers
from hushfed.updates.clipping import PartialSum


class Share:
    """Some of the population's clients, under their population-wide numbers."""

    def __init__(self) -> None:
        self._parts: list[tuple[Indices, Block]] = []

    def add(self, numbers: Indices, block: Block) -> None:
        # Copied, or the rows would stay pinned in Ray's object store and fill it.
        own = Block(block.x.copy(), block.y.copy(), Groups.consecutive(block.sizes.copy()))
        self._parts.append((numbers.copy(), own))

    def settle(self) -> None:
        """Join the parts into one, so that selecting clients copies no rows."""
        numbers = np.concatenate([numbers for numbers, _ in self._parts])
        groups = Groups.consecutive(np.concatenate([block.sizes for _, block in self._parts]))
        xs, ys = [block.x for _, block in self._parts], [block.y for _, block in self._parts]
        self._parts.clear()
        self._parts.append((numbers, Block(_drain(xs), _drain(ys), groups)))
        self._order = np.argsort(numbers)
        self._sorted = numbers[self._order]

    def select(self, clients: Indices) -> Block:
        return self._parts[0][1].select(self._order[np.searchsorted(self._sorted, clients)])


def _drain(arrays: list[Array]) -> Array:
    """Concatenate, freeing each array once it is copied, so that no row is held twice."""
    stop = sum(map(len, arrays))
    joined = np.empty((stop, *arrays[0].shape[1:]), np.result_type(*{a.dtype for a in arrays}))
    while arrays:
        array = arrays.pop()
        joined[stop - len(array) : stop] = array
        stop -= len(array)
    return joined


class Worker:
    """The methods of a Ray actor. Training changes nothing here, so it may be repeated."""

    def __init__(self) -> None:
        self._share, self._lifetime = Share(), ExitStack()

    def start(self, number: int, code: bytes, threads: int) -> None:
        self._number, self._side = number, pickle.loads(code)
        self._lifetime.enter_context(own_torch_settings())
        workers = thread_workers(self._side, self._share, threads)  # type: ignore[arg-type]
        self._threads = self._lifetime.enter_context(workers)

    def load(self, numbers: Indices, block: Block) -> None:
        self._share.add(numbers, block)

    def settle(self) -> None:
        self._share.settle()

    def lead(self, children: Children) -> None:
        self._children = children

    def train(self, request: Packed, shares: Shares) -> tuple[Packed, list[int]]:
        """The sum over this worker and those below it that answer, and who is in it."""
        calls, counted = self._children.send(request, shares), [self._number]
        members = np.frombuffer(shares.get(self._number, b""), np.int64)
        asked = unpack_request(request)
        own = self._threads.sum(asked, list(self._blocks(members, asked.query.length)))
        total = (
            PartialSum.of(len(own.total), chain([own], arrivals(calls, counted))) if calls else own
        )
        return pack(total), counted

    def ping(self) -> None:
        pass

    def _blocks(self, members: Indices, length: int) -> Iterator[Indices]:
        """The fleet's blocks mix owners, so each worker cuts its own, at least one a thread."""
        sizes = self._share.select(members).sizes if len(members) else members
        order, start = np.argsort(-sizes, kind="stable"), 0
        most = -(-len(members) // self._threads.threads)
        while start < len(members):
            stop = start + min(most, self._side.block_size(int(sizes[order[start]]), length))
            yield members[order[start:stop]]
            start = stop
