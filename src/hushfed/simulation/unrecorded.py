"""The product's own rounds, with no folder and no ledger: audits and baselines release nothing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from msgspec.structs import replace as replace_key

from hushfed.algorithms.tables.method import split
from hushfed.coordination.setup import LocalSetup, Setup
from hushfed.data.standard_form import Scale
from hushfed.privacy.events import Event, Receipt
from hushfed.rounds.fleet import Fleet
from hushfed.rounds.plan import Plan
from hushfed.rounds.round import RoundState, run_round
from hushfed.simulation.runner import open_fleet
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
        run_round(setup.algorithm, state, fleet, _NoBudget(), None)[0]
        if state.mechanism.fits
        else None
    )


def scale_of(setup: LocalSetup) -> Scale:
    """A network's scale, as its scale stage finds it if every client answers."""
    if not setup.plan.spec.scaling:
        return setup.interface.scale
    staged = setup.in_stage(setup.stage("scale"))
    staged = replace(staged, plan=(plan := undisturbed(staged.plan)))
    state = staged.first_state(len(staged.dataset.clients.sizes))
    with open_fleet(staged, plan) as fleet:
        for _ in range(plan.spec.training.rounds):
            state = next_state(staged, fleet, state) or state
    return (setup.with_scale(split(state.server)[0]) if state.steps else setup).interface.scale


def seeds(seed: int | None, count: int) -> Iterator[int | None]:
    """For trials that share no noise. Without a seed it comes from the system, as in a real run."""
    return (None if seed is None else (seed + trial + 1) % 2**63 for trial in range(count))
