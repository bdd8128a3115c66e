"""Simulated clients: who answers an invitation, and in which blocks they train."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from hushfed.data.clients import Array, Indices
from hushfed.privacy.sampling import Cohort
from hushfed.rounds.client import ClientHalf
from hushfed.rounds.fleet import Attendance, Done, Foresight, Train
from hushfed.rounds.secure import SecureSum
from hushfed.rounds.state import State
from hushfed.runs.chain import Chain
from hushfed.runs.checkpoint import Arrays
from hushfed.runs.round_log import read_round_log
from hushfed.runs.summary import Summary
from hushfed.secagg.local import Drops
from hushfed.secagg.messages import Phase
from hushfed.secagg.outcome import Outcome, Summed
from hushfed.simulation.population.figures import with_population
from hushfed.simulation.population.totals import Totals
from hushfed.simulation.population.turnout import DONE, DOWNLOAD, Clock, Turnout
from hushfed.simulation.secure import before_upload, hidden_sums, traffic_of
from hushfed.simulation.setup import Setup
from hushfed.updates.bounding import KnownNorms, Tally, Uploads


class SpareThreads(Protocol):
    def expect(self, key: bytes, block: Indices) -> None:
        """The next request will have this key, and this will be its first block."""

    def meanwhile(self, work: Callable[[], Done], long: bool) -> Callable[[], Done]:
        """As a fleet's foresight."""


class Workers(Protocol):
    @property
    def spare(self) -> SpareThreads | None: ...

    def prepare(self, work: Callable[[], Done]) -> Callable[[], Done]:
        """As a fleet's."""

    def train(self, request: Train, blocks: list[Indices]) -> Tally:
        """The sum of the blocks' tallies."""

    def uploads(self, request: Train, blocks: list[Indices]) -> Iterator[Uploads]:
        """Each block's, in order."""


@dataclass(frozen=True)
class Lineup:
    """What follows from a round's invitations alone."""

    invited: Cohort
    turnout: Turnout
    blocks: list[Indices]  # Of those who complete.
    next_start: float  # On the simulated clock.


class SimulatedFleet:
    def __init__(
        self, setup: Setup, clock: Clock, half: ClientHalf, workers: Workers, log: Path | None
    ) -> None:
        self.spec, self.sizes, self.half, self.workers = clock.spec, clock.sizes, half, workers
        self._setup, self._clock, self._log = setup, clock, log
        self._now, self._totals = clock.start, Totals.empty(setup.dataset.segments)
        self._called: Lineup | None = None
        self._expected: Lineup | None = None

    @property
    def foresight(self) -> Foresight | None:
        return self if self.workers.spare else None

    @property
    def roster(self) -> int:
        return len(self.sizes)

    def begin(self, state: State, kept: Arrays, books: Callable[[], Chain]) -> None:
        if "clock" in kept:
            self._now = float(kept["clock"][0])
        if "totals" in kept and kept["totals"].shape == self._totals.sums.shape:
            self._totals = replace(self._totals, sums=kept["totals"])

    def kept(self) -> Arrays:
        return {"clock": np.array([self._now]), "totals": self._totals.sums}

    def conclude(self, summary: Summary, state: State) -> Summary:
        log = read_round_log(self._log) if self._log else []
        return with_population(summary, self._setup, state.params, self._totals, log)

    def prepare(self, work: Callable[[], Done]) -> Callable[[], Done]:
        return self.workers.prepare(work)

    def meanwhile(self, work: Callable[[], Done], long: bool) -> Callable[[], Done]:
        assert self.workers.spare
        return self.workers.spare.meanwhile(work, long)

    def expect(self, number: int, key: bytes, invited: Cohort) -> None:
        assert self._called and self.workers.spare
        self._expected = self._lineup(number, invited, self._called.next_start)
        if self._expected.blocks:
            self.workers.spare.expect(key, self._expected.blocks[0])

    def call(self, request: Train, invited: Cohort) -> "SimulatedCall":
        lineup, self._expected = self._expected, None
        if lineup is None or lineup.invited is not invited:
            lineup = self._lineup(request.round, invited, self._now)
        self._called = lineup
        return SimulatedCall(self, request, lineup)

    def close(self, call: "SimulatedCall") -> Attendance:
        """Enter the round in the totals, and move the clock on."""
        turnout, (included, norms) = call.turnout, call.included()
        arrived = call.completing if self.spec.privacy else included
        if len(arrived) < self.spec.training.min_cohort:  # The round is aborted.
            included, norms = included[:0], norms[:0]
        details = turnout.details(self._now)
        invited, self._now = call.lineup.invited, call.lineup.next_start
        self._totals = self._totals.after(invited, turnout, included, norms, call.request.clip)
        down, up = turnout.downloads * call.request.params.nbytes, turnout.uploads * self._clock.up
        if self.spec.secure_aggregation:  # The protocol counts its own messages.
            traffic = traffic_of(call.outcomes)
            down, up = down + traffic.down, traffic.up
        return Attendance(
            completing=len(call.completing),
            bytes_up=round(up),
            bytes_down=round(down),
            details=details,
        )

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

    def _lineup(self, number: int, invited: Cohort, now: float) -> Lineup:
        turnout = self._clock.turnout(number, invited, now)
        blocks = list(self.blocks(turnout.completing))
        return Lineup(invited, turnout, blocks, self._clock.after(now, turnout))


