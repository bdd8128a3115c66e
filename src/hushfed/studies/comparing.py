"""Runs a spec, its twins and its variations, once for each seed. Only figures outlive a run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from dataclasses import replace as replace_field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from hushfed.data.clients import Array, HeldOut
from hushfed.data.dataset import Dataset, load_dataset
from hushfed.data.units import OWNERS
from hushfed.errors import DataError, DivergedError, SpecError
from hushfed.learning.metrics import Quality
from hushfed.report.wording import METRICS, headline_quality
from hushfed.rounds.torch_settings import own_torch_settings
from hushfed.runs.folder import RunFolder
from hushfed.simulation.population.outlook import populated
from hushfed.simulation.population.segments import merged_test, small_segments
from hushfed.simulation.population.worst import headline, quality_by_client, worst_of
from hushfed.simulation.runner import run_simulation
from hushfed.simulation.setup import Setup
from hushfed.spec.facts import Facts
from hushfed.spec.loading import load_spec
from hushfed.spec.rules import SOURCE_RULES, broken, refuse
from hushfed.spec.schema import Spec
from hushfed.studies import twins
from hushfed.studies.comparison import (
    ALONE,
    CENTRALIZED,
    IID,
    NON_PRIVATE,
    SPEC,
    Comparison,
    Outcome,
    gather,
)
from hushfed.studies.grid import Grid, Settings, label, points_of
from hushfed.studies.planning import Refusals
from hushfed.studies.trials import set_up_on


@dataclass(frozen=True)
class Contest:
    """Specs that are known to plan. The first is the user's own."""

    variations: list[tuple[Settings, Spec]]
    seeds: list[int]
    loaded: dict[bytes, Dataset] = field(default_factory=dict)

    def set_up(self, spec: Spec, seed: int) -> Setup:
        """A seed makes it a rehearsal. Specs that read the data alike share one copy."""
        spec = replace(spec, seed=seed)
        if broken(spec, Facts(), SOURCE_RULES):
            refuse(spec, Facts())
        if spec.data.path is None:
            raise DataError(
                "The spec names no data, so there is nothing to compare. Set data.path."
            )
        unit = spec.privacy and spec.privacy.unit in OWNERS and spec.privacy.unit
        key = msgspec.json.encode((seed, spec.data, spec.model.loss, unit or None))
        if key not in self.loaded:
            self.loaded[key] = load_dataset(spec)
        if self.loaded[key].test is None:
            raise SpecError("A comparison needs test data. Set data.holdout or data.test_path.")
        return set_up_on(spec, self.loaded[key])


def plan_contest(path: Path, overrides: Mapping[str, Any], grid: Grid, count: int) -> Contest:
    settings = [{}, *(points_of(grid) if grid else ())]
    spec, refusals = load_spec(path, overrides), Refusals(settings)
    contest = Contest([], [(spec.setup_seed + i) % 2**63 for i in range(count)])
    for number, values in enumerate(settings):
        with refusals.of(number):
            spec = load_spec(path, {**overrides, **values})
            populated(contest.set_up(spec, contest.seeds[0]))
            contest.variations.append((values, spec))
    refusals.raise_any()
    return contest


def run_contest(contest: Contest, say: Callable[[str], None]) -> Comparison:
    outcomes: dict[str, list[Outcome]] = {}
    for seed in contest.seeds:
        with own_torch_settings():
            for name, outcome in _one_seed(contest, seed):
                outcomes.setdefault(name, []).append(outcome)
                found = outcome.failure or headline_quality(outcome.figures, most=1)
                say(f"seed {seed}, {name}: {found}")
        contest.loaded.clear()
    settings = {label(values): values for values, _ in contest.variations}
    return gather(contest.variations[0][1].name, contest.seeds, outcomes, settings)


