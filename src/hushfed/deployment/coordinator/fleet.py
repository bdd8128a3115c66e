"""Real clients as a fleet: who has which number, when there are enough, and their rounds."""

import itertools
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from threading import Event

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from msgspec.structs import replace as replace_field

from hushfed.algorithms.local_training import codec_for
from hushfed.coordination.setup import Stage
from hushfed.data.holdout import held_out_among, roster
from hushfed.deployment.coordinator.hub import Hub, Step
from hushfed.deployment.coordinator.registry import HELD_OUT, Member, Registry
from hushfed.deployment.coordinator.status import RunStatus
from hushfed.deployment.coordinator.turnout import fewest_present, shortfall
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.serializer import Serializer, packed_query, raw
from hushfed.learning.layout import Layout
from hushfed.privacy.events import Receipt
from hushfed.privacy.sampling import Cohort
from hushfed.rounds.algorithm import Request
from hushfed.rounds.fleet import Aggregate, Attendance, aggregate
from hushfed.rounds.plan import Plan
from hushfed.rounds.round import RoundState
from hushfed.rounds.secure_sum import SecureSum
from hushfed.runs.checkpoint import Arrays
from hushfed.runs.ledger import Chain, Charged, StageCharged
from hushfed.runs.summary import Summary
from hushfed.secagg import coordinator as secagg
from hushfed.secagg import messages
from hushfed.secagg.local import client_traffic
from hushfed.secagg.outcome import Outcome
from hushfed.spec.schema import Spec
from hushfed.spec.stages import StageName
from hushfed.updates.clipping import PartialSum, Uploads

FIRST_LOOK, LOOK_AGAIN = 0.002, 0.2
NOTHING = range(1)
Tasks = dict[str, tuple[wire.Task, wire.Buffer]]


