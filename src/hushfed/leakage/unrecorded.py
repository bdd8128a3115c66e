"""The product's own rounds, with no folder and no ledger: an audit releases nothing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from msgspec.structs import replace as replace_key

from hushfed.coordination.setup import Setup
from hushfed.privacy.events import Event, Receipt
from hushfed.rounds.fleet import Fleet
from hushfed.rounds.plan import Plan
from hushfed.rounds.round import RoundState, run_round
from hushfed.spec.schema import Population, Run


class _NoBudget:
    def charge(self, round_number: int, event: Event | None) -> Receipt:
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


def next_state(setup: Setup, fleet: Fleet, state: RoundState) -> RoundState | None:
    """None where a controller's budget is spent."""
    return (
        run_round(setup.algorithm, state, fleet, _NoBudget())[0] if state.mechanism.fits else None
    )


def seeds(seed: int | None, count: int) -> Iterator[int | None]:
    """For trials that share no noise. Without a seed it comes from the system, as in a real run."""
    return (None if seed is None else (seed + trial + 1) % 2**63 for trial in range(count))
