"""The part of a module that travels, as one flat vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors


@dataclass(frozen=True)
class Layout:
    """Trainable parameters, tied ones once, then the float buffers that learn from data.

    Frozen parameters and all other buffers stay where they are: never sent, clipped or noised.
    """

    parameters: tuple[str, ...]
    statistics: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype  # float32 or better, whatever the module computes in.

    @staticmethod
    def of(module: nn.Module, statistics: Sequence[str] = ()) -> "Layout":
        trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        tensors = [*trainable.values(), *map(module.get_buffer, statistics)]
        wide = any(tensor.dtype == torch.float64 for tensor in tensors)
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        dtype = torch.float64 if wide else torch.float32
        return Layout(tuple(trainable), tuple(statistics), shapes, dtype)

    @property
    def names(self) -> tuple[str, ...]:
        return self.parameters + self.statistics

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def trainable_size(self) -> int:
        return sum(self.sizes[: len(self.parameters)])

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Views by name. Any axes before the last, such as one for clients, are kept."""
        parts = zip(self.names, flat.split(self.sizes, -1), self.shapes, strict=True)
        return {name: part.view(flat.shape[:-1] + shape) for name, part, shape in parts}

    def read(self, module: nn.Module) -> Tensor:
        with torch.no_grad():
            flat: Tensor = _flatten_dense_tensors(self.tensors(module))  # A view, if there is one.
            return flat.to(self.dtype, copy=len(self.shapes) == 1)

    def write(self, module: nn.Module, flat: Tensor) -> None:
        with torch.no_grad():
            for tensor, part in zip(self.tensors(module), self.split(flat).values(), strict=True):
                tensor.copy_(part)

    def tensors(self, module: nn.Module) -> list[Tensor]:
        """As `get_parameter` and `get_buffer` find them, in a tenth of the time."""
        found = []
        for *layers, name in (name.split(".") for name in self.names):
            owner: Any = module
            for layer in layers:
                owner = owner._modules[layer]
            found.append((owner._parameters if name in owner._parameters else owner._buffers)[name])
        return found
