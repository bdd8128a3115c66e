"""A table's columns by name and by kind, however its cells were typed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl

from hushfed.data import labels
from hushfed.data.cells import (
    DATE_LIKE,
    MISSING,
    MISSING_NUMBER,
    NUMBER_LIKE,
    PART,
    WIDE,
    RawTable,
    as_number,
    as_plain_number,
    decimal_commas,
    header_key,
    is_textual,
    unmarked,
)
from hushfed.data.clients import Array, Codes
from hushfed.data.source import Scope, shared_note
from hushfed.errors import DataError, first_line, suggestion
from hushfed.spec.schema import Data, Encoding, Label

Kind = Literal["number", "text", "mixed", "date", "empty", "other"]
UNUSABLE = {"date": "holds dates", "empty": "is empty", "other": "is not numbers or text"}
BATCH_CELLS = 1 << 22
# Each look at a Parquet file costs as much as it has columns, so a wide one is read whole.
MEMORY_CELLS = 1 << 26


class Table:
    """Columns are found whatever their letter case and spacing; empty rows are left out."""

    def __init__(self, raw: RawTable, options: Data, scope: Scope = "file") -> None:
        self.name, self.parts, self.by_file = raw.name, raw.parts, raw.by_file
        self.options, self.in_format_1 = options, scope == "format 1"
        self.scope: Scope = "file" if self.in_format_1 else scope
        self.headers = tuple(header.strip() for header in raw.headers)
        self.notes = list(raw.notes)
        self.empty_rows = 0  # Of those before the last that is filled.
        self.totals = options.totals  # Or else the setting that would read this table alike.
        self._categorical = set(map(header_key, (*raw.categorical, *(options.categorical or ()))))
        self._types = raw.frame.collect_schema()
        self._kinds: dict[str, Kind] = {}
        self._numbers: dict[str, pl.Series] = {}
        self._readings: dict[str, pl.Expr] = {}  # Of `_numbers`, for the rows at hand.
        self._slots: dict[str, list[str]] = {}
        slots = [str(slot) for slot in range(len(raw.headers))]
        for slot, header in zip(slots, raw.headers, strict=True):
            self._slots.setdefault(header_key(header), []).append(slot)
        marked = {s for name in options.marked or () for s in self._slots.get(header_key(name), ())}
        self._source, self._kept = raw.frame, list[pl.Expr]()
        self._forms = {slot: (self._types[slot], raw.by_hand, slot in marked) for slot in slots}
        # Of a table that is in memory: all its columns by slot, and the same for the kept rows.
        self._cells: dict[str, pl.Series] | None = None
        self._rows: dict[str, pl.Series] | None = None
        self._height: int = self.collect(self._source.select(pl.len())).item()
        self._count: int = self._height
        if raw.by_hand or (len(slots) > WIDE and self._height * len(slots) <= MEMORY_CELLS):
            whole = self._source.with_row_index("row", offset=1).with_columns(self._tidy(slots))
            self._cells = self._rows = self.collect(whole, in_memory=True).to_dict()
            self._source = pl.LazyFrame()
        if raw.by_hand:
            # A client's column may have been filled in from a file's name.
            client = self._slots.get(header_key(options.client or "")) if raw.by_file else None
            filled = [slot for slot in slots if slot not in (client or ())] or slots
            self.keep(pl.any_horizontal(pl.col(slot).is_not_null() for slot in filled))
            self.empty_rows = (self.series(pl.max("row")).item() or 0) - len(self)

    def __len__(self) -> int:
        return self._count

    @property
    def frame(self) -> pl.LazyFrame:
        return self._slice(0, self._height)

    def select(self, *columns: pl.Expr, **named: pl.Expr) -> pl.LazyFrame:
        """From only the columns that they name, so that the table's width costs nothing."""
        return self._slice(0, self._height, [*columns, *named.values()]).select(*columns, **named)

    def keep(self, condition: pl.Expr) -> None:
        count: int = self.series(condition.sum()).item()
        if count < self._count:
            self._kinds = {}
        if count < self._count and self._rows:
            self._rows = pl.DataFrame(self._rows).filter(self.series(condition)).to_dict()
        elif count < self._count:
            self._kept = [*self._kept, condition]
        self._count = count

    def keep_own(self, client: str | None) -> None:
        """Under [privacy], others' rows go unread: a fault in one would silence this client too."""
        column = self.options.client
        if client is None or self.scope == "file" or not (column and self.has(column)):
            return
        names = self.distinct(ids := self._as_written(column)).drop_nulls()
        if len(names) > 1 and client in names:
            self.keep(ids.is_null() | (ids == client))  # `codes` refuses a row without an id.
            self.notes.append(shared_note(self.name, len(names), len(self), client))

    def has(self, column: str) -> bool:
        return header_key(column) in self._slots

    def raw(self, column: str) -> pl.Expr:
        return pl.col(self._slot(column))

    def label(self, column: str) -> pl.Expr:
        """The column as it stands, with null for each mark of a missing value."""
        cells = self.raw(column)
        stated = self.options.missing
        if self.is_text(column):
            marks = [*MISSING, *(str(mark).lower() for mark in stated)]
            return pl.when(~cells.str.to_lowercase().is_in(marks)).then(cells)
        return self._without_marks(cells) if self._type(column).is_numeric() else cells

    def number(self, column: str) -> pl.Expr:
        """The column as float64, with null for what is missing or is no number."""
        if not self.is_text(column):
            return self.label(column).cast(pl.Float64)
        return self._without_marks(self._read(column).fill_nan(None))

    def parsed(self, text: pl.Expr, reader: Callable[..., pl.Expr] = as_number) -> pl.Expr:
        """Text as numbers, under the decimal mark of the row that it is from."""
        if self.in_format_1:  # Full-width signs made a label.
            text = pl.when(~text.str.contains("[\uff0b\uff0d\uff0e\uff10-\uff19]")).then(text)
        point, comma = (reader(text, mark) for mark in ".,")
        if isinstance(commas := self._commas, pl.Series):
            return pl.when(pl.lit(commas).gather(pl.col("row") - 1)).then(comma).otherwise(point)
        return comma if commas == "," else point

    @property
    def decimal(self) -> str | None:
        """The decimal mark, where some cell needs it and all rows have the same."""
        return None if isinstance(self._commas, pl.Series) else self._commas

    def group(self, scope: Scope) -> pl.Expr:
        """A number that is equal for the rows that are read alike."""
        if scope == "row":
            return pl.col("row")
        keys = [pl.col(PART)] if len(self.parts) > 1 else []
        if scope == "client" and (client := self.options.client) and self.has(client):
            keys.append(self.raw(client))
        return pl.col("row").min().over(keys) if keys else 0 * pl.col("row")

    def category(self, column: str) -> pl.Expr:
        """The column as labels: numbers, unless the spec lists text or the column holds some.

        Where the spec lists the labels, no cell has a say in how another is read.
        """
        listed = self._listed.get(header_key(column), ())
        if not self.is_text(column) or any(isinstance(labels.tidy(x), str) for x in listed):
            return self.label(column)
        if self.kind(column) == "number":
            return self.number(column)
        if not listed:
            return self.label(column)
        others = pl.when(self._present(column) & self._read(column).is_null())
        return pl.coalesce(self.number(column).cast(pl.String), others.then(self.label(column)))

    def labels_among(self, values: Iterable[object]) -> tuple[Label, ...]:
        found = labels.distinct(values)
        return found if self.in_format_1 else labels.merged(found)

    def without_a_role(self, but_the_target: bool = False) -> list[str]:
        options = self.options
        target = None if but_the_target else options.target
        roles = (*options.id_columns, *options.time_columns, target, "")
        taken = {header_key(role) for role in roles if role is not None}
        return [name for name in self.headers if header_key(name) not in taken]

    def kind(self, column: str) -> Kind:
        if (slot := self._slot(column)) not in self._kinds:
            self._kinds[slot] = self._find_kind(column)
        return self._kinds[slot]

    def require_numbers(self, column: str, fix: str) -> None:
        if self.kind(column) in ("number", "empty") or self._type(column) == pl.Boolean:
            return
        if self.is_text(column):
            row, value = self.first_non_number(column)
            raise DataError(f"{self.where(column, row)} is {value!r}, not a number. {fix}")
        raise DataError(f"{self.name}: {column!r} holds {self._type(column)}, not numbers. {fix}")

    def non_numbers(self, column: str) -> pl.Series:
        """The cells of a column of text that are neither numbers nor missing."""
        cells = pl.when(self._present(column) & self._read(column).is_null()).then(self.raw(column))
        return self.series(cells).drop_nulls()

    def first_non_number(self, column: str) -> tuple[Any, ...]:
        unread = self._read(column).is_null()
        return self.first(self._present(column) & unread, self.raw(column))

    def codes(self, column: str, missing: str | None = None) -> Codes:
        """A column of ids or segments. They stay as written: 007 is not 7, and NA is a name."""
        cells, written = self.raw(column), self._as_written(column)
        found = self.distinct(cells)
        if found.null_count() and missing is None:
            row, _ = self.first(cells.is_null(), cells)
            raise DataError(f"{self.where(column, row)} is empty. Fill it in, or remove the row.")
        if found.dtype.is_integer() and not found.null_count():
            names = found.sort()
        else:
            cells, text = written.fill_null(missing or ""), pl.first()
            by_value = (text.cast(pl.Int64, strict=False), text.str.to_lowercase(), text)
            names = self.distinct(cells).to_frame().sort(by_value, nulls_last=True).to_series()
        codes = cells.replace_strict(names, pl.Series(np.arange(len(names), dtype=np.int32)))
        return Codes(names.to_numpy(), self.array(codes, np.int32))

    def series(self, cells: pl.Expr) -> pl.Series:
        return self.collect(self.select(cells)).to_series()

    def distinct(self, cells: pl.Expr, chosen: Array | None = None) -> pl.Series:
        found = [batch.to_series().unique() for batch in self.batches([cells], chosen)]
        return pl.concat(found).unique()

    def array(self, cells: pl.Expr, dtype: type[np.generic]) -> Array:
        values, start = np.empty(len(self), dtype), 0
        for batch in self.batches([cells]):
            values[start : start + len(batch)] = batch.to_series().to_numpy()
            start += len(batch)
        return values

    def batches(
        self, columns: Sequence[pl.Expr], chosen: Array | None = None, width: int = 0
    ) -> Iterator[pl.DataFrame]:
        """These columns and the row numbers, of all rows or of those that `chosen` marks.

        `width` is the values a row will become. Slices bound the memory, where polars' own
        streaming reads ahead for every core.
        """
        named = [column.alias(str(i)) for i, column in enumerate(columns)]
        step, done = max(1, BATCH_CELLS // max(width, len(columns))), 0
        for start in range(0, max(1, len(self) if self._rows else self._height), step):
            batch = self.collect(self._slice(start, step, columns).select(*named, "row"))
            yield batch if chosen is None else batch.filter(chosen[done : done + len(batch)])
            done += len(batch)

    def first(self, condition: pl.Expr, cells: pl.Expr) -> tuple[Any, ...]:
        rows = self._slice(0, self._height, [condition, cells])
        return self.collect(rows.filter(condition).select("row", cells).head(1)).row(0)

    def collect(self, query: pl.LazyFrame, in_memory: bool = False) -> pl.DataFrame:
        """A Parquet file is read only now, so this is where damage shows."""
        try:
            return query.collect(engine="in-memory" if in_memory or self._rows else "streaming")
        except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise DataError(
                f"Cannot read {self.name} ({first_line(error)}). Check that it is whole, and "
                "that its columns hold numbers or text."
            ) from None

    def where(self, column: str, row: int) -> str:
        options = self.options
        if options.wide and header_key(column) == header_key(options.target or ""):
            whose, when = (  # Its rows are not the file's.
                self.first(pl.col("row") == row, self.raw(name))[1]
                for name in (options.client or "", options.time_columns[0])
            )
            return f"{self.name}: {whose!r} at {when}"
        name, row = self._place(row)
        return f"{name}: {column!r} in row {row:,}"

    def row_name(self, row: int) -> str:
        return "{}, row {:,}".format(*self._place(row))

    def _as_written(self, column: str) -> pl.Expr:
        if (dtype := self._type(column)).is_nested() or dtype == pl.Object:
            raise DataError(f"{self.name}: {column!r} holds {dtype}. Give numbers or text.")
        text = self.raw(column).cast(pl.String)
        return text.str.strip_suffix(".0") if dtype.is_float() else text

    def _place(self, row: int) -> tuple[str, int]:
        for part in self.parts[:-1]:
            if row <= part.rows:
                return part.name, row
            row -= part.rows
        return self.parts[-1].name, row

    @cached_property
    def _listed(self) -> dict[str, tuple[Label, ...]]:
        options = self.options
        encoding = options.encoding or Encoding()
        listed = {header_key(column): found for column, found in encoding.categories.items()}
        if options.target and encoding.classes and options.task != "regression":
            listed[header_key(options.target)] = encoding.classes
        return listed

    @cached_property
    def _commas(self) -> pl.Series | str | None:
        """The one decimal mark, if a cell needs it; or for each row whether it is a comma."""
        options = self.options
        if options.decimal:
            return options.decimal
        features = options.stated_features
        used = self.headers if features is None else (*features, options.target or "")
        keys = (
            set(map(header_key, used))
            - {""}
            - {header_key(name or "") for name in options.id_columns}
        )
        slots = [s for key in keys for s in self._slots.get(key, []) if is_textual(self._types[s])]
        part = pl.col(PART) if len(self.parts) > 1 else pl.lit(0)
        doubt = r"\d[.,]" if any(p.may_group_with_points for p in self.parts) else r"\d,"
        marks = pl.col(slots).cast(pl.String).str.contains(doubt).any()
        if not slots or not any(self.collect(self.frame.select(marks)).row(0)):
            return None
        rows = self.frame.with_columns(part.alias(PART), group=self.group(self.scope))
        cells = rows.select(PART, "group", pl.col(slots).cast(pl.String)).unpivot(
            index=[PART, "group"], value_name="text"
        )
        marked = cells.filter(pl.col("text").str.contains(r"\d[.,]")).drop("variable").unique()
        groups = decimal_commas(self.collect(marked), self.parts, self.scope != "file")
        with_comma = self.collect(
            rows.filter(pl.col("group").is_in(groups.implode())).select("row")
        )
        if len(with_comma) in (0, len(self)):
            return "," if len(with_comma) else "."
        return pl.repeat(False, self._height, eager=True).scatter(with_comma["row"] - 1, True)

    @property
    def _has_plain_points(self) -> bool:
        return not (
            self.options.missing or isinstance(self._commas, pl.Series) or self._commas == ","
        )

    def _read(self, column: str) -> pl.Expr:
        """A column of text as numbers. A table in memory reads each once, and plain ones fast."""
        if self._cells is None:
            return self.parsed(self.label(column))
        if (slot := self._slot(column)) not in self._numbers and self._has_plain_points:
            numbers = self._cells[slot].cast(pl.Float64, strict=False)
            if numbers.is_finite().sum() == self._cells[slot].count():
                self._numbers[slot] = numbers
        if slot not in self._numbers:
            text = self.label(column)
            cells = pl.DataFrame([self._cells["row"], self._cells[slot]]).with_columns(text=text)
            numbers = cells.select(self.parsed(pl.col("text"), as_plain_number)).to_series()
            others = (numbers.is_null() & cells["text"].str.contains(r"\d")).arg_true()
            if len(others):
                numbers.scatter(
                    others, cells[others].select(self.parsed(pl.col("text"))).to_series()
                )
            self._numbers[slot] = numbers
        if slot not in self._readings:
            self._readings[slot] = pl.lit(self._numbers[slot]).gather(pl.col("row") - 1)
        return self._readings[slot]

    def _slice(
        self, start: int, count: int, needs: Sequence[pl.Expr] | None = None
    ) -> pl.LazyFrame:
        """With the row numbers, and at least the columns that these expressions name."""
        known = self._rows or self._forms
        roots = (name for each in (*(needs or ()), *self._kept) for name in each.meta.root_names())
        names = list(known if needs is None else dict.fromkeys(roots))
        if self._rows:
            columns = [self._rows[name] for name in dict.fromkeys(["row", *names])]
            return pl.DataFrame(columns).slice(start, count).lazy()
        # Numbered after slicing: polars would otherwise read the file from its start.
        rows = self._source.slice(start, count).with_row_index("row", offset=start + 1)
        rows = rows.with_columns(self._tidy(name for name in names if name in known))
        return rows.filter(self._kept) if self._kept else rows

    def _tidy(self, slots: Iterable[str]) -> list[pl.Expr]:
        """One expression for all columns of a form, since building each takes long."""
        alike = defaultdict[tuple[pl.DataType, bool, bool], list[str]](list)
        for slot in slots:
            alike[self._forms[slot]].append(slot)
        return [_tidied(pl.col(names), *form).name.keep() for form, names in alike.items()]

    def _find_kind(self, column: str) -> Kind:
        dtype = self._type(column)
        if dtype.is_temporal():
            return "date"
        if dtype.is_numeric() or dtype == pl.Boolean:
            present = self.label(column).is_not_null()
            # The first rows nearly always settle it, which spares a pass for each column.
            places = (self._slice(0, count, [present]) for count in (1000, self._height))
            if not any(self.collect(rows.select(present.any())).item() for rows in places):
                return "empty"
            return "text" if dtype == pl.Boolean else "number"
        if not self.is_text(column):
            return "empty" if dtype == pl.Null else "other"
        cells, read = self._read(column), self._numbers.get(self._slot(column))
        if read is not None and len(self) and not read.has_nulls():
            return "number"
        text, number = self.raw(column), cells.is_not_null()
        unread = self._slice(0, self._height, [text]).filter(~number).filter(self._present(column))
        counts = unread.select(
            count=pl.len(),
            number_like=text.str.contains(NUMBER_LIKE).sum(),
            dates=text.str.contains(DATE_LIKE).sum(),
        )
        others, number_like, dates = self.collect(counts).row(0)
        numbers = self.series(number.sum()).item()
        if not others:
            return "number" if numbers else "empty"
        if 2 * dates > numbers + others:
            return "date"
        return "mixed" if numbers + 2 * number_like > others else "text"

    def _present(self, column: str) -> pl.Expr:
        return ~self.label(column).str.to_lowercase().is_in(MISSING_NUMBER)

    def _without_marks(self, numbers: pl.Expr) -> pl.Expr:
        marks = [labels.tidy(mark) for mark in self.options.missing]
        if numeric := [float(mark) for mark in marks if not isinstance(mark, str)]:
            return pl.when(~numbers.cast(pl.Float64).is_in(numeric)).then(numbers)
        return numbers

    def _type(self, column: str) -> pl.DataType:
        return self._types[self._slot(column)]

    def holds_labels(self, column: str) -> bool:
        """Whether it has text, or numbers whose type says that they are codes."""
        kind = self.kind(column)
        return kind == "text" or (
            header_key(column) in self._categorical and kind in ("number", "mixed")
        )

    def is_text(self, column: str) -> bool:
        return is_textual(self._type(column))

    def _slot(self, column: str) -> str:
        slots = self._slots.get(header_key(column), [])
        if not slots:
            hint = suggestion(column, filter(None, self.headers), "columns")
            raise DataError(f"{self.name} has no column {column!r}. {hint}")
        exact = slots if len(slots) == 1 else [s for s in slots if self.headers[int(s)] == column]
        if len(exact) != 1:
            raise DataError(f"{self.name} has {len(slots)} columns named {column!r}. Rename one.")
        return exact[0]


def _tidied(cells: pl.Expr, dtype: pl.DataType, by_hand: bool, marked: bool) -> pl.Expr:
    if not is_textual(dtype):
        return cells.fill_nan(None) if dtype.is_float() else cells
    text = cells.cast(pl.String).str.strip_chars()
    if by_hand:
        # After a separator and a space, the reader leaves a value's quotes on.
        quoted = pl.when(cells.str.contains(r'^\s+".*"\s*$'))
        text = quoted.then(text.str.strip_chars('"')).otherwise(text)
    return (unmarked(text) if marked else text).replace("", None)
