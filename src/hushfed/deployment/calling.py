"""One round's real clients, from the invitation to the last answer."""

import itertools
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from hushfed.deployment import wire
from hushfed.deployment.carrying import Carrier, raw
from hushfed.deployment.hub import Hub, Phase
from hushfed.deployment.registry import Member
from hushfed.rounds.fleet import Attendance
from hushfed.rounds.secure import SecureSum
from hushfed.runs.chain import Chain, Charged
from hushfed.secagg import messages
from hushfed.secagg.coordinator import aggregate
from hushfed.secagg.outcome import Outcome
from hushfed.secagg.twin import client_traffic
from hushfed.updates.bounding import Tally, Uploads

NOTHING = range(1)


Tasks = dict[str, tuple[wire.Task, wire.Buffer]]


class RemoteCall:
    def __init__(
        self,
        hub: Hub,
        carrier: Carrier,
        start: int,
        terms: str,
        chain: Chain,
        devices: list[Member],
    ) -> None:
        self._hub, self._carrier, self._terms, self._chain = hub, carrier, terms, chain
        self._request, self._timers, self._start = carrier.request, hub.timers, start
        self._turns = (wire.Turn(start, self._request.round, step) for step in itertools.count())
        self._began, self._completing, self._up, self._down = time.monotonic(), 0, 0, 0
        self._members = self._checked_in(devices)
        if carrier.plan.spec.secure_aggregation:
            # Groups form after the training, so that a slow client is no dropout from one.
            self._members = {number: self._members[number] for number, *_ in self._trained(True)}
        self.participating = np.array(sorted(self._members), dtype=np.int64)

    def tally(self) -> Tally:
        tallies = (self._carrier.tally(header, payload) for _, header, payload in self._updates())
        return Tally.sum(len(self._request.params), tallies)

    def uploads(self) -> Iterator[Uploads]:
        return itertools.starmap(self._carrier.uploads, self._updates())

    def hidden(self, sums: Sequence[SecureSum]) -> list[Outcome]:
        return list(map(self._hidden, sums))

    def close(self) -> Attendance:
        return Attendance(
            completing=self._completing,
            bytes_up=self._up,
            bytes_down=self._down,
            details={"seconds": round(time.monotonic() - self._began, 3)},
        )

    def _checked_in(self, devices: list[Member]) -> dict[int, Member]:
        """One device for each unit, so that a person with several still has one clip."""
        turn, by_name = next(self._turns), {device.client: device for device in devices}
        tasks: Tasks = dict.fromkeys(by_name, (wire.CheckIn(turn), b""))
        phase = Phase(turn, tasks, wire.Accept, NOTHING, self._timers.idle_seconds)
        willing = [by_name[client] for client, *_ in self._hub.ask(phase)]
        secrets.SystemRandom().shuffle(willing)
        return {device.number: device for device in willing if device.number is not None}

    def _updates(self) -> Iterator[tuple[int, wire.Update, bytearray]]:
        for number, header, payload in self._trained(False):
            assert isinstance(header, wire.Update)
            self._completing += 1
            yield number, header, payload

    def _trained(self, hidden: bool) -> Iterator[tuple[int, wire.Reply, bytearray]]:
        request, turn, (head, charge) = self._request, next(self._turns), self._receipt()
        model, size = raw(request.params), self._carrier.codec.nbytes
        terms = (request.key, request.clip, head, charge)
        tasks = {n: (wire.Train(turn, self._terms, n, *terms), model) for n in self._members}
        if hidden:
            return self._ask(turn, tasks, wire.Accept, NOTHING)
        return self._ask(turn, tasks, wire.Update, range(size, size + 1))

    def _receipt(self) -> tuple[str, wire.Charge | None]:
        """A rehearsal that replays a round does so under the charge that it had."""
        chain, count = self._chain, self._chain.charges
        for place in range(len(chain.entries) - 1, 0, -1):
            if isinstance(entry := chain.entries[place], Charged):
                if entry.round == self._request.round:
                    row, body, _ = chain.rows[place]
                    return chain.rows[place - 1][2], wire.Charge(count, row, body)
                count -= 1
        return chain.head, None

    def _hidden(self, secure: SecureSum) -> Outcome:
        limits, members = client_traffic(secure.terms, secure.invite), secure.invite.members
        signers = members if secure.terms.policy.signed else ()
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
        return aggregate(replace(secure.terms, run=run), secure.invite, exchange, peers)

    def _ask(
        self,
        turn: wire.Turn,
        tasks: Mapping[int, tuple[wire.Task, wire.Buffer]],
        expects: type,
        sizes: range,
    ) -> Iterator[tuple[int, wire.Reply, bytearray]]:
        numbers = {self._members[number].client: number for number in tasks}
        named: Tasks = {client: tasks[number] for client, number in numbers.items()}
        phase = Phase(turn, named, expects, sizes, self._timers.round_seconds)
        for client, reply, payload in self._hub.ask(phase):
            yield numbers[client], reply, payload
        self._up, self._down = self._up + phase.received, self._down + phase.sent
