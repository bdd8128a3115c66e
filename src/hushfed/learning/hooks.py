"""The parts of training that a user may bring: from Python, or as "file.py:name" in a spec."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from msgspec.structs import replace as replace_key
from torch import nn
from torch.optim import Optimizer

from hushfed.errors import InputError, SpecError
from hushfed.learning.learner import Metric
from hushfed.learning.losses import LossFunction
from hushfed.learning.usercode import UserCode, name_of
from hushfed.spec.schema import CODE_KEYS, METRIC, Server, Spec
from hushfed.spec.sections.keys import LIVE, is_live

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
Update = Callable[[Any, Any, Any], object]  # Of the model, its batches and a context.


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """Each is named as its keyword is, and as the role under which a run stores its file."""

    loss: LossFunction | None = None
    metrics: Mapping[str, Metric] | None = None
    client_optimizer: MakeOptimizer | None = None
    server_optimizer: MakeOptimizer | None = None
    client_update: Update | None = None
    algorithm: Any = None  # An Algorithm, or what makes one.

    def __post_init__(self) -> None:
        for role, hook in self._given().items():
            if not (callable(hook) or role == "algorithm"):
                raise InputError(
                    f"{role} cannot be {type(hook).__name__}. Give a function"
                    + " that makes the optimiser from parameters" * role.endswith("optimizer")
                    + f", or set {'.'.join(CODE_KEYS[role])} in the spec."
                )
        metrics = {} if self.metrics is None else self.metrics
        if not isinstance(metrics, Mapping) or not all(
            isinstance(name, str) and name and callable(metric) for name, metric in metrics.items()
        ):
            raise InputError('metrics must map names to functions. Give {"name": metric}.')

    def named_in(self, spec: Spec) -> Spec:
        """The spec that really runs, which names these in place of its own."""
        if self.client_optimizer:
            built_in = replace_key(spec.training, momentum=0.0, weight_decay=0.0)
            spec = replace_key(spec, training=built_in)
        if self.server_optimizer:
            spec = replace_key(spec, server=Server(schedule=spec.server.schedule))
        if self.loss:
            unset = dict.fromkeys(("class_weights", "huber_delta", "quantiles"))
            spec = replace_key(spec, model=replace_key(spec.model, **unset))
        if self.metrics:
            names = tuple(f"{LIVE}:{name_of(name)}" for name in self.metrics)
            spec = replace_key(spec, model=replace_key(spec.model, metrics=names))
        for role, hook in self._given().items():
            spec = spec.with_code(role, f"{LIVE}:{name_of(hook)}")
        return spec

    def completed(self, spec: Spec, code: Mapping[str, UserCode]) -> "Hooks":
        """With those that the spec's files hold."""
        for role, reference in spec.references.items():
            keyword = "metrics" if role.startswith(METRIC) else role
            if is_live(reference) and getattr(self, keyword) is None:
                raise SpecError(
                    f"The spec says that its {keyword} came from Python, as {reference}. Give it "
                    f'again as the keyword {keyword}, or name it as "file.py:name".'
                )
        files = [own for role, own in code.items() if role.startswith(METRIC)]
        if len({own.name for own in files}) < len(files):
            raise SpecError("Two of model.metrics have the same name. Rename one.")
        loaded: dict[str, Any] = {r: own.load() for r, own in code.items() if r in vars(self)}
        metrics = {own.name: own.load() for own in files} or self.metrics
        return replace(self, **loaded, metrics=metrics)

    def _given(self) -> dict[str, Any]:
        return {r: hook for r, hook in vars(self).items() if hook is not None and r != "metrics"}


NO_HOOKS = Hooks()
