"""From a text file, a workbook, a frame or a folder of files to its columns."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hushfed.data.cells import (
    HEADER_SEARCH_LINES,
    MAX_STORED_TEXT,
    PART,
    SUMMARY,
    WIDE,
    Part,
    RawTable,
    check_width,
    exact_text,
    header_key,
    header_merit,
    is_textual,
    miscounted,
    require_header,
)
from hushfed.data.files import PARQUET, STATISTICAL, TEXT, WORKBOOKS, client_ids, files_in, name_of
from hushfed.errors import DataError, first_line
from hushfed.spec.extras import require_extra
from hushfed.spec.schema import Data

SEPARATORS = (",", "\t", ";", "|")
MAX_TEXT_BYTES = 2 * 1024**3
MAX_UNWRITTEN_CELLS = 10_000_000  # Of blank lines and short rows. Each costs as a filled one does.
SAMPLE_ROWS, LONG_TEXT = 1000, 256


def read_delimited(path: Path, wanted: set[str], options: Data) -> RawTable:
    charset, named = options.charset, options.columns
    check_size(path, [path])
    try:
        text = path.read_text(encoding=charset or "utf-8").removeprefix("\ufeff")
    except UnicodeError:
        raise DataError(
            f"{path} is not {charset or 'UTF-8'} text. Save it as CSV UTF-8, or name its "
            'character set with data.charset, such as "cp1252" or "utf-16".'
        ) from None
    except LookupError:
        raise DataError(f'data.charset = {charset!r} is unknown. Try "cp1252".') from None
    lines = text.split("\n", HEADER_SEARCH_LINES)
    del text
    if re.match(r"100\W+NEM1[23]\b", lines[0]):
        raise DataError(
            f"{path.name} has the NEM12 or NEM13 layout of Australian meter data, which hushfed "
            "does not read. Convert it to a table with a row for each reading."
        )
    if re.match(r'\s*(\[\s*)?\{\s*"', lines[0] + "".join(lines[1:3])[:200]):
        raise DataError(f"{path.name} is JSON, which hushfed does not read. Save it as CSV.")
    readings = list(_readings(lines[:HEADER_SEARCH_LINES]))
    end, separator, headers = max(readings, key=lambda found: header_merit(found[2], wanted))
    if named:
        separator = next((mark for _, mark, fields in readings if len(fields) == len(named)), "")
        if not separator:
            raise miscounted(path.name, named, len(headers))
        end, headers = 0, list(named)
    if not any(headers):
        raise DataError(f"{path} is empty. Give a table with a header and rows.")
    check_width(path.name, len(headers))
    # One spare column takes the empty field after a trailing separator.
    names = [str(i) for i in range(len(headers) + 1)]
    content = "\n".join([separator.join(names), *lines[end:]]).encode()
    del lines
    try:
        rows = pl.scan_csv(content, separator=separator, infer_schema=False).select(pl.len())
        if rows.collect().item() * len(headers) > len(content) + MAX_UNWRITTEN_CELLS:
            raise DataError(
                f"{path.name} has blank lines or short rows that lack over {MAX_UNWRITTEN_CELLS:,} "
                f"fields of its {len(headers):,} columns. Remove the lines, or the unused columns."
            )
        frame = pl.read_csv(content, separator=separator, infer_schema=False)
    except pl.exceptions.ComputeError:
        raise DataError(
            f"{path.name} is not one table: a row has more fields than the header, or its quotes "
            "do not come in pairs. Save it with one header, and a row of those fields a record."
        ) from None
    if (extra := (frame[names[-1]].str.strip_chars() != "").arg_true()).len():
        raise DataError(
            f"{path.name}: row {extra[0] + 1:,} has more fields than the header. "
            f"Put quotes around values that hold {separator!r}."
        )
    del content
    if len(headers) > WIDE:
        frame = frame.rechunk()  # Each later step costs as much as all columns have chunks.
    part = Part(path.name, may_group_with_points=separator == ";")
    return RawTable(path.name, tuple(headers), frame.drop(names[-1]).lazy(), (part,), by_hand=True)


def check_size(path: Path, files: Iterable[Path]) -> None:
    if sum(file.stat().st_size for file in files) > MAX_TEXT_BYTES:
        raise DataError(f"{path} is over the 2 GiB limit for text tables. Convert it to Parquet.")


def _readings(lines: Sequence[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Each line as a header under each separator, after the number of the line that follows it."""
    for number, line in enumerate(lines):
        for separator in [mark for mark in SEPARATORS if mark in line] or SEPARATORS[:1]:
            # A quoted name may run on into the next line, as a spreadsheet's wrapped cell does.
            rest = (f"{text}\n" for text in lines[number:])
            reader = csv.reader(rest, delimiter=separator, skipinitialspace=True)
            fields = next(reader)
            yield number + reader.line_num, separator, fields


