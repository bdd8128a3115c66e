"""What an attacker expects of rows before it sees an update. Each gives a start and a penalty."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from hushfed.leakage.knowledge import Attacker
from hushfed.runs.audit_record import PriorName
from hushfed.spec.schema import Spec

Kind = Literal["table", "signal", "image"]
SHORTEST_SIGNAL = 8


def kind_of(spec: Spec, shape: Sequence[int]) -> Kind:
    long = sum(length >= SHORTEST_SIGNAL for length in shape)
    if spec.data.window:
        return "signal"
    if spec.data.features or not long:
        return "table"
    return "image" if long == 2 and len(shape) <= 3 else "signal"


def signal_axes(kind: Kind, shape: Sequence[int]) -> tuple[int, ...]:
    """Those along which neighbours are alike, counted from the end. A short one holds channels."""
    axes = [axis - len(shape) for axis, length in enumerate(shape) if length >= SHORTEST_SIGNAL]
    return () if kind == "table" else tuple(axes if kind == "image" else axes[-1:])


MOST_COMPONENTS = 96
CLUSTER_PASSES = 8
ROWS_PER_CLUSTER = 64
JITTER = 0.3  # Of a start without a prior, in spreads.
SMOOTH_WEIGHT, LEARNT_WEIGHT = 0.4, 0.3
UNSEEN_VARIANCE = 0.2  # The share that other clients may vary by in ways that these do not.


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
        return self.level + JITTER * self.spread * torch.randn(*labels.shape, *self.shape)

    def penalty(self, x: Tensor, labels: Tensor) -> Tensor:
        return x.new_zeros(labels.shape)


@dataclass(frozen=True)
class Smooth(NoPrior):
    """Total variation: neighbouring pixels or readings are alike."""

    axes: tuple[int, ...]

    def penalty(self, x: Tensor, labels: Tensor) -> Tensor:
        steps = [x.diff(dim=axis).abs().flatten(labels.ndim).mean(-1) for axis in self.axes]
        return SMOOTH_WEIGHT * torch.stack(steps).mean(0) / self.spread


@dataclass(frozen=True)
class Clusters:
    """k-means, where a row may only join a centre of its own class if there is one."""

    centres: Tensor
    classes: Tensor

    @staticmethod
    def of(rows: Tensor, labels: Tensor, count: int) -> "Clusters":
        seeds = torch.arange(count) % len(rows)
        clusters = Clusters(rows[seeds], labels[seeds])
        for _ in range(CLUSTER_PASSES):
            nearest = clusters.nearest(rows, labels)
            sums = clusters.centres.index_add(0, nearest, rows)
            members = 1 + nearest.bincount(minlength=count)
            clusters = Clusters(sums / members[:, None], clusters.classes)
        return clusters

    def nearest(self, rows: Tensor, labels: Tensor) -> Tensor:
        distances = self.centres.square().sum(1) - 2 * rows.detach() @ self.centres.T
        return self._least(distances, labels)

    def drawn(self, labels: Tensor) -> Tensor:
        return self._least(torch.rand(*labels.shape, len(self.centres)), labels)

    def _least(self, costs: Tensor, labels: Tensor) -> Tensor:
        own = labels[..., None] == self.classes
        return costs.where(own | ~own.any(-1, keepdim=True), torch.inf).argmin(-1)


@dataclass(frozen=True)
class Learnt:
    """A mixture of Gaussians with one covariance, fitted to other clients' rows."""

    shape: torch.Size
    clusters: Clusters
    directions: Tensor  # (values, components)
    variances: Tensor
    rest: Tensor  # The variance in every other direction.

    @staticmethod
    def fitted(x: Tensor, labels: Tensor) -> "Learnt":
        rows = x.reshape(len(x), -1)
        clusters = Clusters.of(rows, labels, 1 + len(rows) // ROWS_PER_CLUSTER)
        gaps = (rows - clusters.centres[clusters.nearest(rows, labels)]) / len(rows) ** 0.5
        _, deviations, directions = torch.svd_lowrank(gaps, min(MOST_COMPONENTS, *rows.shape))
        variances, total = deviations.square(), gaps.square().sum()
        rest = ((1 + UNSEEN_VARIANCE) * total - variances.sum()) / rows.shape[1] + 1e-12
        return Learnt(x.shape[1:], clusters, directions, variances, rest)

    def start(self, labels: Tensor) -> Tensor:
        draws = self.variances.sqrt() * torch.randn(*labels.shape, len(self.variances))
        rows = self.clusters.centres[self.clusters.drawn(labels)] + draws @ self.directions.T
        return rows.view(*labels.shape, *self.shape)

    def penalty(self, x: Tensor, labels: Tensor) -> Tensor:
        """By the Mahalanobis distance from the nearest centre."""
        rows = x.reshape(*labels.shape, -1)
        gaps = rows - self.clusters.centres[self.clusters.nearest(rows, labels)]
        expected = (gaps @ self.directions).square() @ (1 / (1 + self.rest / self.variances))
        return LEARNT_WEIGHT * (gaps.square().sum(-1) - expected) / self.rest / gaps.shape[-1]


def priors(attacker: Attacker, kind: Kind) -> dict[PriorName, Prior]:
    x, named = attacker.x, attacker.names_labels
    vague = x.shape[1:], x.mean(), spread_of(x)
    found: dict[PriorName, Prior] = {"none": NoPrior(*vague)}
    if axes := signal_axes(kind, x.shape[1:]):
        found["smooth"] = Smooth(*vague, axes)
    labels = attacker.y if named else torch.zeros(len(x), dtype=torch.int64)
    found["learnt"] = Learnt.fitted(x, labels)
    return found


def spread_of(values: Tensor) -> Tensor:
    return values.std(correction=0).clamp_min(1e-6)
