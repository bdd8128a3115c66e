"""How the coordinator turns a round's mean update into the next model."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hushfed.rounds.state import State
from hushfed.spec.schema import Server


@dataclass(frozen=True)
class ServerOptimizer:
    """SGD with momentum, Adam or Yogi, with the mean update as the negative gradient.

    Values past `trainable` are running statistics: they are averaged, never optimised.
    """

    options: Server
    rounds: int
    trainable: int

    def learning_rate(self, round_number: int, spent: float = 0.0) -> float:
        """`spent` is the share of a budget that will end the run before its last round."""
        progress = max((round_number - 1) / self.rounds, spent)
        factors = {
            "constant": 1.0,
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
        }
        return self.options.lr * factors[self.options.schedule]

    def apply(self, state: State, update: Tensor) -> State:
        """Step the model in round `state.round`."""
        update, rate = update.to(state.params.dtype), self.learning_rate(state.round, state.spent)
        if self.trainable == len(update):
            direction, moments = self._direction(state, update)
            params = state.params.add(direction, alpha=rate)
        else:
            direction, moments = self._direction(state, update[: self.trainable])
            params = state.params + torch.cat([direction * rate, update[self.trainable :]])
        return replace(state, params=params, moments=moments, steps=state.steps + 1)

    def _direction(self, state: State, update: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        options = self.options
        if options.optimizer == "sgd":
            if not options.momentum:
                return update, ()
            velocity = (
                update.add(state.moments[0], alpha=options.momentum) if state.moments else update
            )
            return velocity, (velocity,)
        first, second = state.moments or (torch.zeros_like(update),) * 2
        squared = update.square()
        first = first.lerp(update, 1 - options.momentum)
        if options.optimizer == "adam":
            second = second.lerp(squared, 1 - options.beta2)
        else:
            second = second - (1 - options.beta2) * squared * (second - squared).sign()
        steps = state.steps + 1
        spread = (second / (1 - options.beta2**steps)).sqrt() + options.tau
        return first / (1 - options.momentum**steps) / spread, (first, second)