def read_statistical(path: Path) -> RawTable:
    """A file of Stata, SPSS or SAS. A value that has a label is read as that label."""
    require_extra("stata", f"Reading {path.name}", "pyreadstat")
    import pyreadstat

    kind = {".zsav": "sav", ".xpt": "xport"}.get(suffix := path.suffix.lower(), suffix[1:])
    read = partial(getattr(pyreadstat, f"read_{kind}"), str(path), output_format="polars")
    try:
        rows = read(metadataonly=True)[1].number_rows or 0
        sample = RawTable.of(path.name, read(row_limit=SAMPLE_ROWS)[0].lazy())
        _check_texts(sample, None, "Remove the column.", rows)
        frame, about = read()
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError):
        raise DataError(
            f"{path} is not a {suffix} file that hushfed can read. Check that it is whole, or "
            "export it as CSV."
        ) from None
    for column, names in about.variable_value_labels.items():
        cells = pl.col(column)
        if frame[column].dtype.is_numeric():
            cells = cells.cast(pl.Float64)
            names = {
                float(value): name for value, name in names.items() if not isinstance(value, str)
            }
        plain = exact_text(cells) if frame[column].dtype.is_numeric() else cells
        named = cells.replace_strict(names, default=plain, return_dtype=pl.String)
        frame = frame.with_columns(named) if names else frame
    return RawTable.of(path.name, frame.lazy())


def _check_texts(table: RawTable, used: set[str] | None, fix: str, rows: int = 0) -> None:
    """A small file can repeat a long text in every row. The first rows stand for all."""
    lengths = [
        pl.col(slot).cast(pl.String).str.len_bytes().mean()
        for slot, dtype in table.frame.collect_schema().items()
        if is_textual(dtype) and (used is None or header_key(table.headers[int(slot)]) in used)
    ]
    for means in table.frame.head(SAMPLE_ROWS).select(lengths).collect():
        if (mean := means.item() or 0) > LONG_TEXT:
            rows = rows or table.frame.select(pl.len()).collect().item()
            if mean * rows > MAX_STORED_TEXT:
                raise DataError(
                    f"{table.name}: {table.headers[int(means.name)]!r} holds long texts, which "
                    f"unpack to more than the limit of 256 MiB. {fix}"
                )


FIX = "Give a polars or pandas data frame."


def read_frame(name: str, frame: Any) -> RawTable:
    try:
        if isinstance(frame, pl.LazyFrame):
            # Columns are read one by one, and a query may order its rows anew each time it runs.
            frame = frame.collect()
        elif hasattr(frame, "iloc") and hasattr(frame, "columns"):
            return _from_pandas(name, frame)
        return RawTable.of(name, pl.DataFrame(frame).lazy())
    except (TypeError, ValueError, ImportError, pl.exceptions.PolarsError) as error:
        raise DataError(f"{name} cannot be read ({first_line(error)}). {FIX}") from None


def _from_pandas(name: str, frame: Any) -> RawTable:
    """Column by column, since polars' own conversion needs pyarrow. A named index is a column."""
    levels = [level for level in frame.index.names if level not in (None, *frame.columns)]
    frame = frame.reset_index(levels) if levels else frame
    columns = [_series(str(i), frame.iloc[:, i]) for i in range(frame.shape[1])]
    headers = tuple(map(str, frame.columns))
    labelled = (h for h, dtype in zip(headers, frame.dtypes, strict=True) if dtype == "category")
    cells = pl.DataFrame(columns).lazy()
    return RawTable(name, headers, cells, (Part(name),), categorical=frozenset(labelled))


