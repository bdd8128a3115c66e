"""Each client's device figures at a moment: from a trace, else its segment's, else everyone's."""

import math
import unicodedata
from dataclasses import dataclass

import numpy as np
import polars as pl
from msgspec.structs import asdict

from hushfed.data import labels
from hushfed.data.cells import header_key
from hushfed.data.clients import Array, Indices, checksum
from hushfed.data.dataset import Dataset
from hushfed.data.files import existing
from hushfed.data.sources import open_table
from hushfed.data.table import Table
from hushfed.errors import DataError, SpecError, suggestion
from hushfed.learning.metrics import label_text
from hushfed.randomness import Randomness
from hushfed.simulation.population.segments import names_of
from hushfed.spec.schema import Data, Label, Spec
from hushfed.spec.sections.population import DAILY, DROPOUTS, EVERYONE, RATES, Device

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

    def at(self, clients: Indices, seconds: float | Indices) -> dict[str, Array]:
        begin, end, rows = self._latest(clients, seconds)
        rows = np.where((rows < begin) | (rows >= end), end - 1, rows)
        return {name: np.where(begin < end, v[rows], np.nan) for name, v in self.figures.items()}

    def next_change(self, clients: Indices, seconds: Indices) -> Indices:
        """The second of each client's next row, or of the trace's end."""
        _, end, rows = self._latest(clients, seconds)
        following = self.starts.take(rows + 1, mode="clip") - clients * self.period
        following = np.where(rows + 1 < end, following, self.period)
        return np.asarray(seconds - seconds % self.period + following)

    def _latest(self, clients: Indices, seconds: float | Indices) -> tuple[Indices, ...]:
        """Each client's first row, the end of its rows, and the last row that has begun."""
        begin, end = self.edges[clients], self.edges[clients + 1]
        now, rows = clients * self.period + np.asarray(seconds % self.period, np.int64), begin - 1
        # A bisection within each client's own rows, which lie together in the cache.
        for bit in reversed(range(int((end - begin).max(initial=0)).bit_length())):
            rows += (self.starts.take(rows + (1 << bit), mode="clip") <= now) << bit
        return begin, end, rows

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


Figures = dict[str, Array]
PERFECT = {
    **dict.fromkeys((*DAILY, "battery", "battery_top"), 1.0),
    **dict.fromkeys((*RATES, "battery_wh"), math.inf),
    **dict.fromkeys((*DROPOUTS, "spread", "compute_watts", "radio_watts"), 0.0),
}


@dataclass(frozen=True)
class Devices:
    kinds: list[dict[str, tuple[float, ...]]]  # Each figure over equal parts of a day.
    kind_of: Array  # For each client.
    luck: Array | None  # Two standard normal values a client: for its speed, and for its link.
    trace: "Trace | None"

    def at(self, clients: Indices, seconds: float) -> Figures:
        day = seconds % 86_400
        now = [[v[int(day * len(v) // 86_400)] for v in kind.values()] for kind in self.kinds]
        figures = dict(zip(PERFECT, np.array(now).T.take(self.kind_of[clients], 1), strict=True))
        return self._with_own(figures, clients, seconds)

    @property
    def period(self) -> int:
        """The seconds after which every figure comes again."""
        return self.trace.period if self.trace else DAY

    def each_at(self, clients: Indices, seconds: Indices) -> tuple[Figures, Indices]:
        """Each client's figures at a second of its own, and the second until which they hold."""
        figures = {name: np.empty(len(clients)) for name in PERFECT}
        day, ends = seconds % DAY, np.full(len(clients), DAY)
        for place, kind in enumerate(self.kinds):
            who = np.flatnonzero(self.kind_of[clients] % len(self.kinds) == place)
            for name, values in kind.items():
                if len(values) == 1:
                    figures[name][who] = values[0]
                    continue
                part = day[who] * len(values) // DAY
                figures[name][who] = np.array(values)[part]
                ends[who] = np.minimum(ends[who], -(-(part + 1) * DAY // len(values)))
        until = seconds - day + ends
        if self.trace:
            until = np.minimum(until, self.trace.next_change(clients, seconds))
        return self._with_own(figures, clients, seconds), until

    def _with_own(self, figures: Figures, clients: Indices, seconds: float | Indices) -> Figures:
        if self.luck is not None:
            factors = np.exp(figures["spread"] * self.luck[:, clients])
            for rate, factor in zip(RATES, factors[[1, 0, 1]], strict=True):
                figures[rate] *= factor
        for name, values in (self.trace.at(clients, seconds) if self.trace else {}).items():
            for key in (name, "battery_top") if name == "battery" else (name,):
                figures[key] = np.where(np.isnan(values), figures[key], values)
        return figures


def load_devices(spec: Spec, dataset: Dataset) -> Devices | None:
    """None where the spec models no population. The dataset has its made-up segments already."""
    population, count = spec.population, len(dataset.clients.sizes)
    if not population.is_modelled:
        return None
    stated = dict(population.devices or {})
    everyone = stated.pop(EVERYONE, Device())
    trace, luck = None, None
    if population.trace:
        from hushfed.simulation.population.devices import read_trace  # It brings polars in.

        names = np.arange(count) if dataset.names is None else dataset.names
        trace = read_trace(population.trace, names)
    if any(population.stated("spread")):
        generator = Randomness(spec.setup_seed).generator("devices")
        luck = generator.standard_normal((count, 2), np.float32).T
    kinds = [*(_figures(everyone, device) for device in stated.values()), _figures(everyone)]
    return Devices(kinds, _kind_of(list(stated), dataset), luck, trace)


def _figures(*devices: Device) -> dict[str, tuple[float, ...]]:
    stated = {k: v for device in devices for k, v in asdict(device).items() if v is not None}
    stated["battery"], stated["battery_top"] = sorted(stated.get("battery", (1.0, 1.0)))
    return {name: tuple(np.ravel(stated.get(name, v)).tolist()) for name, v in PERFECT.items()}


def _kind_of(stated: list[str], dataset: Dataset) -> Array:
    """Each client's place among the stated segments, or -1."""
    if dataset.segments is None:
        if stated:
            raise SpecError(
                f"[population.devices] names the segment {stated[0]!r}, and the data has none. "
                f"Set data.segment, give each table a share, or call the table {EVERYONE!r}."
            )
        return np.broadcast_to(np.int8(-1), dataset.clients.sizes.shape)
    names = names_of(dataset.segments)
    places = labels.positions(names, stated)
    for place, name in enumerate(stated):
        if place not in places:
            raise SpecError(
                f"[population.devices] names the segment {name!r} twice, or the data has no such "
                f"segment. {suggestion(name, names, 'segments')}"
            )
    return np.array(places, np.int32)[dataset.segments.codes]
