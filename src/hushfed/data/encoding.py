"""From a table's columns to the model's inputs, by the ranges and categories in the spec."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
from msgspec.structs import replace

from hushfed.data import disk, labels
from hushfed.data.cell_form import empty_cells
from hushfed.data.cells import header_key
from hushfed.data.clients import Array
from hushfed.data.rows import Rows, Streamed, in_memory
from hushfed.data.scaling import centre_and_radius, input_width
from hushfed.data.table import Table
from hushfed.errors import DataError, suggestion
from hushfed.spec.schema import Encoding, Label

MAX_INPUTS = 20_000
NAMED_COLUMNS = 5
CACHED_CELLS = 1 << 18  # Scaling makes several passes, which are cheap while in the cache.
Misfits = defaultdict[str, Counter[str]]  # For each way not to fit, a count by column.
OUT_OF_RANGE = "values outside their range count as its nearest end"
NOT_A_NUMBER_FIX = (
    "Mend it or list it in data.missing; or list the column in data.marked if it has bounds or "
    "currency signs, or in data.categorical if it has codes."
)


def complete_encoding(
    table: Table, rows: Array | None, features: Sequence[str], stated: Encoding
) -> Encoding:
    """An entry for each feature: the stated one, or else one taken from the marked rows."""
    for column in (*stated.columns, *stated.optional):
        if not table.has(column):
            hint = suggestion(column, features, "features")
            raise DataError(f"[data.encoding] names {column!r}, which {table.name} lacks. {hint}")
    stated_ranges = {header_key(name): bounds for name, bounds in stated.ranges.items()}
    stated_categories = {header_key(name): listed for name, listed in stated.categories.items()}
    stated_optional = set(map(header_key, stated.optional))
    stated_numeric = set(map(header_key, stated.numeric))
    ranges, categories, numeric, optional, unstated = {}, {}, [], [], []
    for column in features:
        if (key := header_key(column)) in stated_categories:
            categories[column] = stated_categories[key]
        elif key in stated_ranges:
            ranges[column] = stated_ranges[key]
            optional += [column] if key in stated_optional else []
        elif key in stated_numeric:
            numeric.append(column)
        elif stated.source == "public":
            amounts = "numeric" if stated.scale == "private" else "ranges"
            raise DataError(
                f"The encoding is declared public, and has no entry for the feature {column!r}. "
                f"Add it to data.encoding.{amounts} or data.encoding.categories."
            )
        elif table.holds_labels(column):
            categories[column] = _categories(table, rows, column)
        elif stated.scale == "private":
            numeric.append(column)
        else:
            unstated.append(column)
    for column, (bounds, gaps) in zip(
        unstated, observed_ranges(table, rows, unstated), strict=True
    ):
        ranges[column] = bounds
        optional += [column] if gaps or header_key(column) in stated_optional else []
    encoding = replace(
        stated,
        ranges={column: ranges[column] for column in features if column in ranges},
        numeric=tuple(numeric),
        categories=categories,
        optional=tuple(column for column in features if column in optional),
    )
    if (width := input_width(encoding)) > MAX_INPUTS:
        raise DataError(
            f"The features of {table.name} make {width:,} inputs, over the limit of "
            f"{MAX_INPUTS:,}. List fewer in data.features."
        )
    return encoding


def observed_ranges(
    table: Table, rows: Array | None, columns: Sequence[str]
) -> list[tuple[tuple[float, float], bool]]:
    """Each column's lowest and highest finite value, and whether any value is missing."""
    for column in columns:
        _require_numbers(table, column)
    if not columns:
        return []
    lows, highs = np.full((2, len(columns)), np.nan)
    gaps = np.zeros(len(columns), dtype=bool)
    for batch in table.batches([table.number(column) for column in columns], rows):
        values = batch.drop("row")
        low, high, nulls = (
            s.to_numpy()[0] for s in (values.min(), values.max(), values.null_count())
        )
        if np.isinf([low, high]).any():
            require_finite(table, columns, values.to_numpy(), batch["row"].to_numpy())
        lows, highs, gaps = np.fmin(lows, low), np.fmax(highs, high), gaps | (nulls > 0)
    bounds = zip(np.nan_to_num(lows).tolist(), np.nan_to_num(highs).tolist(), strict=True)
    return list(zip(bounds, gaps.tolist(), strict=True))


def encode_features(table: Table, encoding: Encoding, notes: list[str]) -> Rows:
    """The inputs. Once they are read, `notes` tells of values that did not fit the encoding.

    In order: each range's column scaled to -1..1 (0 where missing), a 0/1 flag for each optional
    column that is missing, and one 0/1 input for each category.
    """
    for column in encoding.ranges:
        _require_numbers(table, column)
    shape, dtype = (len(table), input_width(encoding)), np.dtype(np.float32)
    if not encoding.columns:
        return np.empty(shape, dtype)
    rows = Streamed(shape, dtype, lambda: _encoded(table, encoding, notes))
    return rows if disk.is_large(shape, dtype) else in_memory(rows)


