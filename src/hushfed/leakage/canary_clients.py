"""Clients, or examples, that each push one weight of their own as hard as they can."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from hushfed.coordination.setup import LocalSetup
from hushfed.data.clients import Block, Groups
from hushfed.data.dataset import Dataset
from hushfed.learning.choice import Choice
from hushfed.learning.inspection import inspect_model
from hushfed.learning.learner import Learner
from hushfed.learning.losses import make_loss
from hushfed.randomness import Words
from hushfed.spec.schema import Data
from hushfed.updates.updates import Updates

PUSH = 30  # In clips, so that a missing clip shows.
ROW_VALUES = 1 << 21


@dataclass(frozen=True)
class _Spikes:
    """Updates that have one value each."""

    places: Tensor
    values: Tensor
    width: int
    dtype: torch.dtype = torch.float32

    def norms(self) -> Tensor:
        return self.values.double()

    def weighted_sum(self, weights: Tensor, counted: Tensor | None = None) -> Tensor:
        return torch.zeros(self.width).index_add_(0, self.places, weights * self.values)

    def matrix(self) -> Tensor:
        rows = torch.zeros(len(self.places), self.width)
        return rows.scatter_(1, self.places[:, None], self.values[:, None])


@dataclass(frozen=True)
class _CanaryEngine:
    """A client's first row names its weight, and the target how far it pushes it."""

    learner: Learner
    block: int
    name: str = "canary"

    def block_size(self, longest: int) -> int:
        return self.block

    def train(self, params: Tensor, block: Block, seeds: Words) -> Updates:
        places, values = block.take(np.zeros((len(block.sizes), 1), np.int64))
        return _Spikes(torch.from_numpy(places[:, 0]), torch.from_numpy(values[:, 0]), len(params))


def with_canaries(setup: LocalSetup, canaries: int, width: int, by_rows: bool) -> LocalSetup:
    """Canary i owns weight i of `width`, and the rest of the population sends zeros.

    `by_rows` says that the plan needs each client's update written out.
    """
    plan, x = setup.plan, np.zeros((2, 1), np.float32)
    rows = np.arange(max(plan.population, canaries))
    options = plan.spec.aggregation
    clip = options.clip if isinstance(options.clip, float | int) else options.initial_clip
    values = np.where(rows < canaries, PUSH * clip, 0).astype(np.float32)
    sizes = np.full(plan.population, len(rows) // plan.population)
    clients = Block(rows % canaries, values, Groups.consecutive(sizes))
    module = nn.Linear(1, width, bias=False)
    learner = inspect_model(module, make_loss("mse", None), x, x.repeat(width, 1), None, 0)
    engine = _CanaryEngine(learner, max(ROW_VALUES // width, 1) if by_rows else len(rows))
    dataset = Dataset(options=Data(), clients=clients, test=None, notes=())
    return replace(
        setup, code={}, dataset=dataset, learner=learner, choice=Choice(engine, "canaries")
    )
