"""A module, its loss, and how rows reach it."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from hushfed.data.clients import Array
from hushfed.learning.calling import CPU, Inputs, as_inputs, as_tensor, call, float_type
from hushfed.learning.gpu import current_gpu
from hushfed.learning.layout import Layout
from hushfed.learning.losses import Loss


@dataclass(frozen=True, kw_only=True)
class Learner:
    module: nn.Module  # The template. No client's data ever passes through it.
    layout: Layout
    loss: Loss
    classifies: bool
    sequences: bool = False  # A class for each position of a row.
    integer_inputs: bool = False
    looks_up: bool = False  # It has an embedding.
    changing_buffers: tuple[str, ...] = ()
    smallest_batch: int = 1
    draws_random: bool = False
    device: torch.device = CPU

    @property
    def block_scale(self) -> int:
        """A block is sized to a core's cache, and far larger for a GPU."""
        return 1 if self.device == CPU else 64

    def on(self, device: str) -> "Learner":
        target = current_gpu() if device == "cuda" else torch.device(device)
        if target == self.device:
            return self
        return replace(self, module=copy.deepcopy(self.module).to(target), device=target)

    def fresh_module(self, params: Tensor | None = None) -> nn.Module:
        """A copy that carries nothing over from any client. Only frozen weights are shared."""
        frozen = {id(p): p for p in self.module.parameters() if not p.requires_grad}
        module = copy.deepcopy(self.module, frozen)
        if params is not None:
            self.layout.write(module, params)
        return module

    def inputs(self, x: Array) -> Inputs:
        return as_inputs(x, float_type(self.module), self.integer_inputs, self.device)

    def forward(self, module: nn.Module, x: Array) -> Tensor:
        return call(module, self.inputs(x))

    def targets(self, y: Array) -> Tensor:
        return as_tensor(y).to(
            self.device, torch.int64 if self.classifies else float_type(self.module)
        )
