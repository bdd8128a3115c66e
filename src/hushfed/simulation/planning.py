"""What a run would do and cost, without training."""

import math
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import nn

from hushfed.algorithms.tables.power import SLACK, power_of
from hushfed.algorithms.tables.settings import boosting_settings, settled
from hushfed.coordination.javascript import Support, support
from hushfed.coordination.notes import plan_notes
from hushfed.coordination.setup import LocalSetup
from hushfed.coordination.warm_start import plan_from
from hushfed.data.default_unit import with_unit
from hushfed.data.federation import Federation
from hushfed.learning.hooks import NO_HOOKS, Hooks
from hushfed.learning.torch_settings import own_torch_settings
from hushfed.privacy.claim import SecureFigures
from hushfed.privacy.mechanism import Release
from hushfed.privacy.statement import Statement, state
from hushfed.report.wording import count
from hushfed.rounds.algorithm import Algorithm, Request, State
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure_sum import secure_figures
from hushfed.runs.folder import FORMAT
from hushfed.runs.lineage import start_of
from hushfed.runs.reservation import allowance, population_of
from hushfed.runs.summary import Clients
from hushfed.simulation.notes import client_traffic, setup_notes
from hushfed.simulation.population.outlook import outlook
from hushfed.simulation.setup import set_up
from hushfed.spec.facts import Facts
from hushfed.spec.loading import as_raw
from hushfed.spec.schema import Spec
from hushfed.spec.stages import stage_rounds


class PlannedRounds(Struct, frozen=True, kw_only=True):
    planned: int
    limited_by_budget: bool


class NoiseLevel(Struct, frozen=True, kw_only=True):
    """The first round's noise beside the largest signal: all updates alike, and at the clip."""

    noise_to_signal: float
    cohort_needed: int  # To bring that down to 1.
    population_needed: int  # For that cohort at the same sampling rate, and so the same ε.


class PlannedBudget(Struct, frozen=True, kw_only=True):
    """The population's ε before and after the run, at its ledger's δ."""

    cap: float
    delta: float
    spent: float
    after: float
    rounds_left: int  # Of those that the run would take by itself.


class PlannedCost(Struct, frozen=True, kw_only=True):
    """Expected values. The bytes are unknown where there is no data to size the model by."""

    client_updates: int
    bytes_up: int | None = None
    bytes_down: int | None = None
    bytes_of_data: int | None = None  # To ship the training rows once instead, as they are encoded.


