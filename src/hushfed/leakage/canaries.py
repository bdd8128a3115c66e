"""An empirical ε: canaries go through the plan's real sampler, clip, sum and noise."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from msgspec.structs import replace as replace_key
from numpy.typing import NDArray
from scipy.special import betaincinv
from torch import Tensor, nn

from hushfed.algorithms.tables.answers import Answers, Arrays, Units, cells
from hushfed.algorithms.tables.method import NoisedSum, OnTables, Question
from hushfed.coordination.setup import LocalSetup
from hushfed.data.clients import Array, Block, Groups
from hushfed.data.dataset import Dataset
from hushfed.learning.choice import Choice
from hushfed.learning.hooks import NO_HOOKS
from hushfed.learning.inspection import inspect_model
from hushfed.learning.learner import Learner
from hushfed.learning.losses import make_loss
from hushfed.privacy.events import Receipt
from hushfed.privacy.sampling import Cohort
from hushfed.privacy.second_accountant import gaussian_epsilon
from hushfed.randomness import Words
from hushfed.rounds.algorithm import PARAMS, Request
from hushfed.rounds.fleet import Aggregate, Fleet
from hushfed.rounds.plan import Plan
from hushfed.runs.audit_record import Canaries
from hushfed.simulation.runner import open_fleet
from hushfed.simulation.unrecorded import next_state, seeds, undisturbed
from hushfed.spec.schema import Aggregation, Data, Server, Training
from hushfed.updates.updates import Updates

Scores = NDArray[np.float64]
CANARIES, CONTROLS = 10_000, 2_000_000
# Work is counted in values that are noised, and a call's overhead as so many of them.
WORK, ROUND, UPLOAD = 5e8, 30_000, 4_000


@dataclass(frozen=True)
class _Design:
    canaries: int
    controls: int  # Weights that nobody pushes: each is a canary that was left out.
    rounds: int
    runs: int


def audit_canaries(setup: LocalSetup, effort: float) -> Canaries | None:
    """Of the units that train. The same canaries go through any scale stage first."""
    if (claim := setup.plan.claim) is None:
        return None
    plans = [setup.plan, *([setup.plan.of_stage("scale")] if claim.stage("scale") else [])]
    return _audit(setup, plans, effort)


def audit_held_out_canaries(setup: LocalSetup, effort: float) -> Canaries | None:
    """Of the units that take part in the private evaluation alone."""
    claim = setup.plan.claim
    if not (claim and claim.stage("evaluate")):
        return None
    return _audit(setup, [setup.plan.of_stage("evaluate")], effort / 4)


def _audit(setup: LocalSetup, plans: list[Plan], effort: float) -> Canaries:
    """The first plan's claim covers the others, which run in full."""
    (plan, *stages), claim = map(_bare, plans), plans[0].claim
    assert claim
    mechanism = plan.mechanism
    by_rows = (
        mechanism.noises_uploads and not mechanism.dp_sgd
    ) or plan.spec.secure_aggregation is not None
    design = _design(plan, by_rows, effort)
    parts = [_scores(setup, plan, design, by_rows)]
    for stage in stages:
        whole = replace(design, rounds=stage.spec.training.rounds)
        parts.append(_scores(setup, stage, whole, by_rows))
    present, absent = _combined(parts) if stages else parts[0]
    return Canaries(
        claimed=replace_key(claim, inherited=None).epsilon(design.rounds),
        rounds=design.rounds,
        estimate=estimate(present, absent, claim.delta),
        lower_bound=lower_bound(present, absent, claim.delta),
        ceiling=ceiling(len(present), len(absent), claim.delta),
        canaries=len(present),
        controls=len(absent),
    )


def _scores(setup: LocalSetup, plan: Plan, design: _Design, by_rows: bool) -> tuple[Scores, Scores]:
    """Of the canaries, and of the controls."""
    width = design.canaries + design.controls
    setup = with_canaries(replace(setup, plan=plan), design.canaries, width, by_rows)
    runs = np.stack(
        [
            _released(setup, replace(plan, spec=replace_key(plan.spec, seed=seed)), design.rounds)
            for seed in seeds(plan.spec.seed, design.runs)
        ]
    )
    return runs[:, : design.canaries].ravel(), runs[:, design.canaries :].ravel()


def _combined(parts: list[tuple[Scores, Scores]]) -> tuple[Scores, Scores]:
    """Each part counts by its shift over its variance, in the trials that give no bound."""
    weights = []
    for present, absent in parts:
        shift = max(present[::2].mean() - absent[::2].mean(), 1e-12)
        weights.append(shift / max(absent[::2].var(), (shift / MOST_SHIFT) ** 2))
    present, absent = (np.average(side, 0, weights) for side in zip(*parts, strict=True))
    return present, absent


