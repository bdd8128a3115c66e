"""Watches a pass for what a trace, vmap or kept features would fix for the whole run, or drop."""

import dis
import gc
import os
import random
import site
import sys
import sysconfig
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hushfed.learning.generators import is_generator

DRAWS = "it draws random numbers in Python"
ENTROPY = (os.urandom, time.time, time.time_ns, time.perf_counter, time.monotonic, random.Random)
RANDOM_MODULES = ("random", "secrets", "uuid")
INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
READS_VALUES = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal"}
MUTATORS = (
    "append",
    "appendleft",
    "extend",
    "insert",
    "add",
    "update",
    "setdefault",
    "pop",
    "clear",
)
NAME_DEPTH = 3  # As in np.random.rand, or self.options.rng.
_OWN_GRADIENT = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]


class Watcher(TorchFunctionMode):
    """Notes what the code that runs names, so a branch that was not taken counts too."""

    def __init__(self) -> None:
        super().__init__()
        self.effects: list[str] = []  # Each completes "Only the loop can take the model, as ...".
        self.tensors: dict[int, Tensor] = {}  # The leaves that torch's functions were given.
        self.reads_values = False  # The user's own code lets Python decide on a tensor's values.
        self._codes: set[CodeType] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        before, collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # Finalizers and the collector's callbacks would pass for the model's code.
        sys.settrace(self._entered)
        try:
            with self:
                yield
        finally:
            sys.settrace(before)
            if collects:
                gc.enable()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, given = getattr(func, "__name__", ""), (*args, *(kwargs or {}).values())
        self.tensors |= {id(t): t for t in given if isinstance(t, Tensor) and t.is_leaf}
        if name == "register_hook":
            self.effects.append("it hooks the gradient of a result")
        if name in READS_VALUES:
            self.reads_values |= _is_own(sys._getframe(1).f_code)
        return func(*args, **kwargs or {})

    def _entered(self, frame: FrameType, event: str, _: object) -> Any:
        home = str(frame.f_globals.get("__name__")).partition(".")[0]
        if frame.f_code is _OWN_GRADIENT:
            self.effects.append("it has a gradient of its own, in an autograd.Function")
        if home in RANDOM_MODULES:
            self.effects.append(DRAWS)
        trusted = home in ("torch", "hushfed") or home in sys.stdlib_module_names
        if trusted or frame.f_code.co_name == "<module>":
            return None
        frame.f_trace_lines = False
        return self._left

    def _left(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "return":
            if any(map(_is_random, _named_values(frame))):
                self.effects.append(DRAWS)
            if frame.f_code not in self._codes and _is_own(frame.f_code):
                self._codes.add(frame.f_code)
                variables = _outer_variables(frame)
                self.effects += (f"it depends on {name!r}, which may change" for name in variables)
        return self._left


def has_forward_hooks(module: nn.Module) -> bool:
    return _has_hooks(module, "forward_hooks", "forward_pre_hooks")


def has_backward_hooks(module: nn.Module) -> bool:
    return _has_hooks(module, "backward_hooks", "backward_pre_hooks")


def _has_hooks(module: nn.Module, *kinds: str) -> bool:
    everywhere = (getattr(nn.modules.module, f"_global_{kind}") for kind in kinds)
    own = (getattr(layer, f"_{kind}") for layer in module.modules() for kind in kinds)
    return any(everywhere) or any(own)


def _is_own(code: CodeType) -> bool:
    return not code.co_filename.startswith(INSTALLED)


def _named_values(frame: FrameType) -> Iterator[Any]:
    names = frame.f_code.co_names
    values = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
    for _ in range(NAME_DEPTH):
        yield from values
        spaces = [space for value in values for space in _namespaces(value)]
        values = [space[name] for space in spaces for name in names if name in space]


def _namespaces(value: Any) -> Iterator[Any]:
    """Without getattr, which would run a property or a lazy import."""
    for owner in (value, type(value)):
        with suppress(TypeError):
            yield vars(owner)


def _is_random(value: Any) -> bool:
    if not callable(value):
        return is_generator(value)
    from_numpy = str(getattr(value, "__module__", "")).startswith("numpy.random")
    draws = from_numpy or is_generator(getattr(value, "__self__", None))
    return draws or any(value is source for source in ENTROPY)


def _outer_variables(frame: FrameType) -> Iterator[str]:
    """Globals and closures that are rebound or added to, or that hold state for a branch."""
    code, steps = frame.f_code, list(dis.get_instructions(frame.f_code))
    branches = any("JUMP" in step.opname and "_IF_" in step.opname for step in steps)
    for step, following in pairwise(steps):
        name, is_global = step.argval, step.opname.endswith("_GLOBAL")
        if is_global or (step.opname.endswith("_DEREF") and name in code.co_freevars):
            value = (frame.f_globals if is_global else frame.f_locals).get(name)
            is_flag = is_global and isinstance(value, int | float | str)
            if (
                step.opname.startswith("STORE")
                or isinstance(value, Iterator)
                or (isinstance(value, dict | list | set | deque) and following.argval in MUTATORS)
                or (branches and isinstance(value, dict | list | set))
                or (is_flag and name in _rebound(frame.f_globals))
            ):
                yield name


def _rebound(space: dict[str, Any]) -> set[str]:
    members = (vars(v).values() if isinstance(v, type) else [v] for v in list(space.values()))
    functions = (f for group in members for f in group if isinstance(f, FunctionType))
    steps = (s for f in functions if f.__globals__ is space for s in dis.get_instructions(f))
    return {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
