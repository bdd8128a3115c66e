"""Any optimiser of `torch.optim`, on a client or on the server, with a state that is tensors."""

import copy
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushfed.errors import HushfedError, ModelError, first_line
from hushfed.learning.hooks import MakeOptimizer
from hushfed.learning.layout import Layout
from hushfed.learning.usercode import own_line
from hushfed.rounds.algorithm import State

STORED = "optimizer"


@contextmanager
def blaming(hook: str) -> Iterator[None]:
    try:
        yield
    except (HushfedError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ModelError(
            f"{hook} fails ({first_line(error)}{own_line(error)}). Mend it."
        ) from error


class OwnOptimizer:
    """`whose` is "client" or "server"."""

    def __init__(self, make: MakeOptimizer, weights: list[nn.Parameter], whose: str) -> None:
        self.name = f"The {whose}'s optimiser"
        with blaming(self.name):
            self.inner = copy.deepcopy(make)(list(weights))
        held = (w for group in getattr(self.inner, "param_groups", ()) for w in group["params"])
        if not (isinstance(self.inner, Optimizer) and {*map(id, held)} <= {*map(id, weights)}):
            raise ModelError(
                f"{self.name} is no torch.optim.Optimizer over the parameters that its function "
                "was given. Make it as `lambda parameters: torch.optim.Adam(parameters)` does."
            )
        self._rates = [copy.copy(group.get("lr")) for group in self.inner.param_groups]
        closure = inspect.signature(self.inner.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty

    def scale_rates(self, factor: float) -> None:
        """By a schedule's share of the rates that it was made with."""
        for group, rate in zip(self.inner.param_groups, self._rates, strict=True):
            if rate is not None:
                group["lr"] = rate * factor

    def step(self, set_gradients: Callable[[], Any]) -> None:
        """L-BFGS asks for gradients again and again, and for the loss, which that returns."""
        if not self._needs_closure:
            set_gradients()
        with blaming(self.name):
            self.inner.step(*[set_gradients] * self._needs_closure)


class FlatOptimizer:
    """A user's optimiser over a flat vector, which it sees in the model's own shapes."""

    def __init__(self, make: MakeOptimizer, layout: Layout, flat: Tensor, whose: str) -> None:
        """It changes `flat` in place."""
        self._layout, self.flat = layout, flat
        self._weights = [nn.Parameter(part) for part in self._parts(flat)]
        self.own = OwnOptimizer(make, self._weights, whose)

    def step(self, gradient: Tensor) -> None:
        def set_gradients() -> float:
            for weight, part in zip(self._weights, self._parts(gradient), strict=True):
                weight.grad = part.clone()
            return 0.0

        self.own.step(set_gradients)
        for weight, part in zip(self._weights, self._parts(self.flat), strict=True):
            part.copy_(weight.detach())  # Some optimisers replace a weight's data.
            weight.data = part

    def _parts(self, flat: Tensor) -> Sequence[Tensor]:
        views = self._layout.split(flat)
        return [views[name] for name in self._layout.parameters]


class ServerOptimizer:
    """It is made once. Each step begins from the state that it is given, so a resume is exact."""

    def __init__(self, make: MakeOptimizer, layout: Layout, first: Tensor) -> None:
        self._flat = FlatOptimizer(make, layout, first.clone(), "server")
        self._first = _as_tensors(self._flat.own.inner.state_dict())

    def step(
        self, state: State, params: Tensor, update: Tensor, factor: float
    ) -> tuple[Tensor, State]:
        """The new weights, and the optimiser's part of the next state."""
        flat, inner = self._flat, self._flat.own.inner
        flat.flat.copy_(params)
        inner.load_state_dict(_from_tensors(state if STORED in state else self._first))
        flat.own.scale_rates(factor)
        flat.step(-update)
        return flat.flat.clone(), _as_tensors(inner.state_dict())


def _as_tensors(state: dict[str, Any]) -> State:
    """Its tensors, and the structure around them as JSON. Nothing is pickled."""
    tensors: State = {}

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name := f"{STORED}{len(tensors)}"] = value.detach().clone()
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": [[outline(key), outline(part)] for key, part in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [*map(outline, value)]}
        if value is None or isinstance(value, int | float | str):
            return value
        raise ModelError(
            f"The state of the server's optimiser holds a {type(value).__name__}, which cannot be "
            "stored. Keep tensors, numbers and text in it, and lists and dictionaries of those."
        )

    text = bytearray(json.dumps(outline(state)).encode())
    return tensors | {STORED: torch.frombuffer(text, dtype=torch.uint8)}


def _from_tensors(state: State) -> Any:
    def rebuilt(node: dict[str, Any]) -> Any:
        [(kind, content)] = node.items()
        if kind == "tensor":
            return state[content].clone()
        return {"dict": dict, "list": list, "tuple": tuple}[kind](content)

    return json.loads(state[STORED].numpy().tobytes(), object_hook=rebuilt)
