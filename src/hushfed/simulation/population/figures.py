"""A summary's `population`. All of it is exact, and so outside the guarantee."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace as replace_field

from hushfed.coordination.progress import baseline_for
from hushfed.coordination.setup import LocalSetup
from hushfed.learning.baseline import beside
from hushfed.learning.metrics import evaluate
from hushfed.rounds.algorithm import PARAMS, State
from hushfed.runs.summary import Summary
from hushfed.simulation.population.quality import (
    drift,
    quality_by_client,
    worst_tenth,
    worst_tenth_by_luck,
)
from hushfed.simulation.population.segments import merged_test, small_segments
from hushfed.simulation.population.totals import Plain, Totals
from hushfed.simulation.population.turnout import LOSSES

MOST_NAMED = 5


def with_population(
    summary: Summary, setup: LocalSetup, server: State, totals: Totals, log: Sequence[Plain]
) -> Summary:
    spec, quality, scale = setup.plan.spec, summary.quality, setup.interface.scale
    scaled = setup.on_scaled_rows(scale) if scale else setup
    dataset, params = scaled.dataset, server.get(PARAMS)
    model = setup.result(server) if spec.boosts_trees else params
    learner, least = setup.learner.on(spec.run.device), spec.population.min_segment
    totals = totals.merged(merged := small_segments(spec, dataset))
    if merged and dataset.test and setup.test and model is not None:
        test = merged_test(dataset.test, merged)
        encoding = setup.model_encoding if spec.reads_cells else dataset.encoding
        quality = evaluate(learner, model, test, encoding, by_segment=True)
        quality = beside(quality, baseline_for(setup, merged_test(setup.test, merged)))
    by_client = None if model is None else quality_by_client(learner, model, dataset)
    steps = spec.population.drift_steps
    population = totals.figures(dataset.clients.sizes, spec.aggregation.clip is not None) | {
        "clock": clock_figures(log),
        "merged_segments": len(merged),
        "worst_tenth": None
        if by_client is None
        else worst_tenth(by_client, learner.headline, least),
        "worst_tenth_by_luck": None
        if model is None
        else worst_tenth_by_luck(learner, model, dataset, least),
        "disagreement": _disagreement(log),
        "drift": drift(scaled, params, steps, totals.segments)
        if steps and params is not None
        else None,
    }
    notes = (*summary.notes, *bias_notes(population))
    return replace_field(summary, quality=quality, population=population, notes=notes)


def clock_figures(log: Sequence[Mapping[str, Any]]) -> Plain | None:
    """A percentile is a round's own time: the shortest that covers that share of the rounds."""
    if not (log := [line for line in log if "round_seconds" in line]):
        return None
    seconds = [line["round_seconds"] for line in log]
    marks = {f"p{n}": float(np.percentile(seconds, n, method="inverted_cdf")) for n in (50, 95, 99)}
    return {
        "round_seconds": marks,
        "hours": log[-1]["hour"] - log[0]["hour"] + seconds[-1] / 3600,
        "lost": {cause: sum(line[cause] for line in log) for cause in LOSSES},
    } | ({"overran": n} if (n := sum(line.get("overran", 0) for line in log)) else {})


def bias_notes(population: Plain) -> Iterator[str]:
    if overran := (population["clock"] or {}).get("overran"):
        yield (
            f"In {overran:,} places the training would not end by population.deadline, so zeros "
            "were sent. A real device would lose its place for having many rows, which ε does not "
            "allow for. Raise the deadline far above any training time."
        )
    short = [item for item in population["segments"].items() if item[1]["under_represented"]]
    short.sort(key=lambda item: item[1]["included_share"] - item[1]["population_share"])
    for name, own in short[:MOST_NAMED]:
        yield (
            f"The segment {name!r} is under-represented: it has {own['population_share']:.1%} of "
            f"the clients and {own['included_share']:.1%} of the included updates."
        )
    if len(short) > MOST_NAMED:
        yield f"{len(short) - MOST_NAMED:,} more segments are under-represented."


def _disagreement(log: Sequence[Plain]) -> float | None:
    """The share of the updates' mean square that cancels in their mean, averaged over rounds."""
    parts = [(line.get("v_c") or 0.0, line.get("u_c") or 0.0) for line in log]
    shares = [v_c / (v_c + u_c) for v_c, u_c in parts if v_c + u_c]
    return float(np.mean(shares)) if shares else None
