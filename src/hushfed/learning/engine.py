"""What every engine offers."""

from dataclasses import replace
from typing import Protocol

from torch import Tensor

from hushfed.data.clients import Block
from hushfed.learning.learner import Learner
from hushfed.randomness import Words
from hushfed.spec.schema import Training
from hushfed.updates.updates import Updates


class Engine(Protocol):
    """Local training. All engines give the loop's result, to rounding."""

    @property
    def name(self) -> str: ...

    @property
    def learner(self) -> Learner: ...

    @property
    def training(self) -> Training: ...

    def block_size(self, longest: int) -> int:
        """How many clients to train at once, when the largest has `longest` rows."""

    def train(self, params: Tensor, block: Block, seeds: Words) -> Updates:
        """Each client's change to `params`. The clients are sorted by size, largest first.

        `params` is one vector for all, or a matrix with each client's own start as its row.
        """


def in_round(engine: Engine, number: int) -> Engine:
    """The engine at that round's learning rate."""
    return replace(engine, training=engine.training.in_round(number))  # type: ignore[type-var]
