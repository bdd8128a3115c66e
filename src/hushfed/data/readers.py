"""From a file, or a folder of files, to its columns."""

import csv
from pathlib import Path

import polars as pl

from hushfed.data.delimited import check_size, read_delimited
from hushfed.data.files import PARQUET, TEXT, WORKBOOKS, files_in
from hushfed.data.joining import joined
from hushfed.data.raw import RawTable, header_key
from hushfed.errors import DataError, first_line
from hushfed.spec.schema import Data


def read_table(path: Path, options: Data) -> RawTable:
    named = (*options.id_columns, *options.time_columns, options.target, *(options.features or ()))
    wanted = {header_key(name) for name in named if name}
    if not path.is_dir():
        return _read_file(path, wanted, options)
    files, notes = files_in(path)
    check_size(path, (file for file in files if file.suffix.lower() in TEXT))
    tables = {file: _read_file(file, wanted, options) for file in files}
    return joined(path, tables, options.client, wanted if options.features else None, notes)


def _read_file(path: Path, wanted: set[str], options: Data) -> RawTable:
    suffix = path.suffix.lower()
    try:
        if suffix in TEXT:
            return read_delimited(path, wanted, options.charset)
        if suffix in PARQUET:
            return RawTable.of(path.name, pl.scan_parquet(path.absolute(), glob=False))
        if suffix in WORKBOOKS:
            from hushfed.data.workbook import read_workbook

            return read_workbook(path, wanted, options.sheet)
    except (OSError, csv.Error, pl.exceptions.PolarsError) as error:
        rows = ", that its quotes come in pairs, and that no row has more fields than the header"
        raise DataError(
            f"Cannot read {path} ({first_line(error)}). "
            f"Check that it is a whole {suffix} file{rows if suffix in TEXT else ''}."
        ) from None
    raise DataError(f"Cannot read {path}: save it as .csv, .tsv, .xlsx, .parquet or .npz.")
