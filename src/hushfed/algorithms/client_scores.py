"""Clients' scores on their held-out rows. They travel with the update, and share its noise."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hushfed.data.clients import Block, Clients, Indices
from hushfed.data.scaling import centre_and_radius
from hushfed.data.units import Persons, units_inside
from hushfed.learning.learner import Learner
from hushfed.learning.metrics import LOSS_DEGREES
from hushfed.learning.scores import score_clients
from hushfed.rounds.algorithm import Request
from hushfed.rounds.plan import Plan
from hushfed.spec.schema import Encoding

# A score is (1, loss, accuracy or error), the last two stretched to ±1, over this: norm at most 1.
LENGTH = math.sqrt(3)


@dataclass(frozen=True)
class ClientScorer:
    plan: Plan
    learner: Learner
    held: Clients
    persons: Persons | None  # Those inside `held`, where they are the units.

    def __call__(self, request: Request, members: Indices) -> Tensor:
        if (mechanism := self.plan.mechanism.dp_sgd) is None:
            return self._means(request, self.held.select(members))
        # A held-out unit is sampled and noised as a training unit is, so it costs the same ε.
        lines = []
        for member in members.tolist():
            stream = mechanism.randomness.stream(f"scores/{member}", request.round)
            units, _ = units_inside(self.held, member, self.persons)
            count = len(units.sizes)
            draws = [mechanism.batch(count, stream) for _ in range(mechanism.steps if count else 0)]
            drawn = units.select(np.concatenate([np.arange(0), *draws]))
            total = self._means(request, drawn).sum(0)
            lines.append(mechanism.with_clip(1.0).noised(total, stream, mechanism.steps))
        return torch.stack(lines)

    def _means(self, request: Request, block: Block) -> Tensor:
        ceiling = _ceiling(self.plan)
        scores = score_clients(self.learner, request.params, block, ceiling=ceiling)
        second = scores.hits if self.learner.headline == "accuracy" else scores.absolute / ceiling
        shares = [scores.rows, 2 * scores.loss / ceiling - scores.rows, 2 * second - scores.rows]
        return torch.from_numpy(np.stack(shares, axis=1) / LENGTH / block.sizes.clip(1)[:, None])


def scorer_for(
    plan: Plan, learner: Learner, held: Clients | None, persons: Persons | None
) -> ClientScorer | None:
    """`learner` takes raw rows, and `held` is numbered as the training clients are."""
    return ClientScorer(plan, learner, held, persons) if plan.spec.evaluation and held else None


def quality_of(plan: Plan, learner: Learner, rounds: Tensor | None) -> dict[str, float] | None:
    """Pools some rounds' released scores. None where noise has swamped their count."""
    count, *sums = (0.0,) if rounds is None else rounds.sum(0).tolist()
    if not count > 0:
        return None
    loss, second = (min(max((total / count + 1) / 2, 0.0), 1.0) for total in sums)
    ceiling = _ceiling(plan)
    _, radius = centre_and_radius((plan.spec.data.encoding or Encoding()).target_range)
    quality = {"loss": loss * ceiling * radius ** LOSS_DEGREES.get(learner.loss.name, 0)}
    seconds = {"accuracy": second, "mae": second * ceiling * radius}
    return quality | {name: value for name, value in seconds.items() if name == learner.headline}


def _ceiling(plan: Plan) -> float:
    assert plan.spec.evaluation
    return plan.spec.evaluation.max_loss
