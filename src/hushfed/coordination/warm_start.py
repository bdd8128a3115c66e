"""Fits a run to the one that it starts from: the weights, the encoding, the claim and the seed."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec
import safetensors.torch
from msgspec.structs import replace as replace_key
from torch import nn

from hushfed.errors import ModelError, SpecError
from hushfed.privacy.accounting import epsilon_of
from hushfed.privacy.claim import claimed_min_cohort
from hushfed.privacy.statement import rounded_up
from hushfed.randomness import Randomness
from hushfed.rounds.plan import Plan, make_plan
from hushfed.runs.lineage import Start
from hushfed.runs.model_file import Interface
from hushfed.runs.population import composes, way_to
from hushfed.runs.reservation import population_of
from hushfed.spec.facts import Facts
from hushfed.spec.rules import refuse
from hushfed.spec.schema import Encoding, Privacy, Spec

# A calibrated run ends a hair under its budget. That remainder would buy nothing but noise.
USED_UP = 0.999


def plan_from(start: Start | None, spec: Spec, facts: Facts) -> Plan:
    """A plan whose ε is that of the model's whole history."""
    can_abort = spec.privacy and claimed_min_cohort(spec) and not facts.resumes_format_1
    if (spec.controller or can_abort) and (shared := population_of(spec)):
        facts = replace(
            facts,
            ledger_order=shared.order,
            ledger_room=shared.room,
            ledger_aborts=shared.tolerable_aborts,
        )
    if start is None or start.inherited is None or spec.privacy is None:
        return make_plan(spec, facts)
    refuse(spec, facts)
    where, inherited = f"The run in {spec.model.init}", start.inherited
    if start.spec and start.spec.privacy:
        _require_same_unit_and_trust(where, start.spec.privacy, spec.privacy)
    spent = _affordable_past(where, epsilon_of(inherited.cost, spec.privacy.delta), spec.privacy)
    try:
        plan = make_plan(spec, facts, inherited)
    except SpecError as error:
        raise SpecError(f"{spent}. {error}") from None
    assert plan.claim is not None
    own = replace_key(plan.claim, inherited=None).adjacency(plan.affordable(spec.training.rounds))
    if not composes(inherited.adjacency, own):
        raise SpecError(
            f"{where} is {inherited.adjacency}, and this one is {own}: the two do not compose. "
            f"{way_to(inherited.adjacency)}"
        )
    return plan


def require_same_encoding(start: Start, spec: Spec) -> None:
    if start.spec is None:
        return
    before, now = _encoding(start.spec), _encoding(spec)
    if key := next((key for key in before if before[key] != now[key]), None):
        raise SpecError(
            f"The run in {spec.model.init} has another {key}, so its weights would mean something "
            "else here. Copy data.task, data.features and [data.encoding] from its spec.toml."
        )


def load_weights(start: Start, module: nn.Module, interface: Interface, spec: Spec) -> None:
    """Into `module`, frozen weights and buffers too."""
    weights = safetensors.torch.load(start.model)
    theirs = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    ours = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    if misfit := next(_misfits(theirs, ours, start.interface, interface), None):
        raise ModelError(
            f"The weights in {spec.model.init} do not fit this model: {misfit}. "
            "Give the [model] and the kind of data that it was trained with."
        )
    module.load_state_dict(weights)
    loaded = module.state_dict()
    # A name that is tied here and was not there would silently take another's values.
    for name, tensor in weights.items():
        if not loaded[name].nan_to_num().equal(tensor.to(loaded[name].dtype).nan_to_num()):
            raise ModelError(
                f"The weights in {spec.model.init} do not fit this model: {name!r} is tied to "
                "another weight here, and was not there. Give the [model] that it was trained with."
            )


def with_own_noise(plan: Plan, start: Start | None) -> Plan:
    """Under its parent's seed a rehearsal would repeat that noise, which two sums then cancel."""
    if start is None or plan.spec.seed is None:
        return plan
    seed = Randomness(plan.spec.seed).derived_seed("generation", start.parent.generation)
    return replace(plan, spec=replace_key(plan.spec, seed=seed))


def _require_same_unit_and_trust(where: str, before: Privacy, now: Privacy) -> None:
    if before.unit != now.unit:
        raise SpecError(
            f"{where} protects each {before.unit}, and this one each {now.unit}: the two ε do not "
            f'add up. Set privacy.unit = "{before.unit}".'
        )
    if before.trust != now.trust and not now.is_within_clients:  # DP-SGD is local under either.
        raise SpecError(
            f"{where} had {before.trust} trust, and this one has {now.trust}: one claim cannot "
            f'cover both. Set privacy.trust = "{before.trust}".'
        )


def _affordable_past(where: str, epsilon: float, privacy: Privacy) -> str:
    if epsilon == float("inf"):
        raise SpecError(
            f"{where} had a training.min_cohort, whose risk does not fit in δ = "
            f"{privacy.delta:g}. Raise privacy.delta to that run's."
        )
    spent = (
        f"{where} has cost ε = {rounded_up(epsilon)} at δ = {privacy.delta:g}, "
        "and privacy.epsilon is the cap on the model's whole history"
    )
    if privacy.epsilon is not None and epsilon >= USED_UP * privacy.epsilon:
        raise SpecError(f"{spent}, so the budget is used up. Raise privacy.epsilon.")
    return spent


def _encoding(spec: Spec) -> dict[str, object]:
    """Without its source: a child may declare public what its parent found in the data."""
    fields = msgspec.structs.asdict(spec.data.encoding or Encoding())
    return {"data.task": spec.data.task, "data.features": spec.data.features} | {
        f"data.encoding.{name}": value for name, value in fields.items() if name != "source"
    }


def _misfits(
    theirs: dict[str, tuple[int, ...]],
    ours: dict[str, tuple[int, ...]],
    before: Interface,
    now: Interface,
) -> Iterator[str]:
    for name, value in msgspec.structs.asdict(now).items():
        if (was := getattr(before, name)) != value:
            yield f"{name} was {was}, and is {value} here"
    yield from (f"they lack {name!r}" for name in ours if name not in theirs)
    yield from (f"it has no {name!r}" for name in theirs if name not in ours)
    for name, shape in ours.items():
        if theirs[name] != shape:
            yield f"{name!r} has shape {theirs[name]} there, and {shape} here"
