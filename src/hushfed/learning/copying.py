"""Gives each client a module that no other has marked, for less than a `copy.deepcopy` costs."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from functools import lru_cache
from operator import is_
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

_ATOMS = {type(None), bool, int, float, str}
_CONTAINERS = {dict, OrderedDict, set}
# All copies of a module share these anyway.
_SHARED = {FunctionType, BuiltinFunctionType, type, weakref.ref, torch.dtype, torch.device}
_PROTOCOL = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")


def deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """As `copy.deepcopy`, with a short cut for modules and their dictionaries."""
    if (known := memo.get(id(value))) is not None:
        return known
    kind: Any = type(value)
    result: Any
    if kind is dict or (kind is OrderedDict and not vars(value)):
        result = memo[id(value)] = kind()
        for key, part in value.items():
            held = type(part)
            if held in _CONTAINERS and not part:  # Most of a module's are, for hooks.
                part = memo.setdefault(id(part), held())
            elif held not in _ATOMS:
                part = deep_copy(part, memo)
            result[key if type(key) is str else deep_copy(key, memo)] = part
        return result
    if kind is nn.Parameter:
        result = memo[id(value)] = nn.Parameter(value.data.clone(), value.requires_grad)
        return result
    if not _is_ordinary_module(kind):
        return copy.deepcopy(value, memo)
    result, state = memo.setdefault(id(value), kind.__new__(kind)), value.__getstate__()
    memo.setdefault(id(memo), []).append(state)  # As deepcopy does, so that no id is used again.
    result.__setstate__(deep_copy(state, memo))
    return result


@lru_cache(maxsize=1024)
def _is_ordinary_module(kind: type) -> bool:
    same = (getattr(kind, name, None) is getattr(nn.Module, name, None) for name in _PROTOCOL)
    return issubclass(kind, nn.Module) and not issubclass(kind, list | dict) and all(same)


class Snapshot:
    """Tells whether a module holds the very objects that it did, and so can serve another client.

    It leaves the values in tensors to the caller, and never vouches for a kind of object that
    could hide a change.
    """

    def __init__(self, module: nn.Module, overwritten: Iterable[Tensor]) -> None:
        self._modules, self._tensors = list[nn.Module](), list[Tensor]()
        self._containers: dict[int, Any] = {}
        self._is_open = self._visit(module)
        # A weight that no layer has registered is neither overwritten nor checked for changes.
        trainable = {id(tensor) for tensor in self._tensors if tensor.requires_grad}
        self._is_open &= trainable <= set(map(id, overwritten))
        self._empty = [part for part in self._containers.values() if not part]
        self._filled = [part for part in self._containers.values() if part]
        self._before = self._contents()

    def holds(self) -> bool:
        if not self._is_open or any(self._empty):
            return False
        now = self._contents()
        return len(now) == len(self._before) and all(map(is_, now, self._before))

    def _contents(self) -> list[Any]:
        found: list[Any] = [*map(type, self._modules), *map(vars, self._modules)]
        for part in self._filled:
            found += (*part, *(part.values() if isinstance(part, dict) else ()), part)
        for t in self._tensors:
            found += t.grad, t.requires_grad, t._backward_hooks, t._post_accumulate_grad_hooks
        return found

    def _visit(self, value: Any) -> bool:
        kind: Any = type(value)
        if kind in _ATOMS or kind in _SHARED or id(value) in self._containers:
            return True
        if kind is tuple:
            return all(map(self._visit, value))
        if kind in (*_CONTAINERS, list):
            self._containers[id(value)] = value
            parts = value.items() if isinstance(value, dict) else value
            return all(map(self._visit, parts)) and (
                kind is not OrderedDict or self._visit(vars(value))
            )
        if kind in (Tensor, nn.Parameter) and value.is_leaf:
            self._tensors.append(value)
        elif _is_ordinary_module(kind) and not any(vars(k).get("__slots__") for k in kind.__mro__):
            self._modules.append(value)
        else:
            return False
        return self._visit(vars(value))
