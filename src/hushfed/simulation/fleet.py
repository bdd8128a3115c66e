"""Simulated clients: who answers an invitation, and in which blocks they train."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from hushfed.data.clients import Indices
from hushfed.privacy.sampling import Cohort
from hushfed.randomness import Randomness, client_words, unit_interval
from hushfed.rounds.client import ClientHalf
from hushfed.rounds.fleet import Attendance, Train
from hushfed.rounds.state import State
from hushfed.runs.chain import Chain
from hushfed.runs.checkpoint import Arrays
from hushfed.runs.summary import Summary
from hushfed.spec.schema import Spec
from hushfed.updates.bounding import Tally, Uploads


class Workers(Protocol):
    def train(self, request: Train, blocks: list[Indices]) -> Tally:
        """The sum of the blocks' tallies."""

    def uploads(self, request: Train, blocks: list[Indices]) -> Iterator[Uploads]:
        """Each block's, in order."""


@dataclass(frozen=True)
class SimulatedFleet:
    spec: Spec
    sizes: Indices
    half: ClientHalf
    workers: Workers

    @property
    def roster(self) -> int:
        return len(self.sizes)

    def begin(self, state: State, kept: Arrays, books: Callable[[], Chain]) -> None:
        pass

    def kept(self) -> Arrays:
        return {}

    def conclude(self, summary: Summary, state: State) -> Summary:
        return summary

    def call(self, request: Train, invited: Cohort) -> "SimulatedCall":
        participating = invited[self.sizes[invited] >= self.spec.training.min_examples]
        completing = participating
        if dropout := self.spec.population.dropout:
            key = Randomness(self.spec.seed).key("dropout", request.round)
            completing = participating[unit_interval(client_words(key, participating)) > dropout]
        return SimulatedCall(self, request, participating, completing)

    def blocks(self, members: Indices) -> Iterator[Indices]:
        """Clients of like size together. The blocks do not depend on who trains them."""
        members = members[np.argsort(-self.sizes[members], kind="stable")]
        made = 0
        while len(members):
            needed = len(members) / self.half.block_size(int(self.sizes[members[0]]))
            blocks_left = math.ceil(needed)
            if needed > 0.5:  # An even number of blocks keeps a pair of cores busy to the end.
                blocks_left += (made + blocks_left) % 2
            count = math.ceil(len(members) / blocks_left)
            yield members[:count]
            members, made = members[count:], made + 1


@dataclass(frozen=True)
class SimulatedCall:
    fleet: SimulatedFleet
    request: Train
    participating: Cohort
    completing: Cohort

    def tally(self) -> Tally:
        return self.fleet.workers.train(self.request, list(self.fleet.blocks(self.completing)))

    def uploads(self) -> Iterator[Uploads]:
        return self.fleet.workers.uploads(self.request, list(self.fleet.blocks(self.completing)))

    def close(self) -> Attendance:
        size = self.request.params.nbytes
        return Attendance(
            completing=len(self.completing),
            bytes_up=len(self.completing) * size,
            bytes_down=len(self.participating) * size,
        )
