"""The truth: the rows under attack, kept apart from those that the attacker holds."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from hushfed.data.clients import Array, Block, Clients, Groups, Indices
from hushfed.errors import DataError
from hushfed.runs.audit_record import Setting

MOST_KNOWN_CLIENTS, MOST_CLIENTS = 1_000, 20_000
MOST_KNOWN_VALUES = 1 << 22
MOST_KNOWN_ROWS = 2000
MOST_CANDIDATES = 32


@dataclass(frozen=True, kw_only=True)
class Truth:
    """One trial's rows, client after client."""

    x: Array
    y: Array
    outsiders: Array  # Rows that were not used: the same clients', where they have more.
    cohort: int
    pooled: bool  # A client had too few rows, and got other clients' too.
    strangers: bool  # Some of these rows, used or not, are other clients'.

    def block(self) -> Block:
        sizes = np.full(self.cohort, len(self.y) // self.cohort)
        return Block(self.x, self.y, Groups.consecutive(sizes))


@dataclass(frozen=True)
class Victims:
    clients: Clients
    members: Indices

    @property
    def sizes(self) -> Indices:
        return self.clients.sizes[self.members]

    def trials(self, setting: Setting, count: int, rng: np.random.Generator) -> list[Truth]:
        """Each trial has other clients, until all who have enough rows have had a turn."""
        order = rng.permutation(self.members)
        enough = order[self.clients.sizes[order] >= setting.client_rows]
        enough = enough if len(enough) >= min(count, len(order)) else order
        cohorts = np.resize(enough, (count, setting.cohort))
        return [self._truth(cohort, setting.client_rows, rng) for cohort in cohorts]

    def _truth(self, cohort: Indices, rows: int, rng: np.random.Generator) -> Truth:
        used: dict[int, int] = {}
        orders: dict[int, Indices] = {}
        others, most = rng.permutation(self.members).tolist(), len(cohort) * rows + MOST_CANDIDATES

        def take(first: list[int], count: int) -> list[tuple[Array, Array]]:
            """Rows that this trial has not had yet, of the first clients who have any."""
            parts = []
            for client in chain(first, others):
                if not count:
                    break
                start, size = used.get(client, 0), int(self.clients.sizes[client])
                if start < size:
                    if client not in orders:
                        orders[client] = rng.choice(size, min(size, most), replace=False)
                    order = orders[client]
                    parts.append(_rows_at(self.clients, client, order[start : start + count]))
                    used[client], count = start + len(parts[-1][1]), count - len(parts[-1][1])
            return parts

        parts = [part for client in cohort.tolist() for part in take([client], rows)]
        x, y = map(np.concatenate, zip(*parts, strict=True))
        asked = cohort[:MOST_CANDIDATES].tolist()
        each = MOST_CANDIDATES // len(asked)
        spare = [part[0] for client in asked for part in take([client], each)]
        return Truth(
            x=x,
            y=y,
            outsiders=np.concatenate([x[:0], *spare]),
            cohort=len(cohort),
            pooled=len(parts) > len(cohort),
            strangers=not set(used) <= set(cohort.tolist()),
        )


def divide(
    clients: Clients, fewest_rows: int, rng: np.random.Generator
) -> tuple[Victims, Array, Array]:
    """The clients to attack, and rows of the others. No client is on both sides."""
    order = rng.permutation(np.flatnonzero(clients.sizes >= fewest_rows))
    if len(order) < 2:
        raise DataError(
            "An audit needs two or more training clients: one to attack, and one whose rows show "
            "what could be guessed anyway. Add clients, or lower data.holdout."
        )
    known, members = np.split(order[:MOST_CLIENTS], [min(len(order) // 2, MOST_KNOWN_CLIENTS)])
    values = _rows_at(clients, known[0], np.arange(1))[0].size
    most = min(MOST_KNOWN_ROWS, max(32, MOST_KNOWN_VALUES // values))
    parts = [
        _rows_at(clients, client, rng.permutation(clients.sizes[client])[: most // len(known) + 1])
        for client in known[:most]
    ]
    x, y = map(np.concatenate, zip(*parts, strict=True))
    kept = rng.permutation(len(y))[:most]
    return Victims(clients, members), x[kept], y[kept]


def _rows_at(clients: Clients, client: int, positions: Indices) -> tuple[Array, Array]:
    x, y = clients.select(np.array([client])).take(positions[None])
    return x[0], y[0]
