"""Which client half a plan calls for."""

from dataclasses import replace

from hushfed.data.dataset import Dataset
from hushfed.data.tags import Tags
from hushfed.learning.engine import Engine
from hushfed.privacy.mechanism import ExampleLevel, LocalNoise
from hushfed.randomness import Randomness
from hushfed.rounds.client import ClientHalf, FewAtOnce, LocallyNoised, LocalTraining, Trainer
from hushfed.rounds.compressing import Compressing, codec_for
from hushfed.rounds.dp_sgd import ONE_GRADIENT, PrivateSgd
from hushfed.rounds.memory import Memory
from hushfed.rounds.personal import KeepingLayers, OwnLayers, shared_layout
from hushfed.rounds.plan import Plan
from hushfed.rounds.units import CombinedDevices
from hushfed.spec.aggregation_rules import feeds_errors_back, has_personal_layers
from hushfed.spec.schema import Spec, Training


def engine_training(spec: Spec) -> Training:
    return ONE_GRADIENT if spec.privacy and spec.privacy.unit == "example" else spec.training


def own_starts(spec: Spec) -> bool:
    """Whether the engine is given other weights for each client."""
    apart = has_personal_layers(spec) or spec.gossip is not None
    return apart and engine_training(spec) is spec.training


def client_half(plan: Plan, engine: Engine, dataset: Dataset) -> ClientHalf:
    """`engine` trains the whole model. Requests and uploads hold its shared part alone."""
    mechanism, memory = plan.mechanism, Memory()
    trainer = _remedied(plan.spec, engine, _trainer(plan, engine, dataset), memory, dataset.tags)
    half = ClientHalf(trainer=trainer, bound=mechanism.bound)
    if isinstance(mechanism, LocalNoise):
        half = LocallyNoised(
            trainer=trainer,
            bound=mechanism.bound,
            multiplier=mechanism.multiplier,
            randomness=Randomness(plan.spec.seed),
        )
    return replace(half, memory=memory)


def _trainer(plan: Plan, engine: Engine, dataset: Dataset) -> Trainer:
    if isinstance(mechanism := plan.mechanism, ExampleLevel):
        return PrivateSgd(engine, mechanism, plan.spec.training, Randomness(plan.spec.seed))
    if dataset.devices:
        masked = plan.spec.secure_aggregation is not None
        return CombinedDevices(
            engine, dataset.devices, dataset.tags, engine.learner.layout.size, masked
        )
    return LocalTraining(engine, dataset.tags)


def _remedied(spec: Spec, engine: Engine, trainer: Trainer, memory: Memory, tags: Tags) -> Trainer:
    whole = engine.learner
    if has_personal_layers(spec):
        trainer = KeepingLayers(trainer, OwnLayers.of(spec, whole, memory))
    if spec.compression:
        codec = codec_for(spec, shared_layout(spec, whole))
        trainer = Compressing(trainer, codec, memory if feeds_errors_back(spec) else None, tags)
    single = spec.aggregation.robust or spec.secure_aggregation or spec.compression or spec.hostile
    noised = spec.privacy and spec.privacy.trust == "local" and isinstance(trainer, LocalTraining)
    written = single or noised or own_starts(spec)
    return FewAtOnce(trainer, whole.layout.size) if written else trainer
