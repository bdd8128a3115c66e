"""A real client's rounds: it asks for work, checks it, charges itself, and only then answers."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import msgspec
from torch import Tensor

from hushfed.data.holdout import held_out_among
from hushfed.deployment.client.consent import Agreement
from hushfed.deployment.client.link import Link
from hushfed.deployment.client.membership import identity_among
from hushfed.deployment.client.state import WITHDRAWN, ClientLedger, ClientState, Entry
from hushfed.deployment.client.trainer import LocalTrainer
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.serializer import Serializer, tensor, unpacked_query
from hushfed.deployment.protocol.wire import CheatError
from hushfed.rounds.algorithm import Request
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure_sum import SecureSum, secure_sum
from hushfed.runs.database import next_row
from hushfed.runs.folder import digest, write_atomically
from hushfed.runs.ledger import Charged, StageCharged
from hushfed.secagg import messages
from hushfed.secagg.client import Client
from hushfed.secagg.sizing import size_group
from hushfed.updates.clipping import Uploads

BREATH = 0.01
CHARGE: msgspec.json.Decoder[Charged | StageCharged] = msgspec.json.Decoder(Charged | StageCharged)
SENT = {None: "an update", "scale": "counts for the scale", "evaluate": "scores of the model"}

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
    def __init__(
        self,
        agreement: Agreement,
        trainer: LocalTrainer,
        state: ClientState,
        ledger: ClientLedger,
        peers: frozenset[bytes],
        least_group: int,
        eligible: Callable[[], bool],
        tell: Callable[[str], None],
    ) -> None:
        self._agreement, self._plan, self._trainer = agreement, agreement.plan, trainer
        self._state, self._ledger, self._least_group = state, ledger, least_group
        self._peers, self._eligible, self._tell = peers, eligible, tell
        self._terms_hash, self._name = digest(state.pinned or b""), agreement.terms.spec.name
        self._model_size = trainer.layout.size * trainer.layout.dtype.itemsize
        self._held: _Held | None = None
        self._trained = wire.Turn(0, 0, 0)

    def run(self, link: Link) -> wire.Finished | None:
        """None if this client withdraws."""
        past, most = self._ledger.entries, self._trainer.longest_query
        after = wire.Turn(past[-1].start, past[-1].round, wire.LAST) if past else self._trained
        while not self._state.has(WITHDRAWN):
            task, payload = link.send(wire.Poll(after, bool(self._eligible())), most=most)
            if isinstance(task, wire.Noted | wire.Refusal):
                time.sleep(BREATH)
                continue
            if task.turn <= after or (isinstance(task, wire.Train) and self._repeats(task.turn)):
                raise CheatError(f"replays round {task.turn.round:,}")
            if isinstance(task, wire.Finished):
                if self._plan.spec.personalisation:
                    own = self._trainer.personal(
                        self._model_in(payload), self._state.recall(wire.LAST)
                    )
                    write_atomically(self._state.model, own, secret=True)
                return task
            answer = self._answer(task, payload)
            del payload
            if not self._state.has(WITHDRAWN):
                link.send(*answer)
            after = task.turn
            del answer
        return None

    def _repeats(self, turn: wire.Turn) -> bool:
        return turn[:2] <= self._trained[:2]

    def _answer(self, task: wire.CheckIn | wire.Train | wire.Secure, payload: bytearray) -> Answer:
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
        agreement, entries = self._agreement.of_stage(task.stage), self._ledger.entries
        head = checked_head(task, agreement, self._terms_hash)
        require_own_side(task, self._agreement, self._trainer.client, entries)
        request = self._request(task, agreement.plan, payload)
        if reason := reason_to_sit_out(
            task, agreement, [e for e in entries if e.stage == task.stage]
        ):
            self._tell(f"Sitting round {number:,} out: {reason}.")
            return wire.Decline(task.turn), b""
        memory = self._state.recall(number if self._agreement.terms.is_rehearsal else wire.LAST)
        uploads = self._trainer.uploads(request, task.member, memory, task.stage)
        if self._plan.spec.secure_aggregation:
            self._held = _Held(task, head, request, uploads, agreement.plan)
            return wire.Accept(task.turn), b""
        self._charge(task, head)
        return Serializer(agreement.plan, request, self._trainer.codec).packed(task.turn, uploads)

    def _request(self, task: wire.Train, plan: Plan, payload: bytearray) -> Request:
        if plan.spec.sends_model_alone:
            return Request.to_train(task.turn.round, self._model_in(payload), task.key, task.clip)
        if task.query is None or not self._trainer.answers(task.query, plan):
            raise CheatError("sends a query that the plan's algorithm does not make")
        return Request(task.turn.round, unpacked_query(task.query, payload, task.clip), task.key)

    def _model_in(self, payload: bytearray) -> Tensor:
        if len(payload) != self._model_size:
            raise CheatError(f"sends {len(payload):,} bytes for a model of {self._model_size:,}")
        params = tensor(payload, self._trainer.layout.dtype)
        if not all(extreme.isfinite() for extreme in params.aminmax()):
            raise CheatError("sends a model that is not finite")
        return params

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
            self._charge(held.task, held.head)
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

    def _charge(self, task: wire.Train, head: str) -> None:
        self._ledger.charge(task.turn, task.charge.count if task.charge else 0, head, task.stage)
        if task.stage is None:
            self._state.remember(
                task.turn.round, self._trainer.memory(), self._agreement.terms.is_rehearsal
            )
        self._ledger.write_receipt(self._name)
        rounds, sent = self._agreement.of_stage(task.stage).rounds, SENT[task.stage]
        self._tell(f"Round {task.turn.round:,} of {rounds:,}: sending {sent}.")


def require_own_side(
    task: wire.Train, agreement: Agreement, client: str, past: list[Entry]
) -> None:
    """A unit trains or is held out, and ε pays for only one of the two."""
    spec, held_out = agreement.terms.spec, task.stage == "evaluate"
    if not (spec.privacy and spec.privacy.evaluate) or spec.privacy.is_within_clients:
        return  # A client that holds many units divides them itself.
    other_side = any((entry.stage == "evaluate") != held_out for entry in past)
    if spec.privacy.unit == "client":
        other_side |= bool(held_out_among(spec, [client])) != held_out
    if other_side:
        asked, side = ("evaluate", "trains") if held_out else ("train", "is held out")
        raise CheatError(f"asks this client to {asked}, and it {side}")


def checked_head(task: wire.Train, agreement: Agreement, terms_hash: str) -> str:
    """The ledger's head with this round's charge in it."""
    plan, number = agreement.plan, task.turn.round
    if task.terms != terms_hash:
        raise CheatError("runs another plan than the one that this client pinned")
    if not 1 <= number <= agreement.rounds:
        raise CheatError(f"asks for round {number:,} of a plan with {agreement.rounds:,}")
    # Whatever noise the client adds is a multiple of the clip that it is told.
    varies = plan.spec.aggregation.clip == "adaptive" or not plan.spec.trains_by_fedavg
    if task.clip != (clip := plan.mechanism.clip) and not (
        varies and 1e-12 <= (task.clip or 0) <= 1e12
    ):
        raise CheatError(f"announces the clip {task.clip}, and the plan has {clip}")
    if plan.claim is None:
        return task.head
    if (charge := task.charge) is None:
        raise CheatError(f"has not charged its ledger for round {number:,}")
    try:
        charged = wire.decode(charge.body.encode(), CHARGE)
    except wire.WireError:
        raise CheatError("shows a row of its ledger that is no charge") from None
    if (charged.round, getattr(charged, "stage", None)) != (
        number,
        task.stage,
    ) or charge.count < number:
        raise CheatError(f"shows another round's charge for round {number:,}")
    if not plan.claim.admits(charge.count, charged.event):
        planned = plan.claim.event_at(charge.count)
        raise CheatError(f"announces {charged.event}, and the plan has {planned}")
    return next_row((charge.row - 1, "", task.head), charge.body)[2]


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
