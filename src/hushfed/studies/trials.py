"""One point of the grid, trained without one fold and scored on it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from dataclasses import replace as replace_field
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct
from msgspec.structs import replace

from hushfed.coordination.progress import Observer
from hushfed.coordination.setup import LocalSetup
from hushfed.data.dataset import Dataset
from hushfed.data.folds import Folds
from hushfed.errors import DivergedError, RunError, SpecError
from hushfed.learning.torch_settings import own_torch_settings
from hushfed.privacy.claim import Claim
from hushfed.runs.folder import RunFolder, digest
from hushfed.runs.measures import METRICS, baseline_figures, own_measures, shortfall
from hushfed.simulation.notes import setup_notes
from hushfed.simulation.runner import run_simulation
from hushfed.simulation.setup import set_up
from hushfed.spec.schema import Spec


class Terms(Struct, frozen=True, kw_only=True):
    """What a run was planned on, and priced at."""

    claim: Claim | None
    rounds: int
    code: tuple[str, ...]  # The hashes of the user's files.

    @staticmethod
    def of(setup: LocalSetup) -> "Terms":
        return Terms(
            claim=setup.plan.claim,
            rounds=setup.plan.affordable(setup.plan.spec.training.rounds),
            code=tuple(digest(code.source) for code in setup.code.values()),
        )


@dataclass(frozen=True, kw_only=True)
class Trial:
    point: int
    fold: int
    spec: Spec
    terms: Terms


class Score(Struct, frozen=True, kw_only=True):
    metrics: dict[str, float | None] | None  # None where the model diverged.
    baseline: dict[str, float | None] = {}  # A constant guess's, on the same rows.
    notes: tuple[str, ...] = ()


def for_a_fold(spec: Spec, units: int, folds: int) -> Spec:
    """The population and all that counts its units shrink alike, which keeps the sampling rate.

    Rounding is down, so the rate passes the spec's only where a cohort would be empty.
    """
    size = spec.population.size or units
    fewer = max(size * (folds - 1) // folds, 1)

    def scaled(count: int) -> int:
        return count and max(count * fewer // size, 1)

    training, schedule, controller = spec.training, spec.schedule, spec.controller
    inside = spec.population.units and scaled(spec.population.units)
    cohort = training.cohort and scaled(training.cohort)
    if schedule and schedule.cohort:
        schedule = replace(schedule, cohort=tuple(map(scaled, schedule.cohort)))
    if controller:
        most = max(scaled(controller.max_cohort), (cohort or 0) + 1)
        controller = replace(controller, max_cohort=most)
    return replace(
        spec,
        population=replace(spec.population, size=fewer, units=inside, drift_steps=None),
        training=replace(training, cohort=cohort, min_cohort=scaled(training.min_cohort)),
        schedule=schedule,
        privacy=spec.privacy and replace(spec.privacy, evaluate=False),  # The fold scores it.
        controller=controller,
        run=replace(spec.run, backend="local", address=None, evaluate_every=training.rounds),
    )


def require_a_model(spec: Spec) -> None:
    if spec.task_is_statistics:
        raise SpecError(
            "A run of statistics has no model to score, so there is nothing to search or compare. "
            "Use `hushfed simulate`, whose figures come with their intervals."
        )


def set_up_on(spec: Spec, dataset: Dataset) -> LocalSetup:
    """Without the population's ledger, which is charged for the search as a whole."""
    spec = replace(spec, privacy=spec.privacy and replace(spec.privacy, ledger=None))
    with own_torch_settings():
        return set_up(spec, None, dataset)


def prepare(trial: Trial, folds: Folds, threads: int) -> LocalSetup:
    spec = replace(trial.spec, run=replace(trial.spec.run, threads=threads))
    setup = set_up_on(spec, folds.training(trial.fold))
    if Terms.of(setup) != trial.terms:
        raise RunError(
            "A file that [model] names has changed since the search was planned. "
            "Restore it, then continue with --resume."
        )
    return setup


def score(
    setup: LocalSetup,
    folds: Folds,
    fold: int,
    scratch: Path | None,
    observe: Observer | None = None,
) -> Score:
    """Only the score outlives the trial: its model and its log are deleted."""
    dataset = replace_field(folds.training(fold), test=folds.validation(fold))
    setup = replace_field(setup, dataset=dataset)
    try:
        with TemporaryDirectory(prefix="hushfed-", dir=scratch) as path, own_torch_settings():
            _, summary = run_simulation(setup, RunFolder(Path(path)), False, observe)
    except DivergedError as error:
        return Score(metrics=None, notes=(str(error),))
    if summary.stopped == "interrupted":
        raise RunError("A trial was told to stop. Continue with --resume.")
    quality, planned = summary.quality or {}, set(setup_notes(setup))
    metrics = {
        name: quality[name] for name in (*METRICS, *own_measures(quality)) if name in quality
    }
    return Score(
        metrics=None if metrics["loss"] is None else metrics,
        baseline=baseline_figures(quality),
        notes=tuple(note for note in summary.notes if note not in (*planned, shortfall(quality))),
    )


@dataclass(frozen=True)
class Workers:
    """Where trials run. Closing them abandons whatever still runs."""

    count: int
    submit: Callable[[Trial], Future[Score]]
