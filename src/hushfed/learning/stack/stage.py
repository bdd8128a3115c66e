"""One layer of a chain, as it trains a block of clients.

Tensors have axes (clients, rows, ...) in any memory layout. No stage mixes two clients or two rows
in its forward pass, so a row whose gradient is zero, as padding's is, changes nothing.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from hushfed.learning.local_optimizer import LocalOptimizer
from hushfed.randomness import Words
from hushfed.spec.schema import Training
from hushfed.updates.updates import Updates

Factoring = Literal["never", "always", "where cheaper"]


@dataclass(frozen=True, kw_only=True)
class Job:
    """What the stages share while one block trains."""

    start: Mapping[str, Tensor]  # The first axis has one entry for all, or one for each client.
    training: Training
    clients: int
    steps: int  # Of the largest client.
    rows: int  # Likewise, over all its steps.
    factoring: Factoring


@dataclass(frozen=True)
class Step:
    clients: slice
    seeds: Words
    shared: bool  # All clients still have the same weights: those that they were sent.


class Stage:
    """Under plain SGD a gradient arrives multiplied by -lr, so it is the step itself."""

    def forward(self, x: Tensor, step: Step) -> Tensor:
        raise NotImplementedError

    def backward(self, gradient: Tensor, step: Step) -> Tensor:
        """The gradient of the input, from the weights as they were before this step."""
        raise NotImplementedError

    def learn(self, gradient: Tensor, step: Step) -> None:
        pass

    def updates(self) -> dict[str, Updates]:
        return {}


Layer = Callable[[Job], Stage]


def is_plain_sgd(training: Training) -> bool:
    return training.optimizer == "sgd" and not (training.momentum or training.weight_decay)


def pull_back(training: Training) -> float:
    """The share of a client's change that FedProx takes back in each step of plain SGD."""
    return training.lr * training.proximal


class OwnWeights:
    """A copy of one parameter for each client of the block."""

    def __init__(self, start: Tensor, job: Job) -> None:
        self._start, self._pull = start, pull_back(job.training)
        self.values = start.new_empty(job.clients, *start.shape[1:]).copy_(start)
        plain = is_plain_sgd(job.training)
        self._optimizer = None if plain else LocalOptimizer(job.training, [self.values])

    def learn(self, gradient: Tensor, step: Step) -> None:
        if self._optimizer:
            self._optimizer.step(step.clients, [gradient])
        else:
            self._pulled(step).add_(gradient)

    def learn_product(self, left: Tensor, right: Tensor, step: Step) -> None:
        if self._optimizer:
            self.learn(torch.bmm(left, right), step)
        else:
            self._pulled(step).baddbmm_(left, right)

    def change(self) -> Tensor:
        """Ends the training: the copies become the changes."""
        return self.values.sub_(self._start)

    def _pulled(self, step: Step) -> Tensor:
        values = self.values[step.clients]
        if not self._pull:
            return values
        return values.lerp_(self._start.expand_as(self.values)[step.clients], self._pull)
