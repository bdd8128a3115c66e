"""Where the truth enters: a guess beside the rows, and beside what needed no attack."""

from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from hushfed.leakage.priors import Clusters

FLAT = 1e-6


@dataclass(frozen=True, kw_only=True)
class Likeness:
    """Of one trial's guess. `matched` has the guess for each true row, in the rows' order."""

    matched: Tensor
    correlations: Tensor
    recovered: float
    relative_error: float
    psnr: float


def correlations(truth: Tensor, guess: Tensor) -> Tensor:
    """Pearson's, between each true row and each guess, over a row's values.

    A row with no shape of its own, as a flat window or one of two values, would correlate with
    anything or nothing. It is scored by distance: 1 where equal, and 0 a whole unit away.
    """
    truth, guess = (t.reshape(len(t), -1).double().nan_to_num(0, 0, 0) for t in (truth, guess))
    shapes = [t - t.mean(1, keepdim=True) for t in (truth, guess)]
    lengths = [t.norm(dim=1, keepdim=True) for t in shapes]
    pearson: Tensor = shapes[0] @ shapes[1].T / (lengths[0] * lengths[1].T).clamp_min(1e-300)
    shapeless = (lengths[0] <= FLAT * truth.norm(dim=1, keepdim=True)) | (truth.shape[1] < 3)
    if not shapeless.any():
        return pearson
    nearness: Tensor = 1 - torch.cdist(truth, guess) / truth.shape[1] ** 0.5
    return nearness.clamp_min(0).where(shapeless, pearson)


def assigned(truth: Tensor, guess: Tensor) -> tuple[Tensor, Tensor]:
    """A guess of its own for each true row, with the highest total correlation."""
    table = correlations(truth, guess)
    rows, chosen = linear_sum_assignment(table.numpy(), maximize=True)
    return guess[chosen], table[rows, chosen]


def likeness(truth: Tensor, guess: Tensor, known: Tensor) -> Likeness:
    """A row is recovered if its guess halves the distance that any stand-in leaves.

    The stand-ins are every row that the attacker had already, and the true rows' average.
    """
    matched, own = assigned(truth, guess)
    stand_ins = torch.cat([known, truth.mean(0, keepdim=True)]) if len(truth) > 1 else known
    best = correlations(truth, stand_ins).amax(1)
    rows, errors = (t.reshape(len(t), -1).double() for t in (truth, matched - truth))
    return Likeness(
        matched=matched,
        correlations=own,
        recovered=float((1 - own + 1e-9 < (1 - best) / 2).double().mean()),
        relative_error=float(errors.norm() / rows.norm().clamp_min(1e-30)),
        psnr=float(-10 * errors.square().mean(1).clamp_min(1e-16).log10().mean()),
    )


def prior_guesses(known: Tensor, count: int) -> list[Tensor]:
    """As many rows as the attack offers: the known rows' mean, some of them, and their clusters."""
    rows = known.reshape(len(known), -1)
    centres = Clusters.of(rows, torch.zeros(len(rows)), count).centres
    guesses = rows.mean(0).expand(count, -1), rows[torch.arange(count) % len(rows)], centres
    return [guess.reshape(count, *known.shape[1:]) for guess in guesses]
