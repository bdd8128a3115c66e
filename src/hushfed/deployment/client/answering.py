"""What a client does in every kind of round: check the query, and charge itself for the answer."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from torch import Tensor

from hushfed.data.holdout import held_out_among
from hushfed.deployment.client.consent import Agreement
from hushfed.deployment.client.state import ClientLedger, ClientState, Entry
from hushfed.deployment.client.trainer import LocalTrainer
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.serializer import tensor, unpacked_query
from hushfed.deployment.protocol.wire import CheatError
from hushfed.rounds.algorithm import Request
from hushfed.rounds.plan import Plan
from hushfed.runs.checkpoint import Arrays
from hushfed.runs.database import next_row
from hushfed.runs.ledger import Charged, StageCharged

CHARGE: msgspec.json.Decoder[Charged | StageCharged] = msgspec.json.Decoder(Charged | StageCharged)
SENT = {None: "an update", "scale": "counts for the scale", "evaluate": "scores of the model"}


@dataclass(frozen=True)
class Answering:
    agreement: Agreement
    trainer: LocalTrainer
    state: ClientState
    ledger: ClientLedger
    eligible: Callable[[], bool]
    tell: Callable[[str], None]

    def checked(self, task: wire.Train, payload: bytearray) -> tuple[Agreement, str, Request]:
        """The stage's agreement, the ledger's head with this round's charge, and the query."""
        agreement = self.agreement.of_stage(task.stage)
        head = checked_head(task, agreement, self.agreement.hash)
        require_own_side(task, self.agreement, self.trainer.client, self.ledger.entries)
        return agreement, head, self._request(task, agreement.plan, payload)

    def memory(self, number: int) -> Arrays:
        return self.state.recall(number if self.agreement.terms.is_rehearsal else wire.LAST)

    def charge(self, task: wire.Train, head: str, trained: bool = True) -> None:
        number, terms = task.turn.round, self.agreement.terms
        self.ledger.charge(task.turn, task.charge.count if task.charge else 0, head, task.stage)
        if task.stage is None and trained:
            self.state.remember(number, self.trainer.memory(), terms.is_rehearsal)
        self.ledger.write_receipt(terms.spec.name)
        rounds, sent = self.agreement.of_stage(task.stage).rounds, SENT[task.stage]
        self.tell(f"Round {number:,} of {rounds:,}: sending {sent}.")

    def model_in(self, payload: bytearray) -> Tensor:
        layout = self.trainer.layout
        if len(payload) != (size := layout.size * layout.dtype.itemsize):
            raise CheatError(f"sends {len(payload):,} bytes for a model of {size:,}")
        params = tensor(payload, layout.dtype)
        if not all(extreme.isfinite() for extreme in params.aminmax()):
            raise CheatError("sends a model that is not finite")
        return params

    def _request(self, task: wire.Train, plan: Plan, payload: bytearray) -> Request:
        if plan.spec.sends_model_alone:
            return Request.to_train(task.turn.round, self.model_in(payload), task.key, task.clip)
        if task.query is None or not self.trainer.answers(task.query, plan):
            raise CheatError("sends a query that the plan's algorithm does not make")
        return Request(task.turn.round, unpacked_query(task.query, payload, task.clip), task.key)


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
