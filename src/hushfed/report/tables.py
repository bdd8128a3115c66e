"""The report's tables, as text. All of them are exact, and so outside the guarantee."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hushfed.report.evidence import Evidence
from hushfed.report.wording import COUNTS, METRICS, figure, shown_measures
from hushfed.runs.comparison_record import ALONE, CENTRALIZED, IID, NON_PRIVATE, SPEC, Spread
from hushfed.runs.measures import CONSTANT, guess_of, own_measures

MOST_SEGMENTS = 200
MOST_CLASSES = 20
CLASSES_INLINE = 3  # More get a table of their own, so that each fits a sheet of paper.
BASELINES = {
    SPEC: "This spec",
    NON_PRIVATE: "Without clip and noise",
    IID: "With rows shuffled among clients (IID)",
    CENTRALIZED: "Centralized, without privacy",
    ALONE: "Each client alone",
}
Figures = Mapping[str, Any]


@dataclass(frozen=True)
class Cell:
    text: str
    bar: float | None = None  # From 0 to 1.
    flag: str = ""
    interval: str = ""


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[tuple[str, Sequence[Cell]]]
    total: Sequence[Cell] = ()
    left_out: int = 0
    baseline: Sequence[Cell] = ()  # A constant guess's figures, below the total.
    guess: str = CONSTANT


Columns = Mapping[str, tuple[str, Callable[[Any], Cell]]]  # A figure's header and its form.


def tables(run: Evidence) -> dict[str, Table | None]:
    return {
        "comparison": _comparison(run),
        "quality": _quality(run),
        "recall": _recall(run),
        "shares": _shares(run),
        "participation": _participation(run),
    }


def _quality(run: Evidence) -> Table | None:
    tested, trained = run.quality.get("segments", {}), run.population.get("segments", {})
    drift, classes = run.population.get("drift") or {}, run.quality.get("recall", {})
    classes = classes if len(classes) <= CLASSES_INLINE else {}
    users = [name for quality in (run.quality, *tested.values()) for name in own_measures(quality)]

    def joined(quality: Figures, training: Figures, distance: float | None) -> Figures:
        clipping = {name: training.get(name) for name in ("clip_rate", "update_norm")}
        own = {f"own {name}": quality[name] for name in own_measures(quality)}
        return {**quality, **own, **_by_class(quality), **clipping, "drift": distance}

    shown: Columns = {
        "clients": ("tested clients", _whole),
        "examples": ("examples", _whole),
        **{m: (METRICS[m], _measure(m)) for m in shown_measures(run.quality)},
        **{f"own {name}": (name, _number) for name in users},
        **{f"recall {label}": (f"recall of {label}", _percent) for label in classes},
        "clip_rate": ("clipped", _share),
        "update_norm": ("update norm", _number),
        "drift": ("drift", _number),
    }
    drifts = drift.get("segments", {})
    segments = {
        name: joined(tested.get(name, {}), trained.get(name, {}), drifts.get(name))
        for name in {**tested, **trained}
    }
    whole = joined(run.quality, {**run.population, "clip_rate": run.clip_rate}, drift.get("mean"))
    baseline = run.quality.get("baseline") or {}
    return _by_segment(run, shown, segments, whole, "examples", baseline | _by_class(baseline))


def _recall(run: Evidence) -> Table | None:
    whole = run.quality.get("recall", {})
    if not CLASSES_INLINE < len(whole) <= MOST_CLASSES:
        return None

    def figures(quality: Figures) -> Figures:
        return _by_class(quality) | {"examples": quality["examples"]}

    columns: Columns = {f"recall {label}": (label, _percent) for label in whole}
    segments = {name: figures(own) for name, own in run.quality.get("segments", {}).items()}
    return _by_segment(run, columns, segments, figures(run.quality), "examples")


def _by_class(quality: Figures) -> dict[str, Any]:
    return {f"recall {label}": value for label, value in quality.get("recall", {}).items()}


def _shares(run: Evidence) -> Table | None:
    enrolled = (run.summary.deployment or {}).get("segments", {})
    segments = run.population.get("segments") or {s: {"clients": n} for s, n in enrolled.items()}
    segments = {
        name: own | {"short": "under-represented" if own.get("under_represented") else None}
        for name, own in segments.items()
    }
    columns: Columns = {
        "clients": ("clients", _whole),
        "invited": ("invited", _whole),
        "included": ("included", _whole),
        "population_share": ("share of clients", _share),
        "included_share": ("share of updates", _share),
        "short": ("bias", lambda text: Cell("", flag=text)),
    }
    return _by_segment(run, columns, segments, {}, "clients")


def _by_segment(
    run: Evidence,
    columns: Columns,
    segments: Mapping[str, Figures],
    whole: Figures,
    size: str,
    baseline: Figures | None = None,
) -> Table | None:
    """Without the columns that no line has, and with the largest segments only."""
    largest = set(sorted(segments, key=lambda s: -(segments[s].get(size) or 0))[:MOST_SEGMENTS])
    lines = [whole, *segments.values()]
    known = {k: v for k, v in columns.items() if any(own.get(k) is not None for own in lines)}

    def cells(own: Figures) -> list[Cell]:
        return [Cell("–") if own.get(k) is None else form(own[k]) for k, (_, form) in known.items()]

    table = Table(
        [run.spec.data.segment or "segment", *(header for header, _ in known.values())],
        [(name, cells(own)) for name, own in segments.items() if name in largest],
        cells(whole) if whole else (),
        len(segments) - len(largest),
        cells(baseline) if baseline else (),
        guess_of(baseline or {}),
    )
    return table if known else None


def _participation(run: Evidence) -> Table | None:
    columns = {title: [line[name] for line in run.log] for name, title in COUNTS.items()}
    known = {title: column for title, column in columns.items() if column and None not in column}
    most = max(map(sum, known.values()), default=0) or 1
    rows = [
        (
            title,
            [
                Cell(f"{sum(column):,}", sum(column) / most),
                _whole(min(column)),
                Cell(f"{sum(column) / len(column):,.1f}"),
                _whole(max(column)),
            ],
        )
        for title, column in known.items()
    ]
    return Table(["clients", "in all", "fewest in a round", "mean", "most"], rows) if rows else None


def _comparison(run: Evidence) -> Table | None:
    if (comparison := run.comparison) is None:
        return None
    rows, metric, constant = comparison.rows, comparison.metric, comparison.baseline
    titles = METRICS | {"worst_tenth": "worst tenth", "worst_tenth_by_luck": "the same by luck"}
    names = [n for n in titles if n == metric or any(n in row.figures for row in rows)]
    longest = max((r.figures[metric].mean for r in rows if metric in r.figures), default=0)
    longest = max(longest, constant[metric].mean if metric in constant else 0)
    longest = 1 if metric == "accuracy" else longest or 1

    def cell(name: str, spread: Spread | None, failure: str | None) -> Cell:
        if spread is None:
            return Cell("", flag=failure) if failure and name == metric else Cell("–")
        text = spread_in_words(metric if name.startswith("worst_tenth") else name, spread)
        return Cell(text, spread.mean / longest if name == metric else None)

    return Table(
        ["trained as", *(titles[name] for name in names)],
        [
            (BASELINES.get(r.name, r.name), [cell(n, r.figures.get(n), r.failure) for n in names])
            for r in rows
        ],
        baseline=[cell(n, constant.get(n), None) for n in names] if constant else (),
        guess=guess_of(constant),
    )


def spread_in_words(metric: str, spread: Spread) -> str:
    deviation = "" if spread.deviation is None else f" ± {figure(metric, spread.deviation)}"
    return figure(metric, spread.mean) + deviation


def _whole(value: int) -> Cell:
    return Cell(f"{value:,}")


def _measure(name: str) -> Callable[[float], Cell]:
    return _share if name == "accuracy" else lambda value: Cell(figure(name, value))


def _number(value: float) -> Cell:
    return Cell(figure("", value))


def _percent(value: float) -> Cell:
    return Cell(f"{value:.1%}")


def _share(value: float) -> Cell:
    return Cell(f"{value:.1%}", value)
