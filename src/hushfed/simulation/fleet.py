"""Simulated clients: who answers an invitation, and in which blocks they train."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from threading import Event
from typing import Protocol

import numpy as np
from msgspec.structs import replace as replace_field

from hushfed.coordination.setup import LocalSetup, Stage
from hushfed.data.clients import Array, Indices
from hushfed.privacy.events import Receipt
from hushfed.privacy.sampling import Cohort
from hushfed.randomness import Randomness, client_words
from hushfed.rounds.algorithm import BLOCK_VALUES, Request
from hushfed.rounds.client import ClientSide
from hushfed.rounds.fleet import Aggregate, Attendance, aggregate, aggregate_with_helper
from hushfed.rounds.helper_sum import helper_sum
from hushfed.rounds.round import RoundState
from hushfed.rounds.secure_sum import SecureSum
from hushfed.runs.checkpoint import Arrays, prefixed, under
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import Chain
from hushfed.runs.model_file import read_model_record
from hushfed.runs.round_log import read_round_log
from hushfed.runs.summary import Summary
from hushfed.secagg.helper import SEALED_SEED_BYTES
from hushfed.secagg.local import Drops, aggregate_locally, aggregate_unmasked
from hushfed.secagg.messages import Phase
from hushfed.secagg.outcome import Bytes, Outcome, Summed
from hushfed.secagg.vectors import Vector
from hushfed.simulation.extensions import with_extensions
from hushfed.simulation.helper import SimulatedHelper
from hushfed.simulation.population.arrivals import Arrivals
from hushfed.simulation.population.figures import with_population
from hushfed.simulation.population.totals import Totals
from hushfed.simulation.population.turnout import DONE, DOWNLOAD, Clock, Turnout
from hushfed.simulation.threads import thread_workers
from hushfed.updates.clipping import KnownNorms, PartialSum, Uploads

MEMORY = "memory/"


class Workers(Protocol):
    @property
    def in_process(self) -> bool: ...

    def sum(self, request: Request, blocks: list[Indices]) -> PartialSum: ...

    def uploads(self, request: Request, blocks: list[Indices]) -> Iterator[Uploads]:
        """Each block's, in order."""


