"""The generators from which a model draws: torch's, one for each device, Python's and NumPy's."""

import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushfed.randomness import GLOBAL_GENERATORS


def forked_generators(device: torch.device) -> AbstractContextManager[None]:
    """Afterwards they are as they were."""
    forked: AbstractContextManager[None] = torch.random.fork_rng(devices=_gpus(device))
    return forked


def seed_generators(device: torch.device, seed: int) -> None:
    for generator in _generators(device):
        generator.manual_seed(seed)


@contextmanager
def seeded_for(device: torch.device, seed: int, own: Sequence[Any] | None) -> Iterator[None]:
    """A model draws from torch's one global generator, so threads take turns at it.

    With `own`, a module's generators, those of Python and NumPy are seeded too.
    """
    with GLOBAL_GENERATORS, forked_generators(device):
        seed_generators(device, seed)
        with nullcontext() if own is None else seeded_python_generators(own, seed):
            yield


def generator_states(device: torch.device) -> Tensor:
    return torch.cat([generator.get_state() for generator in _generators(device)])


def is_generator(value: object) -> bool:
    kinds = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
    return issubclass(type(value), kinds)


@contextmanager
def seeded_python_generators(own: Sequence[Any], seed: int) -> Iterator[None]:
    """Seeds the global ones for a while, and a module's `own`, whose draws each copy repeats."""
    python, numpy = random.getstate(), np.random.get_state()
    seeds = np.random.SeedSequence(seed).generate_state(len(own) + 2).tolist()
    for generator, word in zip((random, np.random, *own), seeds, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(word).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(word)
        else:
            generator.seed(word)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _gpus(device: torch.device) -> list[int]:
    return [device.index] if device.type == "cuda" else []


def _generators(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators[i] for i in _gpus(device))]
