"""All that a module holds besides its trained weights: frozen values, hooks and modes."""

import copy
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from threading import Lock
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from hushfed.errors import RunError
from hushfed.learning.copying import deep_copy

Keys = tuple[Any, ...]  # From the module, through attributes and containers, to one value.
REGISTRIES = ("_modules", "_parameters", "_buffers")
PLAIN = (bool, int, float, str, set, type(None))
_CONTAINERS = (dict, list, tuple, deque)
_MISSING = object()
_SHARING_LOCK = Lock()  # A tensor's first lazy clone alters its storage.


class StateChangedError(RunError):
    """A forward pass wrote to something that does not pass the clip."""


@dataclass(frozen=True)
class Holding:
    keys: Keys
    value: Any

    @property
    def name(self) -> str:
        return ".".join(str(key) for key in self.keys if key not in REGISTRIES)

    @property
    def is_array(self) -> bool:
        return isinstance(self.value, Tensor | np.ndarray)

    @property
    def is_buffer(self) -> bool:
        return self.keys[-2:-1] == ("_buffers",)

    @property
    def complaint(self) -> str:
        return (
            f"A forward pass changes the {self.title}, which would carry one client's data to the "
            "next. Leave it unchanged, or make it a trainable parameter."
        )

    @property
    def title(self) -> str:
        kind = "frozen parameter" if isinstance(self.value, nn.Parameter) else "attribute"
        return f"{'buffer' if self.is_buffer else kind} {self.name!r}"

    def in_copy(self, module: nn.Module) -> Any:
        value: Any = module
        try:
            for key in self.keys:
                value = (value if isinstance(value, _CONTAINERS) else vars(value))[key]
        except (LookupError, TypeError):
            return _MISSING
        return value


def holdings(module: nn.Module) -> list[Holding]:
    """Also those inside lists, dictionaries and other objects."""
    found, seen = list[Holding](), set[int]()

    def visit(keys: Keys, value: Any) -> None:
        if (parts := _parts(value)) is None:
            if not (isinstance(value, nn.Parameter) and value.requires_grad):
                found.append(Holding(keys, value))
        elif id(value) not in seen:
            seen.add(id(value))
            for key, part in parts:
                visit((*keys, key), part)

    visit((), module)
    return found


def detached_copy(module: nn.Module) -> nn.Module:
    """weight_norm and pruning keep a computed weight as an attribute, which deepcopy refuses."""
    tensors = (held.value for held in holdings(module) if isinstance(held.value, Tensor))
    return copy.deepcopy(module, {id(t): t.detach().clone() for t in tensors if not t.is_leaf})


def guarded_copy(module: nn.Module, arrays: Iterable[Holding]) -> nn.Module:
    """It shares the memory of `arrays` until it writes to one, which then becomes its own.

    Unlike a version counter, that also holds for writes through `.data` and NumPy.
    """
    shared = {}
    with _SHARING_LOCK:
        for tensor in (held.value for held in arrays if _can_share(held.value)):
            clone = torch._lazy_clone(tensor)
            is_parameter = isinstance(tensor, nn.Parameter)
            shared[id(tensor)] = nn.Parameter(clone, False) if is_parameter else clone
    result: nn.Module = deep_copy(module, shared)
    return result


def require_unchanged(arrays: Iterable[Holding], used: nn.Module, local: Collection[str]) -> None:
    for held in arrays:
        if differs(held.value, held.in_copy(used)) and held.name not in local:
            raise StateChangedError(held.complaint)


def changes(given: nn.Module, used: nn.Module) -> list[Holding]:
    """What `used`, a copy of `given`, has altered, dropped or gained."""
    before = {held.keys: held for held in holdings(given)}
    gained = [held for held in holdings(used) if held.keys not in before]
    return [held for held in before.values() if differs(held.value, held.in_copy(used))] + gained


def differs(before: Any, after: Any) -> bool:
    if isinstance(before, Tensor):
        return not (type(after) is type(before) and _same_tensor(before, after))
    if isinstance(before, np.ndarray):
        gaps = before.dtype.kind in "fc"
        return not (isinstance(after, np.ndarray) and np.array_equal(before, after, gaps))
    if isinstance(before, PLAIN):
        return type(after) is not type(before) or (before != after and repr(before) != repr(after))
    return False


def _same_tensor(before: Tensor, after: Tensor) -> bool:
    # Under vmap it has come to hold a value for each client.
    if torch._C._functorch.is_functorch_wrapped_tensor(after):
        return False
    if (before.shape, before.dtype) != (after.shape, after.dtype):
        return False
    if _can_share(before) and _can_share(after) and _place(before) == _place(after):
        return True
    if before.layout != torch.strided:
        before, after = before.to_dense(), after.to_dense()
    return before.equal(after) or bool(before.isclose(after, 0, 0, equal_nan=True).all())


def _place(tensor: Tensor) -> tuple[Any, ...]:
    # data_ptr() would count as a write.
    address = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return address, tensor.storage_offset(), tensor.stride()


def _can_share(value: Any) -> bool:
    plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return plain and not (value.requires_grad or value.is_quantized)


def _parts(value: Any) -> Iterator[tuple[Any, Any]] | None:
    if isinstance(value, dict):
        return iter(value.items())
    if isinstance(value, _CONTAINERS):
        return enumerate(value)
    if isinstance(value, Tensor | np.ndarray | type) or not hasattr(value, "__dict__"):
        return None
    home = type(value).__module__.partition(".")[0]
    standard = home in sys.stdlib_module_names and not isinstance(
        value, SimpleNamespace | nn.Module
    )
    return None if standard else iter(vars(value).items())


@dataclass(frozen=True)
class GradientHooks:
    on_gradient: tuple[Callable[[Tensor], Tensor | None], ...]
    on_weight: tuple[Callable[[Tensor], Any], ...]  # They find the gradient in its `grad`.

    def applied(self, weight: Tensor, gradient: Tensor) -> Tensor | None:
        """In the order of `backward()`."""
        for hook in self.on_gradient:
            gradient = gradient if (changed := hook(gradient)) is None else changed
        weight.grad = gradient.clone()
        for after in self.on_weight:
            after(weight)
        result, weight.grad = weight.grad, None
        return result


def gradient_hooks(module: nn.Module) -> dict[str, GradientHooks]:
    found = {}
    for name, weight in module.named_parameters():
        tables: Any = weight._backward_hooks, weight._post_accumulate_grad_hooks
        if weight.requires_grad and any(tables):
            found[name] = GradientHooks(*(tuple((table or {}).values()) for table in tables))
    return found


def start_training(module: nn.Module) -> None:
    """As `module.train()`, but what the user has frozen in evaluation mode stays so."""
    kept = [inner for layer in _frozen(module) for inner in layer.modules() if not inner.training]
    module.train()
    for layer in kept:
        layer.training = False


def mixes_rows(module: nn.Module) -> bool:
    norms = (layer for layer in module.modules() if isinstance(layer, _BatchNorm))
    return any(norm.training or norm.running_mean is None for norm in norms)


def _frozen(parent: nn.Module) -> Iterator[nn.Module]:
    for layer in parent.children():
        trains = [weight.requires_grad for weight in layer.parameters()]
        # A whole model may just have been tested. One layer's own mode was set on purpose.
        singled_out = parent.training and (not trains or isinstance(layer, _NormBase))
        if not layer.training and (singled_out or (trains and not any(trains))):
            yield layer
        else:
            yield from _frozen(layer)
