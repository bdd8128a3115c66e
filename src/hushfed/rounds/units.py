"""Local training where a privacy unit has several devices."""

from dataclasses import dataclass

import numpy as np
import torch

from hushfed.data.clients import Clients, Indices
from hushfed.data.tags import Tags
from hushfed.data.units import Devices
from hushfed.learning.engine import Engine
from hushfed.rounds.client import BLOCK_VALUES
from hushfed.rounds.fleet import Train
from hushfed.updates.updates import DenseUpdates, Updates


@dataclass(frozen=True)
class CombinedDevices:
    """Each device trains alone. A unit's update is their mean, which is clipped once.

    However many devices a unit has, it moves the sum by at most the clip. Masked updates cannot be
    combined before the clip, so there one device, drawn anew each round, trains for the unit.
    """

    engine: Engine
    devices: Devices
    tags: Tags  # Of the units.
    dimension: int
    one_a_round: bool = False

    def block_size(self, longest: int) -> int:
        return max(1, min(self.engine.block_size(longest), BLOCK_VALUES // self.dimension))

    def updates(
        self, request: Train, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        units, devices = clients.select(members), self.devices.select(members)
        block, owners = devices.within(units), devices.of_unit.owners()
        seeds = devices.tags.seeds(request.key, devices.of_unit.rows())
        sums = request.params.new_zeros(len(members), self.dimension)
        counts, training, examples = devices.of_unit.sizes, np.arange(len(owners)), units.sizes
        if self.one_a_round:
            drawn = self.tags.seeds(request.key, members) % counts.astype(np.uint64)
            training = np.cumsum(counts) - counts + drawn.astype(np.int64)
            counts, examples = np.ones_like(counts), block.sizes[training]
        waiting = training[np.argsort(-block.sizes[training], kind="stable")]
        while len(waiting):
            some, waiting = np.split(waiting, [self.block_size(int(block.sizes[waiting[0]]))])
            updates = self.engine.train(request.params, block.select(some), seeds[some])
            sums.index_add_(0, torch.from_numpy(owners[some]), updates.matrix().cpu())
        return DenseUpdates(sums.div_(torch.from_numpy(counts)[:, None])), examples
