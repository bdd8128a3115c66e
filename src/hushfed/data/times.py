"""Dates and times as people write them."""

import re
from contextlib import suppress

import numpy as np
import polars as pl

from hushfed.data.clients import Array
from hushfed.data.table import Table
from hushfed.errors import DataError
from hushfed.spec.sections.data import DAY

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
ZONED = r":\d\d(\.\d+)? ?(Z|UTC|[+-]\d\d(:?\d\d)?)$"
SERIAL = "spreadsheet"  # As data.time_format: days since 30 December 1899, with a fraction.
SERIAL_OF_1970, SERIALS_FROM_1990_TO_2050 = 25_569, (32_874, 54_789)
_SPELLINGS = {day: [day + clock for clock in _CLOCKS] for day in _DAYS} | {"%Y-%m": ["%Y-%m"]}


def row_times(table: Table, spaced: bool = False) -> Array:
    """Numbers in the rows' time order. If `spaced`, as far apart too: dates in seconds."""
    columns = table.options.time_columns or ("time",)
    for column in columns:
        if table.series((empty := table.label(column).is_null()).any()).item():
            row, _ = table.first(empty, empty)
            raise DataError(
                f"{table.where(column, row)} has no time. Fill it in, or remove the row."
            )
    first = columns[0]
    if not len(table):
        return np.empty(0)
    if _is_serial(table):
        table.require_numbers(first, "Mend it, or remove data.time_format.")
        days = table.array(table.number(first), np.float64) - SERIAL_OF_1970
        return _seconds(table, (days * DAY).round() * 1e6)
    if _is_spelled(table):
        return _spelled_times(table, spaced)
    values = table.series(table.category(first))
    if not spaced:
        return values.to_physical().to_numpy()
    if values.dtype.is_temporal():
        values = values.cast(
            pl.Duration("us") if values.dtype in (pl.Time, pl.Duration) else pl.Datetime("us")
        )
        return _seconds(table, values.to_physical().to_numpy())
    table.require_numbers(first, "Give dates or numbers as data.time.")
    return values.cast(pl.Int64 if values.dtype.is_integer() else pl.Float64).to_numpy()


def holds_dates(table: Table) -> bool:
    """Or else the times are plain numbers."""
    first = table.options.time_columns[0]
    return _is_serial(table) or _is_spelled(table) or table.kind(first) == "date"


def times_like(table: Table, seconds: Array) -> pl.Series:
    """New times, of the type and under the name of the table's own. A zoned one is in UTC."""
    first, *more = table.options.time_columns
    if not holds_dates(table):
        whole = (seconds == seconds.round()).all()
        return pl.Series(first, seconds.astype(np.int64) if whole else seconds)
    microseconds = (seconds * 1e6).round().astype(np.int64)
    times = pl.Series("time" if more else first, microseconds).cast(pl.Datetime("us"))
    own = table.series(_text(table) if _is_spelled(table) else table.raw(first))
    if own.dtype != pl.String:
        return times.cast(own.dtype) if own.dtype in (pl.Date, pl.Datetime) else times
    return times.dt.replace_time_zone("UTC") if own.str.contains(ZONED).any() else times


def months_after(seconds: Array, months: Array) -> Array:
    """A row for each of `seconds`, with the same day of so many months later."""
    times = pl.Series((seconds * 1e6).round().astype(np.int64)).cast(pl.Datetime("us"))
    return np.stack([times.dt.offset_by(f"{m}mo").dt.epoch().to_numpy() / 1e6 for m in months], 1)


def day_format(table: Table) -> str | None:
    """The order of day and month, where the table has one that a part of it might not show."""
    if not table.options.time_columns or not _is_spelled(table):
        return None
    readings = _readings(table.series(_text(table)).drop_nulls().unique(), None)
    fitting = [day for day, times in readings.items() if not times.has_nulls()]
    return fitting[0] if len(fitting) == 1 and re.match("%[dm].%[dm]", fitting[0]) else None


def looks_serial(table: Table, column: str | None = None) -> bool:
    """Whether it, or else the time, has numbers that a spreadsheet would show as recent dates."""
    first, *more = [column] if column else table.options.time_columns
    if more or table.kind(first) != "number":
        return False
    return bool(table.series(table.number(first).is_between(*SERIALS_FROM_1990_TO_2050).all())[0])


def _is_serial(table: Table) -> bool:
    return table.options.time_format == SERIAL and len(table.options.time_columns) == 1


def _is_spelled(table: Table) -> bool:
    first, *more = table.options.time_columns or ("time",)
    stated = table.options.time_format
    if _is_serial(table):
        return False
    return bool(more or (table.is_text(first) and (stated or table.kind(first) != "number")))


def _text(table: Table) -> pl.Expr:
    columns = table.options.time_columns or ("time",)
    return pl.concat_str([table.label(c).cast(pl.String) for c in columns], separator=" ")


