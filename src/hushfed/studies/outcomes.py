"""One row of a comparison, trained with one seed. Only its figures outlive it."""

from dataclasses import replace as replace_field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec.structs import replace

from hushfed.coordination.setup import LocalSetup
from hushfed.data.clients import Array, HeldOut
from hushfed.errors import DivergedError
from hushfed.learning.metrics import Quality
from hushfed.report.wording import METRICS
from hushfed.runs.folder import RunFolder
from hushfed.simulation.population.worst import headline, quality_by_client, worst_of
from hushfed.simulation.runner import run_simulation
from hushfed.studies import twins
from hushfed.studies.comparison import (
    Outcome,
)


def outcome_of(
    setup: LocalSetup, unusual: Array | None, least: int | None
) -> tuple[Outcome, Array | None]:
    """With each tested client's headline metric. `least` is the smallest group to report on."""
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


def outcome_alone(setup: LocalSetup, test: HeldOut) -> Outcome:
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
    note = f"{len(parts):,} of the {setup.clients.training:,} clients, each tested on {tested_on}."
    segments = {
        name: {metric: twins.pooled_quality(own)[metric]} for name, own in by_segment.items()
    }
    return Outcome(figures=figures, segments=segments, notes=(note,))