def _series(name: str, column: Any) -> pl.Series:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(name, column.to_numpy())
    cells = column.astype(object).where(column.notna(), None).tolist()
    if any(isinstance(cell, str) for cell in cells):
        cells = [None if cell is None else str(cell) for cell in cells]
    return pl.Series(name, cells, strict=False)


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
                _column(own[key], types[own[key]], by_hand) if key in own else pl.lit(ids[file])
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


def _column(slot: int, dtype: pl.DataType, as_text: bool) -> pl.Expr:
    cells = pl.col(str(slot))
    if not as_text:
        return cells
    return exact_text(cells.cast(pl.Float64)) if dtype.is_float() else cells.cast(pl.String)


def read_table(path: Path, options: Data) -> RawTable:
    features = None if options.wide else options.stated_features
    named = (*options.id_columns, *options.time_columns, options.target, *(features or ()))
    wanted = {
        header_key(name) for name in (options.time_columns if options.wide else named) if name
    }
    if not path.is_dir():
        return _read_file(path, wanted, options)
    files, notes = files_in(path)
    check_size(path, (file for file in files if file.suffix.lower() in TEXT))
    tables = {file: _read_file(file, wanted, options) for file in files}
    notes += (note for table in tables.values() for note in table.notes)
    return joined(path, tables, options.client, None if features is None else wanted, notes)


def _read_file(path: Path, wanted: set[str], options: Data) -> RawTable:
    table = _by_suffix(path, wanted, options)
    if table.by_hand and not options.columns:
        require_header(table)
    return _stacked(table, options) if options.wide else table


def _by_suffix(path: Path, wanted: set[str], options: Data) -> RawTable:
    suffix = path.suffix.lower()
    try:
        if suffix in TEXT:
            return read_delimited(path, wanted, options)
        if suffix in PARQUET:
            table = RawTable.of(path.name, pl.scan_parquet(path.absolute(), glob=False))
            used = None if options.stated_features is None else wanted
            _check_texts(table, used, "Remove it, or list the other columns in data.features.")
            return table
        if suffix in WORKBOOKS:
            from hushfed.data.workbook import read_workbook  # Other tables need no Excel reader.

            return read_workbook(path, wanted, options)
        if suffix in STATISTICAL:
            return read_statistical(path)
    except (OSError, csv.Error, pl.exceptions.PolarsError) as error:
        raise DataError(
            f"Cannot read {path} ({first_line(error)}). Check that it is a whole {suffix} file."
        ) from None
    if suffix in (".gz", ".zip", ".bz2", ".xz", ".zst", ".7z"):
        raise DataError(f"{path} is compressed. Unpack it, and give the table or folder in it.")
    raise DataError(f"Cannot read {path}: save it as .csv, .tsv, .xlsx, .parquet or .npz.")


def _stacked(table: RawTable, options: Data) -> RawTable:
    """From a column for each client to a row for each reading."""
    times = list(map(header_key, options.time_columns))
    slots, client, target = _slots(table, None), options.client, options.target
    if not (times and client and target and slots.keys() > set(times)):
        raise DataError(
            f"With data.wide, data.time must name a column of {table.name}, and data.client and "
            "data.target must each have a name. Set all three."
        )
    index = [str(slots.pop(key)) for key in times]
    ids = {str(slot): table.headers[slot].strip() for slot in slots.values()}
    # Such a column holds every client's readings, and would count as one more client's.
    if sums := [s for s in ids if options.totals != "keep" and re.search(SUMMARY, ids[s])]:
        names = ", ".join(repr(ids.pop(slot)) for slot in sums)
        fix = 'If it is a client, set data.totals = "keep".'
        note = f"{table.name}: left out {names} as a total. {fix}"
        table = replace(table, notes=(*table.notes, note))
    types = table.frame.collect_schema()
    as_text = not all(types[slot].is_numeric() for slot in ids)  # Under either decimal mark.
    alike = table.frame.with_columns(
        _column(int(slot), types[slot], as_text).alias(slot) for slot in ids
    )
    timed = (pl.col(slot).cast(pl.String).str.strip_chars() != "" for slot in index)
    rows = alike.filter(timed).collect().unpivot(list(ids), index=index)
    rows = rows.select(*index, pl.col("variable").replace_strict(ids), "value")
    rows.columns = list(map(str, range(rows.width)))
    return replace(table, headers=(*options.time_columns, client, target), frame=rows.lazy())
