"""From a polars or pandas data frame to its columns."""

from typing import Any

import numpy as np
import polars as pl

from hushfed.data.raw import Part, RawTable
from hushfed.errors import DataError, first_line

FIX = "Give a polars or pandas data frame."


def read_frame(name: str, frame: Any) -> RawTable:
    try:
        if isinstance(frame, pl.LazyFrame):
            # Columns are read one by one, and a query may order its rows anew each time it runs.
            frame = frame.collect()
        elif hasattr(frame, "iloc") and hasattr(frame, "columns"):
            return _from_pandas(name, frame)
        return RawTable.of(name, pl.DataFrame(frame).lazy())
    except (TypeError, ValueError, ImportError, pl.exceptions.PolarsError) as error:
        raise DataError(f"{name} cannot be read ({first_line(error)}). {FIX}") from None


def _from_pandas(name: str, frame: Any) -> RawTable:
    """Column by column, since polars' own conversion needs pyarrow. A named index is a column."""
    levels = [level for level in frame.index.names if level not in (None, *frame.columns)]
    frame = frame.reset_index(levels) if levels else frame
    columns = [_series(str(i), frame.iloc[:, i]) for i in range(frame.shape[1])]
    headers = tuple(map(str, frame.columns))
    labelled = (h for h, dtype in zip(headers, frame.dtypes, strict=True) if dtype == "category")
    cells = pl.DataFrame(columns).lazy()
    return RawTable(name, headers, cells, (Part(name),), categorical=frozenset(labelled))


def _series(name: str, column: Any) -> pl.Series:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(name, column.to_numpy())
    cells = column.astype(object).where(column.notna(), None).tolist()
    if any(isinstance(cell, str) for cell in cells):
        cells = [None if cell is None else str(cell) for cell in cells]
    return pl.Series(name, cells, strict=False)
