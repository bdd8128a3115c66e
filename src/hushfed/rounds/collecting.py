"""How a round's clients are heard: as an open sum, one by one, or as hidden sums."""

from dataclasses import dataclass, field

import numpy as np

from hushfed.randomness import Randomness
from hushfed.rounds.fleet import Call, Train
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure import secure_sum
from hushfed.secagg.messages import Invite, PeerError
from hushfed.secagg.outcome import Aborted, Summed
from hushfed.updates.bounding import Tally
from hushfed.updates.robust import robust_tally


@dataclass(frozen=True)
class Heard:
    tally: Tally
    arrived: int | None = None  # Where a secure sum failed, the updates in the others.
    failed: bool = False  # No secure sum could be unmasked.
    details: dict[str, object] = field(default_factory=dict)


def collect(plan: Plan, request: Train, call: Call) -> Heard:
    if plan.spec.secure_aggregation:
        return _hidden(plan, request, call)
    if (options := plan.spec.aggregation).robust:
        return Heard(robust_tally(options, len(request.params), call.uploads()))
    return Heard(call.tally())


def _hidden(plan: Plan, request: Train, call: Call) -> Heard:
    size, randomness = len(request.params), Randomness(plan.spec.seed)
    order = np.argsort(randomness.stream("buckets", request.round).words(len(call.participating)))
    groups = np.array_split(call.participating[order], plan.spec.aggregation.buckets or 1)
    ring = randomness.key("ring", request.round)
    invites = [Invite(i, tuple(sorted(group.tolist())), ring) for i, group in enumerate(groups)]
    try:
        sums = [secure_sum(plan, request, invite) for invite in invites]
    except PeerError as error:
        return Heard(Tally.sum(size, ()), 0, True, {"secure_aborts": [str(error)]})
    outcomes = call.hidden(sums)
    tallies = [s.tally(o) for s, o in zip(sums, outcomes, strict=True) if isinstance(o, Summed)]
    details: dict[str, object] = {
        "secure_aborts": [o.reason for o in outcomes if isinstance(o, Aborted)]
    }
    arrived = sum(len(o.included) for o in outcomes if isinstance(o, Summed))
    options = plan.spec.aggregation
    tally = robust_tally(options, size, tallies) if options.robust else Tally.sum(size, tallies)
    return Heard(tally, arrived if len(tallies) < len(sums) else None, not tallies, details)
