"""Chooses the clients, or each client's rows, that are set aside for testing."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hushfed.data.clients import Array, Groups, Indices
from hushfed.data.tags import Tags, tags_of
from hushfed.data.windows import Windows
from hushfed.errors import DataError
from hushfed.randomness import Randomness, client_words, unit_interval
from hushfed.spec.schema import Spec

MAX_TEST_ROWS = 1_000_000
MAX_TEST_VALUES = 1 << 26  # Of windows, which are copied to be tested on.
RANKING_CLIENTS = 1 << 15


@dataclass(frozen=True)
class Holdout:
    """Sides follow from a keyed hash of each unit's own id, so no unit can move another."""

    share: float
    seed: int

    def units(self, ids: Array) -> Array:
        """Whether each is held out. Their number is binomial."""
        words = client_words(Randomness(self.seed).key("holdout/units"), tags_of(ids))
        return unit_interval(words) < self.share

    def ranks(self, groups: Groups, ids: Array, rows: int) -> Array:
        """A random number for each row, from its client's id and its place among that one's."""
        key, rank = Randomness(self.seed).key("holdout/rows"), np.empty(rows, np.float32)
        firsts = client_words(key, tags_of(ids)).view(np.int64)
        for start in range(0, len(ids), RANKING_CLIENTS):
            part = slice(start, start + RANKING_CLIENTS)
            some = groups.select(part)
            counters = Groups(firsts[part], some.sizes).rows()
            rank[some.rows()] = unit_interval(client_words(key, counters))
        return rank

    def tags(self, ids: Array | None) -> Tags:
        return Tags(None if ids is None else tags_of(ids))


def held_units(holdout: Holdout, ids: Array) -> Indices:
    """Where they stand among `ids`, which are all units of a simulation."""
    held = np.flatnonzero(holdout.units(ids))
    if not 0 < len(held) < len(ids):
        raise DataError(
            f"data.holdout = {holdout.share} is each client's chance to be held out, and of these "
            f"{len(ids):,} it leaves none to {'train' if len(held) else 'test'} on. "
            f'{"Lower" if len(held) else "Raise"} it, or set data.holdout_by = "rows".'
        )
    return held


def split_rows(groups: Groups, share: float, rank: Array) -> tuple[Groups, Groups]:
    """Hold out the share of each client's rows that ranks highest. Each keeps at least one."""
    held = np.minimum((share * groups.sizes + 0.5).astype(np.int64), (groups.sizes - 1).clip(0))
    ranked = Groups.consecutive(groups.sizes, order := np.empty(groups.sizes.sum(), np.int64))
    for first in range(0, len(groups.sizes), RANKING_CLIENTS):  # A few at a time, to spare memory.
        some, start = groups.select(slice(first, first + RANKING_CLIENTS)), ranked.starts[first]
        rows = some.rows()
        order[start : start + len(rows)] = rows[np.lexsort((rank[rows], some.owners()))]
    kept = groups.sizes - held
    return Groups(ranked.starts, kept, order), Groups(ranked.starts + kept, held, order)


def one_stretch(groups: Groups, names: Array, seed: int) -> Array:
    """Ranks whose highest are neighbours, at a random place in each client's series."""
    turns = [Randomness(seed).generator(f"holdout/{name}").random() for name in names.astype(str)]
    owners = groups.owners()
    place = (np.arange(len(owners)) - groups.starts[owners]) / groups.sizes[owners]
    rank = np.empty(len(owners))
    rank[groups.rows()] = (place + np.array(turns)[owners]) % 1
    return rank


def tested_on(count: int, rng: np.random.Generator, notes: list[str], x: object = None) -> Indices:
    """Which of `count` test rows of `x` are used: all, or a sample whose cost has a bound."""
    most = MAX_TEST_ROWS
    if isinstance(x, Windows):
        most = min(most, 1 + MAX_TEST_VALUES // x.every[0].size)
    if count <= most:
        return np.arange(count)
    notes.append(f"Quality is measured on a random {most:,} of the {count:,} test rows.")
    return np.sort(rng.choice(count, most, replace=False))


@dataclass(frozen=True)
class Roster:
    training: tuple[str, ...]  # A client's number is its place here.
    held_out: tuple[str, ...]


def roster(spec: Spec, ids: Iterable[str]) -> Roster:
    """`ids` are those of privacy units: of the persons or accounts, where these are."""
    options = spec.data
    has_columns = bool(options.target or options.features)
    ordered = _in_order(set(ids), in_table=has_columns and options.arrays is None)
    held = held_out_among(spec, ordered)
    return Roster(
        tuple(name for name in ordered if name not in held),
        tuple(name for name in ordered if name in held),
    )


def held_out_among(spec: Spec, ids: Iterable[str]) -> set[str]:
    """Each one's side is the same whoever else is there."""
    if not spec.data.holdout or spec.data.holdout_by != "clients":
        return set()
    names = np.fromiter(ids, object)
    return set(names[Holdout(spec.data.holdout, spec.setup_seed).units(names)])


def _in_order(ids: set[str], in_table: bool) -> list[str]:
    """As `Table.codes` and `Codes.of` sort them."""
    numbers = {name: int(name) for name in ids if re.fullmatch(r"[+-]?[0-9]{1,19}", name)}
    numbers = {name: number for name, number in numbers.items() if -(2**63) <= number < 2**63}
    if not in_table and any(name != str(numbers.get(name)) for name in ids):
        return sorted(ids)
    return sorted(ids, key=lambda n: (n not in numbers, numbers.get(n, 0), n.lower(), n))
