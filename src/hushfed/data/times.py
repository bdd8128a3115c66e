"""Dates and times as people write them."""

import numpy as np
import polars as pl

from hushfed.data.clients import Array
from hushfed.data.table import Table
from hushfed.errors import DataError

_DAYS = (
    *(f"%Y{mark}%m{mark}%d" for mark in "-/."),
    *(f"%d{mark}%m{mark}%{year}" for mark in "-/." for year in "yY"),
    *(f"%m{mark}%d{mark}%{year}" for mark in "-/" for year in "yY"),
    *("%d-%b-%y", "%d-%b-%Y", "%d %B %Y", "%d %b %y", "%B %d, %Y", "%B %d %Y", "%Y%m%d"),
)
_CLOCKS = (
    *(f"{gap}%H:%M{rest}" for gap in " T" for rest in ("", ":%S%.f", ":%S%.f%#z", "%#z")),
    *(" %H:%M:%S%.f UTC", ", %H:%M", ", %H:%M:%S", " %H.%M.%S", "T%H%M%S"),
    *(f"{gap}%I:%M{seconds} %p" for gap in (" ", ", ") for seconds in ("", ":%S")),
    "",
)
_SPELLINGS = {day: [day + clock for clock in _CLOCKS] for day in _DAYS} | {"%Y-%m": ["%Y-%m"]}


def row_times(table: Table, spaced: bool = False) -> Array:
    """Numbers in the rows' time order. If `spaced`, as far apart too: dates in seconds."""
    columns, stated = table.options.time_columns or ("time",), table.options.time_format
    for column in columns:
        if table.series((empty := table.label(column).is_null()).any()).item():
            row, _ = table.first(empty, empty)
            raise DataError(
                f"{table.where(column, row)} has no time. Fill it in, or remove the row."
            )
    first = columns[0]
    if len(columns) > 1 or (table.is_text(first) and (stated or table.kind(first) != "number")):
        text = pl.concat_str([table.label(c).cast(pl.String) for c in columns], separator=" ")
        where = f"{table.name}'s column {' and '.join(map(repr, columns))}"
        values = _read(where, table.series(text), stated, spaced)
    else:
        values = table.series(table.category(first))
    if not spaced:
        return values.to_physical().to_numpy()
    if values.dtype.is_temporal():
        values = values.cast(pl.Duration("us")) if values.dtype == pl.Time else values
        return np.asarray((values - values[0]).dt.total_microseconds() / 1e6)
    table.require_numbers(first, "Give dates or numbers as data.time.")
    return values.cast(pl.Int64 if values.dtype.is_integer() else pl.Float64).to_numpy()


def _read(where: str, text: pl.Series, stated: str | None, spaced: bool) -> pl.Series:
    """Several spellings may fit, if they agree on the order, or when `spaced` on the distances."""
    times = text.unique().sort()
    spellings = {stated: [stated]} if stated else _SPELLINGS
    tried = {
        day: parsed
        for day, formats in spellings.items()
        if (parsed := _parsed(times, formats)) is not None
    }
    readings = {day: parsed for day, parsed in tried.items() if not parsed.has_nulls()}
    if not readings:
        nearest = min(tried.values(), key=pl.Series.null_count, default=None)
        odd = times[0] if nearest is None else times.filter(nearest.is_null())[0]
        like = f", and another {times[0]!r}" if odd != times[0] else ""
        raise DataError(
            f"Cannot read all of {where} as times in one spelling (one is {odd!r}{like}). "
            'Mend them, or set data.time_format, such as "%d/%m/%Y %H:%M".'
        )
    (day, first), *others = readings.items()
    for other_day, other in others:
        ours, theirs = (t - t.min() if spaced else t.rank() for t in (first, other))
        if not ours.equals(theirs):
            raise DataError(
                f"{where}: {times.filter(ours != theirs)[0]!r} could be {day} or {other_day}, "
                f"and the {'gaps between' if spaced else 'order of'} the rows would differ. "
                "Set data.time_format."
            )
    return text.replace_strict(times, first).cast(pl.Datetime("us"))


def _parsed(times: pl.Series, formats: list[str]) -> pl.Series | None:
    """Null where no format fits; None if none fits the first.

    Spreadsheets leave the clock out at midnight, so each value takes the format that fits it.
    """

    def attempt(text: pl.Expr, spelling: str) -> pl.Expr:
        time = text.str.to_datetime(spelling, time_unit="us", strict=False).dt.epoch()
        # %Y also takes "24", and would read 01/02/24 as a day in the year 1.
        return pl.when(time > pl.datetime(1000, 1, 1).dt.epoch()).then(time)

    text, frame = pl.col("text"), times.to_frame("text").with_columns(time=pl.lit(None, pl.Int64))
    try:
        fits = frame.head(1).select(attempt(text, f).is_not_null().alias(f"_{f}") for f in formats)
        if not any(fits.row(0)):
            return None
        for spelling in sorted(formats, key=lambda f: not fits[f"_{f}"].item()):
            if frame["time"].has_nulls():
                left = pl.when(pl.col("time").is_null()).then(text)
                frame = frame.with_columns(pl.coalesce("time", attempt(left, spelling)))
    except pl.exceptions.PolarsError:
        return None
    return frame["time"]
