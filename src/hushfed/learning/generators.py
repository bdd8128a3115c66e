"""Torch's global generators, from which dropout draws: the processor's, and a GPU's own."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def forked_generators(device: torch.device) -> AbstractContextManager[None]:
    """Afterwards they are as they were."""
    forked: AbstractContextManager[None] = torch.random.fork_rng(devices=_gpus(device))
    return forked


def seed_generators(device: torch.device, seed: int) -> None:
    for generator in _generators(device):
        generator.manual_seed(seed)


def generator_states(device: torch.device) -> Tensor:
    return torch.cat([generator.get_state() for generator in _generators(device)])


class ProcessorMasks(TorchFunctionMode):
    """Dropout on a GPU gets the masks that it would draw on the processor."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not functional.dropout or args[0].is_cpu:
            return func(*args, **kwargs or {})
        x, *rest = args
        return x * func(torch.ones_like(x, device="cpu"), *rest, **kwargs or {}).to(x.device)


def _gpus(device: torch.device) -> list[int]:
    return [device.index] if device.type == "cuda" else []


def _generators(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators[i] for i in _gpus(device))]