class SimulatedFleet:
    def __init__(
        self,
        setup: LocalSetup,
        clock: Clock,
        side: ClientSide,
        workers: Workers,
        folder: RunFolder | None,
    ) -> None:
        self.setup, self.spec, self.sizes = setup, clock.spec, clock.sizes
        self.side, self.workers, self._clock, self._folder = side, workers, clock, folder
        self._helper = SimulatedHelper(setup.plan)
        self._now, self._totals = clock.start, Totals.empty(setup.dataset.segments)
        self._arrivals = Arrivals(clock)

    @property
    def roster(self) -> int:
        return len(self.sizes)

    def begin(self, kept: Arrays, ledger: Callable[[], Chain]) -> None:
        self.side.memory.restore(under(MEMORY, kept))
        self._helper.restore(kept)
        self._arrivals.restore(kept)
        if "clock" in kept:
            self._now = float(kept["clock"][0])
        if "totals" in kept and kept["totals"].shape == self._totals.sums.shape:
            self._totals = replace(self._totals, sums=kept["totals"])

    def wait_until_ready(self, interrupted: Event) -> None:
        pass

    @contextmanager
    def for_stage(self, stage: Stage) -> Iterator["SimulatedFleet"]:
        """On this machine's threads. Held-out units have no modelled devices."""
        setup = self.setup.in_stage(stage)
        spec, clients, side = stage.plan.spec, setup.dataset.clients, setup.client_side()
        devices = None if stage.held_out else self._clock.devices
        counts = setup.dataset.unit_counts
        clock = replace(
            self._clock, spec=spec, sizes=clients.sizes, unit_counts=counts, devices=devices
        )
        with thread_workers(side, clients, spec.run.threads) as workers:
            yield SimulatedFleet(setup, clock, side, workers, None)

    def kept(self) -> Arrays:
        own = {"clock": np.array([self._now]), "totals": self._totals.sums}
        own |= self._arrivals.kept() if self.spec.checks_in else {}
        return own | self._helper.kept() | prefixed(MEMORY, self.side.memory.arrays())

    def conclude(self, summary: Summary, state: RoundState) -> Summary:
        assert self._folder
        log = read_round_log(self._folder.rounds)
        # The sealed model has the private scale, which was found after this fleet was made.
        setup = replace(self.setup, interface=read_model_record(self._folder.model).interface)
        summary = with_population(summary, setup, state.server, self._totals, log)
        if turns := self._arrivals.figures():
            summary = replace_field(
                summary, population={**(summary.population or {}), "turns": turns}
            )
        return with_extensions(summary, self.setup, self.side.memory, state)

    def sum(self, request: Request, invited: Cohort, receipt: Receipt) -> Aggregate:
        if not self.workers.in_process:
            receipt.wait()
        plan, call = self.setup.plan, self.call(request, invited)
        found = self._with_helper(call) if self.spec.uses_helper else aggregate(plan, request, call)
        # Zeros that stand for no answer were not rejected.
        idle = len(call.turnout.idle) * plan.mechanism.sends_counts
        return replace(found, summed=found.summed - idle)

    def _with_helper(self, call: "SimulatedCall") -> Aggregate:
        secure = helper_sum(self.setup.plan, call.request)
        total, count = self._helper.sum(secure, call.uploads())
        sent = count * (SEALED_SEED_BYTES + secure.encoding.shape.size)
        return aggregate_with_helper(secure, total, count, replace(call.close(), bytes_up=sent))

    def call(self, request: Request, invited: Cohort) -> "SimulatedCall":
        if self.spec.checks_in:
            turnout = self._arrivals.fill(request.round, self._now)
            return SimulatedCall(self, request, turnout.participating, turnout)
        turnout = self._clock.turnout(request.round, invited, self._now)
        return SimulatedCall(self, request, invited, turnout)

    def close(self, call: "SimulatedCall") -> Attendance:
        """Enter the round in the totals, and move the clock on."""
        turnout, (included, norms), query = call.turnout, call.included(), call.request.query
        arrived = call.completing if self.spec.privacy else included
        if len(arrived) < self.spec.training.min_cohort:  # The round is aborted.
            included, norms = included[:0], norms[:0]
        details, self._now = turnout.details(self._now), self._clock.after(self._now, turnout)
        clip = self.side.mechanism.with_clip(query.clip).clipper.clip
        self._totals = self._totals.after(call.invited, turnout, included, norms, clip)
        answer = (
            self._clock.up if self.spec.trains_by_fedavg else query.length * query.dtype.itemsize
        )
        down, up = turnout.downloads * call.request.nbytes, turnout.uploads * answer
        if self.spec.secure_aggregation:  # The protocol counts its own messages.
            traffic = traffic_of(call.outcomes)
            down, up = down + traffic.down, traffic.up
        return Attendance(
            participating=len(call.participating),
            completing=len(call.completing),
            bytes_up=round(up),
            bytes_down=round(down),
            details=details,
        )

    def blocks(self, members: Indices, length: int) -> Iterator[Indices]:
        """Clients of like size together. The blocks do not depend on who trains them."""
        members = members[np.argsort(-self.sizes[members], kind="stable")]
        made = 0
        while len(members):
            needed = len(members) / self.side.block_size(int(self.sizes[members[0]]), length)
            blocks_left = math.ceil(needed)
            if needed > 0.5:  # An even number of blocks keeps a pair of cores busy to the end.
                blocks_left += (made + blocks_left) % 2
            count = math.ceil(len(members) / blocks_left)
            yield members[:count]
            members, made = members[count:], made + 1


