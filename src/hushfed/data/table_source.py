"""A table as labelled rows or windows, with its columns in the roles that the spec gives them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace as replace_field
from functools import cached_property

import numpy as np
import polars as pl
from msgspec.structs import replace

from hushfed.data import disk, labels
from hushfed.data.cell_form import NEEDS_CELLS, OTHER_MODEL
from hushfed.data.cells import header_key
from hushfed.data.clients import Array, Codes, Groups
from hushfed.data.encoding import (
    complete_encoding,
    encode_cells,
    encode_features,
    observed_ranges,
    require_finite,
)
from hushfed.data.forecast import OWN_CHANNELS, forecast_inputs, log_levels
from hushfed.data.rows import Rows, Streamed, in_memory
from hushfed.data.scaling import centre_and_radius
from hushfed.data.source import NO_SEGMENT, dropped_note
from hushfed.data.table import UNUSABLE, Table
from hushfed.data.times import row_times
from hushfed.data.warnings import doubtful_ids, doubtful_labels, doubtful_marks, refuse_twin_ids
from hushfed.data.windows import Windows, cut
from hushfed.errors import DataError, suggestion
from hushfed.spec.schema import Encoding, Label, Task
from hushfed.spec.sections.data import Window

CHUNK_READINGS = 1 << 18
# A forecast's windows are copies. Past so many readings in all, they may overlap only so far.
MANY_READINGS, MAX_OVERLAP = 20_000_000, 250
READING_FIX = "Mend it, or list it in data.missing."
TARGET_FIX = 'Mend it, list it in data.missing, or set data.task = "classification".'


def drop_rows_of_nobody(table: Table) -> int:
    """Where most are empty, an id more likely stands once above its rows, and `codes` refuses."""
    column, total = table.options.client, len(table)
    if column and table.has(column):
        named = table.raw(column).is_not_null()
        if 2 * table.series(named.sum()).item() >= total:
            table.keep(named)
    return total - len(table)


class TableSource:
    def __init__(
        self, table: Table, *, needs_client: bool = True, needs_segment: bool = True
    ) -> None:
        options = table.options
        if not (needs_segment or table.has(options.segment or "")):
            options = replace(options, segment=None)
        if options.target is None and options.task != "statistics":
            hint = suggestion("", filter(None, table.headers), "columns")
            raise DataError(f"data.target must name the column to predict. {hint}")
        self.name, self.table = table.name, table
        self.notes = table.notes
        self._options, self._needs_client = options, needs_client
        self._target = options.target or ""
        if needs_client and (dropped := drop_rows_of_nobody(table)):
            self.notes.append(dropped_note(self.name, dropped, "client"))
        if not self._target:
            return
        if table.kind(self._target) in ("date", "other"):
            raise DataError(
                f"{self.name}: {self._target!r} holds neither numbers nor labels. "
                "Choose another data.target."
            )
        total = len(table)
        if not options.window or options.horizon:
            table.keep(table.category(self._target).is_not_null())
        if dropped := total - len(table):
            self.notes.append(dropped_note(self.name, dropped, "target"))

    def __len__(self) -> int:
        return len(self.table)

    def client(self) -> Codes | None:
        column = self._options.client
        if column is None or not (self._needs_client or self.table.has(column)):
            return None
        return self._ids(column)

    def owner(self, role: str) -> Codes | None:
        column = getattr(self._options, role)
        return self._ids(column) if column else None

    def segment(self) -> Codes | None:
        column = self._options.segment
        return self.table.codes(column, missing=NO_SEGMENT) if column else None

    def time(self) -> Array:
        return row_times(self.table)

    def instants(self) -> Array:
        return row_times(self.table, spaced=True)

    def labelled(self) -> Array:
        return self.table.array(self.table.category(self._target).is_not_null(), np.bool_)

    def evident_task(self) -> Task | None:
        if self.table.holds_labels(self._target):
            return "classification"
        self.table.require_numbers(self._target, TARGET_FIX)
        values = self.table.distinct(self.table.number(self._target)).drop_nulls()
        if values.is_in([0.0, 1.0]).all():
            return "classification"
        return "regression" if (values != values.round()).any() else None

    def classes(self) -> Sequence[Label]:
        found = self.table.distinct(self.table.category(self._target)).drop_nulls()
        return self.table.labels_among(found.head(2 * labels.MAX_CLASSES))

    def describe(
        self, stated: Encoding, training: Groups, scale_target: bool, as_cells: bool
    ) -> Encoding:
        rows = None
        if training.sizes.sum() != len(self):
            rows = np.zeros(len(self), dtype=bool)
            rows[training.rows()] = True
        encoding = complete_encoding(self.table, rows, self.feature_columns(), stated)
        listed = {**encoding.categories, self._target: encoding.classes or ()}
        for column, found in listed.items():
            if column not in stated.categories and stated.source != "public":
                self.notes += doubtful_labels(self.name, column, found)
        if scale_target and stated.target_range is None and stated.source != "public":
            self.table.require_numbers(self._target, TARGET_FIX)
            [(bounds, _)] = observed_ranges(self.table, rows, [self._target])
            encoding = replace(encoding, target_range=bounds)
        return encoding

    def features(self, encoding: Encoding) -> Rows:
        self._note_marks(encoding)
        return encode_features(self.table, encoding, self.notes)

    def cells(self, encoding: Encoding) -> Array:
        self._note_marks(encoding)
        return encode_cells(self.table, encoding, self.notes)

    def targets(self, encoding: Encoding) -> Array:
        table, target = self.table, self._target
        if not target:
            return np.zeros(len(self))
        if table.kind(target) == "number":
            for batch in table.batches([table.number(target)]):
                require_finite(table, [target], batch[:, :1].to_numpy(), batch["row"].to_numpy())
        if encoding.classes is not None:
            found = table.distinct(cells := table.category(target)).drop_nulls().sort()
            numbers = labels.class_numbers(found.to_list(), encoding.classes, self.name)
            codes = pl.Series(numbers, dtype=pl.Int32)
            return table.array(cells.replace_strict(found, codes, default=-1), np.int32)
        table.require_numbers(target, READING_FIX if self._options.horizon else TARGET_FIX)
        centre, radius = centre_and_radius(encoding.target_range)
        y = table.array(table.number(target), np.float64)
        y -= centre
        y /= radius
        return y

    def feature_columns(self) -> list[str]:
        options = self._options
        if options.horizon:  # The target's own past is always an input.
            named = options.stated_features or ()
            return [c for c in dict.fromkeys(named) if header_key(c) != header_key(self._target)]
        if options.features is not None:
            for column in options.features:
                self.table.raw(column)
            features = list(dict.fromkeys(options.features))
            if header_key(self._target) in map(header_key, features):
                raise DataError(
                    f"The target {self._target!r} is also a feature, so the model would be given "
                    "its answer. Remove it from data.features."
                )
        elif (stated := options.encoding) and stated.source == "public":
            features = self._encoded_columns(stated)
        else:
            features = [name for name in self.table.without_a_role() if self._is_usable(name)]
        if not features:
            raise DataError(
                f"{self.name} has no feature columns: each has another role, is empty or holds "
                "dates. Add one, such as the hour of the day, or list some in data.features."
            )
        return features

    def _note_marks(self, encoding: Encoding) -> None:
        numeric = filter(None, (*encoding.ranges, *encoding.numeric, self._target))
        self.notes += doubtful_marks(self.table, list(numeric))

    def _encoded_columns(self, stated: Encoding) -> list[str]:
        """Those that a public encoding describes, whatever the rows hold."""
        listed = {header_key(name): name for name in stated.columns}
        columns = {header_key(name): name for name in self.table.without_a_role()}
        if not listed:
            return list(columns.values())  # Each is refused by name, for lack of an entry.
        if others := [name for key, name in columns.items() if key not in listed]:
            more = f" and {len(others) - 1:,} more columns" if others[1:] else ""
            self.notes.append(
                f"{self.name}: left out {others[0]!r}{more}, which the public encoding lacks."
            )
        if self.table.by_file:  # The order and spelling of a folder's columns are one client's.
            return [name for key, name in listed.items() if key in columns]
        return [name for key, name in columns.items() if key in listed]

    def _is_usable(self, column: str) -> bool:
        if reason := UNUSABLE.get(self.table.kind(column)):
            self.notes.append(f"{self.name}: {column!r} {reason}, and is not a feature.")
        return reason is None

    def _ids(self, column: str) -> Codes:
        ids = self.table.codes(column)
        if ids.names.dtype == object:
            names = pl.Series(ids.names, dtype=pl.String)
            if self.table.scope != "file":
                refuse_twin_ids(self.name, column, names)
            self.notes += doubtful_ids(self.name, names)
        return ids


class WindowSource:
    """A reading without a target is still an input of its neighbours' windows."""

    def __init__(self, readings: "TableSource", window: Window) -> None:
        self.name, self.notes = readings.name, readings.notes
        self._readings, self._client = readings, readings.client()
        cuts = cut(self.name, self._client, readings.instants(), window, self.notes)
        labelled = readings.labelled()[cuts.midpoints]
        if dropped := int((~labelled).sum()):
            self.notes.append(f"{self.name}: dropped {dropped:,} windows without a target.")
        self.cuts = replace_field(cuts, starts=cuts.starts[labelled])
        everyone, kept = self._client, self.client()
        if everyone and kept and len(without := np.setdiff1d(everyone.names, kept.names)):
            self.notes.append(
                f"{self.name}: left out {len(without):,} clients with no window that has a "
                f"target, such as {str(without[0])!r}."
            )

    def __len__(self) -> int:
        return len(self.cuts.starts)

    def client(self) -> Codes | None:
        return self._at_midpoints(self._client)

    def owner(self, role: str) -> Codes | None:
        return self._at_midpoints(self._readings.owner(role))

    def segment(self) -> Codes | None:
        return self._at_midpoints(self._readings.segment())

    def time(self) -> Array:
        return self.cuts.starts

    def evident_task(self) -> Task | None:
        return self._readings.evident_task()

    def classes(self) -> Sequence[Label]:
        return self._readings.classes()

    def describe(
        self, stated: Encoding, training: Groups, scale_target: bool, as_cells: bool
    ) -> Encoding:
        rows = self.cuts.covered(training.rows())
        seen = Groups.consecutive(np.array([len(rows)]), rows)
        return self._readings.describe(stated, seen, scale_target, as_cells)

    def features(self, encoding: Encoding) -> Rows | Windows:
        return self.cuts.of(in_memory(self._readings.features(encoding)))

    def cells(self, encoding: Encoding) -> Array:
        raise DataError(f"{NEEDS_CELLS} flat rows, and [data.window] makes windows. {OTHER_MODEL}")

    def targets(self, encoding: Encoding) -> Array:
        return self._readings.targets(encoding)[self.cuts.midpoints]

    def _at_midpoints(self, column: Codes | None) -> Codes | None:
        if column is None:
            return None
        present = Codes.of(column.codes[self.cuts.midpoints])
        return Codes(column.names[present.names], present.codes)