class PlanSummary(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    name: str
    rounds: PlannedRounds
    population: int
    cohort: int
    clients: Clients | None
    method: str | None  # Of a run on a table that trains no network.
    chosen: dict[str, Any]  # The keys that the spec left to the plan, and their values.
    parameters: int | None
    engine: str | None
    engine_reason: str | None
    privacy: Statement | None
    budget: PlannedBudget | None
    secure_aggregation: SecureFigures | None
    noise: NoiseLevel | None
    turnout: dict[str, Any] | None  # What a population model expects.
    cost: PlannedCost
    stage_costs: dict[str, PlannedCost] | None
    javascript: Support
    notes: tuple[str, ...]


def plan_summary(
    spec: Spec,
    module: nn.Module | None = None,
    data: Federation | None = None,
    hooks: Hooks = NO_HOOKS,
) -> PlanSummary:
    if data is not None or (spec.data.path and not _plans_without_data(spec)):
        with own_torch_settings():
            setup = set_up(spec, module, data, hooks=hooks)
        return _summary(spec, setup.plan, setup, setup_notes(setup))
    spec = with_unit(spec)
    plan = plan_from(
        start_of(spec), settled(hooks.named_in(spec), Facts(scorable=spec.reads_cells)), Facts()
    )
    absent = f"{spec.data.path} does not exist" if spec.data.path else "The spec names no data"
    unseen = f"{absent}, so the model and its traffic were not checked."
    if spec.population.is_modelled:
        unseen += " Nor was the population model."
    return _summary(spec, plan, None, (unseen, *plan_notes(plan)))


def _plans_without_data(spec: Spec) -> bool:
    return spec.population.size is not None and not Path(spec.data.path or "").exists()


def _summary(
    given: Spec, plan: Plan, setup: LocalSetup | None, notes: Iterable[str]
) -> PlanSummary:
    spec, sampler = plan.spec, plan.mechanism.sampler
    rounds, budget = plan.affordable(spec.training.rounds), None
    if plan.claim and (shared := population_of(spec)):
        allowed = allowance(shared, plan.claim, rounds)
        rounds, notes = allowed.charges, (*notes, *allowed.notes)
        budget = PlannedBudget(
            cap=shared.cap,
            delta=shared.delta,
            spent=shared.epsilon(),
            after=shared.epsilon(plan.claim.cost(rounds)),
            rounds_left=rounds,
        )
    layout = setup.learner.layout if setup and not spec.works_on_cells else None
    hidden = secure_figures(plan, setup.answer_length if setup else None)
    turnout, modelled = outlook(setup, rounds) if setup and rounds else (None, [])
    return PlanSummary(
        name=spec.name,
        rounds=PlannedRounds(planned=rounds, limited_by_budget=rounds < spec.training.rounds),
        population=sampler.population,
        cohort=sampler.cohort,
        clients=setup.clients if setup else None,
        method=_method(plan),
        chosen=_chosen(given, spec),
        parameters=layout.size if layout else None,
        engine=setup.choice.engine.name if setup else None,
        engine_reason=setup.choice.reason if setup else None,
        privacy=state(plan.claim, rounds, spec.seed is not None, None) if plan.claim else None,
        budget=budget,
        secure_aggregation=hidden,
        noise=_noise_level(plan, setup.answer_length) if setup and layout else None,
        turnout=turnout,
        cost=planned_cost(plan, setup, rounds, hidden, turnout),
        stage_costs=_stage_costs(setup) if setup and rounds else None,
        javascript=support(plan, setup),
        notes=(*notes, *modelled, *_unlimited_turns(plan, rounds)),
    )


def _unlimited_turns(plan: Plan, rounds: int) -> Iterator[str]:
    """Without a limit, check-in rounds pay for a unit that joins as many as it may."""
    spec, claim = plan.spec, plan.claim
    if not (claim and spec.checks_in) or spec.training.max_participations:
        return
    most = claim.participations(rounds, None)
    if (fair := math.ceil(rounds * plan.mechanism.sampler.rate * SLACK)) < most:
        gain = "the noise" if spec.privacy and spec.privacy.noise_multiplier is None else "ε"
        yield (
            f"ε allows for a unit in {most:,} rounds, and the average unit joins "
            f"{rounds * plan.mechanism.sampler.rate:.3g}. Setting training.max_participations = "
            f"{fair:,} would cut {gain}, and rounds may then take longer to fill."
        )


def _method(plan: Plan) -> str | None:
    spec = plan.spec
    if spec.task_is_statistics:
        return "histograms and sums of each column"
    if not spec.boosts_trees:
        return None
    parts = boosting_settings(spec, power_of(spec, plan.population))
    trees = f"{parts.tree_rounds * parts.trees_per_round} trees of depth {parts.depth}"
    rounds = {
        "fit a curve for each column": parts.additive_rounds,
        f"grow {trees}": parts.tree_rounds,
        "calibrate": parts.calibration_rounds,
    }
    if not (parts.additive_rounds or parts.tree_rounds):
        return "a constant"
    steps = (f"{count(number, 'round')} to {work}" for work, number in rounds.items() if number)
    return f"gradient boosting: {', then '.join(steps)}"


def _chosen(given: Spec, settled: Spec) -> dict[str, Any]:
    before, after = as_raw(given), as_raw(settled)
    keys = [*(given.automatic or ()), "scaling.rounds", "scaling.share", "privacy.evaluate"]
    if settled.boosts_trees:
        keys = ["model.kind", "model.depth", "model.additive_share", *keys]
    if settled.works_on_cells:  # They have no steps, and each query brings its own clip.
        keys = [k for k in keys if not k.startswith(("server", "aggregation", "training.batch"))]
    chosen = {}
    for key in (*keys, "training.max_participations"):
        table, name = key.split(".")
        if (value := after.get(table, {}).get(name)) != before.get(table, {}).get(name):
            chosen[key] = value
    return chosen


def _noise_level(plan: Plan, parameters: int) -> NoiseLevel | None:
    mechanism, answering = plan.mechanism, _answering(plan.spec)
    if not (mechanism.public_divisor and answering):
        return None
    # The noise on the sum has this norm, in clips; under local trust, each client's noise has.
    norm, local = mechanism.noise_on_sum(1) * math.sqrt(parameters), mechanism.noises_uploads
    sampler, needed = mechanism.sampler, math.ceil((norm**2 if local else norm) / answering)
    return NoiseLevel(
        noise_to_signal=norm / (sampler.cohort * answering) ** (0.5 if local else 1),
        cohort_needed=needed,
        population_needed=math.ceil(needed / sampler.rate),
    )


def planned_cost(
    plan: Plan,
    setup: LocalSetup | None,
    rounds: int,
    hidden: SecureFigures | None,
    turnout: dict[str, Any] | None,
) -> PlannedCost:
    spec = plan.spec
    sent = _invitations(plan, (setup and setup.clients.eligible) or plan.population, rounds)
    received = round(sent * _answering(spec))
    if setup is None:
        return PlannedCost(client_updates=received)
    up, down = client_traffic(setup)
    if hidden:
        down, up = down + (hidden.client_bytes_down or 0), hidden.client_bytes_up or 0
    # The devices' clock takes every round to be like the first.
    first_up, first_down = up, down
    if spec.works_on_cells and rounds:
        up, down, _ = _dry_run(plan, setup.algorithm, rounds)
    growth = 1, up / (first_up or 1), down / (first_down or 1)
    down, up = down * sent, up * received
    if turnout:  # It may have been judged by its first rounds.
        keys, stretch = ("completing", "bytes_up", "bytes_down"), rounds / turnout["rounds"]
        received, up, down = (
            round(turnout[k] * stretch * g) for k, g in zip(keys, growth, strict=True)
        )
    return PlannedCost(
        client_updates=received, bytes_up=up, bytes_down=down, bytes_of_data=_data_bytes(setup)
    )


def _stage_costs(setup: LocalSetup) -> dict[str, PlannedCost] | None:
    spec, costs = setup.plan.spec, {}
    for name, rounds in stage_rounds(spec).items():
        model = setup.first_state().server if name == "evaluate" else None
        if model and spec.boosts_trees:
            *_, model = _dry_run(setup.plan, setup.algorithm, spec.training.rounds)
        stage = setup.stage(name, model)
        up, down, _ = _dry_run(stage.plan, stage.algorithm, rounds)
        clients = None if stage.asks_held_out_clients else setup.clients.eligible
        sent = _invitations(stage.plan, clients or stage.plan.population, rounds)
        received = round(sent * _answering(spec))
        costs[str(name)] = PlannedCost(
            client_updates=received, bytes_up=up * received, bytes_down=down * sent
        )
    return costs or None


def _invitations(plan: Plan, clients: int, rounds: int) -> int:
    spec = plan.spec
    phases = spec.schedule.from_round if spec.schedule else ()
    edges = [1, *(first for first in phases if first <= rounds), rounds + 1]
    joined = sum(
        plan.mechanism.at_charge(first).sampler.rate * (end - first)
        for first, end in pairwise(edges)
    )
    joined = min(joined, spec.training.max_participations or rounds)
    return round(clients * joined)


def _dry_run(plan: Plan, algorithm: Algorithm, rounds: int) -> tuple[int, int, State]:
    """A client's mean bytes up and down in a method's rounds, and its last state, on empty sums."""
    server, up, down = algorithm.start(), 0, 0
    secure = cache(partial(secure_figures, plan))
    for number in range(1, rounds + 1):
        query = algorithm.query(server)
        down += Request(number, query, b"").nbytes
        if hidden := secure(query.length):
            down, up = down + (hidden.client_bytes_down or 0), up + (hidden.client_bytes_up or 0)
        else:
            up += query.length * query.dtype.itemsize
        empty = Release(round=number, mean=torch.zeros(query.length), count=plan.population)
        server = algorithm.update(server, empty)
    return up // rounds, down // rounds, server


def _answering(spec: Spec) -> float:
    """The share of a cohort that is expected to answer. A check-in round waits until all have."""
    return 1.0 if spec.checks_in else 1 - spec.population.expected_dropout


def _data_bytes(setup: LocalSetup) -> int:
    x, y = setup.dataset.sample()
    row = x[:1].nbytes + y[:1].nbytes
    if window := setup.plan.spec.data.window:  # Windows overlap, and each reading would go once.
        row = x[:1].nbytes * min(window.stride, window.length) // window.length + y[:1].nbytes
    return int(np.sum(setup.dataset.clients.sizes)) * row
