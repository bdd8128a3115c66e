"""Simulated clients that try to spoil the model."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from hushfed.data.clients import Block, Clients, Groups, Indices
from hushfed.randomness import Randomness
from hushfed.rounds.client import ClientHalf, LocallyNoised, Trainer
from hushfed.rounds.fleet import Train
from hushfed.spec.aggregation_rules import nobody_checks_the_clip
from hushfed.spec.schema import Hostile, Spec
from hushfed.updates.bounding import Bound, Flags, Tally, Uploads
from hushfed.updates.updates import DenseUpdates, Updates

HUGE = 100.0


def hostile_clients(spec: Spec, sizes: Indices) -> Flags:
    """A share of those that can train. They are the same after a restart, also without a seed."""
    hostile, able = np.zeros(len(sizes), bool), np.flatnonzero(sizes >= spec.training.min_examples)
    if spec.hostile:
        order = Randomness(spec.setup_seed).generator("hostile").permutation(able)
        hostile[order[: round(spec.hostile.share * len(able))]] = True
    return hostile


def middle_of_targets(spec: Spec, clients: Clients) -> float:
    """What flipped amounts are mirrored in. A loss of the user's own may take no negative ones."""
    assert spec.hostile
    is_scaled = spec.data.encoding and spec.data.encoding.target_range
    if spec.hostile.attack != "flipped_labels" or is_scaled or not spec.model.has_own_loss:
        return 0.0
    blocks = (clients.select(np.array([client])) for client in np.flatnonzero(clients.sizes))
    ends = np.array([(y.min(), y.max()) for y in (b.y[b.groups.rows()] for b in blocks)], float)
    return float(ends.min() + ends.max()) / 2


def with_hostile(
    spec: Spec, half: ClientHalf, hostile: Flags, classes: int | None, middle: float
) -> ClientHalf:
    """Hostile clients do not clip themselves. A coordinator that sees their updates does."""
    assert spec.hostile
    trainer = Spoiling(half.trainer, spec.hostile, hostile, classes, middle)
    if not nobody_checks_the_clip(spec):
        return replace(half, trainer=trainer)
    bound = Bound() if isinstance(half, LocallyNoised) else replace(half.bound, clip=None)
    return PartlyHonest(
        trainer=trainer,
        bound=bound,
        scorer=half.scorer,
        memory=half.memory,
        honest=half,
        hostile=hostile,
    )


@dataclass(frozen=True)
class Spoiling:
    trainer: Trainer
    options: Hostile
    hostile: Flags
    classes: int | None
    middle: float

    def block_size(self, longest: int) -> int:
        return self.trainer.block_size(longest)

    def updates(
        self, request: Train, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        attack, hostile = self.options.attack, self.hostile[members]
        if not hostile.any():
            return self.trainer.updates(request, clients, members)
        if attack == "flipped_labels":
            clients = Relabelled(clients, self.hostile, self.classes, self.middle)
        updates, examples = self.trainer.updates(request, clients, members)
        factor = self.options.scale or (HUGE if attack == "huge" else 1.0)
        factor *= {"flipped_sign": -1.0, "non_finite": math.nan}.get(attack, 1.0)
        rows = updates.matrix()
        return DenseUpdates(rows * rows.new_tensor(np.where(hostile, factor, 1))[:, None]), examples


@dataclass(frozen=True)
class Relabelled:
    """Hostile clients' classes or sequences in reverse, or their targets mirrored in the range."""

    clients: Clients
    hostile: Flags
    classes: int | None
    middle: float = 0.0

    @property
    def sizes(self) -> Indices:
        return self.clients.sizes

    def select(self, clients: Indices) -> Block:
        block = self.clients.select(clients)
        rows, flipped = block.groups.rows(), self.hostile[clients].repeat(block.sizes)
        y = block.y[rows]  # A copy: made-up clients may share rows.
        if self.classes is None:
            y[flipped] = 2 * self.middle - y[flipped]
        else:
            y[flipped] = y[flipped, ::-1] if y.ndim > 1 else self.classes - 1 - y[flipped]
        return Block(block.x[rows], y, Groups.consecutive(block.sizes))

    def fingerprint(self) -> int:
        return self.clients.fingerprint()


@dataclass(frozen=True, kw_only=True)
class PartlyHonest(ClientHalf):
    """Its own trainer and bound are those of the hostile, who neither clip nor add local noise."""

    honest: ClientHalf
    hostile: Flags

    def train(self, request: Train, clients: Clients, members: Indices) -> Tally:
        return self.uploads(request, clients, members).tally()

    def uploads(self, request: Train, clients: Clients, members: Indices) -> Uploads:
        hostile = self.hostile[members]
        sides = (self.honest.uploads, ~hostile), (super().uploads, hostile)
        parts = [send(request, clients, members[side]) for send, side in sides if side.any()]
        back = np.argsort(np.argsort(hostile, kind="stable"))
        lines = {f.name: [getattr(part, f.name) for part in parts] for f in fields(Uploads)}
        uploads = Uploads(**{name: _joined(pieces, back) for name, pieces in lines.items()})
        return replace(uploads, norms=None) if isinstance(self.honest, LocallyNoised) else uploads


def _joined(pieces: list[Any], order: Indices) -> Any:
    if any(piece is None for piece in pieces):
        return None
    return (torch.cat(pieces) if torch.is_tensor(pieces[0]) else np.concatenate(pieces))[order]