@dataclass(frozen=True)
class SimulatedCall:
    fleet: SimulatedFleet
    request: Request
    invited: Cohort
    turnout: Turnout
    outcomes: list[Outcome] = field(default_factory=list)
    _known: KnownNorms = field(default_factory=KnownNorms)

    @property
    def participating(self) -> Cohort:
        return self.turnout.participating

    @property
    def completing(self) -> Cohort:
        return self.turnout.completing

    def plain_sum(self) -> PartialSum:
        total = self.fleet.workers.sum(self.request, self._blocks(self.turnout.answering))
        if len(total.norms):
            self._known.add(total.members, total.norms)
        if not len(self.turnout.idle):
            return total
        zeros = (uploads.partial_sum() for uploads in self._zeros())
        return PartialSum.of(self.request.query.length, chain([total], zeros))

    def uploads(self) -> Iterator[Uploads]:
        return chain(self._uploads_of(self.turnout.answering), self._zeros())

    def secure_sums(self, sums: Sequence[SecureSum]) -> list[Outcome]:
        self.outcomes.extend(hidden_sums(sums, self._uploads_of, self._drops()))
        return self.outcomes

    def close(self) -> Attendance:
        return self.fleet.close(self)

    def included(self) -> tuple[Indices, Array]:
        """The clients whose updates counted, and their norms where those are known."""
        norms = self._known.norms
        members = self._known.members if len(norms) else self.turnout.answering
        counted = np.isfinite(norms) if len(norms) else np.ones(len(members), bool)
        if self.fleet.spec.secure_aggregation and not self.fleet.spec.uses_helper:
            summed = [m for o in self.outcomes if isinstance(o, Summed) for m in o.included]
            counted &= np.isin(members, summed)
        return members[counted], norms[counted[: len(norms)]]

    def _blocks(self, members: Indices) -> list[Indices]:
        return list(self.fleet.blocks(members, self.request.query.length))

    def _uploads_of(self, members: Indices) -> Iterator[Uploads]:
        for uploads in self.fleet.workers.uploads(self.request, self._blocks(members)):
            if uploads.norms is not None:
                self._known.add(uploads.members, uploads.norms)
            yield uploads

    def _zeros(self) -> Iterator[Uploads]:
        idle, size = self.turnout.idle, max(BLOCK_VALUES // self.request.query.length, 1)
        for start in range(0, len(idle), size):
            yield self.fleet.side.zeros(self.request, idle[start : start + size])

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


Training = Callable[[Indices], Iterator[Uploads]]


def hidden_sums(sums: Sequence[SecureSum], train: Training, drops: Drops) -> list[Outcome]:
    """Clients train when their upload is due, a block at a time."""
    outcomes = []
    for secure in sums:
        options = secure.plan.spec.secure_aggregation
        run = aggregate_locally if options and options.masks else aggregate_unmasked
        outcomes.append(run(secure.config, secure.invite, partial(_vectors, secure, train), drops))
    return outcomes


def before_upload(leaving: Indices, seed: int | None, round_number: int) -> Drops:
    """For clients whose update never arrives, the phase that each is the first to miss."""
    words = client_words(Randomness(seed).key("leaving", round_number), leaving)
    return dict(zip(leaving.tolist(), map(Phase, (words % 3).tolist()), strict=True))


def traffic_of(outcomes: Sequence[Outcome]) -> Bytes:
    """The protocol's messages, without the model."""
    phases = [phase for outcome in outcomes for phase in outcome.traffic.values()]
    return Bytes(sum(p.down for p in phases), sum(p.up for p in phases))


def _vectors(
    secure: SecureSum, train: Training, members: list[int]
) -> Iterator[tuple[int, Vector]]:
    for uploads in train(np.array(members, dtype=np.int64)):
        for place, member in enumerate(uploads.members.tolist()):
            if (vector := secure.vector(uploads, place)) is not None:
                yield member, vector
