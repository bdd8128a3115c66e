"""Joins a folder's tables by their column names. A file with no client column is one client."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import polars as pl

from hushfed.data.files import client_ids, name_of
from hushfed.data.raw import PART, RawTable, header_key
from hushfed.data.spelling import exact_text
from hushfed.errors import DataError, first_line

FILE_COLUMN = "(file)"  # Stands in for a client column that the spec does not name.


def joined(
    folder: Path,
    tables: dict[Path, RawTable],
    client: str | None,
    used: set[str] | None,
    notes: list[str],
) -> RawTable:
    """`used` has the keys of the columns that matter. Without it all do."""
    slots = {file: _slots(table, used) for file, table in tables.items()}
    client_key = header_key(client) if client else None
    unnamed = [file for file in tables if client and client_key not in slots[file]]
    ids = dict(zip(unnamed, client_ids(unnamed), strict=True))
    if ids and client != FILE_COLUMN:
        notes.append(
            f"{name_of(folder)}: {len(ids):,} files have no column {client!r}, so each is one "
            f"client, such as {unnamed[0].stem!r}."
        )
    headers: dict[str, str] = {}
    for file, table in tables.items():
        for key, slot in slots[file].items():
            if key not in headers:
                headers[key] = table.headers[slot]
                lacking = (other for other in tables if key not in slots[other])
                if key != client_key and (other := next(lacking, None)):
                    raise DataError(
                        f"{other} has no column {headers[key]!r}, and {file.name} has. Give all "
                        "files the same columns, or list those that they share in data.features."
                    )
    if client and client_key:
        headers.setdefault(client_key, client)
    by_hand = any(table.by_hand for table in tables.values())
    frames, parts, first = [], [], pl.coalesce(pl.all().str.strip_chars().replace("", None))
    try:
        for number, (file, table) in enumerate(tables.items()):
            types, own = table.frame.collect_schema().dtypes(), slots[file]
            cells = [
                _cells(own[key], types[own[key]], by_hand) if key in own else pl.lit(ids[file])
                for key in headers
            ]
            # A total is known by a row's first cell, whichever column that is in.
            cells = (
                [first if table.by_hand else pl.lit(None, pl.String), *cells] if by_hand else cells
            )
            named = {str(i): column for i, column in enumerate(cells)} | {PART: pl.lit(number)}
            frame = table.frame.with_columns(**named).select(*named)
            frames.append(frame.collect().lazy() if by_hand else frame)
            parts.append(replace(table.parts[0], rows=frames[-1].select(pl.len()).collect().item()))
        whole = pl.concat(frames, how="vertical_relaxed")
        whole = whole.collect().rechunk().lazy() if by_hand else whole
        whole.collect_schema()
    except pl.exceptions.PolarsError as error:
        raise DataError(
            f"Cannot join the files in {folder} ({first_line(error)}). "
            "Check that each is whole, and that a column has one type in all."
        ) from None
    return RawTable(
        name_of(folder),
        ("",) * by_hand + tuple(headers.values()),
        whole,
        tuple(parts),
        by_hand=by_hand,
        by_file=True,
        notes=tuple(notes),
        categorical=frozenset().union(*(table.categorical for table in tables.values())),
    )


def _slots(table: RawTable, used: set[str] | None) -> dict[str, int]:
    keys = [header_key(header) for header in table.headers]
    slots = {key: i for i, key in enumerate(keys) if key and (used is None or key in used)}
    for key, count in Counter(keys).items():
        if count > 1 and key in slots:
            name = table.headers[slots[key]]
            raise DataError(f"{table.name} has {count} columns named {name!r}. Rename one.")
    return slots


def _cells(slot: int, dtype: pl.DataType, as_text: bool) -> pl.Expr:
    cells = pl.col(str(slot))
    if not as_text:
        return cells
    return exact_text(cells.cast(pl.Float64)) if dtype.is_float() else cells.cast(pl.String)
