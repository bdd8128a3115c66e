"""The mini-batches of a block of clients, in an order that depends on each client's seed alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import SupportsInt

import numpy as np

from hushfed.data.clients import Indices
from hushfed.randomness import Words
from hushfed.spec.schema import Training


@dataclass(frozen=True)
class Batch:
    """One local step of some neighbouring clients of a block."""

    clients: slice
    positions: Indices  # (clients, rows). Padding repeats the batch's first row.
    counts: Indices  # Each client's real rows.
    seeds: Words  # Each client's `step_seed`.


def batches(
    sizes: Indices, seeds: Words, training: Training, *, pad: bool, smallest: int = 1
) -> Iterator[Batch]:
    """Every step, for clients sorted largest first, so those still training are a prefix.

    With `pad` a step is one batch; without, clients with unequal batches step apart.
    """
    longest = int(sizes[0])
    width, taken = batch_width(training, longest), seeds.copy()
    for epoch in range(training.local_epochs):
        order = _shuffled(sizes, seeds, epoch, width)
        for start in range(0, longest, width):
            counts = np.minimum(sizes - start, width)
            counts = counts[: np.count_nonzero(counts >= smallest)]
            cuts = [] if pad else (np.flatnonzero(np.diff(counts)) + 1).tolist()
            for first, end in pairwise([0, *cuts, len(counts)] if len(counts) else []):
                own = counts[first:end]
                positions = order[first:end, start : start + own[0]]
                if own[-1] < own[0]:
                    real = np.arange(own[0]) < own[:, None]
                    positions = np.where(real, positions, positions[:, :1])
                yield Batch(
                    slice(first, end), positions, own, taken[first:end] & np.uint64(2**63 - 1)
                )
                taken[first:end] += 1


def step_seed(client_seed: SupportsInt, step: SupportsInt) -> int:
    """Seeds the dropout layers in one client's step."""
    return (int(client_seed) + int(step)) % 2**63


def batch_width(training: Training, longest: int) -> int:
    return longest if training.batch_size == "full" else min(training.batch_size, longest)


def _shuffled(sizes: Indices, seeds: Words, epoch: int, width: int) -> Indices:
    """Each client's positions in its own random order, then padding. As in kernels/clients.h."""
    positions = np.arange(sizes[0])
    if sizes[0] <= width:
        return np.broadcast_to(positions, (len(sizes), len(positions)))
    # SplitMix64 of (seed, epoch, position): a counter-based draw for all clients at once.
    counters = positions.astype(np.uint64) + np.uint64((epoch << 32) + 1)
    keys = seeds[:, None] + counters * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    if sizes[-1] < sizes[0]:
        keys[positions >= sizes[:, None]] = np.iinfo(np.uint64).max
    order = np.argsort(keys, axis=1)
    # One batch is never shuffled, whichever clients share the block.
    order[sizes <= width] = positions
    return order
