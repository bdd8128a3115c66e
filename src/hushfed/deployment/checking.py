"""Holds each round that is announced against the pinned plan and the client's own ledger."""

import math

import msgspec

from hushfed.deployment import wire
from hushfed.deployment.consenting import Agreement
from hushfed.deployment.diary import Entry
from hushfed.deployment.wire import CheatError
from hushfed.privacy.events import BltGaussian
from hushfed.runs.budget import is_on_terms
from hushfed.runs.chain import Charged
from hushfed.runs.hashed_rows import next_row


def checked_head(task: wire.Train, agreement: Agreement, terms_hash: str) -> str:
    """The ledger's head with this round's charge in it."""
    plan, number = agreement.plan, task.turn.round
    if task.terms != terms_hash:
        raise CheatError("runs another plan than the one that this client pinned")
    if not 1 <= number <= agreement.rounds:
        raise CheatError(f"asks for round {number:,} of a plan with {agreement.rounds:,}")
    clip, adapts = plan.mechanism.bound.clip, plan.spec.aggregation.clip == "adaptive"
    if not (math.isfinite(task.clip or math.nan) if adapts else task.clip == clip):
        raise CheatError(f"announces the clip {task.clip}, and the plan has {clip}")
    if plan.claim is None:
        return task.head
    if (charge := task.charge) is None:
        raise CheatError(f"has not charged its ledger for round {number:,}")
    try:
        charged = wire.decode(charge.body.encode(), msgspec.json.Decoder(Charged))
    except wire.WireError:
        raise CheatError("shows a row of its ledger that is no charge") from None
    if charged.round != number or charge.count < number:
        raise CheatError(f"shows another round's charge for round {number:,}")
    if not is_on_terms(plan.claim, charge.count, charged.event):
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
        apart = claim.event.separation if isinstance(claim.event, BltGaussian) else 1
        if charge - past[-1].charge < apart:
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
