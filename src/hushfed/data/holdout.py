"""Chooses the clients, or each client's rows, that are set aside for testing."""

import numpy as np

from hushfed.data.clients import Array, Groups, Indices
from hushfed.data.windows import Windows
from hushfed.errors import DataError
from hushfed.randomness import Randomness

MAX_TEST_ROWS = 1_000_000
MAX_TEST_VALUES = 1 << 26  # Of windows, which are copied to be tested on.
RANKING_CLIENTS = 1 << 15


def held_clients(clients: int, share: float, seed: int) -> Indices:
    held = int(share * clients + 0.5)
    if not 0 < held < clients:
        raise DataError(
            f"data.holdout = {share} of {clients:,} clients leaves none to "
            f'{"train" if held else "test"} on. Change it, or set data.holdout_by = "rows".'
        )
    return np.sort(Randomness(seed).generator("holdout").permutation(clients)[:held])


def own_ranks(groups: Groups, names: Array, seed: int) -> Array:
    """A random number for each row, which its client can draw without knowing of the others."""
    rank = np.empty(groups.sizes.sum())
    rank[groups.rows()] = np.concatenate(
        [
            Randomness(seed).generator(f"holdout/{name}").random(size)
            for name, size in zip(names.astype(str), groups.sizes, strict=True)
        ]
    )
    return rank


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
