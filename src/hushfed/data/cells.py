"""A table as its file has it, and numbers and missing values as people write them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl

from hushfed.data.labels import folded
from hushfed.errors import DataError

HEADER_SEARCH_LINES = 50
WIDE, MAX_COLUMNS = 100, 10_000
MAX_STORED_TEXT = 256 * 1024**2  # Where a file stores a text once, and its reader copies it.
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


def is_textual(dtype: pl.DataType) -> bool:
    return dtype in (pl.String, pl.Categorical, pl.Enum)


@lru_cache(4 * MAX_COLUMNS)
def header_key(header: str) -> str:
    return folded(header)


def header_merit(fields: Sequence[str], wanted: set[str]) -> tuple[int, int]:
    """The header is the row with the most wanted keys, then with the most fields.

    Once a row names several columns and lacks none, no row of data below it can outrank it.
    """
    found = len(wanted.intersection(map(folded, set(fields))))
    return found, MAX_COLUMNS if found == len(wanted) > 2 else sum(map(bool, fields))


def require_header(table: RawTable) -> None:
    """A row of data that is taken for the header would put one person's values into the spec."""
    fields = pl.Series([header.strip() for header in table.headers], dtype=pl.String)
    numbers = fields.str.replace(",", ".").cast(pl.Float64, strict=False).fill_nan(None)
    if not numbers.count():
        return
    rows = table.frame.head(HEADER_SEARCH_LINES).collect().fill_null("").rows()
    names = fields.to_list()
    alike = [[cell.strip() == name for cell, name in zip(row, names, strict=True)] for row in rows]
    same = np.array(alike, bool).reshape(-1, len(names))
    words = (numbers.is_null() & (fields != "")).to_numpy()
    recurs = same[~same.all(axis=1)][:, words].any()
    numbered = (numbers.drop_nulls().diff().drop_nulls() > 0).all() and (numbers % 1 == 0).all()
    if recurs or not (words.any() or numbered):
        raise DataError(
            f"{table.name} seems to have no header: its first row looks like the others. Add one, "
            'or name the columns in order, as in --set \'data.columns=["id", "age", "died"]\'.'
        )


def miscounted(name: str, named: Sequence[str], found: int) -> DataError:
    return DataError(
        f"data.columns has {len(named):,} names, and {name} has {found:,} columns. Name each."
    )


def check_width(name: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise DataError(
            f"{name} has {columns:,} columns, over the limit of {MAX_COLUMNS:,}. "
            "Save wide data as an .npz."
        )


MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?")
ERROR_CELLS = ("#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!")
# Among numbers these mean missing too; among labels they can be real.
MISSING_NUMBER = ("none", "-", "--", "–", "—", ".", *ERROR_CELLS)
BOUND, CURRENCY = r"^(?:[<>]=?|[≤≥])\s*", r"\s*([$€£¥₹])\s*"
CODE_LIKE = r"^[A-Za-z]{1,3}-?\d[\w.]*$"  # As V57 or E11.9.

# What a row or a column that sums up others is called.
TOTAL = "(grand |sub-?)?totals?|sum|average|mean|gesamt(ergebnis|summe)?|summe|ergebnis|mittelwert"
SUMMARY = rf"(?i)^({TOTAL})\b|\b({TOTAL}):?$"
ONE_WORD = rf"(?i)^({TOTAL}):?$"

# The minus sign, and the full-width forms that an East Asian keyboard types.
PLAIN_SIGNS = {"\u2212": "-"} | {chr(ord(sign) + 0xFEE0): sign for sign in "0123456789.+-"}
NEGATIVE = r"^(?:\((\d[\d.,'\s]*)\)|(\d[\d.,'\s]*)-)$"  # As in accounts: (0.3) or 0.3-.
NUMBER_LIKE = r"^[(+\-−]?\s*[$€£]?\s*[+\-−]?[\d.,]*\d[\d.,]*\s*[%$€£)]?$"
DATE_LIKE = (
    r"^(\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/. ](\d{1,2}|[A-Za-z]{3,9})[-/. ]\d{2,4}"
    r"|[A-Za-z]{3,9} \d{1,2},? \d{4})([T ,].*)?$"
)


def as_number(text: pl.Expr, decimal: str) -> pl.Expr:
    """Null where the text is no number under this decimal mark."""
    grouping = "[" + ("," if decimal == "." else ".") + "'\u2019\\s]"
    grouped = rf"^[+-]?[1-9]\d{{0,2}}({grouping}\d{{3}})+([{decimal}]\d*)?$"
    text = text.str.replace_many(PLAIN_SIGNS).str.replace(NEGATIVE, "-${1}${2}")
    bare = pl.when(text.str.contains(grouped)).then(text.str.replace_all(grouping, ""))
    text = bare.otherwise(text)
    if decimal == ",":
        fits = ~text.str.contains(".", literal=True) | text.str.contains("[eE]")
        text = pl.when(fits).then(text.str.replace(",", "."))
    return text.cast(pl.Float64, strict=False)


def unmarked(text: pl.Expr) -> pl.Expr:
    """A bound such as > 89 counts as its value, and an amount loses its currency sign."""
    return text.str.replace(BOUND, "").str.replace(CURRENCY, "")


def as_plain_number(text: pl.Expr, decimal: str) -> pl.Expr:
    """As `as_number` and far faster, but null also for grouped digits and unusual signs."""
    if decimal == ",":
        pointless = ~text.str.contains(".", literal=True)
        text = pl.when(pointless).then(text.str.replace(",", ".", literal=True))
    return text.cast(pl.Float64, strict=False)


def exact_text(numbers: pl.Expr) -> pl.Expr:
    """Stored numbers as text that means the same under either mark: 1.234e0 is no thousand."""
    text = numbers.cast(pl.String).str.strip_suffix(".0")
    return text.str.replace(r"^(-?\d+\.\d+)$", "${1}e0")


def decimal_commas(cells: pl.DataFrame, parts: Sequence[Part], by_unit: bool) -> pl.Series:
    """The groups of rows whose decimal mark is a comma.

    `cells` has a `text`, the number of its part, and its `group`: a file, or a unit within one.
    """
    text = pl.col("text")
    point, comma = pl.col("point"), pl.col("comma")
    wary = pl.col(PART).is_in([i for i, part in enumerate(parts) if part.may_group_with_points])
    if by_unit:
        cells = cells.filter((text.str.contains(r"\d,") | wary).any().over("group"))
    signs = (
        point.is_not_null() & comma.is_null(),
        comma.is_not_null() & point.is_null(),
        (point != comma) & (text.str.contains(",") | wary),
    )
    found = (
        cells.with_columns(point=as_number(text, "."), comma=as_number(text, ","))
        .group_by("group", PART)
        .agg(text.filter(sign).min().alias(str(i)) for i, sign in enumerate(signs))
        .sort("group")
    )
    point_seen, comma_seen, either_seen = (pl.col(str(i)).is_not_null() for i in range(3))
    unsettled = found.filter((point_seen == comma_seen) & (point_seen | either_seen))
    for _, part, only_point, only_comma, either in unsettled.head(1).rows():
        if only_point and only_comma:
            raise DataError(
                f"{parts[part].name} has both {only_point!r} and {only_comma!r}. Write its numbers "
                'with one decimal mark, and name it with data.decimal = "." or ",".'
            )
        why = ", and under [privacy] no other unit's rows may settle that" if by_unit else ""
        raise DataError(
            f"{parts[part].name}: {either!r} could have a decimal mark or a thousands mark{why}. "
            'Set data.decimal = "." or ",".'
        )
    return found.filter(comma_seen)["group"]
