"""A figure by round or by size, as places in per cent. parts.html draws them, at any width."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hushfed.report.evidence import Evidence
from hushfed.runs.measures import METRICS, leading_measure

MOST_POINTS = 500
Points = Sequence[tuple[int, float]]
Places = list[tuple[float, float]]


@dataclass(frozen=True, kw_only=True)
class Curve:
    caption: str
    exact: bool  # Else it follows from public settings and noised values alone.
    points: Places
    ticks: list[tuple[float, str]]
    levels: list[tuple[float, str]]
    limit: float | None = None
    others: dict[str, Places] = field(default_factory=dict)  # By their class in report.css.
    band: Places = field(default_factory=list)  # An outline around `points`.


def curves(run: Evidence) -> dict[str, Curve]:
    return dict(_curves(run))


def _curves(run: Evidence) -> Iterator[tuple[str, Curve]]:
    spec, log, privacy = run.spec, run.log, run.privacy
    if log and run.summary.stopped == "interrupted":
        # The log has figures for some rounds only, and the last need not be one of them.
        last = {"quality": run.quality, "epsilon": privacy and privacy.epsilon}
        log = [*log[:-1], log[-1] | last]

    def column(name: str, within: str | None = None, above: float = -math.inf) -> Points:
        found = [(n["round"], ((n.get(within) or {}) if within else n).get(name)) for n in log]
        return [(number, value) for number, value in found if value is not None and value > above]

    metric = leading_measure(run.quality) if run.quality else run.metric
    unit = "%" if metric == "accuracy" else ""
    if points := column(metric, "quality"):
        constant = (run.quality.get("baseline") or {}).get(metric)
        caption = f"Test {METRICS[metric]}" + (", and the baseline's" if constant else "")
        yield "quality", curve(points, caption, unit=unit, limit=constant)
    if points := column(run.metric, "client_quality"):
        caption = f"The clients' own {METRICS[run.metric]}"
        unit = "%" if run.metric == "accuracy" else ""
        yield "scores", curve(points, caption, unit=unit, exact=False)
    if privacy and spec.privacy and (points := column("epsilon")):
        budget, delta = spec.privacy.epsilon, spec.privacy.delta
        caption = "ε charged" + (", and the budget" if budget else "")
        points = [(0, privacy.epsilon_inherited or 0.0), *points]
        yield "epsilon", curve(points, caption, limit=budget, exact=False)
        # Below this, the accountant's δ is its own rounding.
        if budget and (points := column("delta", above=delta * 1e-5)):
            caption = f"δ reached at ε = {budget:g}, and its limit"
            yield "delta", curve(points, caption, limit=delta, log=True, exact=False)
    updates = not spec.works_on_cells  # The answers to different queries cannot be compared.
    if updates and (points := column("v_c", above=0)):
        yield "v_c", curve(points, "V_c, the variance between updates", log=True)
    if updates and (points := column("u_c", above=0)):
        yield "u_c", curve(points, "U_c, the squared mean update", log=True)
    if spec.aggregation.clip == "adaptive" and (points := column("clip", above=0)):
        yield "clip", curve(points, "The adaptive clip", log=True, exact=False)
    if (spec.schedule or spec.controller) and (points := column("cohort")):
        yield "cohort", curve(points, "The planned cohort", exact=False)
    if points := column("included"):
        yield "included", curve(points, "Updates included")
    if any(run.round_seconds):
        real = run.setting == "deployed"
        caption = f"Seconds a round, {'measured' if real else 'modelled'}"
        yield "seconds", curve(column("seconds" if real else "round_seconds"), caption)


def curve(
    points: Points,
    caption: str,
    *,
    unit: str = "",
    limit: float | None = None,
    log: bool = False,
    exact: bool = True,
) -> Curve:
    def scaled(value: float) -> float:
        return math.log10(value) if log else value * (100 if unit == "%" else 1)

    values = [scaled(value) for _, value in points] + ([scaled(limit)] if limit else [])
    levels, last = round_ticks(min(values), max(values), whole=log), points[-1][0]

    def height(value: float) -> float:
        return round(100 * (levels[-1] - value) / (levels[-1] - levels[0]), 2)

    def label(level: float) -> str:
        if log:
            return f"1e{level:g}" if abs(level) > 3 else f"{10**level:g}"
        return f"{level:g}{unit}"

    shown = [*points[: -1 : 1 + len(points) // MOST_POINTS], points[-1]]
    return Curve(
        caption=caption,
        exact=exact,
        points=[(round(100 * number / last, 2), height(scaled(value))) for number, value in shown],
        ticks=[
            (100 * n / last, f"{n:,.0f}") for n in round_ticks(0, last, whole=True) if n <= last
        ],
        levels=[(height(level), label(level)) for level in levels],
        limit=height(scaled(limit)) if limit else None,
    )


def round_ticks(
    low: float, high: float, whole: bool, most: int = 4, flat: float = 1e-4
) -> list[float]:
    """Round numbers, from at most `low` to at least `high`, with about `most` steps or fewer."""
    if high - low <= flat * abs(high):  # Flat, as far as a label could tell.
        low, high = (low - 1, high + 1) if low < 0 else (0, high or 1)
    rough = max((high - low) / most, 1 if whole else 1e-300)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
