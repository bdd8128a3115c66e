"""Fleets: a request goes to a cohort, and the sum of the clipped answers comes back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from hushfed.privacy.events import Receipt
from hushfed.privacy.sampling import Cohort
from hushfed.rounds.algorithm import Request
from hushfed.rounds.helper_sum import HelperSum
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure_sum import SecureSum, secure_sum
from hushfed.secagg.messages import Invite, PeerError
from hushfed.secagg.outcome import Aborted, Outcome, Summed
from hushfed.secagg.vectors import Vector
from hushfed.updates.clipping import PartialSum, Uploads
from hushfed.updates.robust import robust_sum


@dataclass(frozen=True, kw_only=True)
class Attendance:
    """Exact figures of one round, for the operator alone."""

    participating: int  # Those of the invited who were eligible and took the request up.
    completing: int  # Those whose answer arrived.
    bytes_up: int
    bytes_down: int
    details: Mapping[str, object] = field(default_factory=dict)  # More for the round's log line.


@dataclass(frozen=True, kw_only=True)
class Aggregate(Attendance):
    total: PartialSum
    summed: int  # The answers that arrived, less those in a secure sum that failed.
    failed: bool = False  # No secure sum could be unmasked.


class RoundLeftOpen(Exception):
    """A check-in round was interrupted before it filled. A resume takes it up under its charge."""


class Fleet(Protocol):
    @property
    def roster(self) -> int:
        """How many clients can be invited. They are numbered from 0, and their count may grow."""

    def sum(self, request: Request, invited: Cohort, receipt: Receipt) -> Aggregate:
        """It waits for the receipt before anything leaves this process.

        In a check-in round nobody is invited, and the fleet gives the places within `Turns`.
        """


class Call(Protocol):
    """A fleet's line to one round's clients. Their answers are taken once, in one of three ways."""

    @property
    def participating(self) -> Cohort:
        """In rising order."""

    def plain_sum(self) -> PartialSum: ...

    def uploads(self) -> Iterator[Uploads]:
        """Each answer that arrives, some at a time."""

    def secure_sums(self, sums: Sequence[SecureSum]) -> list[Outcome]:
        """Runs secure aggregation for each of these groups of the participating clients."""

    def close(self) -> Attendance:
        """Whatever arrives later counts for nothing."""


def aggregate_with_helper(
    secure: HelperSum, total: Vector, count: int, attendance: Attendance
) -> Aggregate:
    """A full batch's unmasked sum. Such a round never fails: it stays open."""
    return Aggregate(**vars(attendance), total=secure.decoded(total, count), summed=count)


def aggregate(plan: Plan, request: Request, call: Call) -> Aggregate:
    """The answers, taken in the way that the plan asks for."""
    if plan.spec.secure_aggregation:
        return _securely(plan, request, call)
    options, length = plan.spec.aggregation, request.query.length
    total = robust_sum(options, length, call.uploads()) if options.robust else call.plain_sum()
    attendance = call.close()
    return Aggregate(**vars(attendance), total=total, summed=attendance.completing)


def _securely(plan: Plan, request: Request, call: Call) -> Aggregate:
    options, randomness = plan.spec.aggregation, plan.mechanism.randomness
    order = np.argsort(randomness.stream("buckets", request.round).words(len(call.participating)))
    groups = np.array_split(call.participating[order], options.buckets or 1)
    ring = randomness.key("ring", request.round)
    invites = [Invite(i, tuple(sorted(group.tolist())), ring) for i, group in enumerate(groups)]
    try:
        sums, reasons = [secure_sum(plan, request, invite) for invite in invites], []
    except PeerError as error:
        sums, reasons = [], [str(error)]
    outcomes = call.secure_sums(sums)
    reasons += [outcome.reason for outcome in outcomes if isinstance(outcome, Aborted)]
    summed = [(s, o) for s, o in zip(sums, outcomes, strict=True) if isinstance(o, Summed)]
    parts, length = [secure.decoded(outcome) for secure, outcome in summed], request.query.length
    total = robust_sum(options, length, parts) if options.robust else PartialSum.of(length, parts)
    attendance = call.close()
    attendance = replace(attendance, details={**attendance.details, "secure_aborts": reasons})
    return Aggregate(
        **vars(attendance),
        total=total,
        summed=sum(len(o.included) for _, o in summed) if reasons else attendance.completing,
        failed=not summed,
    )
