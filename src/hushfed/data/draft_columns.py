"""What `init` makes of a table's columns: the features, the task and the common categories.

Unless its name is a date's, a column may be scaled or shifted freely: no choice depends on a
number's size.
"""

import re
from collections import defaultdict

import numpy as np
import polars as pl

from hushfed.data import labels
from hushfed.data.cells import BOUND, CODE_LIKE, CURRENCY, NUMBER_LIKE, header_key, unmarked
from hushfed.data.table import UNUSABLE, Table
from hushfed.data.times import looks_serial
from hushfed.spec.schema import Label, Task

MOST_GUESSED_CLASSES = 10
FEW_VALUES = 50
FEW_GRADES = 20
COUNT_NAME = re.compile(r"\b(count|visits|days|number of)\b|^(n|num) ")
ID_NAME = re.compile(
    r"\b(id|uid|mrn)$|^id\b|^(row|rownames|index|unnamed \d+)$"
    r"|\b(row|record|case|serial|patient|subject|person|customer|user|account|admission|encounter"
    r"|stay|order|meter) ?(id|key|no|nr|nbr|num|number)$"
)
DATE_NAME = re.compile(r"\b(date|datetime|timestamp|admitted|discharged)\b")
EXPECTED_TIES = 10  # A measurement that should have so many, and has none, is a numbering.


def choose_features(table: Table, notes: list[str]) -> list[str]:
    """The columns that have no other role and can inform a model, with a note on each other."""
    features = []
    for column in table.without_a_role():
        if flaw := _flaw(table, column):
            notes.append(f"{column!r} {flaw}, and is left out of data.features.")
        else:
            features.append(column)
    return features


def choose_readings(table: Table, notes: list[str]) -> dict[str, list[str]]:
    """`data.marked` and `data.categorical`, for columns that are not plain numbers or text."""
    options, found = table.options, defaultdict[str, list[str]](list)
    free = set(map(header_key, table.without_a_role(but_the_target=True)))
    for column in [*options.features, options.target or ""] if options.features else table.headers:
        if header_key(column) not in free or not table.is_text(column):
            continue
        if (kind := table.kind(column)) not in ("text", "mixed"):
            continue
        others = table.non_numbers(column)
        numbers = table.series(table.number(column)).drop_nulls()
        if _are_marks(others, numbers):
            found["marked"].append(column)
            notes.append(f"In {column!r}, a cell such as {others[0]!r} counts as its number.")
        elif kind == "mixed" and not table.holds_labels(column) and _are_codes(others, numbers):
            found["categorical"].append(column)
            notes.append(f"{column!r} has codes such as {others[0]!r}, and counts as a category.")
    return {key: found[key] for key in found if getattr(options, key) is None}


def _are_marks(others: pl.Series, numbers: pl.Series) -> bool:
    """Bounds without more plain numbers beside them are labels, as are <30 and >30."""
    bare = pl.select(unmarked(pl.lit(others))).to_series()
    if not ((bare != others).all() and bare.str.contains(NUMBER_LIKE).all()):
        return False
    bounds = others.filter(others.str.contains(BOUND)).n_unique()
    amounts = numbers.n_unique() + others.n_unique() - bounds
    return others.str.extract(CURRENCY).drop_nulls().n_unique() <= 1 and amounts > bounds


def _are_codes(others: pl.Series, numbers: pl.Series) -> bool:
    """As among diagnoses or grades. A stray word among measurements makes no category."""
    if others.str.contains(CODE_LIKE).all():
        return True
    few = numbers.n_unique() <= FEW_GRADES and (numbers % 1 == 0).all()
    return few and others.str.contains(r"^\d*[A-Za-z]{1,2}\+?$|^\d+\+$").all()


def guessed_task(table: Table, target: str) -> Task | None:
    """For whole numbers, which could be classes or amounts. None where there is no doubt."""
    if table.kind(target) != "number" or table.holds_labels(target):
        return None
    counts = table.collect(
        table.select(value=table.number(target)).group_by("value").len().drop_nulls().sort("value")
    )
    values, shares = counts["value"], counts["len"] / counts["len"].sum()
    if values.is_in([0.0, 1.0]).all() or (values != values.round()).any():
        return None
    if len(values) <= 2:
        return "classification"
    # Counts thin out towards their largest value, and class numbers have no reason to.
    thins_out = len(values) > 3 and shares[-1] < 0.02 and shares[-2] < 0.1
    is_amount = len(values) > MOST_GUESSED_CLASSES or thins_out or COUNT_NAME.search(_words(target))
    return "regression" if is_amount else "classification"


def units_by_label(table: Table, cells: pl.Expr, unit: str | None) -> dict[Label, int]:
    """How many units have each label. Without a `unit` column, each row is one."""
    whose = table.raw(unit) if unit else pl.col("row")
    pairs = table.collect(table.select(value=cells, unit=whose).drop_nulls("value").unique())
    found = pairs["value"].unique()
    listed = table.labels_among(found)
    places = pl.Series(labels.nearest(found, listed), dtype=pl.Int32)
    pairs = pairs.with_columns(pl.col("value").replace_strict(found, places)).unique()
    counts = np.bincount(pairs["value"].to_numpy().astype(np.int64), minlength=len(listed))
    return dict(zip(listed, counts.tolist(), strict=True))


def persons_at_clients(table: Table, client: str, person: str) -> tuple[pl.Series, bool]:
    """How many persons each client holds, and whether any person is at several."""
    pairs = table.collect(table.select(at=table.raw(client), who=table.raw(person)).unique())
    return pairs["at"].unique_counts(), pairs["who"].is_duplicated().any()


def _flaw(table: Table, column: str) -> str | None:
    kind = table.kind(column)
    if kind == "mixed" and not table.holds_labels(column):
        row, value = table.first_non_number(column)
        return f"has {value!r} among its numbers, in row {row:,} (mend it, or set data.missing)"
    if kind in UNUSABLE:
        return UNUSABLE[kind]
    if DATE_NAME.search(_words(column)) and looks_serial(table, column):
        return "holds a spreadsheet's dates"
    found = table.distinct(table.category(column))
    if len(found) == 1 < len(table):
        return "is the same in every row"
    if table.holds_labels(column):
        like_ids = found.count() > min(labels.MAX_CATEGORIES, max(FEW_VALUES, len(table) / 2))
    else:
        is_named = ID_NAME.search(_words(column)) and len(found) > min(FEW_VALUES, len(table) / 2)
        like_ids = bool(is_named) or (len(found) == len(table) and _is_a_numbering(found))
    return f"has {found.count():,} different values, like an id" if like_ids else None


def _is_a_numbering(distinct: pl.Series) -> bool:
    """Whether values that never repeat fill a grid too densely for that to be chance."""
    values = distinct.drop_nulls().cast(pl.Float64).sort().to_numpy()
    if len(values) < 2 or not np.isfinite(values).all() or not (gaps := np.diff(values)).all():
        return False
    steps = gaps / gaps.min()
    on_a_grid = np.abs(steps - steps.round()).max() < 1e-3
    return bool(on_a_grid and len(values) ** 2 / (2 * steps.sum()) >= EXPECTED_TIES)


def _words(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower()
