"""Whether the JavaScript client can take part in a run, and the graphs that it trains with."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

from msgspec import Struct

from hushfed.coordination.client_view import needed, requirements
from hushfed.coordination.setup import Setup, as_network_rows
from hushfed.data.schema import form_of
from hushfed.errors import DataError, SpecError
from hushfed.learning.exported.graphs import FORWARD, STEP, UnexportableError, export
from hushfed.learning.exported.program import Program
from hushfed.rounds.plan import Plan
from hushfed.spec.schema import Spec

GRAPHS = (STEP, FORWARD)
# What the client accepts in `requires`, as in clients/js/src/protocol/terms.ts.
IN_THE_GRAPH = {
    "model.factory",
    "model.quantiles",
    "model.huber_delta",
    "model.class_weights",
    "model.init",
}
IN_THE_QUERY = {"model.depth", "model.additive_share"}
OWN_LOSSES = ("cross_entropy", "mse", "mae")  # With these it trains a linear model by itself.
NO_EXTRA = 'the coordinator lacks the `onnx` extra (pip install "hushfed[onnx]")'
_IN_WORDS = {
    "sampled-rounds": 'training.sampling is not "check-in"',
    "secagg+": 'secure_aggregation.protocol is not "helper"',
    "rotated-words": "secure_aggregation.bits is 16",
    "dp-sgd": "privacy.unit is inside the clients",
    "inherited-epsilon": "model.init brings an ε of its own",
}


class Support(Struct, frozen=True, kw_only=True):
    can_join: bool | None  # None where no setting is in the way, and the model was not seen.
    obstacles: tuple[str, ...] = ()

    def sentence(self) -> str:
        if self.can_join is None:
            return "the JavaScript client supports these settings; the model was not checked"
        if self.can_join:
            return "the JavaScript client can take part"
        return f"the JavaScript client cannot take part: {'; '.join(self.obstacles)}"


def support(plan: Plan, setup: Setup | None) -> Support:
    """The model is traced only where no setting is in the way."""
    if obstacles := _settings_in_the_way(plan):
        return Support(can_join=False, obstacles=obstacles)
    if not _needs_graphs(plan):
        return Support(can_join=True)
    if setup is None:
        return Support(can_join=None)
    try:
        _programs(setup)
    except UnexportableError as error:
        return Support(can_join=False, obstacles=(str(error),))
    return Support(can_join=True)


def served_graphs(setup: Setup, tell: Callable[[str], None]) -> dict[str, bytes]:
    """By name. Without them, the run goes on with Python clients alone."""
    if _settings_in_the_way(setup.plan) or not _needs_graphs(setup.plan):
        return {}
    try:
        return {name: program.to_onnx() for name, program in _programs(setup).items()}
    except UnexportableError as error:
        tell(f"Note: {Support(can_join=False, obstacles=(str(error),)).sentence()}.")
        return {}


def _programs(setup: Setup) -> dict[str, Program]:
    if not find_spec("onnx"):
        raise UnexportableError(NO_EXTRA)
    spec = setup.plan.spec
    try:
        form = form_of(spec)
    except (SpecError, DataError) as error:
        raise UnexportableError(f"`serve` would refuse the spec ({error})") from None
    sample = as_network_rows(form.sample(), form.encoding, setup.interface.scale)
    return export(setup.whole.on("cpu"), spec.training, *sample)


def _required(plan: Plan) -> list[str]:
    return list(requirements(replace(plan, spec=needed(plan.spec))))


def _needs_graphs(plan: Plan) -> bool:
    model = plan.spec.model
    by_itself = model.kind == "linear" and (model.loss or "mse") in OWN_LOSSES
    return plan.spec.trains_by_fedavg and not (
        by_itself and IN_THE_GRAPH.isdisjoint(_required(plan))
    )


def _settings_in_the_way(plan: Plan) -> tuple[str, ...]:
    lacking = (name for name in _required(plan) if name not in IN_THE_GRAPH | IN_THE_QUERY)
    return (
        *(_IN_WORDS.get(name, f"{name} is set") for name in lacking),
        *_beyond_requires(plan.spec),
    )


def _beyond_requires(spec: Spec) -> list[str]:
    data, privacy, found = spec.data, spec.privacy, []
    if privacy and privacy.unit not in (None, "client") and not privacy.is_within_clients:
        found.append(f'privacy.unit is "{privacy.unit}"')
    if data.holdout and {"rows": data.window, "time": data.arrays}.get(data.holdout_by):
        found.append(f'data.holdout_by is "{data.holdout_by}"')
    if data.arrays and (data.arrays.inputs or data.arrays.target_shape):
        found.append(f"data.arrays.{'inputs' if data.arrays.inputs else 'target_shape'} is set")
    if spec.model.has_own_loss:
        found.append("model.loss is code of your own")
    if ":" in spec.training.optimizer:
        found.append("training.optimizer is code of your own")
    return found
