"""Clients' scores on their held-out rows. They travel with the update, and share its noise."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hushfed.data.clients import Block, Clients, Groups, Indices
from hushfed.data.scaling import centre_and_radius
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

    def __call__(self, request: Request, members: Indices) -> Tensor:
        block = self.held.select(members)
        if (mechanism := self.plan.mechanism.dp_sgd) is None:
            return self._sums(request, block) / torch.from_numpy(block.sizes).clamp(min=1)[:, None]
        # A held-out row is sampled and noised as a training row is, so it costs the same ε.
        lines = []
        for place, member in enumerate(members.tolist()):
            stream = mechanism.randomness.stream(f"scores/{member}", request.round)
            rows = block.select(slice(place, place + 1)).groups.rows()
            steps = range(mechanism.steps if len(rows) else 0)
            draws = [rows[mechanism.batch(len(rows), stream)] for _ in steps]
            drawn = np.concatenate([rows[:0], *draws])
            alone = Block(block.x, block.y, Groups(drawn, np.ones_like(drawn)))
            lines.append(
                mechanism.with_clip(1.0).noised(
                    self._sums(request, alone).sum(0), stream, mechanism.steps
                )
            )
        return torch.stack(lines)

    def _sums(self, request: Request, block: Block) -> Tensor:
        ceiling = _ceiling(self.plan)
        scores = score_clients(self.learner, request.params, block, ceiling=ceiling)
        second = scores.hits if self.learner.classifies else scores.absolute / ceiling
        shares = [scores.rows, 2 * scores.loss / ceiling - scores.rows, 2 * second - scores.rows]
        return torch.from_numpy(np.stack(shares, axis=1) / LENGTH)


def scorer_for(plan: Plan, learner: Learner, held: Clients | None) -> ClientScorer | None:
    """`learner` takes raw rows, and `held` is numbered as the training clients are."""
    return ClientScorer(plan, learner, held) if plan.spec.evaluation and held else None


def quality_of(plan: Plan, learner: Learner, rounds: Tensor | None) -> dict[str, float] | None:
    """Pools some rounds' released scores. None where noise has swamped their count."""
    count, *sums = (0.0,) if rounds is None else rounds.sum(0).tolist()
    if not count > 0:
        return None
    loss, second = (min(max((total / count + 1) / 2, 0.0), 1.0) for total in sums)
    ceiling = _ceiling(plan)
    _, radius = centre_and_radius((plan.spec.data.encoding or Encoding()).target_range)
    quality = {"loss": loss * ceiling * radius ** LOSS_DEGREES.get(learner.loss.name, 0)}
    return quality | (
        {"accuracy": second} if learner.classifies else {"mae": second * ceiling * radius}
    )


def _ceiling(plan: Plan) -> float:
    assert plan.spec.evaluation
    return plan.spec.evaluation.max_loss
