"""A comparison as tables of text, for the terminal and the page, and as its files."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from hushfed.data.writers import table_bytes
from hushfed.privacy.statement import rounded_up
from hushfed.report.rendering import render
from hushfed.report.wording import METRICS, figure, size
from hushfed.runs.comparison_record import Comparison, Spread
from hushfed.runs.folder import write_atomically
from hushfed.runs.records import write_record
from hushfed.studies.folder import CompareFolder

Cells = list[list[str]]  # The first line has the headers.
HEADERS = METRICS | {
    "worst_tenth": "worst tenth",
    "personalised": "personalised, mean client",
    "bias": "bias",
    "round_seconds_p95": "p95 round, s",
    "disagreement": "disagreement",
    "drift": "drift",
    "bytes_up": "sent up",
}
BY_SEGMENT = {
    "included_share": "share of the included updates",
    "clip_rate": "clipping rate",
    "update_norm": "update norm, before the clip",
}
BY_CLIENT = ("worst_tenth", "personalised")
SHARES = ("bias", "disagreement", "included_share", "clip_rate")
MOST_SEGMENTS = 200


def write_comparison(folder: CompareFolder, comparison: Comparison) -> None:
    titles = {comparison.metric: METRICS[comparison.metric]} | BY_SEGMENT
    page = render(
        "comparison.html",
        spec=comparison,  # For the page's title.
        comparison=comparison,
        table=main_table(comparison),
        dots=_dots(comparison),
        cost=privacy_cost(comparison),
        by_segment={title: segment_table(comparison, name) for name, title in titles.items()},
        most_segments=MOST_SEGMENTS,
    )
    write_atomically(folder.page, page.encode())
    write_atomically(folder.table, table_bytes(_frame(comparison), folder.table))
    write_record(folder.record, comparison)


def main_table(comparison: Comparison) -> Cells:
    rows, names = comparison.rows, _columns(comparison)
    private = any(row.epsilon is not None for row in rows)
    table = [["", *(HEADERS[name] for name in names), *(["ε"] if private else [])]]
    for row in rows:
        cells = [_text(comparison, name, row.figures.get(name)) for name in names]
        cells[0] = row.failure or cells[0]
        epsilon = "" if row.epsilon is None else rounded_up(row.epsilon)
        table.append([row.name, *cells, *([epsilon] if private else [])])
    return table


def segment_table(comparison: Comparison, name: str) -> Cells:
    """A line for each segment that has this figure, and a column for each such row."""
    rows = [row for row in comparison.rows if any(name in own for own in row.segments.values())]
    segments = dict.fromkeys(s for row in rows for s, own in row.segments.items() if name in own)
    return [["", *(row.name for row in rows)]] + [
        [s, *(_text(comparison, name, row.segments.get(s, {}).get(name)) for row in rows)]
        for s in segments
    ]


def privacy_cost(comparison: Comparison) -> str | None:
    if len(cost := comparison.privacy_cost) < 2:
        return None
    unusual, others = (_text(comparison, comparison.metric, cost[g]) for g in ("unusual", "others"))
    unit = "points of accuracy" if comparison.metric == "accuracy" else "in MAE"
    gain = " A cost below 0 is a gain." if "-" in (unusual[0], others[0]) else ""
    return (
        f"Privacy costs {unusual} {unit} for the unusual tenth of the clients, whom the "
        f"centralized model fits worst, and {others} for the others.{gain}"
    ).replace("%", "")


def _columns(comparison: Comparison) -> list[str]:
    found = {name for row in comparison.rows for name in row.figures} | {comparison.metric}
    return [name for name in HEADERS if name in found]


def _text(comparison: Comparison, name: str, spread: Spread | None) -> str:
    if spread is None:
        return ""
    if name == "bytes_up":
        return size(spread.mean)
    name = "accuracy" if name in SHARES else comparison.metric if name in BY_CLIENT else name
    deviation = "" if spread.deviation is None else f" ± {figure(name, spread.deviation)}"
    return figure(name, spread.mean) + deviation


def _dots(comparison: Comparison) -> list[list[float]]:
    """Each row's seeds on one scale from 0 to 1, by the headline metric."""
    spreads = (row.figures.get(comparison.metric) for row in comparison.rows)
    rows = [spread.values if spread else () for spread in spreads]
    every = [value for values in rows for value in values] or [0.0]
    lowest, width = min(every), max(every) - min(every) or 1.0
    return [[(value - lowest) / width for value in values] for values in rows]


def _frame(comparison: Comparison) -> pl.DataFrame:
    def columns() -> Iterator[tuple[str, list[Any]]]:
        for name in ("name", "failure", "epsilon"):
            yield name, [getattr(row, name) for row in comparison.rows]
        for name in _columns(comparison):
            spreads = [row.figures.get(name) for row in comparison.rows]
            yield name, [spread and spread.mean for spread in spreads]
            yield f"{name}_deviation", [spread and spread.deviation for spread in spreads]

    return pl.DataFrame(dict(columns()))
