"""Makes a user's algorithm, with those parts of the run that it asks for."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from torch import Tensor, nn

from hushfed.algorithms.own_optimizers import blaming
from hushfed.errors import ModelError
from hushfed.learning.inputs import Inputs, as_inputs, call_whole, float_type
from hushfed.learning.layout import Layout
from hushfed.learning.learner import Learner
from hushfed.learning.usercode import name_of
from hushfed.rounds.algorithm import Algorithm
from hushfed.runs.model_file import Interface
from hushfed.spec.schema import Spec


@dataclass(frozen=True)
class FlatModel:
    """The spec's model as a function of its trained values, which a state holds as "params"."""

    module: nn.Module
    layout: Layout
    integer_inputs: bool

    @property
    def params(self) -> Tensor:
        """The first ones."""
        return self.layout.read(self.module)

    def __call__(self, params: Tensor, x: Inputs) -> Any:
        inputs = self._inputs(x, self.integer_inputs)
        return call_whole(self.module, inputs, self.layout.split(params))

    def _inputs(self, x: Inputs, integers: bool) -> Inputs:
        if isinstance(x, dict):
            return {name: self._inputs(t, not t.is_floating_point()) for name, t in x.items()}
        if x.is_floating_point():
            return x.to(float_type(self.module))
        return as_inputs(x.numpy(), float_type(self.module), integers)


def own_algorithm(
    given: Any, spec: Spec, interface: Interface, learner: Learner | None
) -> Algorithm:
    """`given` is an algorithm already, or a class or function that makes one."""
    if isinstance(given, Algorithm):
        return given
    offers: dict[str, Callable[[], object]] = {
        "spec": lambda: replace(spec, seed=None),
        "input_shape": lambda: interface.input_shape,
        "outputs": lambda: interface.outputs,
    }
    offers |= _model_offers(learner) if learner else {}
    with blaming(f"The algorithm {name_of(given)}"):
        named = inspect.signature(given).parameters if callable(given) else None
        made = named is not None and given(**{n: offers[n]() for n in named if n in offers})
    if not isinstance(made, Algorithm):
        raise ModelError(f"{name_of(given)} gives no Algorithm. Subclass hushfed.Algorithm.")
    return made


def _model_offers(learner: Learner) -> dict[str, Callable[[], object]]:
    def loss(output: Any, target: Tensor) -> Tensor:
        return learner.loss.of_output(output, learner.targets(target.numpy()))

    return {
        "model": lambda: copy.deepcopy(learner.module),
        "flat_model": lambda: FlatModel(
            copy.deepcopy(learner.module), learner.layout, learner.integer_inputs
        ),
        "loss": lambda: loss,
    }
