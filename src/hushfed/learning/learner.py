"""A module, its loss, and how rows reach it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hushfed.data.clients import Array
from hushfed.learning.generators import is_generator
from hushfed.learning.gpu import current_gpu
from hushfed.learning.inputs import (
    CPU,
    Inputs,
    as_inputs,
    as_tensor,
    call,
    call_whole,
    float_type,
    forward_all,
    forward_whole,
)
from hushfed.learning.layout import Layout
from hushfed.learning.losses import Loss
from hushfed.learning.module_state import (
    GradientHooks,
    Holding,
    guarded_copy,
    holdings,
    require_unchanged,
)
from hushfed.learning.outputs import OutputKind

Metric = Callable[[Any, Tensor], Any]
# What an output says: a class or an amount, a logit for each label, or what only its loss knows.
Predicts = Literal["target", "labels", "other"]


@dataclass(frozen=True, kw_only=True)
class Learner:
    module: nn.Module  # The template. No client's data ever passes through it.
    layout: Layout
    loss: Loss
    classifies: bool
    predicts: Predicts = "target"
    metrics: Mapping[str, Metric] = field(default_factory=dict)  # The user's own.
    sequences: bool = False  # A class for each position of a row.
    classes_first: bool = False  # In the output for such a row.
    output_kind: OutputKind = "logits"
    integer_inputs: bool = False
    looks_up: bool = False  # It has an embedding.
    changing_buffers: tuple[str, ...] = ()
    local_state: frozenset[str] = frozenset()  # Those, and attributes that a pass is known to set.
    gradient_hooks: Mapping[str, GradientHooks] = field(default_factory=dict)
    needs_loop: str | None = None  # What it does that neither a trace nor vmap would keep.
    smallest_batch: int = 1
    draws_random: bool = False
    draws_in_python: bool = False
    device: torch.device = CPU

    @property
    def block_scale(self) -> int:
        """A block is sized to a core's cache, and far larger for a GPU."""
        return 1 if self.device == CPU else 64

    @property
    def headline(self) -> str:
        """The one measure by which clients and models are compared."""
        if self.predicts == "other":
            return "loss"
        return "accuracy" if self.classifies or self.predicts == "labels" else "mae"

    def on(self, device: str) -> "Learner":
        target = current_gpu() if device == "cuda" else torch.device(device)
        if target == self.device:
            return self
        return replace(self, module=copy.deepcopy(self.module).to(target), device=target)

    def fresh_module(self, params: Tensor | None = None) -> nn.Module:
        """A copy that carries nothing over from any client, and cannot write to the template."""
        module = guarded_copy(self.module, self._arrays)
        if params is not None:
            self.layout.write(module, params)
        return module

    @contextmanager
    def working_copy(self, params: Tensor | None = None) -> Iterator[nn.Module]:
        """A fresh module for clients' rows. The run ends if they change what should be fixed."""
        module = self.fresh_module(params)
        yield module
        self.require_unchanged(module)

    def require_unchanged(self, used: nn.Module) -> None:
        require_unchanged(self._arrays, used, self.local_state)

    def generators_of(self, module: nn.Module) -> list[Any]:
        return [held.in_copy(module) for held in self._holdings if is_generator(held.value)]

    @cached_property
    def _holdings(self) -> list[Holding]:
        return [held for held in holdings(self.module) if held.is_array or is_generator(held.value)]

    @cached_property
    def _arrays(self) -> list[Holding]:
        return [held for held in self._holdings if held.is_array]

    @cached_property
    def _float_type(self) -> torch.dtype:
        return float_type(self.module)

    def inputs(self, x: Array) -> Inputs:
        return as_inputs(x, self._float_type, self.integer_inputs, self.device)

    def forward(self, module: nn.Module, x: Array) -> Any:
        """The output as the loss takes it."""
        return (call_whole if self.loss.takes_whole else call)(module, self.inputs(x))

    def outputs_of(self, model: Tensor | nn.Module, x: Array) -> Any:
        """`model` is the values of this learner's module, or trees, which take the rows whole."""
        if isinstance(model, nn.Module):
            return model(torch.from_numpy(x))
        with self.working_copy(model) as module:
            return self.outputs(module, x)

    def outputs(self, module: nn.Module, x: Array) -> Any:
        """The same in evaluation mode, for any number of rows, on the processor."""
        forward = forward_whole if self.loss.takes_whole else forward_all
        return forward(module, x, self.integer_inputs)

    def targets(self, y: Array) -> Tensor:
        return as_tensor(y).to(self.device, torch.int64 if self.classifies else self._float_type)
