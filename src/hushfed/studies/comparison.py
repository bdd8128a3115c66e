"""From each seed's outcomes to a comparison's rows, its tables and its files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

import polars as pl

from hushfed.data.writers import table_bytes
from hushfed.privacy.statement import rounded_up
from hushfed.report.rendering import render
from hushfed.report.wording import METRICS, figure, headline_of, size
from hushfed.runs.comparison_record import CENTRALIZED, NON_PRIVATE, SPEC, Comparison, Row, Spread
from hushfed.runs.folder import write_atomically, write_record
from hushfed.runs.measures import guess_of, shortfall
from hushfed.studies.folder import CompareFolder
from hushfed.studies.grid import Settings

Figures = Mapping[str, float | None]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """Of one row, for one seed."""

    figures: Figures = field(default_factory=dict)
    segments: Mapping[str, Figures] = field(default_factory=dict)
    baseline: Figures = field(default_factory=dict)
    epsilon: float | None = None
    failure: str | None = None
    notes: tuple[str, ...] = ()


def gather(
    name: str,
    seeds: Sequence[int],
    outcomes: Mapping[str, Sequence[Outcome]],
    settings: Mapping[str, Settings],
) -> Comparison:
    rows = tuple(_row(row, settings.get(row, {}), found) for row, found in outcomes.items())
    metric = headline_of([name for row in rows for name in row.figures])
    figures = {row.name: row.figures for row in rows}
    baseline = _spreads([outcome.baseline for outcome in outcomes[SPEC] if outcome.baseline])
    return Comparison(
        name=name,
        seeds=tuple(seeds),
        metric=metric,
        rows=rows,
        privacy_cost=_privacy_cost(figures, metric),
        baseline=baseline,
        notes=(*_unbeaten(figures, baseline), *_notes(outcomes), *_untuned(figures)),
    )


def _row(name: str, settings: Settings, outcomes: Sequence[Outcome]) -> Row:
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    failure = f"{failures[0]} in {len(failures)} of {len(outcomes)}" if failures else None
    # A segment may be missing from one seed's holdout. A mean without a failed seed would flatter.
    by_segment: dict[str, list[Figures]] = {}
    for outcome in () if failure else outcomes:
        for segment, figures in outcome.segments.items():
            by_segment.setdefault(segment, []).append(figures)
    return Row(
        name=name,
        settings=settings,
        failure=failure,
        epsilon=max((o.epsilon for o in outcomes if o.epsilon is not None), default=None),
        figures={} if failure else _spreads([outcome.figures for outcome in outcomes]),
        segments={segment: _spreads(found) for segment, found in by_segment.items()},
    )


def _spreads(seeds: Sequence[Figures]) -> dict[str, Spread]:
    """Without the figures that are undefined for some seed."""
    spreads = {}
    for name in dict.fromkeys(name for figures in seeds for name in figures):
        values = [figures[name] for figures in seeds if name in figures]
        finite = tuple(float(v) for v in values if v is not None and math.isfinite(v))
        if len(finite) == len(values):
            deviation = stdev(finite) if finite[1:] else None
            spreads[name] = Spread(mean=fmean(finite), deviation=deviation, values=finite)
    return spreads


def _privacy_cost(rows: Mapping[str, Mapping[str, Spread]], metric: str) -> dict[str, Spread]:
    """Seed by seed, so that the holdout's own spread cancels."""
    private, plain, sign = rows[SPEC], rows.get(NON_PRIVATE, {}), 1 if metric == "accuracy" else -1
    return _spreads(
        [
            {group: sign * (without - under)}
            for group in ("unusual", "others")
            if group in private and group in plain
            for without, under in zip(plain[group].values, private[group].values, strict=True)
        ]
    )


def _unbeaten(
    rows: Mapping[str, Mapping[str, Spread]], baseline: Mapping[str, Spread]
) -> Iterator[str]:
    """By the means over the seeds, and for classes by what does not depend on their balance."""
    constant = {name: spread.mean for name, spread in baseline.items()}
    for name, figures in rows.items():
        means = {metric: figures[metric].mean for metric in METRICS if metric in figures}
        if "log_loss" in means:
            del means["accuracy"]
        if means and (sentence := shortfall(means | {"baseline": constant})):
            yield f"{name}: {sentence}"


def baseline_sentence(comparison: Comparison) -> str | None:
    names = [name for name in _columns(comparison) if name in comparison.baseline]
    figures = (f"{METRICS[n]} {_text(comparison, n, comparison.baseline[n])}" for n in names)
    guess = guess_of(comparison.baseline).capitalize()
    return f"{guess} has {', '.join(figures)}." if names else None


def _untuned(rows: Mapping[str, Mapping[str, Spread]]) -> Iterator[str]:
    own, central = (rows[name].get("loss") for name in (SPEC, CENTRALIZED))
    if own and central and central.mean - own.mean > abs(own.mean) / 20:
        yield (
            f"{CENTRALIZED}: its loss is above the spec's, so it is no upper bound here. It is not "
            "tuned, and the spec's rates may not suit it."
        )


def _notes(outcomes: Mapping[str, Sequence[Outcome]]) -> Iterator[str]:
    """Of each row's first seed, or its first that failed."""
    shared = outcomes[SPEC][0].notes
    for name, found in outcomes.items():
        for note in next((o for o in found if o.failure), found[0]).notes:
            if name == SPEC or note not in shared:
                yield f"{name}: {note}"


Cells = list[list[str]]  # The first line has the headers.
HEADERS = METRICS | {
    "worst_tenth": "worst tenth",
    "worst_tenth_by_luck": "the same by luck",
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
BY_CLIENT = ("worst_tenth", "worst_tenth_by_luck", "personalised")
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
        baseline=baseline_sentence(comparison),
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
