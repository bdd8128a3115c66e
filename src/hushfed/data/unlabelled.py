"""New rows for a trained model: features alone, encoded as they were in training."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from msgspec.structs import replace

from hushfed.data.arrays import check_arrays, read_arrays
from hushfed.data.cell_form import array_cells, mark_segments
from hushfed.data.clients import Array
from hushfed.data.encoding import encode_cells, encode_features
from hushfed.data.files import existing, is_npz
from hushfed.data.rows import as_array
from hushfed.data.source import NO_SEGMENT
from hushfed.data.sources import open_table
from hushfed.data.times import row_times
from hushfed.data.windows import cut
from hushfed.errors import DataError
from hushfed.spec.schema import Data, Encoding, Spec


@dataclass(frozen=True)
class Inputs:
    x: Array
    client: Array | pl.Series | None
    notes: list[str]
    times: tuple[pl.Series, ...] = ()
    line_rows: Array | None = None  # For each line to write, its row of `x`, or -1 for none.

    def lines(self, columns: dict[str, Array | pl.Series], options: Data) -> pl.DataFrame:
        """A line for each row of the file, from `columns` with an entry for each row of `x`."""
        table = pl.DataFrame(columns)
        if self.line_rows is not None:
            table = table.select(pl.all().gather(pl.Series(self.line_rows).replace(-1, None)))
        for time in reversed(self.times):
            table.insert_column(0, time.alias("time") if time.name in table else time)
        if self.client is not None:
            name = options.client or "client"
            table.insert_column(0, pl.Series("client" if name in table else name, self.client))
        return table


def read_inputs(file: Path, spec: Spec) -> Inputs:
    path, options = existing(file), spec.data
    if is_npz(path) == bool(options.features):
        wanted = "a table with the run's columns" if options.features else "an .npz with an array x"
        raise DataError(f"{path.name} is not the kind of data that this run had. Give {wanted}.")
    inputs = _from_arrays(path, spec) if is_npz(path) else _from_table(path, spec)
    if not len(inputs.x):
        raise DataError(f"{path.name} has no rows. Give at least one.")
    return inputs


def _from_arrays(path: Path, spec: Spec) -> Inputs:
    training, test = read_arrays(path)
    arrays = {role: a for role, a in (test or training).items() if role in ("x", "client")}
    check_arrays(path.name, arrays, needed=("x",))
    notes = [f"{path.name}: these are the predictions for x_test."] if test and training else []
    x, encoding = arrays["x"], spec.data.encoding or Encoding()
    x = array_cells(path.name, x, encoding) if spec.reads_cells else as_array(x)
    return Inputs(x, arrays.get("client"), notes)


def _from_table(path: Path, spec: Spec) -> Inputs:
    table = open_table(path, replace(spec.data, target=None))
    notes, options = table.notes, table.options
    encoding = options.encoding or Encoding()
    x = as_array((encode_cells if spec.reads_cells else encode_features)(table, encoding, notes))
    if spec.reads_cells and options.segment and table.has(options.segment):
        mark_segments(x, table.codes(options.segment, missing=NO_SEGMENT), encoding)
    if skipped := table.empty_rows:
        notes.append(f"{path.name}: empty rows among the others get no prediction ({skipped:,}).")
    named = options.client if options.client and table.has(options.client) else None
    client = table.series(table.raw(named)) if named else None
    if not (options.window and options.time and len(x)):
        return Inputs(x, client, notes)
    codes, time = table.codes(named) if named else None, row_times(table, spaced=True)
    cuts = cut(table.name, codes, time, replace(options.window, stride=1), notes)
    line_rows = np.full(len(x), -1)
    line_rows[cuts.midpoints] = cuts.starts
    if without := len(x) - len(cuts.starts):
        notes.append(
            f"{path.name}: {without:,} rows near an end or a gap have an empty prediction."
        )
    times = tuple(table.series(table.raw(name)).alias(name) for name in options.time_columns)
    return Inputs(cuts.of(x).every, client, notes, times, line_rows)
