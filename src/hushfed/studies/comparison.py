"""From each seed's outcomes to a comparison's rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from hushfed.runs.comparison_record import CENTRALIZED, NON_PRIVATE, SPEC, Comparison, Row, Spread
from hushfed.studies.grid import Settings

Figures = Mapping[str, float | None]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """Of one row, for one seed."""

    figures: Figures = field(default_factory=dict)
    segments: Mapping[str, Figures] = field(default_factory=dict)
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
    metric = "accuracy" if any("accuracy" in row.figures for row in rows) else "mae"
    figures = {row.name: row.figures for row in rows}
    return Comparison(
        name=name,
        seeds=tuple(seeds),
        metric=metric,
        rows=rows,
        privacy_cost=_privacy_cost(figures, metric),
        notes=(*_notes(outcomes), *_untuned(figures)),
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