def encode_cells(table: Table, encoding: Encoding, notes: list[str]) -> Array:
    """The inputs in cell form, with no segment marked yet."""
    numeric = [*encoding.ranges, *encoding.numeric]
    for column in numeric:
        _require_numbers(table, column)
    cells = [*map(table.number, numeric), *map(table.category, encoding.categories)]
    x, start = empty_cells(len(table), encoding), 0
    misfits: Misfits = defaultdict(Counter)
    for batch in table.batches(cells):
        rows, start = x[start : start + len(batch)], start + len(batch)
        if numeric:
            rows[:, : len(numeric)] = batch.drop(batch.columns[len(numeric) :]).to_numpy()
            require_finite(table, numeric, rows[:, : len(numeric)], batch["row"].to_numpy())
        for i, (column, (low, high)) in enumerate(encoding.ranges.items()):
            misfits[OUT_OF_RANGE][column] += int(((rows[:, i] < low) | (rows[:, i] > high)).sum())
            rows[:, i] = rows[:, i].clip(low, high)
        for i, listed in enumerate(encoding.categories.values(), len(numeric)):
            places = _places(table, values := batch.to_series(i), listed)
            rows[:, i] = np.where(places < 0, len(listed), places)
            rows[values.is_null().to_numpy(), i] = np.nan
    notes += _misfit_notes(table, misfits)
    return x


def require_finite(table: Table, columns: Sequence[str], values: Array, rows: Array) -> None:
    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0]
        raise DataError(
            f"{table.where(columns[column], rows[row])} is infinite; values must be finite. "
            "Mend it, or leave it empty to count as missing."
        )


def _encoded(table: Table, encoding: Encoding, notes: list[str]) -> Iterator[Array]:
    cells = [*map(table.number, encoding.ranges), *map(table.category, encoding.categories)]
    misfits: Misfits = defaultdict(Counter)
    for batch in table.batches(cells, width=input_width(encoding)):
        x = np.empty((len(batch), input_width(encoding)), np.float32)
        filled = len(encoding.ranges) + len(encoding.optional)
        step = max(1, CACHED_CELLS // len(cells))
        for start in range(0, len(batch) if filled else 0, step):
            parts = _numeric_inputs(table, encoding, batch.slice(start, step), misfits)
            np.concatenate(parts, axis=1, out=x[start : start + step, :filled])
        for i, (column, listed) in enumerate(encoding.categories.items(), len(encoding.ranges)):
            values = batch.to_series(i)
            chosen = _places(table, values, listed)
            x[:, filled : filled + len(listed)] = chosen[:, None] == np.arange(len(listed))
            filled += len(listed)
            unlisted = int((chosen == -1).sum()) - values.null_count()
            misfits["values outside the listed categories count as missing"][column] += unlisted
        yield x
    notes += _misfit_notes(table, misfits)


def _places(table: Table, values: pl.Series, listed: Sequence[Label]) -> Array:
    """Where each value stands in the list, or -1."""
    found = values.drop_nulls().unique()
    find = labels.positions if table.in_format_1 else labels.nearest
    spots = pl.Series(find(found, listed), dtype=pl.Int32)
    return values.replace_strict(found, spots, default=-1, return_dtype=pl.Int32).to_numpy()


def _misfit_notes(table: Table, misfits: Misfits) -> list[str]:
    return [f"{table.name}: {what} ({_listed(+n)})." for what, n in misfits.items() if n.total()]


def _listed(counts: Counter[str]) -> str:
    named = [f"{count:,} in {column!r}" for column, count in counts.most_common(NAMED_COLUMNS)]
    others = len(counts) - len(named)
    return ", ".join(named) + (f", and some in {others:,} more" if others else "")


def _numeric_inputs(
    table: Table, encoding: Encoding, batch: pl.DataFrame, misfits: Misfits
) -> list[Array]:
    columns = list(encoding.ranges)
    values = batch.drop(batch.columns[len(columns) :]).to_numpy()
    require_finite(table, columns, values, batch["row"].to_numpy())
    low, high = np.array(list(encoding.ranges.values())).T
    centre, radius = np.array([centre_and_radius(r) for r in encoding.ranges.values()]).T
    missing = np.isnan(values)
    outside = ((values < low) | (values > high)).sum(axis=0)
    for column, beyond, gaps in zip(columns, outside, missing.sum(axis=0), strict=True):
        misfits[OUT_OF_RANGE][column] += int(beyond)
        if column not in encoding.optional:
            misfits["missing values count as the middle of their range"][column] += int(gaps)
    scaled = values.clip(low, high)
    scaled -= centre
    scaled /= radius
    np.copyto(scaled, 0, where=missing)
    return [scaled, missing[:, [columns.index(column) for column in encoding.optional]]]


def _require_numbers(table: Table, column: str) -> None:
    if table.kind(column) == "date":
        raise DataError(
            f"{table.name}: {column!r} holds dates, which make no useful input as they are. "
            "Derive a column such as the hour or the weekday, and list that in data.features."
        )
    table.require_numbers(column, NOT_A_NUMBER_FIX)


def _categories(table: Table, rows: Array | None, column: str) -> tuple[Label, ...]:
    found = table.distinct(table.category(column), rows).drop_nulls()
    if len(found) > labels.MAX_CATEGORIES:
        raise DataError(
            f"{table.name}: {column!r} has {len(found):,} different values, over the limit of "
            f"{labels.MAX_CATEGORIES:,} categories. Leave it out of data.features, or list the "
            "ones that matter in data.encoding.categories."
        )
    return table.labels_among(found)
