"""A table as a file that is safe to open in a spreadsheet."""

import io
from pathlib import Path

import polars as pl

from hushfed.errors import InputError

SEPARATORS = {".csv": ",", ".tsv": "\t"}
FORMULA_START = r"^([\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])"


def require_table_suffix(path: Path) -> None:
    if path.suffix.lower() not in (*SEPARATORS, ".parquet"):
        raise InputError(f"Cannot write {path}: end its name in .csv, .tsv or .parquet.")


def table_bytes(table: pl.DataFrame, path: Path) -> bytes:
    """In the format that the path's suffix names."""
    content = io.BytesIO()
    if separator := SEPARATORS.get(path.suffix.lower()):
        headers = _as_text(pl.Series(table.columns))
        columns = [_as_text(column) for column in table.iter_columns()]
        pl.DataFrame(dict(zip(headers, columns, strict=True))).write_csv(
            content, separator=separator
        )
    else:
        table.write_parquet(content)
    return content.getvalue()


def _as_text(cells: pl.Series) -> pl.Series:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if cells.dtype not in (pl.String, pl.Binary, pl.Categorical, pl.Enum):
        return cells
    text = cells.cast(pl.String)
    number = text.cast(pl.Float64, strict=False).is_finite().fill_null(False)
    formula = text.str.contains(FORMULA_START) & ~number
    return ("'" + text).zip_with(formula.fill_null(False), text)
