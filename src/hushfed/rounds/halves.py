"""Which client half a plan calls for."""

from hushfed.data.dataset import Dataset
from hushfed.learning.engine import Engine
from hushfed.privacy.mechanism import ExampleLevel, LocalNoise
from hushfed.randomness import Randomness
from hushfed.rounds.client import ClientHalf, LocallyNoised, LocalTraining, Trainer
from hushfed.rounds.dp_sgd import ONE_GRADIENT, PrivateSgd
from hushfed.rounds.plan import Plan
from hushfed.rounds.units import CombinedDevices
from hushfed.spec.schema import Spec, Training


def engine_training(spec: Spec) -> Training:
    return ONE_GRADIENT if spec.privacy and spec.privacy.unit == "example" else spec.training


def client_half(plan: Plan, engine: Engine, dataset: Dataset) -> ClientHalf:
    mechanism, trainer = plan.mechanism, _trainer(plan, engine, dataset)
    if isinstance(mechanism, LocalNoise):
        return LocallyNoised(
            trainer=trainer,
            bound=mechanism.bound,
            multiplier=mechanism.multiplier,
            randomness=Randomness(plan.spec.seed),
        )
    return ClientHalf(trainer=trainer, bound=mechanism.bound)


def _trainer(plan: Plan, engine: Engine, dataset: Dataset) -> Trainer:
    if isinstance(mechanism := plan.mechanism, ExampleLevel):
        return PrivateSgd(engine, mechanism, plan.spec.training, Randomness(plan.spec.seed))
    if dataset.devices:
        return CombinedDevices(engine, dataset.devices, engine.learner.layout.size)
    return LocalTraining(engine)
