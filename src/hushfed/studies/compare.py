"""Runs a spec, its baselines and its variations, once for each seed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from dataclasses import replace as replace_field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from hushfed.algorithms.tables.trees import Trees
from hushfed.coordination.setup import LocalSetup, in_own_units
from hushfed.data.clients import Array, HeldOut
from hushfed.data.dataset import Dataset, load_dataset
from hushfed.data.default_unit import with_unit
from hushfed.data.units import AT_SITE, OWNERS
from hushfed.errors import DataError, DivergedError, SpecError
from hushfed.learning.metrics import Quality
from hushfed.learning.torch_settings import own_torch_settings
from hushfed.report.page import write_report
from hushfed.report.wording import METRICS, headline_quality
from hushfed.runs.checkpoint import read_checkpoint
from hushfed.runs.comparison_record import ALONE, CENTRALIZED, IID, NON_PRIVATE, SPEC, Comparison
from hushfed.runs.folder import RunFolder
from hushfed.runs.measures import baseline_figures, shortfall
from hushfed.runs.model_file import read_model_record
from hushfed.runs.stored_spec import read_stored_spec, spec_hash
from hushfed.runs.summary import read_summary
from hushfed.simulation.population.outlook import fingerprint_of, populated
from hushfed.simulation.population.quality import quality_by_client, worst_of, worst_tenth_by_luck
from hushfed.simulation.population.segments import merged_test, small_segments
from hushfed.simulation.runner import run_simulation
from hushfed.spec.facts import Facts
from hushfed.spec.loading import SpecSource, dump_spec, load_spec
from hushfed.spec.rules import refuse_before_loading
from hushfed.spec.schema import Spec
from hushfed.studies import baselines
from hushfed.studies.comparison import Outcome, gather, write_comparison
from hushfed.studies.folder import CompareFolder
from hushfed.studies.grid import Grid, Settings, label, points_of
from hushfed.studies.planning import Refusals
from hushfed.studies.trials import require_a_model, set_up_on

FEDERATED = ("bytes_up", "disagreement")


@dataclass(frozen=True)
class Contest:
    """Specs that are known to plan. The first is the user's own."""

    variations: list[tuple[Settings, Spec]]
    seeds: list[int]
    loaded: dict[bytes, Dataset] = field(default_factory=dict)

    def set_up(self, spec: Spec, seed: int) -> LocalSetup:
        """A seed makes it a rehearsal. Specs that read the data alike share one copy."""
        require_a_model(spec := replace(spec, seed=seed))
        refuse_before_loading(spec, Facts())
        if spec.data.path is None:
            raise DataError(
                "The spec names no data, so there is nothing to compare. Set data.path."
            )
        unit = (spec.privacy and spec.privacy.unit in (*OWNERS, AT_SITE) and spec.privacy.unit) or 0
        key = msgspec.json.encode((seed, spec.data, spec.model.loss, spec.reads_cells, unit))
        if key not in self.loaded:
            self.loaded[key] = load_dataset(in_own_units(spec))
        if self.loaded[key].test is None:
            raise SpecError("A comparison needs test data. Set data.holdout or data.test_path.")
        return set_up_on(spec, self.loaded[key])


def compare_into(
    out: Path,
    spec: SpecSource,
    overrides: Mapping[str, Any],
    grid: Grid,
    seeds: int,
    say: Callable[[str], None],
) -> Comparison:
    """In the folder of this spec's own run, it joins that run's report."""
    folder = CompareFolder(out)
    folder.refuse_overwrite()
    contest, run = _plan(spec, overrides, grid, seeds), folder.run
    joined = _hash_if_same(contest, run) if run else None
    folder.make()
    comparison = replace(_run(contest, say), spec_hash=joined)
    write_comparison(folder, comparison)
    if run and run.summary.exists():
        write_report(run)
    return comparison


def _hash_if_same(contest: Contest, run: RunFolder) -> str:
    spec, stored = contest.variations[0][1], read_stored_spec(run.spec)
    setup = contest.set_up(spec, contest.seeds[0])
    own = replace(setup.plan.spec, seed=spec.seed, name=stored.name, run=stored.run)
    if own.privacy and spec.privacy:  # A comparison is set up without the population's ledger.
        own = replace(own, privacy=replace(own.privacy, ledger=spec.privacy.ledger))
    # A real run's rows are with its clients, so any that fit its spec may stand in.
    real = run.summary.exists() and read_summary(run.summary).deployment is not None
    same = {
        "spec": _placeless(own) == _placeless(stored),
        "model code": all(
            run.code(role).exists() and run.code(role).read_bytes() == code.source
            for role, code in setup.code.items()
        ),
        "data": real
        or not run.checkpoint.exists()
        or read_checkpoint(run.checkpoint)[0].data_fingerprint == fingerprint_of(*populated(setup)),
    }
    if other := [name for name, agrees in same.items() if not agrees]:
        raise SpecError(
            f"The run in {run.path} differs in its {' and '.join(other)}, so this comparison does "
            "not belong in its report. Choose another --out."
        )
    return spec_hash(run.spec.read_bytes())


def _placeless(spec: Spec) -> str:
    data = replace(spec.data, path=None, test_path=None)
    return spec_hash(dump_spec(replace(spec, data=data)).encode())


