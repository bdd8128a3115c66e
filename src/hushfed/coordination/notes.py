"""What a user should know about a plan or a run that is not wrong enough to refuse."""

from collections.abc import Iterator

from msgspec.structs import replace

from hushfed.algorithms.tables.power import too_few_units
from hushfed.rounds.plan import Plan
from hushfed.rounds.round import RoundState
from hushfed.runs.measures import shortfall
from hushfed.runs.summary import Summary
from hushfed.spec.privacy_rules import delta_exposes_a_unit
from hushfed.spec.schema import Spec


def plan_notes(plan: Plan, examples: int | None = None) -> Iterator[str]:
    spec, population = plan.spec, plan.mechanism.sampler.population
    yield from _without_effect(spec)
    weighted = spec.aggregation.weighting != "equal" and not plan.mechanism.public_divisor
    counts_are_public = spec.privacy and spec.privacy.is_within_clients and spec.works_on_cells
    if spec.secure_aggregation and weighted and not counts_are_public:
        yield (
            "Each secure sum includes its clients' total weight, and totals over different "
            'clients give their sizes away. aggregation.weighting = "equal" sends none.'
        )
    if spec.privacy is None:
        if spec.aggregation.clip is not None:
            yield "Without [privacy], aggregation.clip guarantees nothing."
        return
    yield from too_few_units(spec, plan.population)
    units = examples if spec.privacy.is_within_clients else population
    if delta_exposes_a_unit(spec, units):
        yield (
            f"δ = {spec.privacy.delta:g} is at least 1 / the number of units, which would allow "
            "one to be exposed in full. `serve` and `publish` refuse that: lower privacy.delta."
        )
    if spec.privacy.ledger and spec.seed is not None:
        yield "A rehearsal does not charge privacy.ledger, and is not stopped by its cap."
    if spec.controller:
        yield (
            "Under [controller] the whole budget counts as spent from the first round. A growing "
            "cohort ends the run sooner than planned, with other traffic."
        )


def outcome_notes(spec: Spec, state: RoundState, summary: Summary) -> Iterator[str]:
    if summary.stopped == "early" and summary.privacy:
        yield "When to stop followed the data, so ε includes the rounds that were not run."
    elif summary.stopped == "interrupted" and summary.privacy:
        yield "The run was cut short, so ε is that of all its planned rounds."
    elif lost := state.mechanism.lost:
        yield f"{lost:,} rounds were charged and then lost; ε includes them."
    if unbeaten := shortfall(summary.quality or {}):
        yield unbeaten
    if spec.secure_aggregation and state.aborted:
        yield (
            f"{state.aborted:,} rounds aborted; rounds.jsonl says why. Raise "
            "secure_aggregation.max_dropout, or training.cohort."
        )
    if state.skipped:
        yield (
            f"{state.skipped:,} sums were far longer than the clip and the noise allow, and were "
            "skipped; their rounds stay charged. Some client sends garbage: compare who took part "
            'in the rounds that rounds.jsonl marks as "skipped".'
        )
    if state.rejected:
        fault = (
            "not finite or too large for the secure sum"
            if spec.secure_aggregation
            else "not finite"
        )
        yield (
            f"{state.rejected:,} client updates were {fault}, and were left out. "
            "Lower training.lr, or scale the inputs."
        )
    if state.round and not state.steps:
        yield (
            "No round had enough usable updates, so the model is unchanged. Check "
            "training.min_cohort, training.min_examples, population.dropout and training.lr."
        )


def _without_effect(spec: Spec) -> Iterator[str]:
    if spec.training.cohort and spec.training.sampling == "all":
        yield 'training.cohort has no effect, since training.sampling = "all".'
    if spec.aggregation.cap and spec.aggregation.weighting != "capped":
        yield 'aggregation.cap has no effect without aggregation.weighting = "capped".'
    adapts, options = spec.aggregation.clip == "adaptive", spec.aggregation
    if not adapts and options != replace(options, initial_clip=0.1, clip_quantile=0.5):
        yield 'aggregation.initial_clip and clip_quantile need aggregation.clip = "adaptive".'
    if spec.population.drift_steps and spec.works_on_cells:
        yield "population.drift_steps has no effect, since only a network has weights that drift."
    if spec.run.address and spec.run.backend != "ray":
        yield 'run.address has no effect without run.backend = "ray".'
    if spec.model.hidden and (spec.model.factory or spec.model.kind in ("linear", "trees")):
        yield 'model.hidden has no effect without model.kind = "mlp" or "cnn".'
