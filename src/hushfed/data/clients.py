"""Which rows belong to which client, and the rows themselves."""

import zlib
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Indices = NDArray[np.int64]
CODING_ROWS = 1 << 20
COPY_BYTES = 1 << 22


@dataclass(frozen=True)
class Groups:
    """Client i owns the rows `order[starts[i] : starts[i] + sizes[i]]`."""

    starts: Indices
    sizes: Indices
    order: Indices | None = None  # None where each client's rows already lie together.

    @staticmethod
    def consecutive(sizes: Indices, order: Indices | None = None) -> "Groups":
        return Groups(np.cumsum(sizes) - sizes, sizes, order)

    @staticmethod
    def by_code(codes: Array, clients: int) -> "Groups":
        sizes = np.bincount(codes, minlength=clients)
        order = None if (codes[1:] >= codes[:-1]).all() else np.argsort(codes, kind="stable")
        return Groups.consecutive(sizes, order)

    def select(self, clients: Indices | slice) -> "Groups":
        return replace(self, starts=self.starts[clients], sizes=self.sizes[clients])

    def rows_at(self, positions: Indices) -> Indices:
        """The rows at these positions within each client; `positions` has a line a client."""
        slots = self.starts[:, None] + positions
        return slots if self.order is None else self.order[slots]

    def rows(self) -> Indices:
        """Every row, client after client."""
        slots = np.repeat(self.starts - (np.cumsum(self.sizes) - self.sizes), self.sizes)
        slots += np.arange(len(slots))
        return slots if self.order is None else self.order[slots]

    def owners(self) -> Indices:
        """The client of each of `rows()`."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)


class Clients(Protocol):
    """The training clients, numbered from 0."""

    @property
    def sizes(self) -> Indices: ...

    def select(self, clients: Indices) -> "Block":
        """Bring these clients' rows into reach."""

    def fingerprint(self) -> int:
        """Changes when the data does, so that a run is not resumed on other data by mistake."""


@dataclass(frozen=True)
class Block:
    """Clients whose rows are in memory. Selecting some of them copies no rows."""

    x: Array
    y: Array
    groups: Groups

    @property
    def sizes(self) -> Indices:
        return self.groups.sizes

    def select(self, clients: Indices | slice) -> "Block":
        return Block(self.x, self.y, self.groups.select(clients))

    def take(self, positions: Indices) -> tuple[Array, Array]:
        rows = self.groups.rows_at(positions)
        if lazily := getattr(self.x, "with_targets", None):  # See `data/lazy.py`.
            return cast("tuple[Array, Array]", lazily(rows, self.y.take(rows, axis=0)))
        # `take` is the faster, but would first copy all of an array of windows.
        x = self.x.take(rows, axis=0) if self.x.flags.c_contiguous else self.x[rows]
        return x, self.y.take(rows, axis=0)

    def fingerprint(self) -> int:
        order = () if self.groups.order is None else (self.groups.order,)
        x = (self.x,) if isinstance(self.x, np.ndarray) else ()  # Lazy rows may be random.
        return checksum(*x, self.y, self.groups.starts, self.sizes, *order)


@dataclass(frozen=True)
class Codes:
    """A column of names, as each row's index into the sorted distinct names."""

    names: Array
    codes: Array

    @staticmethod
    def of(values: Array) -> "Codes":
        if values.dtype.kind in "iu" and (values[1:] >= values[:-1]).all():
            # Sorted ids, the usual case for a large population, need no second copy to sort.
            first = np.r_[True, values[1:] != values[:-1]][: len(values)]
            return Codes(values[first], np.cumsum(first, dtype=np.int32) - 1)
        # `return_inverse` would take five more arrays of this length.
        names, codes = np.unique(values), np.empty(len(values), dtype=np.int32)
        for start in range(0, len(values), CODING_ROWS):
            found, inverse = np.unique(values[start : start + CODING_ROWS], return_inverse=True)
            codes[start : start + CODING_ROWS] = names.searchsorted(found)[inverse]
        return Codes(names, codes)

    def select(self, rows: Array) -> "Codes":
        return Codes(self.names, self.codes[rows])


@dataclass(frozen=True)
class HeldOut:
    """Test rows, with the client and the segment of each where they are known."""

    x: Array
    y: Array
    client: Array | None = None
    segment: Codes | None = None
    person: Indices | None = None  # Each row's tag, where persons are units inside the clients.


def checksum(*arrays: Array, start: int = 0) -> int:
    for array in arrays:
        whole = array.flags.c_contiguous
        for part in (array,) if whole else np.array_split(array, 1 + array.nbytes // COPY_BYTES):
            start = zlib.crc32(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data, start)
    return start
