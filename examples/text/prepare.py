"""Turns a table of roles and speeches into rows of tokens, with each role as a client."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

PADDING = -100
LENGTH = 32  # Tokens in a row.
TRAINING_ROWS = 1  # At most, for each role.
TEST_ROWS = 4
HELD_OUT = 0.2  # Of the roles.

Encode = Callable[[str], list[int]]


def write_rows(speeches: Path, out: Path, encode: Encode, start: int) -> None:
    """`start` is the token that comes before a role's first word."""
    table = pl.read_parquet(speeches, columns=["role", "text"])
    roles = table.group_by("role").agg(pl.col("text").str.join("\n")).sort("role").rows()
    held = np.random.default_rng(0).permutation(len(roles)) < HELD_OUT * len(roles)
    parts: dict[str, list[np.ndarray]] = {}
    for (role, text), is_held in zip(roles, held, strict=True):
        part, most = ("test", TEST_ROWS) if is_held else ("train", TRAINING_ROWS)
        x, y = rows_of([start, *encode(text)[: most * LENGTH]])
        for name, array in (("x", x), ("y", y), ("client", np.full(len(x), role))):
            parts.setdefault(f"{name}_{part}", []).append(array)
    np.savez(out, **{name: np.concatenate(arrays) for name, arrays in parts.items()})


def rows_of(tokens: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The target at each position is the next token."""
    short = (0, -(len(tokens) - 1) % LENGTH)
    x, y = np.pad(tokens[:-1], short), np.pad(tokens[1:], short, constant_values=PADDING)
    return x.reshape(-1, LENGTH), y.reshape(-1, LENGTH)
