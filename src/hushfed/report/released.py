"""The private quality and the statistics, as tables and charts. ε covers all of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from hushfed.report.curves import Curve, Places, round_ticks
from hushfed.report.estimates import Estimate, Figures, measures_in, parts_of
from hushfed.report.evidence import Records, Statistics
from hushfed.report.tables import MOST_CLASSES, MOST_SEGMENTS, Cell, Table
from hushfed.runs.measures import METRICS

MOST_CATEGORIES = 30
CATEGORIES_BY_SEGMENT = 5
HISTOGRAM_BINS = 32  # At most.
TAIL = 0.01  # The share at each end that a histogram may leave out, lest it flatten the rest.
ESTIMATE = ("value", "low", "high")
QUANTILES = {"0.1": "10%", "0.25": "25%", "0.5": "median", "0.75": "75%", "0.9": "90%"}


@dataclass(frozen=True)
class Column:
    name: str
    figures: Table | None  # None where the noise drowns them all.
    histogram: Curve | None
    by_segment: Table | None


@dataclass(frozen=True)
class Released:
    quality: Table | None
    calibration: list[Curve]
    columns: list[Column]


def released(records: Records) -> Released:
    quality, segment = records.private_quality or {}, records.spec.data.segment or "segment"
    return Released(
        _quality(quality, segment),
        list(_calibration(quality)),
        list(_columns(records.statistics, segment)) if records.statistics else [],
    )


def _quality(quality: Figures, segment_column: str) -> Table | None:
    if not (names := measures_in(quality)):
        return None

    def cells(figures: Figures) -> list[Cell]:
        return [_cell(figures.get(name), name == "accuracy") for name in names]

    segments = [(name, own) for name, own in quality.get("segments", {}).items() if own]
    return Table(
        [segment_column, *(METRICS[name] for name in names)],
        [(name, cells(own)) for name, own in segments[:MOST_SEGMENTS]],
        cells(quality),
        len(segments[MOST_SEGMENTS:]),
        cells(quality["baseline"]),
    )


def _calibration(quality: Figures) -> Iterator[Curve]:
    """A well calibrated model's line follows the diagonal."""
    for label, bins in list(quality.get("calibration", {}).items())[:MOST_CLASSES]:
        if len(bins) < 2:
            continue
        # The outer bins reach to 0 and 1, however far inside those their rows lie.
        middles = [(one["low"] + one["high"]) / 2 for one in bins]
        for place, inner, outer in ((0, "high", "low"), (-1, "low", "high")):
            if bins[place][outer] in (0, 1) and len(bins) > 2:
                beside = bins[1 if place == 0 else -2]
                half = min(abs(one["high"] - one["low"]) for one in (beside, bins[place])) / 2
                middles[place] = bins[place][inner] + (half if place else -half)
        shares = [one["observed"] for one in bins]
        ticks = round_ticks(0, min(max(*middles, *(s["high"] for s in shares)), 1), whole=False)
        xs = [100 * middle / ticks[-1] for middle in middles]
        yield Curve(
            caption=f"The observed share of class “{label}”, by predicted probability",
            exact=False,
            **_line_and_band(xs, shares, ticks[-1]),
            ticks=[(100 * tick / ticks[-1], _percent(tick)) for tick in ticks],
            levels=_levels(ticks),
            others={"diagonal": [(0, 100), (100, 0)]},
        )


def _columns(statistics: Statistics, segment_column: str) -> Iterator[Column]:
    segments = list(statistics.segments.items())
    for name, figures in statistics.columns.items():
        own = {segment: found for segment, some in segments if (found := some["columns"].get(name))}
        yield Column(
            name,
            _figures(figures),
            histogram_of(figures["histogram"]) if figures.get("histogram") else None,
            _by_segment(figures, own, segment_column),
        )


def _figures(column: Figures) -> Table | None:
    rows = [(title, [_cell(found)]) for title, found in _amounts(column).items()]
    shares = _commonest(column.get("shares", {}))
    rows += [(label, [_share(column["shares"][label])]) for label in shares[:MOST_CATEGORIES]]
    if rarer := len(shares[MOST_CATEGORIES:]):
        rows.append((f"{rarer:,} rarer categories", [Cell("in statistics.json")]))
    if "missing" in column:
        rows.append(("(missing)", [_cell(column["missing"], percent=True)]))
    return Table([], rows) if rows else None


