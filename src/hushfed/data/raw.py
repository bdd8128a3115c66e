"""A table as its file has it: headers, and columns that nothing has interpreted yet."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from hushfed.data.labels import folded
from hushfed.errors import DataError

HEADER_SEARCH_LINES = 50
MAX_COLUMNS = 10_000
PART = "part"  # Where there are several files, the column that has each row's place in `parts`.


@dataclass(frozen=True)
class Part:
    """One file's share of a table."""

    name: str
    rows: int = 0
    may_group_with_points: bool = False  # Whether 1.234 could well be over a thousand.


@dataclass(frozen=True)
class RawTable:
    """The frame's columns are named by position, since headers may repeat or be empty."""

    name: str
    headers: tuple[str, ...]
    frame: pl.LazyFrame
    parts: tuple[Part, ...]
    by_hand: bool = False  # All text, as a person or a spreadsheet may have laid it out.
    by_file: bool = False  # From a folder.
    notes: tuple[str, ...] = ()
    categorical: frozenset[str] = frozenset()  # Headers whose type says that they hold labels.

    @staticmethod
    def of(name: str, frame: pl.LazyFrame) -> "RawTable":
        types = frame.collect_schema()
        headers = types.names()
        check_width(name, len(headers))
        numbered = frame.select(pl.nth(i).alias(str(i)) for i in range(len(headers)))
        labelled = frozenset(h for h in headers if types[h] in (pl.Categorical, pl.Enum))
        return RawTable(name, tuple(headers), numbered, (Part(name),), categorical=labelled)


def header_key(header: str) -> str:
    return folded(header)


def header_merit(fields: Sequence[str], wanted: set[str]) -> tuple[int, int]:
    """The header is the row with the most wanted keys, then with the most fields.

    Once a row names several columns and lacks none, no row of data below it can outrank it.
    """
    found = len(wanted.intersection(map(header_key, fields)))
    return found, MAX_COLUMNS if found == len(wanted) > 2 else sum(map(bool, fields))


def check_width(name: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise DataError(
            f"{name} has {columns:,} columns, over the limit of {MAX_COLUMNS:,}. "
            "Save wide data as an .npz."
        )