def _bare(plan: Plan) -> Plan:
    """The mechanism alone: whatever comes before the clip or after the noise can only hide more."""
    spec, options = plan.spec, plan.spec.aggregation
    training = replace_key(
        spec.training,
        algorithm=None,
        update=None,
        optimizer="sgd",
        lr=1.0,
        schedule="constant",
        warmup_rounds=0,
        weight_decay=0.0,
        momentum=0.0,
        proximal=0.0,
        min_examples=1,
    )
    sections = dict.fromkeys(("evaluation", "compression", "personalisation"))
    if plan.mechanism.dp_sgd:  # One client holds them all, in every round.
        batch = spec.training.batch_size if spec.trains_by_fedavg else "full"
        epochs = spec.training.local_epochs if spec.trains_by_fedavg else 1
        training = replace_key(
            training,
            sampling="all",
            min_cohort=0,
            batch_size=batch,
            local_epochs=epochs,
            min_examples=spec.training.min_examples,
        )
        plan, sections["secure_aggregation"] = replace(plan, population=1), None
    return undisturbed(
        plan,
        training=training,
        server=Server(),
        aggregation=Aggregation(
            weighting="equal",
            clip=options.clip,
            initial_clip=options.initial_clip,
            clip_quantile=options.clip_quantile,
        ),
        **sections,
    )


