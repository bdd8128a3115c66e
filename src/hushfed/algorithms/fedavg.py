"""FedAvg (McMahan et al. 2017), with the server optimisers of FedOpt (Reddi et al. 2021)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hushfed.algorithms.own_optimizers import ServerOptimizer
from hushfed.errors import DivergedError
from hushfed.privacy.mechanism import Release
from hushfed.rounds.algorithm import PARAMS, Algorithm, Query, State
from hushfed.spec.schema import Spec
from hushfed.spec.sections.training import decay_factor

Moments = tuple[Tensor, ...]


@dataclass(frozen=True)
class FedAvg(Algorithm):
    """Clients train the model, and the server takes their mean update as a negative gradient.

    Values past `trainable` are running statistics: they are averaged, never optimised.
    """

    spec: Spec
    first: Tensor
    trainable: int
    optimizer: ServerOptimizer | None = None  # A user's, in place of those here.

    def start(self) -> State:
        return {PARAMS: self.first, "steps": torch.zeros(1, dtype=torch.int64)}

    def query(self, state: State) -> Query:
        params = state[PARAMS]
        return Query(len(params), {PARAMS: params}, dtype=params.dtype)

    def update(self, state: State, release: Release) -> State:
        params, rate = state[PARAMS], self.learning_rate(release.round, release.spent)
        update, steps = release.mean.to(params.dtype), state["steps"] + 1
        if self.optimizer:
            params, kept = self.optimizer.step(state, params, update, rate)
            params[self.trainable :] += update[self.trainable :]
        else:
            moments = tuple(state[name] for name in ("moment0", "moment1") if name in state)
            direction, moments = self._direction(update[: self.trainable], moments, int(steps))
            kept = {f"moment{i}": moment for i, moment in enumerate(moments)}
            if self.trainable == len(update):
                params = params.add(direction, alpha=rate)
            else:
                params = params + torch.cat([direction * rate, update[self.trainable :]])
        if not all(map(math.isfinite, params.aminmax())):
            raise DivergedError(
                f"The model diverged in round {release.round}: a weight is no longer finite. "
                "Lower training.lr or server.lr, or set aggregation.clip."
            )
        if options := self.spec.evaluation:  # The latest rounds' scores, to be pooled.
            scores = torch.tensor([release.scores], dtype=torch.float64)
            kept["scores"] = torch.cat([state.get("scores", scores[:0]), scores])[-options.window :]
        return {PARAMS: params, "steps": steps, **kept}

    def learning_rate(self, round_number: int, spent: float = 0.0) -> float:
        """`spent` is the share of a budget that will end the run before its last round."""
        progress = max((round_number - 1) / self.spec.training.rounds, spent)
        return self.spec.server.lr * decay_factor(self.spec.server.schedule, progress)

    def _direction(self, update: Tensor, moments: Moments, steps: int) -> tuple[Tensor, Moments]:
        options = self.spec.server
        if options.optimizer == "sgd":
            if not options.momentum:
                return update, ()
            velocity = update.add(moments[0], alpha=options.momentum) if moments else update
            return velocity, (velocity,)

        first, second = moments or (torch.zeros_like(update),) * 2
        squared = update.square()
        first = first.lerp(update, 1 - options.momentum)
        if options.optimizer == "adam":
            second = second.lerp(squared, 1 - options.beta2)
        else:
            second = second - (1 - options.beta2) * squared * (second - squared).sign()
        spread = (second / (1 - options.beta2**steps)).sqrt() + options.tau
        return first / (1 - options.momentum**steps) / spread, (first, second)