def _seconds(table: Table, microseconds: Array) -> Array:
    """Counted from the first row they keep more digits, but are rounded by what that row holds."""
    from_first = table.scope == "file" and not table.options.horizon  # A forecast needs the date.
    return np.asarray((microseconds - (microseconds[0] if from_first else 0)) / 1e6)


def _spelled_times(table: Table, spaced: bool) -> Array:
    """One spelling a column; under [privacy], one for each client."""
    columns, stated = table.options.time_columns or ("time",), table.options.time_format
    where = f"{table.name}'s column {' and '.join(map(repr, columns))}"
    apart = table.scope != "file"
    group = table.group("client") if apart else pl.lit(0)
    number = pl.lit(None, pl.Float64)
    if apart and len(columns) == 1 and not stated:
        number = table.number(columns[0])
    rows = table.collect(table.select(group=group, text=_text(table), number=number))
    dated = rows.select(pl.col("number").is_null().any().over("group")).to_series()
    cells = rows.filter(dated).select("group", "text")
    times = cells.join(
        _read(where, cells.unique().sort("text"), stated, spaced, apart),
        ["group", "text"],
        maintain_order="left",
    )["time"].to_numpy()
    values = rows["number"].to_numpy(writable=True)
    values[dated.to_numpy()] = _seconds(table, times) if spaced else times
    return values


def _read(
    where: str, cells: pl.DataFrame, stated: str | None, spaced: bool, apart: bool
) -> pl.DataFrame:
    """`cells` with the `time` of each `text`.

    Several spellings may fit a `group`, if they agree on the order, or when `spaced` on the gaps.
    """
    times = cells["text"].unique(maintain_order=True)
    tried = {
        day: cells["text"].replace_strict(times, parsed)
        for day, parsed in _readings(times, stated).items()
    }
    time, other = pl.col("time"), pl.col("other")
    fits = other.is_not_null().all().over("group")
    ours, theirs = ((t - t.min() if spaced else t.rank()).over("group") for t in (time, other))
    cells = cells.with_columns(time=pl.lit(None, pl.Int64), day=pl.lit(None, pl.String))
    for day, parsed in tried.items():
        cells = cells.with_columns(other=parsed)
        for text, first in cells.filter(fits & (ours != theirs))["text", "day"].head(1).rows():
            why = " Under [privacy] no other unit's rows may settle that." if apart else ""
            raise DataError(
                f"{where}: {text!r} could be {first} or {day}, and the "
                f"{'gaps between' if spaced else 'order of'} the rows would differ.{why} "
                "Set data.time_format."
            )
        cells = cells.with_columns(
            time.fill_null(pl.when(fits).then(other)),
            pl.col("day").fill_null(pl.when(fits).then(pl.lit(day))),
        )
    if cells["time"].has_nulls():
        own = cells["group"] == cells.filter(time.is_null())["group"][0]
        texts, readings = cells["text"].filter(own), (t.filter(own) for t in tried.values())
        nearest = min(readings, key=pl.Series.null_count, default=None)
        odd = texts[0] if nearest is None else texts.filter(nearest.is_null())[0]
        like = f", and another {texts[0]!r}" if odd != texts[0] else ""
        raise DataError(
            f"Cannot read all of {where} as times in one spelling (one is {odd!r}{like}). "
            'Mend them, or set data.time_format, such as "%d/%m/%Y %H:%M".'
        )
    return cells.select("group", "text", "time")


def _readings(times: pl.Series, stated: str | None) -> dict[str, pl.Series]:
    """Microseconds under each spelling that fits some of them, with null where it does not."""
    spellings = {stated: _SPELLINGS.get(stated, [stated])} if stated else _SPELLINGS
    # With every digit a 1, a time still fits its format, and few different ones are left to try.
    shapes = times.str.replace_all(r"\d", "1").unique().to_frame("text")
    readings = {}
    for day, formats in spellings.items():
        with suppress(pl.exceptions.PolarsError):
            if len(formats) > 1:
                fits = shapes.select(_attempt(pl.col("text"), f).count().alias(f) for f in formats)
                formats = [spelling for spelling in formats if fits[spelling].item()]
            if formats:
                readings[day] = _parsed(times, formats)
    return readings


def _parsed(times: pl.Series, formats: list[str]) -> pl.Series:
    """Spreadsheets leave the clock out at midnight, so each value takes the format that fits it."""
    frame = times.to_frame("text").with_columns(time=pl.lit(None, pl.Int64))
    for spelling in formats:
        if frame["time"].has_nulls():
            left = pl.when(pl.col("time").is_null()).then("text")
            frame = frame.with_columns(pl.coalesce("time", _attempt(left, spelling)))
    return frame["time"]


def _attempt(text: pl.Expr, spelling: str) -> pl.Expr:
    time = text.str.to_datetime(spelling, time_unit="us", strict=False).dt.epoch()
    # %Y also takes "24", and would read 01/02/24 as a day in the year 1.
    return pl.when(time > pl.datetime(1000, 1, 1).dt.epoch()).then(time)
