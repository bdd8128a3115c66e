"""The folds' scores as one ranked row for each point, and a finished search's files."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import mean, stdev
from typing import Any

import msgspec
import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from hushfed.data.writers import table_bytes
from hushfed.errors import InputError, suggestion
from hushfed.report.wording import count
from hushfed.runs.folder import FORMAT, read_record, write_atomically
from hushfed.runs.measures import HIGHER_IS_BETTER, METRICS, guess_of, is_better, own_measures
from hushfed.spec.loading import dump_spec
from hushfed.spec.schema import Spec
from hushfed.studies.cost import Bill, Price, sentences
from hushfed.studies.folder import SweepFolder
from hushfed.studies.grid import Grid, Settings, label, value_text
from hushfed.studies.journal import Journal
from hushfed.studies.planning import Point, Search
from hushfed.studies.trials import Score, Terms

Figures = dict[str, float | None]
CLASS_MEASURES = ("log_loss", "auc", "pr_auc", "accuracy", "perplexity", "loss")
AMOUNT_MEASURES = ("rmse", "mae", "r2", "loss")


@dataclass(frozen=True)
class Ranking:
    measure: str
    highest_first: bool

    @staticmethod
    def by(measure: str) -> "Ranking":
        """A built-in one, whose better end is known."""
        return Ranking(measure, measure in HIGHER_IS_BETTER)


class _Ranked(Struct, frozen=True, kw_only=True):
    """Of sweep.json, in any format."""

    format: int
    ranked_by: str
    highest_first: bool | None = None


class FoldResult(Struct, frozen=True, kw_only=True):
    metrics: Figures | None
    attempts: int
    population: int | None
    cohort: int | None
    rounds: int
    noise_multiplier: float | None
    epsilon: float | None


class Row(Struct, frozen=True, kw_only=True):
    point: int
    settings: Settings
    diverged: bool
    mean: Figures
    deviation: Figures  # Between the folds.
    epsilon: float | None  # Of one run on all the data.
    folds: tuple[FoldResult, ...]


class Results(Struct, frozen=True, kw_only=True):
    """sweep.json. The rows are ranked, the best first."""

    format: int = FORMAT
    name: str
    grid: Grid
    folds: int
    units: int
    metrics: tuple[str, ...]
    ranked_by: str
    highest_first: bool
    best: Settings | None
    rows: tuple[Row, ...]
    baseline: Figures  # A constant guess's means over the folds.
    privacy: Price | None
    statement: tuple[str, ...]
    notes: tuple[str, ...]


def ranking_of(search: Search, folder: SweepFolder, metric: str | None) -> Ranking | None:
    """A finished search keeps its ranking, since its files are never written again."""
    asked = None if metric is None else _parsed(search, metric)
    if not folder.record.exists():
        return asked
    stored = read_record(folder.record, _Ranked)
    kept = Ranking.by(stored.ranked_by)
    if stored.highest_first is not None:
        kept = Ranking(stored.ranked_by, stored.highest_first)
    if asked not in (None, kept):
        raise InputError(
            f"The search in {folder.path} is finished, and was ranked by {kept.measure}. Leave "
            f"--metric out; {folder.table.name} has every metric for each point."
        )
    return kept


def _parsed(search: Search, metric: str) -> Ranking:
    classifies = search.folds.whole.options.task == "classification"
    built_in = CLASS_MEASURES if classifies else AMOUNT_MEASURES
    own = [reference.rpartition(":")[2] for reference in search.spec.model.metrics or ()]
    end, _, name = str(metric).rpartition(":")
    if name not in (offered := (*built_in, *own)) or end not in ("", "max", "min"):
        raise InputError(
            f"--metric cannot be {metric!r} for this task. {suggestion(name, offered, 'metrics')}"
        )
    if not (end or name in built_in):
        raise InputError(
            f"{name} is a metric of your own, so it is not known which end is better. Give "
            f"--metric max:{name} or min:{name}."
        )
    return Ranking(name, end == "max") if end else Ranking.by(name)


def gather(search: Search, journal: Journal, bill: Bill | None, asked: Ranking | None) -> Results:
    rows = [_row(point, journal) for point in search.points]
    scored = [row for row in rows if not row.diverged]
    # Of a search that an older release began, some trials have the loss and no log loss.
    wanted = (one for one in (asked, Ranking.by("log_loss")) if one and scored)
    ranking = next(
        (one for one in wanted if all(row.mean.get(one.measure) is not None for row in scored)),
        Ranking.by("loss"),
    )
    ranked_by = ranking.measure
    rows.sort(key=lambda row: _order(row, ranking))
    best, baseline = rows[0], _baseline(search, journal)
    notes = list(_notes(search, journal))
    if scored and asked and asked != ranking:
        lacking = f"Some fold has no {asked.measure}"
        notes.insert(0, f"{lacking}, so the points are ranked by {ranked_by}.")
    if ranked_by in METRICS and ranked_by in baseline and scored:
        value, constant = best.mean[ranked_by], baseline[ranked_by]
        if constant is not None and not is_better(ranked_by, value, constant):
            unbeaten = f"even the best point does not beat {guess_of(baseline)}"
            notes.insert(0, f"By {METRICS[ranked_by]}, {unbeaten}.")
    own = dict.fromkeys(name for row in rows for name in own_measures(row.mean))
    return Results(
        name=search.spec.name,
        grid=search.grid,
        folds=search.folds.count,
        units=len(search.folds.fold_of),
        metrics=(*(name for name in METRICS if name in best.mean), *own),
        ranked_by=ranked_by,
        highest_first=ranking.highest_first,
        best=None if best.diverged else best.settings,
        rows=tuple(rows),
        baseline=baseline,
        privacy=bill.price if bill else None,
        statement=tuple(sentences(bill)),
        notes=tuple(notes),
    )


def _baseline(search: Search, journal: Journal) -> Figures:
    """It is the same for each trial of a fold."""
    scores = ((trial.fold, journal.score(trial)) for trial in search.trials)
    by_fold = {fold: score.baseline for fold, score in scores if score and score.baseline}
    if len(by_fold) < search.folds.count:
        return {}
    return {name: mean(v) if v else None for name, v in _columns(list(by_fold.values())).items()}


def _columns(folds: Sequence[Figures]) -> dict[str, list[float]]:
    """A mean over some of the folds could not be set beside one over all."""
    shared = [name for name in folds[0] if all(name in fold for fold in folds)]
    return {name: _whole([fold[name] for fold in folds]) for name in shared}


def _scores(point: Point, journal: Journal) -> list[Score]:
    return [score for trial in point.trials if (score := journal.score(trial))]


def _row(point: Point, journal: Journal) -> Row:
    scores = _scores(point, journal)
    found = [score.metrics for score in scores if score.metrics]
    diverged = len(found) < len(point.trials)
    whole = {} if diverged else _columns(found)
    folds = (
        FoldResult(
            metrics=score.metrics,
            attempts=journal.attempts(trial),
            population=trial.spec.population.size,
            cohort=trial.spec.training.cohort,
            rounds=trial.terms.rounds,
            noise_multiplier=trial.terms.claim.event.multiplier if trial.terms.claim else None,
            epsilon=_epsilon(trial.terms),
        )
        for trial, score in zip(point.trials, scores, strict=True)
    )
    return Row(
        point=point.trials[0].point,
        settings=point.settings,
        diverged=diverged,
        mean={name: mean(values) if values else None for name, values in whole.items()},
        deviation={name: stdev(values) if values else None for name, values in whole.items()},
        epsilon=_epsilon(point.terms),
        folds=tuple(folds),
    )


def _whole(values: Sequence[float | None]) -> list[float]:
    return [] if None in values else [value for value in values if value is not None]


def _epsilon(terms: Terms) -> float | None:
    return terms.claim.epsilon(terms.rounds) if terms.claim else None


def _order(row: Row, ranking: Ranking) -> tuple[float, ...]:
    """The loss breaks ties."""
    first = row.mean.get(ranking.measure), -1 if ranking.highest_first else 1
    signed = (first, (row.mean.get("loss"), 1))
    return tuple(math.inf if value is None else sign * value for value, sign in signed)


def _notes(search: Search, journal: Journal) -> Iterator[str]:
    spec, units = search.spec, len(search.folds.fold_of)
    noisier = ""
    if spec.privacy and not spec.privacy.is_within_clients:
        noisier = " Fewer units share the noise, so the scores tend to be pessimistic."
    yield (
        f"A trial's population is {search.trials[0].spec.population.size:,} in place of "
        f"{spec.population.size or units:,}, and its cohort shrinks in proportion.{noisier}"
    )
    if spec.model.init:
        yield "If model.init was trained on these units, the scores flatter every point."
    if again := sum(journal.attempts(trial) - 1 for trial in search.trials):
        counted = ", and ε counts both" if spec.privacy and spec.seed is None else ""
        yield f"{count(again, 'attempt')} at a trial ended early and had to be repeated{counted}."
    shared = [n for n in search.points[0].notes if all(n in p.notes for p in search.points)]
    yield from shared
    for point in search.points:
        met = next((score.notes for score in _scores(point, journal) if score.notes), ())
        for note in (*point.notes, *met):
            if note not in shared:
                yield f"At {label(point.settings)}: {note}"


BEST_HEADER = """\
# The best point of a search. It was chosen by exact scores on the training data,
# so a run's ε does not cover these settings.
"""


def write_results(folder: SweepFolder, results: Results, best: Spec) -> None:
    """A file that is there already stays, since the user may have edited it."""
    files = {folder.table: table_bytes(_table(results), folder.table)}
    if results.best is not None:
        files[folder.best] = (BEST_HEADER + dump_spec(replace(best, tuned_on_data=True))).encode()
    files[folder.record] = msgspec.json.format(msgspec.json.encode(results)) + b"\n"
    for path, content in files.items():
        if not path.exists():
            write_atomically(path, content)


def _table(results: Results) -> pl.DataFrame:
    rows = results.rows
    columns: dict[str, list[Any]] = {"rank": list(range(1, len(rows) + 1))}
    columns |= {key: [value_text(row.settings[key]) for row in rows] for key in results.grid}
    columns["diverged"] = [row.diverged for row in rows]
    for name in results.metrics:
        title = f"metric {name}" if name in columns else name  # A user may call one "rank".
        columns[title] = [row.mean.get(name) for row in rows]
        columns[f"{title}_deviation"] = [row.deviation.get(name) for row in rows]
    if results.privacy:
        columns["epsilon_one_run"] = [row.epsilon for row in rows]
    return pl.DataFrame(columns)