class RemoteFleet:
    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        hub: Hub,
        registry: Registry,
        terms: str,
        status: RunStatus,
    ) -> None:
        self._plan, self._hub, self._registry = plan, hub, registry
        self._terms, self._status, self._codec = terms, status, codec_for(plan.spec, layout)
        self._start, self._fewest = self._next_start(), fewest_present(plan)
        self._numbered_at: object = self  # The count of invitations when it last looked.
        joined = [member for member in registry.members() if member.status == "joined"]
        # After a restart, they get the time to come back.
        hub.loop.call_soon_threadsafe(lambda: list(map(hub.hear, joined)))

    @property
    def roster(self) -> int:
        """Places that nobody fills keep a fixed cohort's rate from rising above the planned one."""
        self._number_newcomers()
        least = self._plan.population if self._plan.spec.training.sampling == "fixed" else 0
        return max(self._registry.count_numbers(), least)

    def gather(self, spec: Spec, wait_for: int | None) -> None:
        """Waits for the first clients, and numbers them as a simulation of `spec` would."""
        if self._registry.count_numbers():
            return
        seeded = spec.seed is not None

        def missing() -> tuple[int, int]:
            ready = {m.unit_name for m in self._present() if m.client in self._hub.eligible}
            training = ready - held_out_among(self._plan.spec, ready)
            if wait_for or not seeded:
                return len(training), wait_for or self._plan.population
            enrolled = roster(spec, self._unnumbered())
            wanted = max(self._plan.population, len(enrolled.training))
            if len(training) >= wanted and spec.privacy and spec.privacy.evaluate:
                # The evaluation waits for nobody, and a short rehearsal may outrun them.
                return len(ready), len(training) + len(enrolled.held_out)
            return len(training), wanted

        self._wait(missing, Event())
        if seeded:
            order = roster(spec, self._unnumbered())
            self._registry.number(order.training, order.held_out)

    def wait_until_ready(self, interrupted: Event) -> None:
        """An outage, or a day on battery, spends nothing."""

        def missing() -> tuple[int, int]:
            able = {member.unit_name for member in self._hub.polling()}
            return len(able - held_out_among(self._plan.spec, able)), self._fewest

        self._wait(missing, interrupted)

    def begin(self, kept: Arrays, ledger: Callable[[], Chain]) -> None:
        self._ledger = ledger

    @contextmanager
    def for_stage(self, stage: Stage) -> Iterator["_StageFleet"]:
        self._start = self._next_start()
        yield _StageFleet(self, stage)
        self._start = self._next_start()

    def kept(self) -> Arrays:
        return {}

    def sum(self, request: Request, invited: Cohort, receipt: Receipt) -> Aggregate:
        receipt.wait()
        return aggregate(self._plan, request, self.call(request, invited))

    def call(self, request: Request, invited: Cohort, stage: Stage | None = None) -> "RemoteCall":
        numbers, plan = set(invited.tolist()), stage.plan if stage else self._plan
        if stage and stage.asks_held_out_clients:
            devices = [member for member in self.held_out() if member.number in numbers]
        else:
            devices = self._registry.numbered(sorted(numbers))
        serializer, name = Serializer(plan, request, self._codec), stage.name if stage else None
        run = (self._start, self._terms, self._ledger())
        return RemoteCall(self._hub, serializer, *run, devices, self._note, name)

    def held_out(self) -> list[Member]:
        """The joined devices of the held-out units, which are numbered among themselves."""
        self._number_newcomers()
        held = self._registry.numbered([HELD_OUT])
        order = roster(self._plan.spec, (member.unit_name for member in held)).held_out
        numbers = {name: number for number, name in enumerate(order)}
        return [member._replace(number=numbers[member.unit_name]) for member in held]

    def conclude(self, summary: Summary, state: RoundState) -> Summary:
        summary = with_clients(summary, self._registry, self._registry.count_numbers())
        if short := shortfall(self._plan, summary):
            deployment = {**(summary.deployment or {}), "shortfall": short}
            return replace_field(summary, deployment=deployment, notes=(short, *summary.notes))
        return summary

    def dismiss(self) -> None:
        """Tells every client that is there that the run is over."""
        assert self._hub.ending
        tasks: Tasks = {member.client: self._hub.ending for member in self._present()}
        turn = self._hub.ending[0].turn
        step = Step(turn, tasks, wire.Accept, NOTHING, self._hub.timers.round_seconds)
        for _ in self._hub.ask(step):
            pass

    def _wait(self, missing: Callable[[], tuple[int, int]], interrupted: Event) -> None:
        pause = FIRST_LOOK  # Those who have just answered ask again within a moment.
        while (now := missing())[0] < now[1] and not interrupted.is_set():
            if pause == LOOK_AGAIN:
                there = {member.unit_name for member in self._hub.present()}
                held = len(held_out_among(self._plan.spec, there))
                aside = f", not counting {held:,} that data.holdout sets aside" if held else ""
                self._status.say(f"waiting for clients: {now[0]:,} of {now[1]:,}{aside}")
            interrupted.wait(pause)
            pause = min(2 * pause, LOOK_AGAIN)
        self._status.say("training")

    def _note(self, client: str, fault: str) -> None:
        self._registry.log(client, fault)
        self._status.count_fault(fault)

    def _next_start(self) -> int:
        """From the clock, so that it rises also where the registry was restored from a copy."""
        start = max(int(self._registry.setting("start") or 0) + 1, time.time_ns() // 10**6)
        self._registry.set("start", start)
        return start

    def _number_newcomers(self) -> None:
        looked, self._numbered_at = self._numbered_at, self._registry.setting("invitations")
        if looked != self._numbered_at and (new := self._unnumbered()):
            held = held_out_among(self._plan.spec, new)
            self._registry.number((unit for unit in new if unit not in held), held)

    def _present(self) -> list[Member]:
        return self._registry.still_joined(self._hub.present())

    def _unnumbered(self) -> list[str]:
        members = self._registry.members()
        return list(dict.fromkeys(m.unit_name for m in members if m.is_active and m.number is None))


def with_clients(summary: Summary, registry: Registry, training: int) -> Summary:
    counts = registry.counts()
    joined = {name: count["joined"] for name, count in counts.items() if name and count["joined"]}
    return replace_field(
        summary,
        clients=replace_field(summary.clients, training=training),
        deployment={"clients": dict(sum(counts.values(), Counter[str]())), "segments": joined},
    )


def charge_for(
    chain: Chain, stage: StageName | None, number: int
) -> tuple[str, wire.Charge | None]:
    """The head before a round's charge, and the charge. A replayed round keeps its first one."""
    count = len(chain.stage_events(stage)) if stage else chain.charges
    for place in range(len(chain.entries) - 1, 0, -1):
        entry = chain.entries[place]
        if isinstance(entry, Charged | StageCharged) and getattr(entry, "stage", None) == stage:
            if entry.round == number:
                row, body, _ = chain.rows[place]
                return chain.rows[place - 1][2], wire.Charge(count, row, body)
            count -= 1
    return chain.head, None


@dataclass(frozen=True)
class _StageFleet:
    fleet: RemoteFleet
    stage: Stage

    @property
    def roster(self) -> int:
        if self.stage.asks_held_out_clients:
            return len({member.number for member in self.fleet.held_out()})
        return self.fleet.roster

    def begin(self, kept: Arrays, ledger: Callable[[], Chain]) -> None:
        pass

    def kept(self) -> Arrays:
        return {}

    def wait_until_ready(self, interrupted: Event) -> None:
        """A finished model does not wait for held-out clients that have gone."""
        if not self.stage.asks_held_out_clients:
            self.fleet.wait_until_ready(interrupted)

    def sum(self, request: Request, invited: Cohort, receipt: Receipt) -> Aggregate:
        receipt.wait()
        return aggregate(self.stage.plan, request, self.fleet.call(request, invited, self.stage))


class RemoteCall:
    def __init__(
        self,
        hub: Hub,
        serializer: Serializer,
        start: int,
        terms: str,
        chain: Chain,
        devices: list[Member],
        note: Callable[[str, str], None],
        stage: StageName | None = None,
    ) -> None:
        self._stage, self._note = stage, note
        self._hub, self._serializer, self._terms, self._chain = hub, serializer, terms, chain
        self._request, self._timers, self._start = serializer.request, hub.timers, start
        self._turns = (wire.Turn(start, self._request.round, step) for step in itertools.count())
        self._began, self._completing, self._up, self._down = time.monotonic(), 0, 0, 0
        self._members = self._accepting(devices)
        if serializer.plan.spec.secure_aggregation:
            # Groups form after the training, so that a slow client is no dropout from one.
            self._members = {number: self._members[number] for number, *_ in self._trained(True)}
        self.participating = np.array(sorted(self._members), dtype=np.int64)

    def plain_sum(self) -> PartialSum:
        parts = (
            self._serializer.partial_sum(header, payload) for _, header, payload in self._updates()
        )
        return PartialSum.of(self._request.query.length, parts)

    def uploads(self) -> Iterator[Uploads]:
        return itertools.starmap(self._serializer.uploads, self._updates())

    def secure_sums(self, sums: Sequence[SecureSum]) -> list[Outcome]:
        return list(map(self._hidden, sums))

    def close(self) -> Attendance:
        return Attendance(
            participating=len(self.participating),
            completing=self._completing,
            bytes_up=self._up,
            bytes_down=self._down,
            details={"seconds": round(time.monotonic() - self._began, 3)},
        )

    def _accepting(self, devices: list[Member]) -> dict[int, Member]:
        """One device for each unit, so that a person with several still has one clip."""
        turn, by_name = next(self._turns), {device.client: device for device in devices}
        tasks: Tasks = dict.fromkeys(by_name, (wire.Invite(turn, self._stage), b""))
        step = Step(turn, tasks, wire.Accept, NOTHING, self._timers.idle_seconds)
        willing = [by_name[client] for client, *_ in self._hub.ask(step)]
        secrets.SystemRandom().shuffle(willing)
        return {device.number: device for device in willing if device.number is not None}

    def _updates(self) -> Iterator[tuple[int, wire.Update, bytearray]]:
        for number, header, payload in self._trained(False):
            assert isinstance(header, wire.Update)
            self._completing += 1
            header, fault = self._serializer.screened(header, payload)
            if fault:
                self._note(self._members[number].client, fault)
            yield number, header, payload

    def _trained(self, hidden: bool) -> Iterator[tuple[int, wire.Reply, bytearray]]:
        request, turn = self._request, next(self._turns)
        head, charge = charge_for(self._chain, self._stage, request.round)
        alone, size = self._serializer.plan.spec.sends_model_alone, self._serializer.codec.nbytes
        query, model = (None, raw(request.params)) if alone else packed_query(request.query)
        terms = (request.key, request.query.clip, head, charge, query, self._stage)
        tasks = {n: (wire.Train(turn, self._terms, n, *terms), model) for n in self._members}
        if hidden:
            return self._ask(turn, tasks, wire.Accept, NOTHING)
        return self._ask(turn, tasks, wire.Update, range(size, size + 1))

    def _hidden(self, secure: SecureSum) -> Outcome:
        limits, members = client_traffic(secure.config, secure.invite), secure.invite.members
        signers = members if secure.config.policy.signed else ()
        identities = {number: self._members[number].identity or b"" for number in signers}

        def exchange(requests: Mapping[int, messages.Request]) -> Iterator[tuple[int, bytes]]:
            turn, phase = next(self._turns), next(iter(requests.values())).phase
            named = identities if phase == messages.Phase.KEYS else {}
            header, listed = wire.Secure(turn, len(named)), b"".join(named.values())
            tasks = {n: (header, listed + messages.encode(one)) for n, one in requests.items()}
            for number, _, reply in self._ask(
                turn, tasks, wire.Secure, range(limits[phase].up + 1)
            ):
                self._completing += phase == messages.Phase.UPLOAD
                yield number, bytes(reply)

        peers = {n: Ed25519PublicKey.from_public_bytes(key) for n, key in identities.items()}
        run = f"{self._terms}/{self._start}"
        return secagg.aggregate(replace(secure.config, run=run), secure.invite, exchange, peers)

    def _ask(
        self,
        turn: wire.Turn,
        tasks: Mapping[int, tuple[wire.Task, wire.Buffer]],
        expects: type,
        sizes: range,
    ) -> Iterator[tuple[int, wire.Reply, bytearray]]:
        numbers = {self._members[number].client: number for number in tasks}
        named: Tasks = {client: tasks[number] for client, number in numbers.items()}
        step = Step(turn, named, expects, sizes, self._timers.round_seconds)
        for client, reply, payload in self._hub.ask(step):
            yield numbers[client], reply, payload
        self._up, self._down = self._up + step.received, self._down + step.sent
