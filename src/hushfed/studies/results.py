"""The folds' scores as one ranked row for each point, and a finished search's files."""

import math
from collections.abc import Iterator, Sequence
from statistics import mean, stdev
from typing import Any

import msgspec
import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from hushfed.data.writers import table_bytes
from hushfed.report.wording import METRICS, count
from hushfed.runs.folder import FORMAT, write_atomically
from hushfed.spec.loading import dump_spec
from hushfed.spec.schema import Spec
from hushfed.studies.cost import Bill, Price, sentences
from hushfed.studies.folder import SweepFolder
from hushfed.studies.grid import Grid, Settings, label, value_text
from hushfed.studies.journal import Journal
from hushfed.studies.planning import Point, Search
from hushfed.studies.trials import Score, Terms

Figures = dict[str, float | None]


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
    best: Settings | None
    rows: tuple[Row, ...]
    privacy: Price | None
    statement: tuple[str, ...]
    notes: tuple[str, ...]


def gather(search: Search, journal: Journal, bill: Bill | None) -> Results:
    rows = sorted((_row(point, journal) for point in search.points), key=_order)
    return Results(
        name=search.spec.name,
        grid=search.grid,
        folds=search.folds.count,
        units=len(search.folds.fold_of),
        metrics=tuple(name for name in METRICS if name in rows[0].mean),
        ranked_by="accuracy" if search.folds.whole.encoding.classes else "loss",
        best=None if rows[0].diverged else rows[0].settings,
        rows=tuple(rows),
        privacy=bill.price if bill else None,
        statement=tuple(sentences(bill)),
        notes=tuple(_notes(search, journal)),
    )


def _scores(point: Point, journal: Journal) -> list[Score]:
    return [score for trial in point.trials if (score := journal.score(trial))]


def _row(point: Point, journal: Journal) -> Row:
    scores = _scores(point, journal)
    found = [score.metrics for score in scores if score.metrics]
    diverged = len(found) < len(point.trials)
    # A mean over some of the folds could not be set beside one over all.
    columns = {} if diverged else {name: [each[name] for each in found] for name in found[0]}
    whole = {name: _whole(values) for name, values in columns.items()}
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


def _order(row: Row) -> tuple[float, float]:
    loss = row.mean.get("loss")
    return -(row.mean.get("accuracy") or 0), math.inf if loss is None else loss


def _notes(search: Search, journal: Journal) -> Iterator[str]:
    spec, units = search.spec, len(search.folds.fold_of)
    noisier = ""
    if spec.privacy and not spec.privacy.is_within_clients:
        noisier = " Fewer units share the noise, so the scores tend to be pessimistic."
    yield (
        f"A trial's population is {search.trials[0].spec.population.size:,} in place of "
        f"{spec.population.size or units:,}, and its cohort shrinks alike.{noisier}"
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
        columns[name] = [row.mean.get(name) for row in rows]
        columns[f"{name}_deviation"] = [row.deviation.get(name) for row in rows]
    if results.privacy:
        columns["epsilon_one_run"] = [row.epsilon for row in rows]
    return pl.DataFrame(columns)
