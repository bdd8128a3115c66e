"""The cell form: a table's values as they are, for runs that scale, split or describe them.

`x` is float64, with a column for each of `Encoding.columns` and a last one for the segment. A
number is clamped to its range if it has one. A category is its index in the list, and any other
value is the list's length. A missing value is NaN. The segment is its index in
`Encoding.segments`, or -1. `y` is the class index, the target in its own units, or zero.
"""

import numpy as np
from msgspec.structs import replace

from hushfed.data import labels
from hushfed.data.clients import Array, Codes, Groups
from hushfed.data.rows import Rows, chunks
from hushfed.data.source import NO_SEGMENT, Source
from hushfed.data.windows import Windows
from hushfed.errors import DataError
from hushfed.spec.schema import Encoding

NEEDS_CELLS = 'Private scaling, statistics and model.kind = "auto" or "trees" take'
OTHER_MODEL = 'Choose another model.kind, and set data.encoding.scale = "ranges".'


def examples(source: Source, encoding: Encoding, as_cells: bool) -> tuple[Rows | Windows, Array]:
    """The source's inputs and targets, in cell form or as a network takes them."""
    if not as_cells:
        return source.features(encoding), source.targets(encoding)
    x, y = source.cells(encoding), source.targets(replace(encoding, target_range=None))
    mark_segments(x, source.segment(), encoding)
    if y.size != len(y):
        raise DataError(
            f"{source.name} has targets of shape {y.shape[1:]}. {NEEDS_CELLS} one target a row. "
            + OTHER_MODEL
        )
    if encoding.classes:
        return x, y.reshape(len(y))
    return x, y.reshape(len(y)).astype(np.float64).clip(*encoding.target_range or (-np.inf, np.inf))


def empty_cells(rows: int, encoding: Encoding) -> Array:
    return np.full((rows, len(encoding.columns) + 1), -1.0)


def mark_segments(x: Array, segment: Codes | None, encoding: Encoding) -> None:
    if segment is not None and encoding.segments:
        places = labels.nearest(segment.names.tolist(), encoding.segments)
        x[:, -1] = np.array(places)[segment.codes]


def with_segments(source: Source, encoding: Encoding, training: Groups) -> Encoding:
    """Lists the training rows' segments, unless the spec does or its encoding is public."""
    if encoding.segments or encoding.source == "public" or not (segment := source.segment()):
        return encoding
    found = segment.names[np.unique(segment.codes[training.rows()])].tolist()
    if len(found) > labels.MAX_CATEGORIES:
        raise DataError(
            f"{source.name} has {len(found):,} segments, over the limit of "
            f"{labels.MAX_CATEGORIES:,}. List the ones that matter in data.encoding.segments."
        )
    return replace(encoding, segments=labels.distinct(set(found) - {NO_SEGMENT}))


def indexed_columns(
    name: str, shape: tuple[int, ...], has_fields: bool, stated: Encoding
) -> Encoding:
    """`stated`, for arrays whose rows have this shape. Their columns are named by index."""
    if len(shape) > 1 or has_fields:
        kind = "named inputs" if has_fields else f"rows of shape {shape}"
        raise DataError(f"{name} has {kind}. {NEEDS_CELLS} flat rows. {OTHER_MODEL}")
    names = [str(index) for index in range(shape[0] if shape else 1)]
    if stated.categories or (stated.columns and set(stated.columns) - set(names)):
        raise DataError(
            f'{name} holds arrays, whose columns are numeric and named "0" to "{names[-1]}". '
            "Remove the categories and any other column from [data.encoding]."
        )
    return replace(stated, numeric=tuple(n for n in names if n not in stated.ranges))


def array_cells(name: str, rows: Rows, encoding: Encoding) -> Array:
    found = indexed_columns(name, rows.shape[1:], bool(rows.dtype.names), encoding).columns
    if len(found) != len(encoding.columns):
        raise DataError(
            f"{name} has {len(found):,} columns, and the spec has {len(encoding.columns):,}. "
            "Make them alike."
        )
    x, start, order = empty_cells(len(rows), encoding), 0, list(map(int, encoding.columns))
    for chunk in chunks(rows):
        x[start : start + len(chunk), :-1] = chunk.reshape(len(chunk), -1)[:, order]
        start += len(chunk)
    for column, bounds in enumerate(encoding.ranges.values()):
        x[:, column] = x[:, column].clip(*bounds)
    return x
