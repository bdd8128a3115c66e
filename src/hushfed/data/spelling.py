"""Numbers and missing values as people write them."""

from collections.abc import Sequence

import polars as pl

from hushfed.data.raw import PART, Part
from hushfed.errors import DataError

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?")
# Among numbers these mean missing too; among labels they can be real.
MISSING_NUMBER = ("none", "-", "--", "–", "—", ".")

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
    text = text.str.replace("−", "-", literal=True).str.replace(NEGATIVE, "-${1}${2}")
    bare = pl.when(text.str.contains(grouped)).then(text.str.replace_all(grouping, ""))
    text = bare.otherwise(text)
    if decimal == ",":
        fits = ~text.str.contains(".", literal=True) | text.str.contains("[eE]")
        text = pl.when(fits).then(text.str.replace(",", "."))
    return text.cast(pl.Float64, strict=False)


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