@dataclass(frozen=True)
class SimulatedCall:
    fleet: SimulatedFleet
    request: Train
    lineup: Lineup
    outcomes: list[Outcome] = field(default_factory=list)
    _known: KnownNorms = field(default_factory=KnownNorms)

    @property
    def turnout(self) -> Turnout:
        return self.lineup.turnout

    @property
    def participating(self) -> Cohort:
        return self.turnout.participating

    @property
    def completing(self) -> Cohort:
        return self.turnout.completing

    def tally(self) -> Tally:
        tally = self.fleet.workers.train(self.request, self.lineup.blocks)
        if len(tally.norms):
            self._known.add(tally.members, tally.norms)
        return tally

    def uploads(self) -> Iterator[Uploads]:
        return self._uploads_of(self.completing)

    def hidden(self, sums: Sequence[SecureSum]) -> list[Outcome]:
        self.outcomes.extend(hidden_sums(sums, self._uploads_of, self._drops()))
        return self.outcomes

    def close(self) -> Attendance:
        return self.fleet.close(self)

    def included(self) -> tuple[Indices, Array]:
        """The clients whose updates counted, and their norms where those are known."""
        norms = self._known.norms
        members = self._known.members if len(norms) else self.completing
        counted = np.isfinite(norms) if len(norms) else np.ones(len(members), bool)
        if self.fleet.spec.secure_aggregation:
            summed = [m for o in self.outcomes if isinstance(o, Summed) for m in o.included]
            counted &= np.isin(members, summed)
        return members[counted], norms[counted[: len(norms)]]

    def _uploads_of(self, members: Indices) -> Iterator[Uploads]:
        for uploads in self.fleet.workers.uploads(self.request, list(self.fleet.blocks(members))):
            if uploads.norms is not None:
                self._known.add(uploads.members, uploads.norms)
            yield uploads

    def _drops(self) -> Drops:
        """A modelled device exchanges its keys and shares between the download and training."""
        members, reached, modelled = self.participating, self.turnout.reached, self.turnout.modelled
        if modelled is None:
            return before_upload(members[reached != DONE], self.fleet.spec.seed, self.request.round)
        return (
            dict.fromkeys(members[modelled.miss_unmasking].tolist(), Phase.UNMASK)
            | dict.fromkeys(members[reached != DONE].tolist(), Phase.UPLOAD)
            | dict.fromkeys(members[reached == DOWNLOAD].tolist(), Phase.KEYS)
        )
