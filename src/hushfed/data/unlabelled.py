"""New rows for a trained model: features alone, encoded as they were in training."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import replace

from hushfed.data.arrays import check_arrays, read_arrays
from hushfed.data.cell_form import array_cells, mark_segments
from hushfed.data.clients import Array
from hushfed.data.encoding import encode_cells, encode_features
from hushfed.data.federation import as_arrays
from hushfed.data.files import existing, is_npz
from hushfed.data.forecast import forecast_inputs, with_gaps_filled
from hushfed.data.images import is_images, read_images
from hushfed.data.npz import Arrays
from hushfed.data.readers import read_frame
from hushfed.data.rows import as_array
from hushfed.data.source import NO_SEGMENT
from hushfed.data.sources import open_table
from hushfed.data.table import Table
from hushfed.data.table_source import TableSource
from hushfed.data.times import holds_dates, months_after, row_times, times_like
from hushfed.data.windows import cut, usual_waits
from hushfed.errors import DataError
from hushfed.spec.schema import Data, Encoding, Spec
from hushfed.spec.sections.data import DAY, Window


@dataclass(frozen=True)
class Inputs:
    x: Array
    client: Array | pl.Series | None
    notes: list[str]
    times: tuple[pl.Series, ...] = ()  # Or the images' files.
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


def read_inputs(data: Any, spec: Spec) -> Inputs:
    """`data` is a path, a polars or pandas frame, or x as `Federation.from_tensors` takes it."""
    options, name = spec.data, name_of_rows(data)
    path = existing(Path(data)) if isinstance(data, str | os.PathLike) else None
    images = path is not None and is_images(path)
    is_table = not (images or is_npz(path)) if path else hasattr(data, "columns")
    if is_table != options.is_table:
        arrays = "an .npz with an array x" if path else "x as a tensor or an array"
        wanted = "a table with the run's columns" if options.is_table else arrays
        raise DataError(f"{name} is not the kind of data that this run had. Give {wanted}.")
    if is_table:
        options = options if options.horizon else replace(options, target=None)
        table = (
            open_table(path, options) if path else Table(read_frame(name, data), options, "file")
        )
        inputs = _from_table(table, spec)
    elif path and images:
        x = read_images(path, options, labelled=False)["x"]
        inputs = Inputs(x, None, [], (pl.Series("file", x.items.dataset.files),))
    else:
        training, test = read_arrays(path) if path else (as_arrays(x=data), {})
        inputs = _from_arrays(name, training, test, spec)
    if not len(inputs.x):
        raise DataError(f"{name} has no rows. Give at least one.")
    return inputs


def name_of_rows(data: Any) -> str:
    return Path(data).name if isinstance(data, str | os.PathLike) else "The data"


def _from_arrays(name: str, training: Arrays, test: Arrays, spec: Spec) -> Inputs:
    arrays = {role: a for role, a in (test or training).items() if role in ("x", "client")}
    check_arrays(name, arrays, needed=("x",))
    notes = [f"{name}: these are the predictions for x_test."] if test and training else []
    x, encoding = arrays["x"], spec.data.encoding or Encoding()
    x = array_cells(name, x, encoding) if spec.reads_cells else as_array(x)
    return Inputs(x, arrays.get("client"), notes)


def _latest_windows(table: Table, window: Window, horizon: int) -> Inputs:
    """Each client's last readings, with a line for each of the next. Gaps among them are filled."""
    source = TableSource(table, needs_client=False, needs_segment=False)
    if not len(source):
        return Inputs(np.empty(0), None, source.notes)
    client, seconds = source.client(), source.instants().astype(np.float64)
    codes = np.zeros(len(seconds), np.int32) if client is None else client.codes
    order, count = np.lexsort((seconds, codes)), codes.max() + 1
    last = order[np.cumsum(np.bincount(codes)) - 1]
    steps = (
        np.full(count, window.step)
        if window.step
        else _own_steps(table, codes[order], seconds[order])
    )
    places = window.length - 1 - ((seconds[last][codes] - seconds) / steps[codes]).round()
    rows, used = np.full((count, window.length), -1), order[places[order] >= 0]
    rows[codes[used], places[used].astype(np.int64)] = used
    if crowded := int(np.count_nonzero(np.bincount(codes[used]) > 1.25 * (rows >= 0).sum(1))):
        raise DataError(
            f"{table.name}: {crowded:,} clients have several readings for each step of "
            f"{steps[0]:g}. Resample them to that step, give each row its client, and spell the "
            "times as in training."
        )
    past = np.where(rows < 0, np.nan, source.targets(Encoding())[rows])
    if gappy := int(np.isnan(past).any(axis=1).sum()):
        source.notes.append(
            f"{table.name}: {gappy:,} clients lack some of their last {window.length:,} readings, "
            "which are filled in from the others."
        )
    features = as_array(source.features(table.options.encoding or Encoding()))[rows]
    features[rows < 0] = 0
    offsets = np.arange(1 - window.length, horizon + 1)
    times = seconds[last][:, None] + steps[:, None] * offsets
    if holds_dates(table) and (monthly := np.isin((steps / DAY).round(), (28, 29, 30, 31))).any():
        times[monthly] = months_after(seconds[last][monthly], offsets)
    x = forecast_inputs(with_gaps_filled(past, window.seasonal_period), times, features, window)
    names = (
        None if client is None else pl.Series(client.names).gather(np.arange(count).repeat(horizon))
    )
    return Inputs(x, names, source.notes, (times_like(table, times[:, window.length :].ravel()),))


def _own_steps(table: Table, codes: Array, seconds: Array) -> Array:
    waits = np.where(np.diff(codes, prepend=-1) == 0, np.diff(seconds, prepend=0), 0)
    if not (steps := usual_waits(codes, waits)).all():
        raise DataError(
            f"{table.name} has a client with one time alone, so the next is not known. "
            "Give at least two readings of each."
        )
    return steps


def _from_table(table: Table, spec: Spec) -> Inputs:
    if (window := spec.data.window) and window.horizon:
        return _latest_windows(table, window, window.horizon)
    notes, options = table.notes, table.options
    encoding = options.encoding or Encoding()
    x = as_array((encode_cells if spec.reads_cells else encode_features)(table, encoding, notes))
    if spec.reads_cells and options.segment and table.has(options.segment):
        mark_segments(x, table.codes(options.segment, missing=NO_SEGMENT), encoding)
    if skipped := table.empty_rows:
        notes.append(f"{table.name}: empty rows among the others get no prediction ({skipped:,}).")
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
            f"{table.name}: {without:,} rows near an end or a gap have an empty prediction."
        )
    times = tuple(table.series(table.raw(name)).alias(name) for name in options.time_columns)
    return Inputs(cuts.of(x).every, client, notes, times, line_rows)
