"""A table of device figures by client, and optionally by hour."""

import unicodedata
from dataclasses import dataclass

import numpy as np
import polars as pl

from hushfed.data.clients import Array, Indices, checksum
from hushfed.data.files import existing
from hushfed.data.opening import open_table
from hushfed.data.raw import header_key
from hushfed.data.table import Table
from hushfed.errors import DataError, suggestion
from hushfed.learning.metrics import label_text
from hushfed.spec.schema import Data, Label
from hushfed.spec.sections.population import DAILY, DROPOUTS, RATES

DAY = 86_400
LIMITS = {
    **dict.fromkeys((*DAILY, "battery", *DROPOUTS), (0.0, 1.0)),
    **dict.fromkeys((*RATES, "battery_wh"), (1e-9, 1e12)),
    **dict.fromkeys(("compute_watts", "radio_watts"), (0.0, 1e12)),
    "hour": (0.0, 1e6),
}
WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


@dataclass(frozen=True)
class Trace:
    """A row holds until the client's next. After the last day, the first comes again."""

    period: int  # In seconds.
    starts: Indices  # Each row's client times the period, plus its second. They rise.
    figures: dict[str, Array]  # NaN where a cell is empty.
    edges: Indices  # Each client's first row, and then the count of rows.

    @property
    def traced(self) -> int:
        return int(np.count_nonzero(np.diff(self.edges)))

    def at(self, clients: Indices, seconds: float) -> dict[str, Array]:
        begin, end = self.edges[clients], self.edges[clients + 1]
        now, rows = clients * self.period + int(seconds % self.period), begin - 1
        # A bisection within each client's own rows, which lie together in the cache.
        for bit in reversed(range(int((end - begin).max(initial=0)).bit_length())):
            rows += (self.starts.take(rows + (1 << bit), mode="clip") <= now) << bit
        rows = np.where((rows < begin) | (rows >= end), end - 1, rows)
        return {name: np.where(begin < end, v[rows], np.nan) for name, v in self.figures.items()}

    def fingerprint(self, start: int) -> int:
        return checksum(self.starts, *self.figures.values(), start=start)


def read_trace(file: str, names: Array) -> Trace:
    """`names` has the training clients' ids. Other clients' rows are left out."""
    table = open_table(existing(file), Data(client="client"))
    ids = table.codes("client")
    headers = {header_key(header).replace(" ", "_"): header for header in table.headers if header}
    for key, header in headers.items():
        if key != "client" and key not in LIMITS:
            raise DataError(
                f"{table.name} has the column {header!r}, which is no device figure. "
                f"Remove or rename it. {suggestion(key, LIMITS, 'figures')}"
            )
    figures = {name: _column(table, name, headers[name]) for name in LIMITS if name in headers}
    hours = figures.pop("hour", np.zeros(len(table)))
    if np.isnan(hours).any():
        row, _ = table.first(table.number("hour").is_null(), table.raw("hour"))
        raise DataError(f"{table.where('hour', row)} is empty. Fill it in, or remove the row.")
    numbers = {_id(name): number for number, name in enumerate(names.tolist())}
    clients = np.array([numbers.get(_id(name), -1) for name in ids.names], np.int64)
    clients, seconds = clients[ids.codes], np.rint(hours * 3600).astype(np.int64)
    if not (clients >= 0).any():
        raise DataError(
            f"{table.name} names none of the training clients, such as {next(iter(numbers))!r}. "
            "Write their ids as the data does."
        )
    period = (int(seconds.max()) // DAY + 1) * DAY
    starts = clients * period + seconds
    rows = np.argsort(starts, kind="stable")[np.count_nonzero(clients < 0) :]
    if len(twice := rows[1:][np.diff(starts[rows]) == 0]):
        raise DataError(
            f"{table.name} has two rows for the client {str(names[clients[twice[0]]])!r} at hour "
            f"{hours[twice[0]]:g}. Remove one, or tell them apart in the column 'hour'."
        )
    figures = {name: values[rows] for name, values in figures.items()}
    return Trace(
        period, starts[rows], figures, clients[rows].searchsorted(np.arange(len(names) + 1))
    )


def _id(name: Label) -> str:
    return unicodedata.normalize("NFC", label_text(name))


def _column(table: Table, name: str, header: str) -> Array:
    values, (lowest, highest) = table.number(header), LIMITS[name]
    if name in DAILY:
        words = table.label(header).cast(pl.String).str.to_lowercase()
        values = pl.coalesce(words.replace_strict(WORDS, default=None), values)
    wrong = table.label(header).is_not_null() & ~values.is_between(lowest, highest).fill_null(False)
    if table.series(wrong).any():
        row, cell = table.first(wrong, table.raw(header))
        also = ", or yes or no" if name in DAILY else ""
        raise DataError(
            f"{table.where(header, row)} is {str(cell)!r}. "
            f"Give a number from {lowest:g} to {highest:g}{also}."
        )
    return table.array(values, np.float64)
