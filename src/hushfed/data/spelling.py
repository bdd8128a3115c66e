"""Numbers, times and missing values as people write them."""

import polars as pl

from hushfed.errors import DataError

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?")
# Among numbers these mean missing too; among labels they can be real.
MISSING_NUMBER = ("none", "-", "--", "–", "—", ".")

NUMBER_LIKE = r"^[(+\-−]?\s*[$€£]?\s*[+\-−]?[\d.,]*\d[\d.,]*\s*[%$€£)]?$"
DATE_LIKE = (
    r"^(\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/. ](\d{1,2}|[A-Za-z]{3,9})[-/. ]\d{2,4}"
    r"|[A-Za-z]{3,9} \d{1,2},? \d{4})([T ,].*)?$"
)
_DAYS = (
    *(f"%Y{mark}%m{mark}%d" for mark in "-/."),
    *(f"%d{mark}%m{mark}%{year}" for mark in "-/." for year in "yY"),
    *(f"%m{mark}%d{mark}%{year}" for mark in "-/" for year in "yY"),
    *("%d-%b-%y", "%d-%b-%Y", "%d %B %Y", "%B %d, %Y", "%B %d %Y"),
)
_CLOCKS = (
    *(f"{gap}%H:%M{rest}" for gap in " T" for rest in ("", ":%S%.f", ":%S%.f%#z")),
    *(" %I:%M %p", " %I:%M:%S %p", ""),
)


def as_number(text: pl.Expr, decimal: str) -> pl.Expr:
    """Null where the text is no number under this decimal mark."""
    grouping = "[" + ("," if decimal == "." else ".") + "'\\s]"
    grouped = rf"^[+-]?[1-9]\d{{0,2}}({grouping}\d{{3}})+([{decimal}]\d*)?$"
    text = text.str.replace("−", "-", literal=True)
    bare = pl.when(text.str.contains(grouped)).then(text.str.replace_all(grouping, ""))
    text = bare.otherwise(text)
    if decimal == ",":
        text = pl.when(~text.str.contains(".", literal=True)).then(text.str.replace(",", "."))
    return text.cast(pl.Float64, strict=False)


def decimal_mark(name: str, cells: pl.Series, separator: str | None) -> str:
    """The one decimal mark that fits these cells."""
    point, comma = as_number(pl.col("text"), "."), as_number(pl.col("text"), ",")
    only_point, only_comma, either = (
        cells.to_frame("text")
        .select(
            pl.col("text").filter(condition).first().alias(str(i))
            for i, condition in enumerate(
                (
                    point.is_not_null() & comma.is_null(),
                    comma.is_not_null() & point.is_null(),
                    (point != comma) & (pl.col("text").str.contains(",") | (separator == ";")),
                )
            )
        )
        .row(0)
    )
    if only_point and only_comma:
        raise DataError(
            f"{name} has both {only_point!r} and {only_comma!r}. Write its numbers with one "
            'decimal mark, and name it with data.decimal = "." or ",".'
        )
    if either and not (only_point or only_comma):
        raise DataError(
            f"{name}: {either!r} could have a decimal mark or a thousands mark. "
            'Set data.decimal = "." or ",".'
        )
    return "," if only_comma else "."


def read_times(column: str, text: pl.Series, stated_format: str | None, spaced: bool) -> pl.Series:
    """Several spellings may fit, if they agree on the order, or when `spaced` on the distances."""
    times = text.unique().sort()
    days = [stated_format] if stated_format else _DAYS
    clocks = [""] if stated_format else _CLOCKS
    readings = {}
    for day in days:
        # Spreadsheets leave the clock out at midnight, so each value takes the clock that fits.
        if (parsed := _parsed(times, [day + clock for clock in clocks])) is not None:
            readings[day] = parsed
    if not readings:
        raise DataError(
            f"Cannot read all of {column} as times in one spelling (one is {times[0]!r}). "
            'Mend them, or set data.time_format, such as "%d/%m/%Y %H:%M".'
        )
    (day, first), *others = readings.items()
    for other_day, other in others:
        ours, theirs = (t - t.min() if spaced else t.rank() for t in (first, other))
        if not ours.equals(theirs):
            raise DataError(
                f"{column}: {times.filter(ours != theirs)[0]!r} could be {day} or {other_day}, "
                f"and the {'gaps between' if spaced else 'order of'} the rows would differ. "
                "Set data.time_format."
            )
    return text.replace_strict(times, first).cast(pl.Datetime("us"))


def _parsed(times: pl.Series, formats: list[str]) -> pl.Series | None:
    text = pl.col(times.name)
    attempts = (text.str.to_datetime(f, time_unit="us", strict=False).dt.epoch() for f in formats)
    # %Y also takes "24", and would read 01/02/24 as a day in the year 1.
    earliest = pl.datetime(1000, 1, 1).dt.epoch()
    expression = pl.coalesce(attempts).alias("time")
    try:
        for sample in (times.head(1), times):
            parsed = sample.to_frame().select(expression).filter(pl.col("time") > earliest)
            if len(parsed) < len(sample):
                return None
    except pl.exceptions.PolarsError:
        return None
    return parsed["time"]
