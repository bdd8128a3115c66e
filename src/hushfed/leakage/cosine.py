"""The cosine between an update and a guess's, without the guess's update ever being formed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hushfed.leakage.imitation import Change, Imitation, Named

MOST_DAMPED = 16


@dataclass(frozen=True)
class Target:
    """A line for each trial. Together the parts have length 1.

    What all rows share would drown what tells them apart, so a dense layer's strongest input
    directions are damped, in the update and in each guess alike.
    """

    blocks: Named
    damping: dict[str, tuple[Tensor, Tensor]]
    others: Tensor

    @staticmethod
    def of(imitation: Imitation, updates: Tensor, rows: int) -> "Target":
        named = imitation.attacker.learner.layout.split(updates)
        blocks, damping = {layer.weight: layer.block(named) for layer in imitation.dense}, {}
        for name, block in blocks.items():
            _, strengths, directions = torch.svd_lowrank(
                block, min(rows, MOST_DAMPED, *block.shape[1:])
            )
            kept = (
                ((strengths[:, -1:] + 1e-3 * strengths[:, :1]) / strengths.clamp_min(1e-30))
                .clamp_max(1)
                .sqrt()
            )
            damping[name] = directions, directions.mT * (1 - kept)[..., None]
            blocks[name] = _damped(block, *damping[name])
        flat = [named[name].reshape(len(updates), -1) for name in imitation.others]
        others = torch.cat([updates[:, :0], *flat], 1)[:, :, None]
        lengths = torch.stack([t.norm(dim=(1, 2)) for t in (others, *blocks.values())]).norm(dim=0)
        scale = 1 / lengths.clamp_min(1e-30)[:, None, None]
        return Target({name: b * scale for name, b in blocks.items()}, damping, others * scale)

    def cosines(self, change: Change, guesses: int) -> Tensor:
        """For each trial and guess. A guess's change is summed over its cohort."""
        products, squares, trials = [], [], len(self.others)
        for name, block in self.blocks.items():
            a, g = (t.reshape(trials, -1, t.shape[-1]) for t in change.factors[name])
            a = _damped(a, *self.damping[name])
            products.append((a @ block.mT * g).view(trials, guesses, -1).sum(2))
            squares.append(_squared_norms(*(t.unflatten(1, (guesses, -1)) for t in (a, g))))
        if change.others:
            flat = torch.cat([t.reshape(len(t), -1) for t in change.others.values()], 1)
            flat = flat.view(trials, guesses, -1, flat.shape[1]).sum(2)
            products.append((flat @ self.others)[..., 0])
            squares.append(flat.square().sum(2))
        return torch.stack(products).sum(0) / torch.stack(squares).sum(0).clamp_min(1e-30).sqrt()


def _damped(lines: Tensor, directions: Tensor, taken: Tensor) -> Tensor:
    return lines - lines @ directions @ taken


def _squared_norms(a: Tensor, g: Tensor) -> Tensor:
    """Of GᵀA, by whichever product is smaller."""
    rows, inputs, outputs = a.shape[-2], a.shape[-1], g.shape[-1]
    if rows * (inputs + outputs) > inputs * outputs:
        return (g.mT @ a).square().sum((-2, -1))
    return (a @ a.mT * (g @ g.mT)).sum((-2, -1))
