"""Values that are taken as written, and may have been meant otherwise."""

from collections.abc import Callable, Iterator, Sequence

import polars as pl

from hushfed.data.table import Table
from hushfed.errors import DataError

SUMMARY_ROWS = ("total", "totals", "grand total", "subtotal", "sum", "average")
WITH_UNIT = r"^[+\-−]?[\d.,]*\d\s*([^\d\s+\-][^\d]{0,11}\d?)$"
SAMPLE_ROWS = 2000
HIGH_MARKS = (999, 9999, 99999, 999999)


def refuse_twin_ids(name: str, column: str, ids: pl.Series) -> None:
    """Ids stay as written, since they decide holdouts and rosters. So a slip makes another unit."""
    plain = _overlooked(ids).str.replace(r"^([\d, ]+)\.0+$", "$1")
    grouped = plain.str.contains(r"^\d{1,3}([, ]\d{3})+$")
    if twins := _twins(ids, plain.str.replace_all("[, ]", "").zip_with(grouped, plain), ascii):
        raise DataError(
            f"{name}: {twins} in {column!r} look like one id. As two, they would count twice "
            "against a guarantee that covers one id. Spell them alike, or clearly apart."
        )


def doubtful_ids(name: str, ids: pl.Series) -> Iterator[str]:
    plain = _overlooked(ids).str.to_lowercase().str.replace(r"^0*(\d+)(\.0+)?$", "$1")
    for total in ids.filter(plain.is_in(SUMMARY_ROWS)):
        yield f"{name}: {total!r} counts as a client. If its row sums up others, remove it."
    if twins := _twins(ids, plain):
        yield (
            f"{name}: {twins} count as two clients. If they are one, "
            "spell them alike: a guarantee covers one id at a time."
        )
    elif ids.str.contains(r"^\d+\.0+$").all():
        yield f"{name}: ids such as {ids[0]!r} are taken as text, and not as whole numbers."


def doubtful_labels(name: str, column: str, found: Sequence[object]) -> Iterator[str]:
    """`found` is a column's categories or classes."""
    text = pl.Series([label for label in found if isinstance(label, str)], dtype=pl.String)
    units = text.str.extract(WITH_UNIT).drop_nulls()
    if len(units) > max(2, len(found) / 2) and units.n_unique() == 1:
        yield (
            f"{name}: {column!r} has labels such as {text[0]!r}, which are not read as numbers. "
            f"If they are amounts, remove the {units[0]!r}."
        )


def doubtful_marks(table: Table, columns: Sequence[str]) -> Iterator[str]:
    """A column of 950 and 1,360 alone has thousands, whatever the decimal mark is elsewhere."""
    if table.options.decimal or not (columns := [c for c in columns if table.is_text(c)]):
        return
    text = pl.all()
    grouped, hundreds = map(text.str.contains, (r"^-?[1-9]\d{0,2}[.,]\d{3}$", r"^-?\d{3}$"))
    decimals = text.str.contains(r"\d[.,]") & ~grouped
    example = text.filter(grouped & hundreds.any() & ~decimals.any()).first()
    rows = table.select(**{str(i): table.raw(name) for i, name in enumerate(columns)})
    sample = table.collect(rows.head(SAMPLE_ROWS))
    has_any = sample.select(grouped.any()).row(0)
    for column, cells, some in zip(columns, sample, has_any, strict=True):
        cell = some and cells.to_frame().select(example).item()
        read = cell and table.first(table.raw(column) == cell, table.number(column))[1]
        if read and abs(read) < 1e3:
            yield (
                f"{table.name}: {cell!r} in {column!r} counts as {read:g}, beside whole hundreds. "
                "If its mark is for thousands, remove it, or set data.decimal."
            )


def doubtful_numbers(table: Table, columns: Sequence[str]) -> Iterator[str]:
    """A whole number such as -200 or 9999 that recurs, far from all others, stands for a gap."""
    marks: dict[int, list[str]] = {}
    for column in (name for name in columns if table.kind(name) == "number"):
        cells = table.number(column)
        counts = table.collect(
            table.select(value=cells).group_by("value").len().drop_nulls().sort("value")
        )
        if len(counts) < 3:
            continue
        (low, lows), (above, _), (below, _), (high, highs) = counts[[0, 1, -2, -1]].rows()
        if low <= -9 and low % 1 == 0 and lows > 1 and above > low / 2:
            marks.setdefault(int(low), []).append(column)
        if high in HIGH_MARKS and highs > 1 and below < high / 2:
            marks.setdefault(int(high), []).append(column)
    for mark, (column, *others) in marks.items():
        more = f" and {len(others):,} more columns" if others else ""
        yield (
            f"{mark} recurs in {column!r}{more}, far from the other values, and counts as a "
            f"number. If it means missing, run init again with --set 'data.missing=[{mark}]'."
        )


def _overlooked(text: pl.Series) -> pl.Series:
    """Without what slips in unseen: full-width signs, a full stop, curly quotes, controls."""
    plain = text.str.normalize("NFKC").str.replace_all(r"\p{C}|\.$", "")
    return plain.str.replace_all("[\u2018\u2019]", "'").str.replace_all("[–—]", "-")


def _twins(text: pl.Series, plain: pl.Series, show: Callable[[str], str] = repr) -> str | None:
    if not len(twins := plain.filter(plain.is_duplicated())):
        return None
    first, second = text.filter(plain == twins[0]).head(2)
    return f"{show(first)} and {show(second)}"
