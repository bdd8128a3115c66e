"""How a round's clients are heard."""

from hushfed.privacy.mechanism import Mechanism
from hushfed.rounds.fleet import Call, Train
from hushfed.rounds.plan import Plan
from hushfed.updates.bounding import Tally


def collect(plan: Plan, mechanism: Mechanism, request: Train, call: Call) -> Tally:
    return call.tally()
