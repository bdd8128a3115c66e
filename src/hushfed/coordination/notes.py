"""What a user should know about a plan or a run that is not wrong enough to refuse."""

from collections.abc import Iterator

from msgspec.structs import replace

from hushfed.rounds.plan import Plan
from hushfed.rounds.state import State
from hushfed.spec.schema import Spec


def plan_notes(plan: Plan, examples: int | None = None) -> Iterator[str]:
    spec, population = plan.spec, plan.mechanism.sampler.population
    yield from _without_effect(spec)
    if spec.privacy is None:
        if spec.aggregation.clip is not None:
            yield "Without [privacy], aggregation.clip guarantees nothing."
        return
    unit = spec.privacy.unit
    units = examples or population * plan.fewest_examples if unit == "example" else population
    if spec.privacy.delta * units >= 1:
        yield (
            f"δ = {spec.privacy.delta:g} is at least 1 / {units:,} {unit}s, which would "
            "allow one of them to be exposed in full. Lower privacy.delta."
        )
    if spec.privacy.ledger and spec.seed is not None:
        yield "A rehearsal does not charge privacy.ledger, and is not stopped by its cap."
    if spec.controller:
        yield (
            "Under [controller] the whole budget counts as spent from the first round. A growing "
            "cohort ends the run sooner than planned, with other traffic."
        )


def outcome_notes(state: State) -> Iterator[str]:
    if state.lost:
        yield f"{state.lost:,} rounds were charged and then lost; ε includes them."
    if state.rejected:
        yield (
            f"{state.rejected:,} client updates were not finite, and were left out. "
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
    if spec.run.address and spec.run.backend != "ray":
        yield 'run.address has no effect without run.backend = "ray".'
    if spec.model.hidden and (spec.model.factory or spec.model.kind == "linear"):
        yield 'model.hidden has no effect without model.kind = "mlp" or "cnn".'
