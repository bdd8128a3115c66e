"""The terms as any client reads them: all that it needs, and nothing of the spec's schema."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from hushfed.coordination.client_view import without_defaults
from hushfed.deployment.protocol.wire import Hash, Key, Listed, Shaped, StageKey, key_of
from hushfed.privacy.blt import REFERENCE
from hushfed.privacy.sampling import Turns
from hushfed.randomness import Randomness
from hushfed.rounds.plan import Plan
from hushfed.spec.schema import Encoding, Label, Spec
from hushfed.spec.stages import StageName, stage_rounds


class _Part(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class About(_Part, frozen=True, kw_only=True):
    id: Hash
    name: str
    purpose: str | None
    authorization: str | None
    rehearsal: bool
    lasting: bool  # Other runs may follow, with the same credential.


class Guarantee(_Part, frozen=True, kw_only=True):
    unit: str
    trust: str
    delta: float


class Noise(_Part, frozen=True, kw_only=True):
    multiplier: float
    sensitivity: int  # In clips.
    decays: tuple[float, ...]  # BLT's θ and ω, or none.
    scales: tuple[float, ...]
    seed: str | UnsetType = UNSET  # In a rehearsal under local trust. As text, since it is long.


class StageOutline(_Part, frozen=True, kw_only=True):
    name: StageKey
    task: Literal["fedavg", "scale", "statistics", "trees", "evaluation", "custom"]
    rounds: int
    cohort: int
    participations: int
    separation: int
    clip: float | None  # None where each round names its own, or there is none.
    noise: Noise | None


class Column(_Part, frozen=True, kw_only=True):
    name: str
    range: tuple[float, float] | None = None
    optional: bool = False
    categories: tuple[Label, ...] | None = None


class Holdout(_Part, frozen=True, kw_only=True):
    share: float
    by: str
    key: Key


class Rows(_Part, frozen=True, kw_only=True):
    task: str | None
    form: Literal["inputs", "cells"]
    columns: tuple[Column, ...]
    target: str | None
    classes: tuple[Label, ...] | None
    target_range: tuple[float, float] | None
    client: str | None
    segment: str | None
    segments: tuple[Label, ...]
    time: tuple[str, ...]
    spelling: dict[str, Any]
    holdout: Holdout | None
    window: dict[str, Any] | None
    arrays: dict[str, Any] | None


class Network(_Part, frozen=True, kw_only=True):
    kind: str | None
    hidden: tuple[int, ...] | None
    loss: str | None
    tensors: tuple[Shaped, ...]  # As they follow each other in "params", and in an update.


class LocalTraining(_Part, frozen=True, kw_only=True):
    rounds: int  # Over which the rate decays.
    min_examples: int
    local_epochs: int
    batch_size: int | Literal["full"]
    optimizer: str
    lr: float
    schedule: str
    warmup_rounds: int
    weight_decay: float
    momentum: float
    proximal: float
    weighting: str
    cap: float | None


class HelperOutline(_Part, frozen=True, kw_only=True):
    key: Key  # To compare with the helper's own file, and never to use.
    terms: bytes


class Outline(_Part, frozen=True, kw_only=True):
    format: int
    run: About
    requires: tuple[str, ...]
    privacy: Guarantee | None
    stages: tuple[StageOutline, ...]
    data: Rows
    model: Network
    training: LocalTraining
    helper: HelperOutline | None
    files: tuple[Listed, ...]


def guarantee_of(plan: Plan) -> Guarantee | None:
    claim = plan.claim
    return Guarantee(unit=claim.unit, trust=claim.trust, delta=claim.delta) if claim else None


def stages_of(plan: Plan, rounds: int) -> dict[StageKey, StageOutline]:
    """Those that the budget pays for, in their order. `rounds` are the run's own."""
    names: list[StageName | None] = [
        name
        for name in stage_rounds(plan.spec)
        if plan.claim is None or plan.claim.pays_for(name, rounds)
    ]
    names.insert(int("scale" in names), None)
    return {key_of(name): _stage(plan, name, rounds) for name in names}


def _stage(whole: Plan, name: StageName | None, rounds: int) -> StageOutline:
    plan = whole.of_stage(name) if name else whole
    spec, claim, noise = plan.spec, plan.claim, None
    rounds, turns = spec.training.rounds if name else rounds, Turns.of(spec)
    if claim:
        blt = (claim.blt or REFERENCE) if spec.privacy and spec.privacy.noise == "blt" else None
        noise = Noise(
            multiplier=claim.event.multiplier,
            sensitivity=claim.event.sensitivity,
            decays=blt.decays if blt else (),
            scales=blt.scales if blt else (),
            seed=str(spec.seed) if claim.trust == "local" and spec.seed is not None else UNSET,
        )
    clip = spec.aggregation.clip
    return StageOutline(
        name=key_of(name),
        task=_task(spec, name),
        rounds=rounds,
        cohort=spec.training.cohort or plan.population,
        participations=min(turns.most, -(-rounds // turns.separation)),
        separation=turns.separation,
        clip=clip if spec.trains_by_fedavg and clip != "adaptive" else None,
        noise=noise,
    )


def _task(spec: Spec, name: StageName | None) -> Any:
    if name:
        return {"scale": "scale", "evaluate": "evaluation"}[name]
    if spec.works_on_cells:
        return "trees" if spec.boosts_trees else "statistics"
    return "fedavg" if spec.trains_by_fedavg else "custom"


def rows_of(spec: Spec) -> Rows:
    data, encoding = spec.data, spec.data.encoding or Encoding()
    columns = (
        Column(
            name=name,
            range=encoding.ranges.get(name),
            optional=name in encoding.optional,
            categories=encoding.categories.get(name),
        )
        for name in encoding.columns
    )
    purpose = "holdout/units" if data.holdout_by == "clients" else "holdout/rows"
    key = Randomness(spec.setup_seed).key(purpose)
    spelling = ("missing", "decimal", "time_format", "charset", "sheet", "totals")
    return Rows(
        task=data.task,
        form="cells" if spec.reads_cells else "inputs",
        columns=tuple(columns),
        target=data.target,
        classes=encoding.classes,
        target_range=encoding.target_range,
        client=data.client,
        segment=data.segment,
        segments=encoding.segments,
        time=data.time_columns,
        spelling={name: getattr(data, name) for name in spelling if getattr(data, name)},
        holdout=Holdout(share=data.holdout, by=data.holdout_by, key=key) if data.holdout else None,
        window=without_defaults(data.window),
        arrays=without_defaults(data.arrays),
    )


def training_of(spec: Spec) -> LocalTraining:
    both = msgspec.structs.asdict(spec.aggregation) | msgspec.structs.asdict(spec.training)
    return LocalTraining(**{name: both[name] for name in LocalTraining.__struct_fields__})