def _one_seed(contest: Contest, seed: int) -> Iterator[tuple[str, Outcome]]:
    (_, spec), *variations = contest.variations
    setup = contest.set_up(spec, seed)
    dataset = populated(setup)[0].dataset
    assert dataset.test
    test = merged_test(dataset.test, small_segments(spec, dataset))
    run = partial(_run, least=spec.population.min_segment)

    def twin(
        spec: Spec, dataset: Dataset, unusual: Array | None = None
    ) -> tuple[Outcome, Array | None]:
        try:
            return run(set_up_on(spec, dataset), unusual)
        except SpecError as error:
            return Outcome(failure="not run", notes=(str(error).splitlines()[0],)), None

    central, fit = twin(*twins.centralized(setup, test))
    # Chosen by a third model, so that neither side of the privacy cost regresses to the mean.
    unusual = (
        None if fit is None else worst_of(fit, headline(setup.learner), spec.population.min_segment)
    )
    own, _ = run(setup, unusual)
    yield SPEC, own
    if spec.privacy:
        yield NON_PRIVATE, twin(*twins.non_private(setup), unusual)[0]
    yield IID, replace_field(twin(*twins.shuffled(setup))[0], epsilon=None)
    yield (
        CENTRALIZED,
        replace_field(
            central,
            figures=_without_fleet(central.figures),
            notes=central.notes if central.failure else (),
        ),
    )
    yield ALONE, _alone(setup, test)
    for values, varied in variations:
        yield label(values), own if varied == spec else run(contest.set_up(varied, seed), None)[0]


def _run(setup: Setup, unusual: Array | None, least: int | None) -> tuple[Outcome, Array | None]:
    """With each tested client's headline metric."""
    spec, metric = setup.plan.spec, headline(setup.learner)
    quiet = replace(spec, run=replace(spec.run, evaluate_every=spec.training.rounds))
    setup = replace_field(setup, plan=replace_field(setup.plan, spec=quiet))
    try:
        with TemporaryDirectory(prefix="hushfed-") as path:
            module, summary = run_simulation(setup, RunFolder(Path(path)), resume=False)
    except DivergedError as error:
        return Outcome(failure="diverged", notes=(str(error),)), None
    if summary.stopped == "interrupted":
        raise KeyboardInterrupt
    quality, population = summary.quality or {}, summary.population or {}
    learner = setup.learner.on(spec.run.device)
    fit = quality_by_client(learner, learner.layout.read(module), setup.dataset)
    figures = {name: quality[name] for name in METRICS if name in quality} | {
        "bytes_up": summary.cost.bytes_up,
        "disagreement": population.get("disagreement"),
        "drift": (population.get("drift") or {}).get("mean"),
    }
    if clock := population.get("clock"):
        figures |= {"bias": population["bias"], "round_seconds_p95": clock["round_seconds"]["p95"]}
    if personal := (summary.remedies or {}).get("personalisation"):
        figures["personalised"] = personal[metric]["personal"]
    if fit is not None:
        figures["worst_tenth"] = fit[worst_of(fit, metric, least)].mean()
        if unusual is not None and len(fit) - len(unusual) >= (least or 1):
            figures |= {"unusual": fit[unusual].mean(), "others": np.delete(fit, unusual).mean()}
    segments = {name: {metric: own[metric]} for name, own in quality["segments"].items()}
    for name, own in population.get("segments", {}).items():
        shown = ("included_share", "clip_rate", "update_norm")
        segments.setdefault(name, {}).update({key: own[key] for key in shown})
    epsilon = summary.privacy.epsilon if summary.privacy else None
    return Outcome(figures=figures, segments=segments, epsilon=epsilon, notes=summary.notes), fit


def _without_fleet(figures: Quality) -> Quality:
    return {
        name: value for name, value in figures.items() if name not in ("bytes_up", "disagreement")
    }


def _alone(setup: Setup, test: HeldOut) -> Outcome:
    if not (parts := twins.alone(setup, test)):
        return Outcome(failure="not run", notes=("No client that may train has held-out rows.",))
    figures, metric = twins.pooled_quality(parts), headline(setup.learner)
    by_segment: dict[str, list[Quality]] = {}
    for part in parts:
        for name, own in part["segments"].items():
            by_segment.setdefault(name, []).append(own)
    tested_on = "all the test rows"
    if setup.dataset.own_test_rows:
        fit, tested_on = np.array([part[metric] for part in parts], float), "its own held-out rows"
        figures["worst_tenth"] = fit[
            worst_of(fit, metric, setup.plan.spec.population.min_segment)
        ].mean()
    note = f"{len(parts):,} of the {setup.clients.training:,} clients each trained a model, which was tested on {tested_on}."
    segments = {
        name: {metric: twins.pooled_quality(own)[metric]} for name, own in by_segment.items()
    }
    return Outcome(figures=figures, segments=segments, notes=(note,))