def _plan(path: SpecSource, overrides: Mapping[str, Any], grid: Grid, count: int) -> Contest:
    settings: list[Settings] = [{}, *(points_of(grid) if grid else ())]
    spec, refusals = with_unit(load_spec(path, overrides)), Refusals(settings)
    contest = Contest([], [(spec.setup_seed + i) % 2**63 for i in range(count)])
    for number, values in enumerate(settings):
        with refusals.of(number):
            spec = with_unit(load_spec(path, {**overrides, **values}))
            populated(contest.set_up(spec, contest.seeds[0]))
            contest.variations.append((values, spec))
    refusals.raise_any()
    return contest


def _run(contest: Contest, say: Callable[[str], None]) -> Comparison:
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
    setup, least = contest.set_up(spec, seed), spec.population.min_segment
    plain = baselines.without_scaling(setup)
    dataset = populated(plain)[0].dataset
    assert dataset.test
    test = merged_test(dataset.test, small_segments(spec, dataset))

    central, fit = _baseline(*baselines.centralized(plain, test), None, least)
    # Chosen by a third model, so that neither side of the privacy cost regresses to the mean.
    unusual = None if fit is None else worst_of(fit, setup.learner.headline, least)
    own, _ = outcome_of(setup, unusual, least)
    yield SPEC, own
    if spec.privacy:
        yield NON_PRIVATE, _baseline(*baselines.non_private(plain), unusual, least)[0]
    yield IID, replace_field(_baseline(*baselines.shuffled(setup), None, least)[0], epsilon=None)
    figures = {name: value for name, value in central.figures.items() if name not in FEDERATED}
    notes = central.notes if central.failure else ()
    yield CENTRALIZED, replace_field(central, figures=figures, notes=notes)
    yield ALONE, outcome_alone(plain, test)
    for values, varied in variations:
        found = own if varied == spec else outcome_of(contest.set_up(varied, seed), None, least)[0]
        yield label(values), found


def _baseline(
    spec: Spec, dataset: Dataset, unusual: Array | None, least: int | None
) -> tuple[Outcome, Array | None]:
    """The user did not write this spec, so its refusal must not stop the others."""
    try:
        return outcome_of(set_up_on(spec, dataset), unusual, least)
    except SpecError as error:
        return Outcome(failure="not run", notes=(str(error).splitlines()[0],)), None


def outcome_of(
    setup: LocalSetup, unusual: Array | None, least: int | None
) -> tuple[Outcome, Array | None]:
    """With each tested client's headline metric. `least` is the smallest group to report on."""
    spec, metric = setup.plan.spec, setup.learner.headline
    quiet = replace(spec, run=replace(spec.run, evaluate_every=spec.training.rounds))
    setup = replace_field(setup, plan=replace_field(setup.plan, spec=quiet))
    try:
        with TemporaryDirectory(prefix="hushfed-") as path:
            module, summary = run_simulation(setup, folder := RunFolder(Path(path)), resume=False)
            scale = read_model_record(folder.model).interface.scale if spec.reads_cells else ()
    except DivergedError as error:
        return Outcome(failure="diverged", notes=(str(error),)), None
    if summary.stopped == "interrupted":
        raise KeyboardInterrupt
    quality, population = summary.quality or {}, summary.population or {}
    learner = setup.learner.on(spec.run.device)
    dataset = (setup.on_scaled_rows(scale) if scale else setup).dataset
    model = module if isinstance(module, Trees) else learner.layout.read(module)
    fit = quality_by_client(learner, model, dataset)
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
        figures["worst_tenth_by_luck"] = worst_tenth_by_luck(learner, model, dataset, least)
        if unusual is not None and len(fit) - len(unusual) >= (least or 1):
            figures |= {"unusual": fit[unusual].mean(), "others": np.delete(fit, unusual).mean()}
    segments = {name: {metric: own[metric]} for name, own in quality["segments"].items()}
    for name, own in population.get("segments", {}).items():
        shown = ("included_share", "clip_rate", "update_norm")
        segments.setdefault(name, {}).update({key: own[key] for key in shown})
    epsilon = summary.privacy.epsilon if summary.privacy else None
    outcome = Outcome(
        figures=figures,
        segments=segments,
        baseline=baseline_figures(quality),
        epsilon=epsilon,
        notes=tuple(note for note in summary.notes if note != shortfall(quality)),
    )
    return outcome, fit


def outcome_alone(setup: LocalSetup, test: HeldOut) -> Outcome:
    if not (parts := baselines.alone(setup, test)):
        needs = "held-out rows"
        if setup.plan.spec.boosts_trees:
            needs = f"the {baselines.FEWEST_ROWS_ALONE} rows that trees need, and rows to test on"
        return Outcome(failure="not run", notes=(f"No client that may train has {needs}.",))
    figures, metric = baselines.pooled_quality(parts), setup.learner.headline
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
    note = f"{len(parts):,} of the {setup.clients.training:,} clients, each tested on {tested_on}."
    segments = {
        name: {metric: baselines.pooled_quality(own)[metric]} for name, own in by_segment.items()
    }
    return Outcome(figures=figures, segments=segments, notes=(note,))
