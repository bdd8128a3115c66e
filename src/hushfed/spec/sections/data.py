"""Where the rows are, and what their columns mean."""

from typing import Annotated, Literal

from msgspec import Meta, field

from hushfed.spec.sections.keys import (
    Column,
    Columns,
    Count,
    File,
    Flag,
    Labels,
    Positive,
    Range,
    Section,
    Share,
    Task,
    Text,
)

# Not tuple[str, str]: in a union with constrained text, that crashes msgspec's garbage collection.
DateAndClock = Annotated[
    tuple[str, ...], Meta(min_length=2, max_length=2, description="two column names")
]
DAY = 86_400  # Seconds.
MAX_READINGS = 100_000
Readings = Annotated[
    int, Meta(ge=1, le=MAX_READINGS, description=f"a whole number from 1 to {MAX_READINGS:,}")
]
InputType = Literal["float", "uint8", "integer"]
Shape = Annotated[tuple[Count, ...], Meta(max_length=8, description="a list of sizes")]


class Encoding(Section, frozen=True, kw_only=True):
    """The encoding turns a table's columns into numbers. Whatever you leave out is taken from the
    data.
    """

    source: Literal["data", "public"] = "data"
    """Set `"public"` once the encoding reveals nobody's extreme value or rare category. Until then
    it is outside the guarantee.
    """
    scale: Literal["ranges", "private", "level"] = "ranges"
    """With `"private"`, numeric columns and the target are scaled by noised statistics that the run
    pays for, so they need no range. A range that is given is still used, and costs nothing. A
    forecast has `"level"`: each window is scaled by its own mean.

    Default: `"ranges"`; `"level"` for a forecast
    """
    classes: Labels | None = None
    """The target's values, in the order of the model's outputs.

    Default: from the data
    """
    target_range: Range | None = None
    """`[lowest, highest]` of a regression target.

    Default: from the data
    """
    optional: Columns = ()
    """Numeric features that may be missing. The model is told when they are.

    Default: from the data
    """
    numeric: Columns = ()
    """Numeric features that have no range, for `scale = "private"`.

    Default: from the data
    """
    segments: Labels = ()
    """The values of `data.segment` for which statistics and private quality are also given.

    Default: from the data
    """
    ranges: dict[str, Range] = field(default_factory=dict)
    """`column = [lowest, highest]` for each numeric feature.

    Default: from the data
    """
    categories: dict[str, Labels] = field(default_factory=dict)
    """`column = [values]` for each categorical feature.

    Default: from the data
    """

    @property
    def columns(self) -> tuple[str, ...]:
        """The features, in the order in which rows hold them."""
        return *self.ranges, *self.numeric, *self.categories

    @property
    def category_counts(self) -> tuple[int, ...]:
        """For each of `columns`: 0 if it is numeric, or else its categories and one for others."""
        counts = (len(listed) + 1 for listed in self.categories.values())
        return *(0,) * (len(self.ranges) + len(self.numeric)), *counts

    @property
    def is_derived(self) -> bool:
        """Whether it tells anything of the data, and was not declared public."""
        told = self.columns or self.classes or self.target_range or self.segments
        return (bool(told) or self.scale != "ranges") and self.source != "public"


class Partition(Section, frozen=True, kw_only=True):
    """A partition makes clients up for data that has none."""

    scheme: Literal["iid", "shards", "dirichlet"] = "iid"
    """`"iid"`, `"shards"` of rows sorted by target, or `"dirichlet"` shares of each class."""
    clients: Count
    """How many clients."""
    examples: Count | None = None
    """Rows for each client.

    Default: all rows, evenly
    """
    shards: Count = 2
    """Shards for each client."""
    alpha: Positive = 0.5
    """The Dirichlet concentration. Lower is more skewed."""
    repeat: Flag = False
    """Reuses rows, to make more clients than the data could otherwise fill."""


class Window(Section, frozen=True, kw_only=True):
    """Makes each example a window of one client's readings, in the order of `data.time`. The target
    is at its midpoint, or with a `horizon` after its end.
    """

    length: Readings
    """Readings in a window."""
    horizon: Readings | None = None
    """Makes it a [forecast](guides/forecasts.md) of this many future readings of the target."""
    period: Readings | None = None
    """For a forecast, the readings after which the pattern repeats, such as 24 for hourly ones.

    Default: a day by `step`, or a week of daily readings; else `horizon`, or at most `length`
    """
    stride: Count = 1
    """Readings from one window's start to the next."""
    step: Positive | None = None
    """The time between readings: in seconds, or in the unit of a column of numbers. No window
    crosses a gap of over one and a half steps.

    Default: each client's median
    """

    @property
    def span(self) -> int:
        """The readings that one example touches."""
        return self.length + (self.horizon or 0)

    @property
    def seasonal_period(self) -> int:
        if self.period:
            return self.period
        natural = natural_period(self.step) if self.step else None
        return (
            natural if natural and natural <= self.length else min(self.horizon or 1, self.length)
        )


