"""Simulated clients that try to spoil the model."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from hushfed.data.clients import Block, Clients, Groups, Indices
from hushfed.data.rows import as_array, picked
from hushfed.privacy.mechanism import Mechanism
from hushfed.randomness import Randomness
from hushfed.rounds.algorithm import ClientWork, Request
from hushfed.rounds.client import ClientSide
from hushfed.spec.aggregation_rules import nobody_checks_the_clip
from hushfed.spec.schema import Hostile, Spec
from hushfed.updates.clipping import Clipper, Flags, PartialSum, Uploads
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
    spec: Spec, unspoilt: ClientSide, hostile: Flags, classes: int | None, middle: float
) -> ClientSide:
    """Hostile clients do not clip themselves. A coordinator that sees their updates does."""
    assert spec.hostile
    side = replace(unspoilt, work=Spoiling(unspoilt.work, spec.hostile, hostile, classes, middle))
    if not nobody_checks_the_clip(spec):
        return side
    honest = unspoilt.mechanism
    clipper = Clipper() if honest.noises_uploads and honest.public_divisor else honest.clipper
    bare = Mechanism(
        sampler=honest.sampler, clipper=replace(clipper, clip=None), randomness=honest.randomness
    )
    return PartlyHonest(**vars(replace(side, mechanism=bare)), honest=unspoilt, hostile=hostile)


@dataclass(frozen=True)
class Spoiling:
    work: ClientWork
    options: Hostile
    hostile: Flags
    classes: int | None
    middle: float

    def block_size(self, longest: int) -> int:
        return self.work.block_size(longest)

    def updates(
        self, request: Request, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        attack, hostile = self.options.attack, self.hostile[members]
        if not hostile.any():
            return self.work.updates(request, clients, members)
        if attack == "flipped_labels":
            clients = Relabelled(clients, self.hostile, self.classes, self.middle)
        updates, examples = self.work.updates(request, clients, members)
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
        return Block(as_array(picked(block.x, rows)), y, Groups.consecutive(block.sizes))

    def fingerprint(self) -> int:
        return self.clients.fingerprint()


@dataclass(frozen=True, kw_only=True)
class PartlyHonest(ClientSide):
    """Its own work and mechanism are those of the hostile, who neither clip nor add local noise."""

    honest: ClientSide
    hostile: Flags

    def partial_sum(self, request: Request, clients: Clients, members: Indices) -> PartialSum:
        return self.uploads(request, clients, members).partial_sum()

    def uploads(self, request: Request, clients: Clients, members: Indices) -> Uploads:
        hostile = self.hostile[members]
        unclipped = replace(request, query=replace(request.query, clip=None))
        sides = (self.honest.uploads, request, ~hostile), (super().uploads, unclipped, hostile)
        parts = [send(asked, clients, members[who]) for send, asked, who in sides if who.any()]
        back = np.argsort(np.argsort(hostile, kind="stable"))
        lines = {f.name: [getattr(part, f.name) for part in parts] for f in fields(Uploads)}
        uploads = Uploads(**{name: _joined(pieces, back) for name, pieces in lines.items()})
        return (
            replace(uploads, norms=None)
            if self.honest.mechanism.noises_uploads and self.honest.mechanism.public_divisor
            else uploads
        )


def _joined(pieces: list[Any], order: Indices) -> Any:
    if any(piece is None for piece in pieces):
        return None
    return (torch.cat(pieces) if torch.is_tensor(pieces[0]) else np.concatenate(pieces))[order]
