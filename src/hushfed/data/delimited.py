"""From a CSV or TSV file to its columns of text."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import polars as pl

from hushfed.data.raw import HEADER_SEARCH_LINES, Part, RawTable, check_width, header_merit
from hushfed.errors import DataError

SEPARATORS = (",", "\t", ";", "|")
MAX_TEXT_BYTES = 2 * 1024**3


def read_delimited(path: Path, wanted: set[str], charset: str | None) -> RawTable:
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
    end, separator, headers = max(
        _readings(lines[:HEADER_SEARCH_LINES]), key=lambda found: header_merit(found[2], wanted)
    )
    if not any(headers):
        raise DataError(f"{path} is empty. Give a table with a header and rows.")
    check_width(path.name, len(headers))
    # One spare column takes the empty field after a trailing separator.
    names = [str(i) for i in range(len(headers) + 1)]
    content = "\n".join([separator.join(names), *lines[end:]]).encode()
    del lines
    frame = pl.read_csv(content, separator=separator, infer_schema=False)
    if (extra := (frame[names[-1]].str.strip_chars() != "").arg_true()).len():
        raise DataError(
            f"{path.name}: row {extra[0] + 1:,} has more fields than the header. "
            f"Put quotes around values that hold {separator!r}."
        )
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
