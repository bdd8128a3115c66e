"""The product's own rounds, with no folder and no ledger: an audit releases nothing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from msgspec.structs import replace as replace_key

from hushfed.privacy.events import Event
from hushfed.privacy.receipt import Receipt
from hushfed.rounds.draws import Draws
from hushfed.rounds.fleet import Fleet
from hushfed.rounds.plan import Plan
from hushfed.rounds.server import run_round
from hushfed.rounds.server_optimizer import ServerOptimizer
from hushfed.rounds.state import State
from hushfed.spec.schema import Population, Run


class _NoBudget:
    def charge(self, round_number: int, event: Event) -> Receipt:
        return Receipt(event)


def undisturbed(plan: Plan, **sections: Any) -> Plan:
    """Every invited client answers honestly, in this process. Masks change no sum, and are slow."""
    secure = plan.spec.secure_aggregation
    plain = {
        "population": Population(size=plan.spec.population.size),
        "run": Run(threads=plan.spec.run.threads, device=plan.spec.run.device),
        "secure_aggregation": secure and replace_key(secure, masks=False),
        "hostile": None,
        "gossip": None,
    }
    return replace(plan, spec=replace_key(plan.spec, **(plain | sections)))


def next_state(plan: Plan, fleet: Fleet, state: State, trainable: int) -> State | None:
    """None where a controller's budget is spent."""
    event, claim = plan.mechanism_for(state).event, plan.claim
    if event and claim and claim.filter and state.spent + claim.filter.share(event) > 1:
        return None
    optimizer = ServerOptimizer(plan.spec.server, plan.spec.training.rounds, trainable)
    return run_round(plan, optimizer, state, fleet, _NoBudget(), Draws(plan, fleet))[0]


def seeds(seed: int | None, count: int) -> Iterator[int | None]:
    """For trials that share no noise. Without a seed it comes from the system, as in a real run."""
    return (None if seed is None else (seed + trial + 1) % 2**63 for trial in range(count))
