"""Puts the rows where a round can fetch a client's in one piece: in memory, or in a file."""

from dataclasses import dataclass

import numpy as np

from hushfed.data.clients import Array, Block, Clients, Groups, Indices, checksum
from hushfed.data.disk import DiskRows
from hushfed.data.lazy import LazyRows
from hushfed.data.rows import Rows, as_array, copied, picked
from hushfed.data.windows import Windows


@dataclass(frozen=True)
class DiskClients:
    """Clients whose inputs lie in a file, each one's together. Their targets are in memory."""

    x: DiskRows
    y: Array
    groups: Groups

    @property
    def sizes(self) -> Indices:
        return self.groups.sizes

    def select(self, clients: Indices) -> Block:
        chosen = self.groups.select(clients)
        x, y = self.x.read(chosen.starts, chosen.sizes), self.y.take(chosen.rows(), axis=0)
        return Block(x, y, Groups.consecutive(chosen.sizes))

    def fingerprint(self) -> int:
        digest = 0
        for chunk in self.x.chunks():
            digest = checksum(chunk, start=digest)
        return checksum(self.y, self.groups.starts, self.sizes, start=digest)


def taken(x: Rows | Windows, rows: Indices) -> Array:
    """These rows, which are in rising order unless they are windows."""
    if isinstance(x, Windows):
        return np.ascontiguousarray(x.every[x.starts[rows]])
    return as_array(x if len(rows) == len(x) else picked(x, rows))


def place_with_units(
    x: Rows | Windows, y: Array, training: Groups, held: Indices, tested: Indices, units: Groups
) -> tuple[Clients, Array | None, Clients]:
    """As `place` for the rows `held[tested]`, and all of `held` as the clients that `units` makes
    of their places.
    """
    if isinstance(x, Windows | np.ndarray):
        groups = Groups.consecutive(units.sizes, held[units.rows()])
        return *place(x, y, training, held[tested]), place(x, y, groups, held[:0])[0]
    clients, held_x = place(x, y, training, held)
    assert held_x is not None
    test_x = held_x if len(tested) == len(held) else as_array(picked(held_x, tested))
    return clients, test_x, Block(held_x, y[held], units)


def place(
    x: Rows | Windows, y: Array, training: Groups, held: Indices
) -> tuple[Clients, Array | None]:
    """The training clients, and the inputs of the `held` rows if there are any."""
    if isinstance(x, Windows):
        targets = np.zeros(len(x.every), y.dtype)
        targets[x.starts] = y
        groups = Groups.consecutive(training.sizes, x.starts[training.rows()])
        return Block(x.every, targets, groups), taken(x, held) if len(held) else None
    if isinstance(x, np.ndarray | LazyRows):
        return Block(as_array(x), y, training), as_array(picked(x, held)) if len(held) else None
    if isinstance(x, DiskRows) and training.order is None:
        return DiskClients(x, y, training), as_array(picked(x, held)) if len(held) else None
    wanted = np.concatenate([training.rows(), held])
    copy, count = copied(x, wanted), len(wanted) - len(held)
    groups = Groups.consecutive(training.sizes)
    clients = DiskClients(copy.part(0, count), y[wanted[:count]], groups)
    return clients, copy.part(count, len(held)).mapped() if len(held) else None