def _by_segment(column: Figures, segments: Mapping[str, Figures], title: str) -> Table | None:
    amounts = [name for name in ("mean", "deviation", "median") if name in _amounts(column)]
    labels = _commonest(column.get("shares", {}))[:CATEGORIES_BY_SEGMENT]

    def cells(own: Figures) -> list[Cell]:
        shares = [*(own.get("shares", {}).get(label) for label in labels), own.get("missing")]
        return [_cell(_amounts(own).get(n)) for n in amounts] + [_cell(s, True) for s in shares]

    rows = [(name, cells(own)) for name, own in segments.items()]
    header = [title, *amounts, *labels, "(missing)"]
    return Table(header, rows[:MOST_SEGMENTS], (), len(rows[MOST_SEGMENTS:])) if rows else None


def _amounts(column: Figures) -> dict[str, Estimate]:
    moments = {name: column[name] for name in ("mean", "deviation") if name in column}
    quantiles = column.get("quantiles", {})
    return moments | {title: quantiles[at] for at, title in QUANTILES.items() if at in quantiles}


def _commonest(shares: Mapping[str, Estimate]) -> list[str]:
    return sorted(shares, key=lambda label: -shares[label]["value"])


def histogram_of(histogram: Figures) -> Curve | None:
    """The released bins hold about equal shares. They are spread over bins of one width."""
    if not histogram["shares"]:
        return None
    edges = np.array(histogram["edges"], float)
    value, low, high = (np.array([s[key] for s in histogram["shares"]]) for key in ESTIMATE)
    below = np.r_[0, value.cumsum()]
    first = min(np.flatnonzero(below <= TAIL * below[-1])[-1], len(value) - 1)
    last = max(np.flatnonzero(below >= (1 - TAIL) * below[-1])[0], first + 1)
    # A bin for the value zero alone lies closely around it.
    edges[abs(edges) < 1e-9 * (edges[last] - edges[first])] = 0
    whole = bool((edges == edges.round()).all())
    grid = np.array(round_ticks(edges[first], edges[last], whole, HISTOGRAM_BINS, flat=0))
    widths = np.diff(edges).clip(1e-9 * (grid[1] - grid[0]))
    spread = np.diff(((grid[:, None] - edges[:-1]) / widths).clip(0, 1), axis=0)
    middle = spread @ value
    under, over = (np.sqrt(spread**2 @ (value - end) ** 2) for end in (low, high))
    ends = zip(middle, (middle - under).clip(0), middle + over, strict=True)
    shares = [dict(zip(ESTIMATE, map(float, three), strict=True)) for three in ends]
    levels = round_ticks(0, max(share["high"] for share in shares), whole=False)

    def place(amount: float) -> float:
        return float(100 * (amount - grid[0]) / (grid[-1] - grid[0]))

    xs = [place(edge) for pair in pairwise(grid) for edge in pair]
    ticks = [
        t for t in round_ticks(grid[0], grid[-1], whole, 5, flat=0) if -0.01 < place(t) < 100.01
    ]
    beyond = 1 - middle.sum()
    return Curve(
        caption=f"The share of the units in bins of width {_amount(grid[1] - grid[0])}"
        + (f"; {beyond:.0%} lie outside" if beyond > 0.005 else ""),
        exact=False,
        **_line_and_band(xs, [share for share in shares for _ in range(2)], levels[-1]),
        ticks=[(place(tick), _amount(tick)) for tick in ticks],
        levels=_levels(levels),
    )


def _line_and_band(xs: Sequence[float], shares: Sequence[Estimate], top: float) -> dict[str, Any]:
    def places(key: str) -> Places:
        heights = (100 - 100 * share[key] / top for share in shares)
        return [(round(x, 2), round(y, 2)) for x, y in zip(xs, heights, strict=True)]

    return {"points": places("value"), "band": places("high") + places("low")[::-1]}


def _amount(value: float) -> str:
    """A year has no separator."""
    return f"{value:z,.10g}" if abs(value) >= 10_000 else f"{value:z.10g}"


def _levels(ticks: Sequence[float]) -> list[tuple[float, str]]:
    return [(100 - 100 * tick / ticks[-1], _percent(tick)) for tick in ticks]


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


def _cell(estimate: Estimate | None, percent: bool = False) -> Cell:
    if estimate is None:
        return Cell("–")
    value, interval = parts_of(estimate, percent)
    return Cell(value, interval=interval)


def _share(estimate: Estimate) -> Cell:
    return replace(_cell(estimate, percent=True), bar=estimate["value"])