def natural_period(step: float) -> int | None:
    """The readings in a day, a week or a year, for readings that are `step` seconds apart."""
    if step <= DAY / 2:
        return round(DAY / step)
    return {1: 7, 7: 52, 28: 12, 29: 12, 30: 12, 31: 12}.get(round(step / DAY))


class NamedInput(Section, frozen=True, kw_only=True):
    """One of several inputs by name, such as the array `x.input_ids`."""

    shape: Shape
    """The shape of one of its rows."""
    type: InputType = "float"
    """`"float"`, `"uint8"` or `"integer"`."""


class ArrayForm(Section, frozen=True, kw_only=True):
    """Describes the rows of an `.npz`, for a coordinator that has none. `init` writes it."""

    shape: Shape = ()
    """The shape of one row of `x`."""
    type: InputType = "float"
    """The type of `x`: `"float"`, `"uint8"` or `"integer"`."""
    target_shape: Shape = ()
    """The shape of one row of `y`, in regression and for [sequences](models.md#sequences)."""
    inputs: dict[str, NamedInput] | None = None
    """In place of `shape` and `type`, where the inputs have names."""


class Data(Section, frozen=True, kw_only=True):
    """An `.npz` holds arrays `x` and `y`, and optionally `client`, `segment`, `person`, `account`
    and `time`. It needs no column keys.
    """

    path: File | None = None
    """A `.csv`, `.tsv`, `.xlsx`, `.xls`, `.parquet` or `.npz` file, a file of Stata, SPSS or SAS,
    or a folder of them, such as one file per client.
    """
    test_path: File | None = None
    """Test data of the same form."""
    holdout: Share = 0.0
    """The share set aside for testing, in place of `test_path`. Each client is held out with this
    probability.
    """
    holdout_by: Literal["clients", "rows", "time"] = "clients"
    """Whole `"clients"`, random `"rows"` of each client, or each client's latest by `"time"`."""
    task: Task | None = None
    """`"classification"`, `"regression"`, or `"statistics"`, which describes every feature and has
    no target. Needed where a target's whole numbers could be classes or amounts.

    Default: from the loss, the encoding or the target
    """
    client: Column | None = None
    """The column that says whose row it is. In a folder, a file without it is one client."""
    target: Column | None = None
    """The column to predict. Rows without a target are dropped and counted."""
    features: Columns | None = None
    """The model's inputs.

    Default: those of a public encoding or of a forecast's, or else every other column
    """
    segment: Column | None = None
    """A column by whose values quality is also given."""
    person: Column | None = None
    """The column that names a row's person, for `privacy.unit = "person"` or `"person-at-site"`."""
    account: Column | None = None
    """The column that names a row's account, for `privacy.unit = "account"`."""
    time: Column | DateAndClock | None = None
    """The column that orders rows for `holdout_by = "time"` and for windows; or two, as in
    `["Date", "Time"]`.
    """
    time_format: Text | None = None
    """A strftime pattern, such as `"%d/%m/%Y %H:%M"`. A pattern for the day alone, such as
    `"%d/%m/%Y"`, also reads a time of day after it. `"spreadsheet"` reads serial numbers, such as
    45302.5.

    Default: detected
    """
    decimal: Literal[".", ","] | None = None
    """The decimal mark, `"."` or `","`.

    Default: detected
    """
    totals: Literal["drop", "keep"] | None = None
    """Whether to `"drop"` or to `"keep"` every row that is called Total, Sum or Average.

    Default: dropped if it adds up
    """
    charset: Text | None = None
    """The character set of a text file, such as `"cp1252"` or `"utf-16"`.

    Default: UTF-8
    """
    sheet: Text | None = None
    """The sheet of a workbook.

    Default: the one that has the columns
    """
    columns: Columns | None = None
    """The names of all columns, in order, for a file that has no header."""
    wide: Flag | None = None
    """Says that each column but `time` holds one client's readings, with the client's id as its
    header. `client` and `target` are then names of your choice.
    """
    marked: Columns | None = None
    """Numeric columns whose cells may have a currency sign, or be a bound such as `> 89`, which
    counts as 89.
    """
    categorical: Columns | None = None
    """Columns that hold codes, and so are categories even where their cells are numbers."""
    missing: Labels = ()
    """Further values that mean "missing", such as `-999`."""
    encoding: Encoding | None = None
    partition: Partition | None = None
    window: Window | None = None
    arrays: ArrayForm | None = None

    @property
    def horizon(self) -> int | None:
        return self.window.horizon if self.window else None

    @property
    def stated_features(self) -> tuple[str, ...] | None:
        """None where the rows, or a public encoding and the file's order, have yet to tell."""
        if self.horizon:
            return self.features or (self.encoding or Encoding()).columns
        return self.features or None

    @property
    def is_table(self) -> bool:
        """Once it is complete. A forecast needs no features."""
        return bool(self.features or self.horizon)

    @property
    def id_columns(self) -> tuple[str | None, ...]:
        return self.client, self.segment, self.person, self.account

    @property
    def time_columns(self) -> tuple[str, ...]:
        return (self.time,) if isinstance(self.time, str) else self.time or ()
