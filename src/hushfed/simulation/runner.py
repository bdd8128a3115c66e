"""A simulated run: the coordinator's work, over a fleet in this process or on Ray."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache, partial

from torch import nn

from hushfed.coordination.loop import Round
from hushfed.coordination.progress import Observer
from hushfed.coordination.setup import LocalSetup
from hushfed.coordination.training import run_training
from hushfed.data.clients import Clients
from hushfed.rounds.client import ClientSide
from hushfed.rounds.plan import Plan
from hushfed.rounds.round import run_round
from hushfed.runs.folder import RunFolder
from hushfed.runs.summary import Summary
from hushfed.simulation.cluster.environment import variables
from hushfed.simulation.extensions import simulated_side
from hushfed.simulation.fleet import SimulatedFleet, Workers
from hushfed.simulation.gossip import Network, gossip_round
from hushfed.simulation.notes import setup_notes
from hushfed.simulation.population.outlook import (
    clock_outlook,
    device_notes,
    fingerprint_of,
    populated,
)
from hushfed.simulation.population.turnout import Clock
from hushfed.simulation.threads import thread_workers
from hushfed.spec.extras import require_extra
from hushfed.spec.schema import Spec


def run_simulation(
    setup: LocalSetup, folder: RunFolder, resume: bool, observe: Observer | None = None
) -> tuple[nn.Module, Summary]:
    setup, clock = populated(setup)
    if clock.spec.checks_in:  # Rounds that cannot fill are refused before any is charged.
        clock_outlook(setup, clock, setup.plan.affordable(clock.spec.training.rounds))
    notes = (*setup_notes(setup), *device_notes(clock))
    setup = replace(setup, data_fingerprint=fingerprint_of(setup, clock), notes=notes)
    opening = partial(_fleet, setup, clock, folder)
    one_round = _gossip() if setup.plan.spec.gossip else run_round
    return run_training(setup, folder, resume, opening, observe, one_round)


def open_fleet(setup: LocalSetup, plan: Plan) -> AbstractContextManager[SimulatedFleet]:
    """For rounds outside a run's folder."""
    return _fleet(*populated(setup), None, plan)


@contextmanager
def _fleet(
    setup: LocalSetup, clock: Clock, folder: RunFolder | None, plan: Plan
) -> Iterator[SimulatedFleet]:
    setup = replace(setup, plan=plan)
    side = simulated_side(setup)
    with open_workers(plan.spec, side, setup.fed_clients) as workers:
        yield SimulatedFleet(setup, clock, side, workers, folder)


def _gossip() -> Round:
    network = cache(lambda fleet: Network.of(fleet.setup, fleet.side.memory))
    return lambda _, state, fleet, budget, _plan: gossip_round(
        network(fleet), fleet.call, state, budget
    )


def open_workers(spec: Spec, side: ClientSide, clients: Clients) -> AbstractContextManager[Workers]:
    if spec.run.backend == "local":
        return thread_workers(side, clients, spec.run.threads)
    require_extra("ray", 'run.backend = "ray"')
    with variables():  # Importing Ray sets some.
        from hushfed.simulation.cluster.driver import ray_workers
    return ray_workers(side, clients, spec.run)
