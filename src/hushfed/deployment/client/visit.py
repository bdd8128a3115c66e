"""A client in check-in rounds: it wakes, gets a place, reads its rows, answers and leaves."""

import math
import time

from hushfed.data.holdout import held_out_among
from hushfed.deployment.client.answering import Answering
from hushfed.deployment.client.consent import Agreement
from hushfed.deployment.client.link import Link
from hushfed.deployment.client.state import WITHDRAWN
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.masking import helper_round
from hushfed.deployment.protocol.serializer import Serializer
from hushfed.deployment.protocol.wire import CheatError
from hushfed.errors import HushfedError, first_line
from hushfed.rounds.algorithm import Request
from hushfed.rounds.helper_sum import helper_sum
from hushfed.secagg.helper import masked_upload
from hushfed.updates.clipping import Uploads

FIRST_SLOT, LONGEST_SLOT = 1.0, 16.0


def slot_for(seconds: float) -> float:
    """An answer leaves after 1, 2, 4 … seconds, so that its time shows little of the work."""
    if seconds > LONGEST_SLOT:
        return LONGEST_SLOT * math.ceil(seconds / LONGEST_SLOT)
    return 2.0 ** math.ceil(math.log2(max(seconds, FIRST_SLOT)))


class Visitor:
    def __init__(self, own: Answering, helper_key: bytes | None) -> None:
        self._own, self._helper_key = own, helper_key
        terms = own.agreement.terms
        self._helper_terms = terms.for_helper() if terms.spec.uses_helper else None
        # A coordinator that is trusted with the answer itself learns no more from its time.
        hidden = terms.spec.uses_helper or own.agreement.plan.mechanism.noises_uploads
        self._hides_time = bool(hidden and terms.spec.privacy and not terms.is_rehearsal)
        self._told = set(own.trainer.notes)
        self.problem: str | None = None  # Why its last answer was zeros.

    def visit(self, link: Link, stays: bool) -> tuple[wire.Down, bytearray]:
        """Joins at most one round. Gives the coordinator's last word."""
        own = self._own
        if (unsent := self._deliver(link)) and unsent.reason not in ("counted", "late"):
            return unsent, bytearray()
        ready = self.ready() if own.eligible() else {}
        asking = wire.CheckIn(own.agreement.hash, ready, stays)
        place, payload = link.send(asking, most=own.trainer.longest_query)
        if isinstance(place, wire.ComeBack | wire.Finished):
            return place, payload
        if not isinstance(place, wire.Place):
            raise CheatError("answers a check-in with a message of another kind of round")
        if place.round < ready.get(place.stage, wire.LAST + 1):
            raise CheatError(
                f"gives a place in round {place.round:,} that this client may not take"
            )
        self._answer(place, payload)
        return self._deliver(link) or wire.ComeBack("late", 1.0), bytearray()

    def ready(self) -> dict[wire.StageKey, int]:
        """From its own ledger: the first round of each stage that the accepted limits allow."""
        own, found = self._own, {}
        for stage in own.agreement.outline.stages:
            past = [e.round for e in own.ledger.entries if wire.key_of(e.stage) == stage.name]
            first = max(past) + stage.separation if past else 1
            if len(past) < stage.participations and first <= stage.rounds:
                found[stage.name] = first
        return {name: first for name, first in found.items() if self._is_on_side(name)}

    def _is_on_side(self, stage: wire.StageKey) -> bool:
        spec, own = self._own.agreement.terms.spec, self._own
        if spec.privacy and spec.privacy.is_within_clients:
            return True
        if spec.privacy and spec.privacy.unit != "client":  # Only the coordinator knows its unit.
            return all((e.stage == "evaluate") == (stage == "evaluate") for e in own.ledger.entries)
        if not (spec.privacy and spec.privacy.evaluate):
            return True
        return bool(held_out_among(spec, [own.trainer.client])) == (stage == "evaluate")

    def _answer(self, place: wire.Place, payload: bytearray) -> None:
        own, task = self._own, place.as_train()
        query = bytes(payload) if self._helper_terms else b""  # Training may write to `payload`.
        agreement, head, request = own.checked(task, payload)
        if place.charge and place.charge.count != place.round:
            raise CheatError(f"shows another round's charge for round {place.round:,}")
        began, uploads = time.monotonic(), self._trained(task, request)
        trained = uploads is not None
        if uploads is None:
            instead = own.trainer.after_failure if self.problem else own.trainer.zeros
            uploads = instead(request, place.member, agreement.plan)
        own.state.keep_answer(*self._packed(place, query, agreement, request, uploads))
        own.charge(task, head, trained)  # It writes more after a success.
        if self._hides_time:
            took = time.monotonic() - began
            time.sleep(slot_for(took) - took)

    def _trained(self, task: wire.Train, request: Request) -> Uploads | None:
        """None for zeros. Leaving the place empty would tell of the rows, and let another in."""
        own, uploads, self.problem = self._own, None, None
        memory = own.memory(request.round)
        try:
            own.trainer.read_afresh()
            if own.trainer.takes_part(task.stage):
                uploads = own.trainer.uploads(request, task.member, memory, task.stage)
        except Exception as error:
            cause = str(error) if isinstance(error, HushfedError) else f"{first_line(error)}."
            self.problem = f"This client sent zeros in place of an answer. {cause}"
            own.tell(f"Note: {self.problem}")
        for note in own.trainer.notes:
            if note not in self._told:
                own.tell(f"Note: {note}")
        self._told = set(own.trainer.notes)
        return uploads

    def _packed(
        self,
        place: wire.Place,
        query: bytes,
        agreement: Agreement,
        request: Request,
        uploads: Uploads,
    ) -> tuple[wire.Answer, wire.Buffer]:
        named = place.terms, place.stage, place.round
        if self._helper_terms:
            assert self._helper_key
            secure = helper_sum(agreement.plan, request)
            round_ = helper_round(self._helper_terms, secure, place, query)
            masked = masked_upload(round_, secure.vector(uploads, 0), self._helper_key)
            return wire.Answer(*named), masked
        serializer = Serializer(agreement.plan, request, self._own.trainer.codec)
        sent, payload = serializer.packed(place.as_train().turn, uploads)
        return wire.Answer(*named, sent.weight, sent.counted, sent.clipped, sent.scores), payload

    def _deliver(self, link: Link) -> wire.ComeBack | None:
        """Sends the kept answer, if there is one and it was charged."""
        own = self._own
        if (kept := own.state.kept_answer()) is None or own.state.has(WITHDRAWN):
            return None
        charged = ((wire.key_of(entry.stage), entry.round) for entry in own.ledger.entries)
        if (kept[0].stage, kept[0].round) not in charged:
            own.state.drop_answer()
            return None
        own.ledger.write_receipt(own.agreement.terms.spec.name)
        if not isinstance(reply := link.send(*kept)[0], wire.ComeBack):
            raise CheatError("neither counts nor refuses an answer")
        if reply.reason in ("counted", "late"):
            own.state.drop_answer()
        return reply
