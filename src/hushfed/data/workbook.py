"""From an Excel workbook to its one table, within limits that are checked before it is read."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import fastexcel
import numpy as np
import polars as pl

from hushfed.data.cells import (
    HEADER_SEARCH_LINES,
    MAX_STORED_TEXT,
    Part,
    RawTable,
    check_width,
    exact_text,
    header_key,
    header_merit,
    miscounted,
)
from hushfed.errors import DataError, first_line, suggestion
from hushfed.spec.schema import Data

MAX_UNPACKED_BYTES = 1024**3
MAX_CELLS = 50_000_000
CHUNK_BYTES = 1 << 22
SHORT_TEXT = 32  # With its tags. A cell's own markup is about as long.
SHARED_STRING = re.compile(rb"<(?:\w+:)?si\b[^>]*+(?:(?<=/)>|>.*?</(?:\w+:)?si>)", re.DOTALL)
SHARED_CELL = re.compile(rb"""t=["']s["'][^>]{0,99}>\s*<(?:\w+:)?v>(\d{1,9})<""")
CELL = re.compile(rb'c r="([A-Z]{1,3})(\d{1,9})"')
LAST_CELL = re.compile(rb'dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"')


def read_workbook(path: Path, wanted: set[str], options: Data) -> RawTable:
    try:
        _check_size(path)
        book = fastexcel.read_excel(path)
        name, row, text = _choose_sheet(path, book, wanted, options.sheet)
        # As text a number keeps nine decimals, and looks like text of the same digits.
        values, truths = (
            book.load_sheet(name, header_row=None, dtypes=kind).to_polars()
            for kind in ("float", "boolean")
        )
    except (fastexcel.FastExcelError, zipfile.BadZipFile) as error:
        raise DataError(
            f"Cannot read {path} ({first_line(error)}). Open it in a spreadsheet, and save it "
            "again as .xlsx without a password, or as CSV."
        ) from None
    check_width(path.name, text.width)
    headers = options.columns or tuple(header or "" for header in text.row(row))
    if len(headers) != text.width:
        raise miscounted(path.name, headers, text.width)
    row = -1 if options.columns else row
    time = header_key(options.time) if isinstance(options.time, str) else None
    columns = {
        str(i): _cells(words, numbers, flags, header_key(header) == time)
        for i, (header, words, numbers, flags) in enumerate(
            zip(headers, text[row + 1 :], values[row + 1 :], truths[row + 1 :], strict=True)
        )
    }
    label = path.name if len(book.sheet_names) == 1 else f"{path.name} ({name})"
    parts = (Part(label, may_group_with_points=True),)
    return RawTable(label, headers, pl.LazyFrame(columns), parts, by_hand=True)


def _choose_sheet(
    path: Path, book: fastexcel.ExcelReader, wanted: set[str], stated: str | None
) -> tuple[str, int, pl.DataFrame]:
    """The one sheet with the most wanted names, its header's row, and its cells."""
    names = [n for n in book.sheet_names if stated is None or header_key(n) == header_key(stated)]
    if stated is not None and not names:
        hint = suggestion(stated, book.sheet_names, "sheets")
        raise DataError(f"{path.name} has no sheet {stated!r}, which data.sheet names. {hint}")
    found = []
    for name in names:
        sheet = book.load_sheet(name, header_row=None, dtypes="string")
        if sheet.height > 1 and (stated or sheet.visible == "visible"):
            text = sheet.to_polars()
            top = text.head(HEADER_SEARCH_LINES).fill_null("").rows()
            merits = [header_merit(fields, wanted) for fields in top]
            found.append((max(merits)[0], name, merits.index(max(merits)), text))
    if not found:
        raise DataError(f"{path} has no rows. Give a table with a header and rows.")
    most = max(merit for merit, *_ in found)
    best = [choice[1:] for choice in found if choice[0] == most]
    if len(best) > 1:
        raise DataError(
            f"{path.name}: the sheets {best[0][0]!r} and {best[1][0]!r} "
            f"{'both have' if most else 'both lack'} the columns that are asked for. Name one with "
            "data.sheet; if each is a client, save each as a file, and give their folder."
        )
    return best[0]


def _cells(text: pl.Series, values: pl.Series, truths: pl.Series, is_time: bool) -> pl.Series:
    """Only a cell that holds a number has a truth value."""
    fraction = pl.lit(truths.is_not_null() & (values != values.round()))
    cells = pl.when(fraction).then(exact_text(pl.lit(values))).otherwise(pl.lit(text))
    # A time of day comes on Excel's day zero, and a date at midnight. Times keep one spelling.
    cells = cells.str.strip_prefix("1899-12-31 ")
    return pl.select(cells if is_time else cells.str.strip_suffix(" 00:00:00")).to_series()


def _check_size(path: Path) -> None:
    """The reader keeps every cell up to the last, so a small file can need much memory."""
    size, cells, text = path.stat().st_size, 0, 0
    if path.suffix.lower() != ".xls" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if size <= MAX_UNPACKED_BYTES:
                cells, text = sum(map(_extent, _sheets(archive))), _shared_text(archive)
    if size > MAX_UNPACKED_BYTES or cells > MAX_CELLS or text > MAX_STORED_TEXT:
        raise DataError(
            f"{path} is over the limit for workbooks: 1 GiB unpacked, 256 MiB of text, and "
            f"{MAX_CELLS:,} cells, empty ones included. Save its table as CSV."
        )


def _sheets(archive: zipfile.ZipFile) -> Iterator[IO[bytes]]:
    for name in (n for n in archive.namelist() if n.startswith("xl/worksheets/")):
        with archive.open(name) as content:
            yield content


def _extent(sheet: IO[bytes]) -> int:
    """The cells up to the last. A sheet that was written as a stream does not state which it is."""
    chunk, width, height = sheet.read(CHUNK_BYTES), 0, 0
    stated = LAST_CELL.findall(chunk[:4096])
    while chunk:
        if places := stated or CELL.findall(chunk):
            height = max(height, int(places[-1][1]))
            for letters in {letters for letters, _ in places}:
                width = max(width, sum((c - 64) * 26**i for i, c in enumerate(letters[::-1])))
        chunk = b"" if stated else sheet.read(CHUNK_BYTES)
    return width * height


def _shared_text(archive: zipfile.ZipFile) -> int:
    """A workbook stores each text once, and the reader copies it into every cell that has it."""
    names = archive.namelist()
    stored = b"".join(archive.read(name) for name in names if "sharedstrings" in name.lower())
    lengths = np.array([0, *map(len, SHARED_STRING.findall(stored))])
    if lengths.max() <= SHORT_TEXT:
        return 0
    total = 0
    for sheet in _sheets(archive):
        while total <= MAX_STORED_TEXT and (chunk := sheet.read(CHUNK_BYTES)):
            places = np.array(SHARED_CELL.findall(chunk), dtype="S9").astype(np.int64)
            total += int(lengths.take(places + 1, mode="clip").sum())
    return total
