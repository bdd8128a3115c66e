"""What an attacker expects of rows before it sees an update. Each gives a start and a penalty."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from hushfed.leakage.form import Kind, signal_axes
from hushfed.leakage.inference import class_means
from hushfed.leakage.knowledge import Attacker
from hushfed.runs.audit_record import PriorName

MOST_COMPONENTS = 96
K = {"tv": 1.0, "learnt": 0.3, "jitter": 0.3, "lj": 0.3, "rest": 0.05}


class Prior(Protocol):
    def start(self, labels: Tensor) -> Tensor:
        """A row for each label. Labels are all 0 where none are known."""

    def penalty(self, x: Tensor, labels: Tensor) -> Tensor:
        """For each row, a figure near 1 for real ones, times the prior's weight."""


@dataclass(frozen=True)
class NoPrior:
    """It knows only the level and the spread of an input value."""

    shape: torch.Size
    level: Tensor
    spread: Tensor

    def start(self, labels: Tensor) -> Tensor:
        return self.level + K["jitter"] * self.spread * torch.randn(*labels.shape, *self.shape)

    def penalty(self, x: Tensor, labels: Tensor) -> Tensor:
        return x.new_zeros(labels.shape)


@dataclass(frozen=True)
class Smooth(NoPrior):
    """Total variation: neighbouring pixels or readings are alike."""

    axes: tuple[int, ...]

    def penalty(self, x: Tensor, labels: Tensor) -> Tensor:
        steps = [x.diff(dim=axis).abs().flatten(labels.ndim).mean(-1) for axis in self.axes]
        return K["tv"] * torch.stack(steps).mean(0) / self.spread


@dataclass(frozen=True)
class Learnt:
    """A Gaussian fitted to other clients' rows, with a mean for each class."""

    shape: torch.Size
    means: Tensor
    directions: Tensor  # (values, components)
    variances: Tensor
    rest: Tensor  # The variance in every other direction.

    @staticmethod
    def fitted(x: Tensor, labels: Tensor, classes: int) -> "Learnt":
        rows = x.reshape(len(x), -1)
        means = class_means(rows, labels, classes)
        centred = (rows - means[labels]) / len(rows) ** 0.5
        _, deviations, directions = torch.svd_lowrank(centred, min(MOST_COMPONENTS, *rows.shape))
        variances, total = deviations.square(), centred.square().sum()
        rest = (total - variances.sum() + K["rest"] * total) / rows.shape[1] + 1e-12
        return Learnt(x.shape[1:], means, directions, variances, rest)

    def start(self, labels: Tensor) -> Tensor:
        draws = torch.randn(*labels.shape, len(self.variances)) * self.variances.sqrt()
        rows = self.means[labels] + K["lj"] * draws @ self.directions.T
        return rows.view(*labels.shape, *self.shape)

    def penalty(self, x: Tensor, labels: Tensor) -> Tensor:
        gaps = x.reshape(*labels.shape, -1) - self.means[labels]
        expected = (gaps @ self.directions).square() @ (1 / (1 + self.rest / self.variances))
        return K["learnt"] * (gaps.square().sum(-1) - expected) / self.rest / gaps.shape[-1]


def priors(attacker: Attacker, kind: Kind) -> dict[PriorName, Prior]:
    x, named = attacker.x, attacker.names_labels
    vague = x.shape[1:], x.mean(), spread_of(x)
    found: dict[PriorName, Prior] = {"none": NoPrior(*vague)}
    if axes := signal_axes(kind, x.shape[1:]):
        found["smooth"] = Smooth(*vague, axes)
    labels = attacker.y if named else torch.zeros(len(x), dtype=torch.int64)
    found["learnt"] = Learnt.fitted(x, labels, attacker.classes if named else 1)
    return found


def spread_of(values: Tensor) -> Tensor:
    return values.std(correction=0).clamp_min(1e-6)
