"""A client in sampled rounds: it asks for work, checks it, charges itself, and then answers."""

import time
from dataclasses import dataclass, replace

from hushfed.deployment.client.answering import Answering
from hushfed.deployment.client.consent import Agreement
from hushfed.deployment.client.link import Link
from hushfed.deployment.client.membership import identity_among
from hushfed.deployment.client.state import WITHDRAWN, Entry
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.serializer import Serializer
from hushfed.deployment.protocol.wire import CheatError
from hushfed.rounds.algorithm import Request
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure_sum import SecureSum, secure_sum
from hushfed.secagg import messages
from hushfed.secagg.client import Client
from hushfed.secagg.sizing import size_group
from hushfed.updates.clipping import Uploads

BREATH = 0.01
SOON = 1.0  # Sampled rounds wait for their clients, so the best time to come back is at once.

Answer = tuple[wire.Reply, wire.Buffer]


@dataclass
class _Held:
    """An update that waits for secure aggregation. It lives in memory alone."""

    task: wire.Train
    head: str
    request: Request
    uploads: Uploads
    plan: Plan
    sum: SecureSum | None = None
    protocol: Client | None = None


class Participant:
    def __init__(self, own: Answering, peers: frozenset[bytes], least_group: int) -> None:
        self._own, self._peers, self._least_group = own, peers, least_group
        self._plan, self._trainer, self._state = own.agreement.plan, own.trainer, own.state
        self._eligible, self._tell, self._terms_hash = own.eligible, own.tell, own.agreement.hash
        self._held: _Held | None = None
        self._trained = wire.Turn(0, 0, 0)

    def run(self, link: Link, once_within: float | None) -> tuple[wire.Down, bytearray]:
        """Until the end or a withdrawal. With `once_within`, for one round or so many seconds."""
        past, most = self._own.ledger.entries, self._trainer.longest_query
        after = wire.Turn(past[-1].start, past[-1].round, wire.LAST) if past else self._trained
        before, began = len(past), time.monotonic()
        while not self._state.has(WITHDRAWN):
            if once_within is not None and self._held is None:
                if len(past) > before:
                    return wire.ComeBack("counted", SOON), bytearray()
                if time.monotonic() - began > once_within:
                    break
            poll = wire.Poll(after, bool(self._eligible()), self._terms_hash)
            task, payload = link.send(poll, most=most)
            if isinstance(task, wire.Noted | wire.Refusal):
                time.sleep(BREATH)
                continue
            if isinstance(task, wire.Finished | wire.ComeBack):
                return task, payload
            if isinstance(task, wire.Place):
                raise CheatError("gives a place in a run that has no check-in rounds")
            if task.turn <= after or (isinstance(task, wire.Train) and self._repeats(task.turn)):
                raise CheatError(f"replays round {task.turn.round:,}")
            if once_within is not None and len(past) > before and not isinstance(task, wire.Secure):
                self._held = None  # Its sum was given up, and this is the next round.
                link.send(wire.Decline(task.turn))
                continue
            answer = self._answer(task, payload)
            del payload
            if not self._state.has(WITHDRAWN):
                link.send(*answer)
            after = task.turn
            del answer
        return wire.ComeBack("not-your-turn", SOON), bytearray()

    def _repeats(self, turn: wire.Turn) -> bool:
        return turn[:2] <= self._trained[:2]

    def _answer(self, task: wire.Invite | wire.Train | wire.Secure, payload: bytearray) -> Answer:
        if isinstance(task, wire.Secure):
            try:
                return self._secure(task, payload)
            except messages.PeerError as error:
                raise CheatError(f"breaks secure aggregation ({str(error).rstrip('.')})") from None
        self._held = None
        willing = self._trainer.takes_part(task.stage) and self._eligible()
        if isinstance(task, wire.Train) and willing:
            return self._train(task, payload)
        return wire.Accept(task.turn) if willing else wire.Decline(task.turn), b""

    def _train(self, task: wire.Train, payload: bytearray) -> Answer:
        self._trained, number = task.turn, task.turn.round
        (agreement, head, request), entries = (
            self._own.checked(task, payload),
            self._own.ledger.entries,
        )
        if reason := reason_to_sit_out(
            task, agreement, [e for e in entries if e.stage == task.stage]
        ):
            self._tell(f"Sitting round {number:,} out: {reason}.")
            return wire.Decline(task.turn), b""
        uploads = self._trainer.uploads(request, task.member, self._own.memory(number), task.stage)
        if self._plan.spec.secure_aggregation:
            self._held = _Held(task, head, request, uploads, agreement.plan)
            return wire.Accept(task.turn), b""
        self._own.charge(task, head)
        return Serializer(agreement.plan, request, self._trainer.codec).packed(task.turn, uploads)

    def _secure(self, task: wire.Secure, payload: bytearray) -> Answer:
        if (held := self._held) is None or held.task.turn[:2] != task.turn[:2]:
            return wire.Decline(task.turn), b""  # It was restarted, and its keys are gone.
        size = min(task.identities * messages.KEY_BYTES, len(payload))
        request, vector = messages.decode_request(bytes(payload[size:])), None
        if held.protocol is None:
            self._enter_group(held, request, bytes(payload[:size]))
        assert held.protocol and held.sum
        # Before the upload, since the others' shares can unmask it whatever this client answers.
        sizing = size_group(len(held.sum.invite.members), held.sum.config.policy)
        if sizing and sizing.floor < self._least_group:
            return self._leave(
                task,
                f"Its group could unmask a sum of {sizing.floor:,} clients, "
                f"and --min-group is {self._least_group:,}.",
            )
        if (
            isinstance(request, messages.Inbox)
            and (vector := held.sum.vector(held.uploads, 0)) is None
        ):
            return self._leave(task, "Its values are not finite, or too large for a masked sum.")
        try:
            reply = held.protocol.answer(request, vector)
        except messages.PeerError as error:
            if vector is None:
                raise
            # A sealed share may be another client's doing, and must not end this one's run.
            return self._leave(task, str(error))
        if vector is not None:
            self._own.charge(held.task, held.head)
        if isinstance(request, messages.Unmask):
            self._held = None
        return wire.Secure(task.turn), messages.encode(reply)

    def _leave(self, task: wire.Secure, why: str) -> Answer:
        self._tell(f"Leaving round {task.turn.round:,} without sending the update. {why}")
        self._held = None
        return wire.Decline(task.turn), b""

    def _enter_group(self, held: _Held, invite: messages.Request, listed: bytes) -> None:
        if not isinstance(invite, messages.Invite):
            raise messages.PeerError("It skips the first phase.")
        held.sum, identity, step = secure_sum(held.plan, held.request, invite), None, 32
        if held.sum.config.policy.signed:
            keys = [listed[at : at + step] for at in range(0, len(listed), step)]
            identity = identity_among(self._state.identity, self._peers, invite.members, keys)
        run = f"{self._terms_hash}/{held.task.turn.start}"
        held.protocol = Client(replace(held.sum.config, run=run), held.task.member, identity)


def reason_to_sit_out(task: wire.Train, agreement: Agreement, past: list[Entry]) -> str | None:
    """After a crash an honest coordinator asks for rounds again. A client need not give them."""
    spec, claim, number = agreement.plan.spec, agreement.plan.claim, task.turn.round
    if agreement.terms.is_rehearsal and any(entry.round >= number for entry in past):
        return None  # The same update again, under the same charge.
    limit, charge = spec.training.max_participations, task.charge.count if task.charge else 0
    if claim and past and not agreement.terms.is_rehearsal:
        if charge <= past[-1].charge:
            raise CheatError(f"replays round {number:,} under a charge that was used already")
        if charge - past[-1].charge < (apart := claim.separation):
            raise CheatError(f"invites this client again within {apart:,} rounds")
    if limit and len({entry.charge or entry.round for entry in past}) >= limit:
        if claim and not agreement.terms.is_rehearsal:
            raise CheatError(f"invites this client more than the plan's {limit:,} times")
        return "it has joined as many rounds as the plan allows"
    if spec.secure_aggregation and any(entry.round >= number for entry in past):
        return "two sums of one round would give a client away"
    if claim and charge > agreement.rounds:
        return "rounds that the coordinator lost have used up the ε that was accepted"
    return None
