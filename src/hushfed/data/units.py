"""Privacy units that stand behind several clients: a person's or an account's devices."""

from dataclasses import dataclass, replace

import numpy as np

from hushfed.data.clients import Block, Codes, Groups, Indices
from hushfed.data.tags import Tags
from hushfed.errors import DataError

OWNERS = ("person", "account")


@dataclass(frozen=True)
class Devices:
    """A unit's rows are its devices' rows, one device after another."""

    of_unit: Groups  # Its "rows" are the devices' numbers.
    sizes: Indices  # Each device's rows.
    tags: Tags  # Each device's.

    def select(self, units: Indices) -> "Devices":
        return replace(self, of_unit=self.of_unit.select(units))

    def within(self, units: Block) -> Block:
        """These units' rows as a block of their devices."""
        return Block(
            units.x,
            units.y,
            Groups.consecutive(self.sizes[self.of_unit.rows()], units.groups.rows()),
        )


def owner_of_each(clients: Groups, names: Codes, owners: Codes, role: str) -> Indices:
    rows = clients.rows()
    first = owners.codes[clients.rows_at(np.zeros((len(clients.sizes), 1), dtype=np.int64))[:, 0]]
    if len(odd := rows[owners.codes[rows] != np.repeat(first, clients.sizes)]):
        client = names.codes[odd[0]]
        one, other = map(str, owners.names[[first[client], owners.codes[odd[0]]]])
        raise DataError(
            f"The client {str(names.names[client])!r} has rows of the {role}s {one!r} and "
            f"{other!r}. Give each client one {role}; a shared device needs an id for each."
        )
    return first.astype(np.int64)


def as_units(clients: Groups, owner: Indices, tags: Tags) -> tuple[Groups, Devices]:
    together = clients.select(order := np.argsort(owner, kind="stable"))
    of_unit = Groups.consecutive(np.unique(owner, return_counts=True)[1])
    sizes = np.add.reduceat(together.sizes, of_unit.starts)
    devices = Devices(
        of_unit, together.sizes, tags if tags.by_number is None else tags.select(order)
    )
    return Groups.consecutive(sizes, together.rows()), devices