class ForecastSource(WindowSource):
    """Windows of the target's own past, as `forecast.py` lays them out. A reading without a target
    is a gap.
    """

    def __init__(self, readings: TableSource, window: Window) -> None:
        super().__init__(readings, window)
        self._window = window
        copies = len(self) * window.span
        if copies > MANY_READINGS and window.span > MAX_OVERLAP * window.stride:
            raise DataError(
                f"{self.name} makes {len(self):,} windows of {window.span:,} readings, and each "
                f"reading lies in more than the limit of {MAX_OVERLAP}. Raise data.window.stride "
                f"to at least {-(-window.span // MAX_OVERLAP):,}."
            )

    def describe(
        self, stated: Encoding, training: Groups, scale_target: bool, as_cells: bool
    ) -> Encoding:
        return super().describe(stated, training, False, as_cells)

    def features(self, encoding: Encoding) -> Rows:
        window, seconds = self._window, self._readings.instants()
        series, others = self._series, in_memory(self._readings.features(encoding))
        shape, dtype = (
            (len(self), OWN_CHANNELS + others.shape[1], window.span),
            np.dtype(np.float32),
        )

        def chunks() -> Iterator[Array]:
            for rows in self._rows():
                past = rows[:, : window.length]
                yield forecast_inputs(series[past], seconds[rows], others[past], window)

        inputs = Streamed(shape, dtype, chunks)
        return inputs if disk.is_large(shape, dtype) else in_memory(inputs)

    def targets(self, encoding: Encoding) -> Array:
        scaled = []
        for rows in self._rows():
            past, ahead = np.split(self._series[rows], [self._window.length], axis=1)
            scaled.append(ahead / np.exp(log_levels(past).astype(np.float64))[:, None])
        return np.concatenate(scaled)

    @cached_property
    def _series(self) -> Array:
        return self._readings.targets(Encoding())

    def _rows(self) -> Iterator[Array]:
        """Each window's readings, for a few windows at a time."""
        count, places = max(1, CHUNK_READINGS // self.cuts.length), np.arange(self.cuts.length)
        for first in range(0, len(self), count):
            yield self.cuts.order[self.cuts.starts[first : first + count, None] + places]