def _design(plan: Plan, by_rows: bool, effort: float) -> _Design:
    """Half of the work goes to rounds and runs, and half to more controls."""
    mechanism, half = plan.mechanism, WORK * effort / 2
    canaries, passes, overhead = min(plan.population, CANARIES), 1, ROUND
    if dp_sgd := mechanism.dp_sgd:
        canaries, passes, overhead = CANARIES, dp_sgd.steps, ROUND * dp_sgd.steps
    elif by_rows:
        canaries, passes = min(canaries, CANARIES // 10), mechanism.sampler.cohort
        overhead += UPLOAD * passes
    most = CONTROLS * min(effort, 10)
    if mechanism.dp_sgd and plan.spec.reads_cells:  # There each unit's answer takes its length.
        canaries, most, overhead = CANARIES // 20, 4 * CANARIES, overhead + 5 * ROUND
    least = overhead + 2 * canaries * passes
    rounds = max(min(int(half / least), plan.affordable(plan.spec.training.rounds)), 1)
    runs = max(min(int(half / least / rounds), -(-CANARIES // canaries)), 2)
    controls = int(min(half / passes / rounds, most) / runs)
    return _Design(canaries, max(controls, canaries), rounds, runs)


class _Overheard:
    """A fleet whose last sum is kept."""

    last: Tensor

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self.roster = fleet, fleet.roster

    def sum(self, request: Request, invited: Cohort, receipt: Receipt) -> Aggregate:
        aggregate = self._fleet.sum(request, invited, receipt)
        self.last = aggregate.total.total
        return aggregate


def _released(setup: LocalSetup, plan: Plan, rounds: int) -> Scores:
    """The sum of one run's releases, each in units of its own clip.

    With a helper's noise they are the sums as the coordinator sees them, before it adds its own.
    """
    zeros = torch.zeros(setup.learner.layout.size)
    setup, total = replace(setup, plan=plan), np.zeros(len(zeros))
    state = setup.first_state(plan.population)
    with open_fleet(setup, plan) as opened:
        fleet = _Overheard(opened)
        for _ in range(rounds):
            mechanism, state = (
                state.mechanism,
                replace(state, server=state.server | {PARAMS: zeros}),
            )
            if (after := next_state(setup, fleet, state)) is None:
                break
            released = after.params * mechanism.sampler.cohort
            seen = fleet.last if plan.spec.helper_adds_noise else released
            total += seen.numpy() / (mechanism.clipper.clip or 1)
            state = after
    return total


PUSH = 30  # In clips, so that a missing clip shows.
QUERY_CLIP = 3.0
ROW_VALUES = 1 << 21


@dataclass(frozen=True)
class _Spikes:
    """Updates that have one value each."""

    places: Tensor
    values: Tensor
    width: int
    dtype: torch.dtype = torch.float32

    def norms(self) -> Tensor:
        return self.values.double()

    def weighted_sum(self, weights: Tensor, counted: Tensor | None = None) -> Tensor:
        return torch.zeros(self.width).index_add_(0, self.places, weights * self.values)

    def matrix(self) -> Tensor:
        rows = torch.zeros(len(self.places), self.width)
        return rows.scatter_(1, self.places[:, None], self.values[:, None])


@dataclass(frozen=True)
class _CanaryEngine:
    """A client's first row names its weight, and the target how far it pushes it."""

    learner: Learner
    training: Training
    block: int
    name: str = "canary"

    def block_size(self, longest: int) -> int:
        return self.block

    def train(self, params: Tensor, block: Block, seeds: Words) -> Updates:
        places, values = block.take(np.zeros((len(block.sizes), 1), np.int64))
        return _Spikes(torch.from_numpy(places[:, 0]), torch.from_numpy(values[:, 0]), len(params))


@dataclass(frozen=True)
class _CanaryQuery:
    """In place of a method on tables, with a clip of its own as those have."""

    width: int

    def start(self) -> Arrays:
        return {PARAMS: np.zeros(self.width, np.float32)}

    def query(self, state: Arrays) -> Question:
        return Question({}, self.width, QUERY_CLIP)

    def answer(self, query: Question, block: Units) -> Answers:
        places, values = block.values[:, :1].astype(int), block.values[:, 1:] * QUERY_CLIP
        return Answers(block.members, cells(places, 1.0, self.width), values)

    def update(self, state: Arrays, release: NoisedSum) -> Arrays:
        return {PARAMS: release.total / release.cohort}


def _place_and_push(_: Arrays, block: Block) -> tuple[Array, Array]:
    rows = block.groups.rows()
    return np.c_[block.x[rows], block.y[rows]], np.full(len(rows), -1)


def with_canaries(setup: LocalSetup, canaries: int, width: int, by_rows: bool) -> LocalSetup:
    """Canary i owns weight i of `width`, and the rest of the population sends zeros.

    `by_rows` says that the plan needs each client's update written out.
    """
    plan, x = setup.plan, np.zeros((2, 1), np.float32)
    rows = np.arange(max(plan.population, canaries))
    options = plan.spec.aggregation
    clip = options.clip if isinstance(options.clip, float | int) else options.initial_clip
    values = np.where(rows < canaries, PUSH * clip, 0).astype(np.float32)
    sizes = np.full(plan.population, len(rows) // plan.population)
    clients = Block(rows % canaries, values, Groups.consecutive(sizes))
    module = nn.Linear(1, width, bias=False)
    learner = inspect_model(module, make_loss("mse", None), x, x.repeat(width, 1), None, 0)
    engine = _CanaryEngine(
        learner, plan.spec.training, max(ROW_VALUES // width, 1) if by_rows else len(rows)
    )
    on_tables = OnTables(lambda _: _CanaryQuery(width), {}, _place_and_push)
    dataset = Dataset(options=Data(), clients=clients, test=None, notes=())
    return replace(
        setup,
        code={},
        hooks=NO_HOOKS,
        server_optimizer=None,
        interface=replace_key(setup.interface, scale=()),
        staged=on_tables if plan.spec.works_on_cells else None,
        dataset=dataset,
        learner=learner,
        choice=Choice(engine, "canaries"),
    )


RISK = 0.025  # For each of the two rates, so a bound is wrong at most once in twenty.
MOST_SHIFT = 1e3


def estimate(present: Scores, absent: Scores, delta: float) -> float | None:
    """The ε of the Gaussian release that has this shift and spread. It is no bound."""
    shift, spread = max(present.mean() - absent.mean(), 0.0), absent.std()
    return gaussian_epsilon(shift / spread, delta) if shift < MOST_SHIFT * spread else None


def lower_bound(present: Scores, absent: Scores, delta: float) -> float:
    """Half of the trials pick a threshold, which is then fixed for the other half."""
    thresholds = np.quantile(present[::2], np.linspace(0, 0.999, 200))
    chosen = thresholds[np.argmax(_bounds(present[::2], absent[::2], thresholds, delta))]
    return max(float(_bounds(present[1::2], absent[1::2], np.array([chosen]), delta)[0]), 0.0)


def ceiling(present: int, absent: int, delta: float) -> float:
    """The lower bound from scores that never overlap."""
    return lower_bound(np.ones(present), np.zeros(absent), delta)


def _bounds(present: Scores, absent: Scores, thresholds: Scores, delta: float) -> Scores:
    """ε ≥ ln((TPR − δ) / FPR), with each rate at its Clopper–Pearson limit."""
    hits, alarms = (len(s) - np.sort(s).searchsorted(thresholds) for s in (present, absent))
    found = np.nan_to_num(betaincinv(hits, len(present) - hits + 1, RISK), nan=0.0)
    mistaken = np.nan_to_num(betaincinv(alarms + 1, len(absent) - alarms, 1 - RISK), nan=1.0)
    return np.asarray(np.log(np.maximum(found - delta, 1e-300) / mistaken))
