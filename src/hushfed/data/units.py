"""Privacy units that are not clients: those behind several clients, and those inside one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from hushfed.data.clients import Block, Clients, Codes, Groups, Indices
from hushfed.data.tags import NUMBERS, Tags
from hushfed.errors import DataError

OWNERS = ("person", "account")
AT_SITE = "person-at-site"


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


@dataclass(frozen=True)
class Persons:
    """The persons inside clients. A client's rows are its persons' rows, one after another.

    They go by a row's place within its client, and so hold for any copy of the rows.
    """

    of_client: Groups  # Its "rows" are the persons' numbers.
    sizes: Indices  # Each person's rows.
    tags: Tags  # Each person's.

    @staticmethod
    def of(clients: Groups, person: Indices) -> "Persons":
        """`person` is each row's tag, and `clients` are as `by_person` gives them."""
        tags, owners = person[clients.rows()], clients.owners()
        begins = np.ones(len(tags), bool)
        begins[1:] = (tags[1:] != tags[:-1]) | (owners[1:] != owners[:-1])
        firsts = np.flatnonzero(begins)
        counts = np.bincount(owners[firsts], minlength=len(clients.sizes))
        sizes = np.diff(firsts, append=len(tags))
        return Persons(Groups.consecutive(counts), sizes, Tags(tags[firsts]))

    def select(self, clients: Indices) -> "Persons":
        return replace(self, of_client=self.of_client.select(clients))


def by_person(clients: Groups, person: Indices) -> Groups:
    """With each person's rows together, in an order that follows from their ids alone."""
    rows = clients.rows()
    return Groups.consecutive(clients.sizes, rows[np.lexsort((person[rows], clients.owners()))])


def units_inside(clients: Clients, member: int, persons: Persons | None) -> tuple[Block, Tags]:
    """One client's persons, or else its single rows, as if each were a client."""
    block = clients.select(np.array([member]))
    rows = block.groups.rows()
    if persons is None:
        return Block(block.x, block.y, Groups(rows, np.ones_like(rows))), NUMBERS
    # A real client has its own persons alone, under whichever number the coordinator gives it.
    place = member if len(persons.of_client.sizes) > 1 else 0
    numbers = persons.of_client.select(slice(place, place + 1)).rows()
    if (sizes := persons.sizes[numbers]).sum() != len(rows):
        raise ValueError("these persons are not this client's")
    return Block(block.x, block.y, Groups.consecutive(sizes, rows)), persons.tags.select(numbers)


def largest_first(units: Block, some: Indices, room: Callable[[int], int]) -> Iterator[Indices]:
    """In blocks, each of the size that `room` gives for its longest member."""
    waiting = some[np.argsort(-units.sizes[some], kind="stable")]
    while len(waiting):
        block, waiting = np.split(waiting, [room(int(units.sizes[waiting[0]]))])
        yield block


def owner_of_each(clients: Groups, names: Codes, owners: Codes, role: str) -> Indices:
    rows = clients.rows()
    first = owners.codes[clients.rows_at(np.zeros((len(clients.sizes), 1), dtype=np.int64))[:, 0]]
    if len(odd := rows[owners.codes[rows] != np.repeat(first, clients.sizes)]):
        client = names.codes[odd[0]]
        one, other = map(str, owners.names[[first[client], owners.codes[odd[0]]]])
        many = f' For clients that hold many persons, set privacy.unit = "{AT_SITE}".'
        raise DataError(
            f"The client {str(names.names[client])!r} has rows of the {role}s {one!r} and "
            f"{other!r}. Give each client one {role}; a shared device needs an id for each."
            + (many if role == "person" else "")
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
