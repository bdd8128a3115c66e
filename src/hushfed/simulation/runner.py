"""A simulated run: the coordinator's work, over a fleet in this process or on Ray."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from hushfed.coordination.conducting import conduct
from hushfed.coordination.figures import Observer, Progress
from hushfed.coordination.subject import Subject
from hushfed.coordination.training import RunFleet
from hushfed.rounds.halves import client_half
from hushfed.rounds.plan import Plan
from hushfed.rounds.scoring import scorer_for
from hushfed.runs.folder import RunFolder
from hushfed.runs.summary import Summary
from hushfed.simulation.backends import open_workers
from hushfed.simulation.fleet import SimulatedFleet
from hushfed.simulation.notes import setup_notes
from hushfed.simulation.population.outlook import device_notes, fingerprint_of, populated
from hushfed.simulation.population.turnout import Clock
from hushfed.simulation.remedies import simulated_half, with_remedies
from hushfed.simulation.setup import Setup

__all__ = ["Observer", "Progress", "open_fleet", "run_simulation"]


def run_simulation(
    setup: Setup, folder: RunFolder, resume: bool, observe: Observer | None = None
) -> tuple[nn.Module, Summary]:
    setup, clock = populated(setup)
    opening = partial(_fleet, setup, clock, folder.rounds)
    return conduct(_subject(setup, clock), folder, resume, opening, observe)


def open_fleet(setup: Setup, plan: Plan) -> AbstractContextManager[RunFleet]:
    """For rounds outside a run's folder."""
    return _fleet(*populated(setup), None, plan)


@contextmanager
def _fleet(setup: Setup, clock: Clock, log: Path | None, plan: Plan) -> Iterator[RunFleet]:
    clients = setup.choice.feeding(setup.dataset.clients)
    half = client_half(plan, setup.choice.engine, setup.dataset)
    half = replace(half, scorer=scorer_for(plan, setup.learner, setup.dataset.own_test))
    half = simulated_half(setup, plan, half)
    with open_workers(plan.spec, half, clients) as workers:
        yield with_remedies(setup, plan, half, SimulatedFleet(setup, clock, half, workers, log))


def _subject(setup: Setup, clock: Clock) -> Subject:
    return Subject(
        plan=setup.plan,
        learner=setup.learner,
        interface=setup.interface,
        code=setup.code,
        start=setup.start,
        test=setup.dataset.test,
        clients=setup.clients,
        data_fingerprint=fingerprint_of(setup, clock),
        engine=setup.choice.engine.name,
        engine_reason=setup.choice.reason,
        notes=(*setup_notes(setup), *device_notes(clock)),
    )
