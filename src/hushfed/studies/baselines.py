"""The runs that a spec is set beside. None of them is private, or charged to anything."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace as replace_field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec.structs import replace
from torch import Tensor, nn

from hushfed.coordination.setup import LocalSetup
from hushfed.data.clients import Block, Groups, HeldOut
from hushfed.data.dataset import Dataset
from hushfed.learning.metrics import Quality, evaluate
from hushfed.randomness import Randomness
from hushfed.report.wording import METRICS
from hushfed.runs.folder import RunFolder
from hushfed.simulation.population.quality import sample_of, trained_alone, whole_learner
from hushfed.simulation.runner import run_simulation
from hushfed.simulation.unrecorded import scale_of
from hushfed.spec.schema import Model, Server, Spec, Training
from hushfed.spec.sections.training import MAX_ROUNDS
from hushfed.studies.trials import set_up_on

MOST_ALONE = 1_000
MOST_ALONE_ON_SHARED_TEST = 20
FEWEST_EPOCHS_ALONE = 10
FEWEST_ROWS_ALONE = 30  # For trees.


def without_scaling(setup: LocalSetup) -> LocalSetup:
    """A network's baselines all take the rows as the spec's own scale stage leaves them."""
    if not setup.interface.scale:
        return setup
    scaled = setup.on_scaled_rows(scale_of(setup))
    spec = replace(setup.plan.spec, data=scaled.dataset.options, scaling=None)
    return replace_field(scaled, plan=replace_field(setup.plan, spec=spec))


def non_private(setup: LocalSetup) -> tuple[Spec, Dataset]:
    """The same rounds, cohorts and weights, with no clip and no noise."""
    spec = setup.plan.spec
    if spec.boosts_trees and spec.privacy and spec.privacy.is_within_clients:
        # Each unit still counts once, and not each site.
        dataset, units = setup.dataset, _everyone(setup.dataset)
        rows, persons = units.groups.rows(), dataset.persons
        sizes = persons.sizes[persons.of_client.rows()] if persons else np.ones_like(rows)
        units = Block(units.x, units.y, Groups.consecutive(sizes, rows))
        return _pooled_trees(setup, units, dataset.test)
    schedule = spec.schedule if spec.schedule and spec.schedule.cohort else None
    baseline = replace(
        spec,
        privacy=None,
        secure_aggregation=None,
        controller=None,
        schedule=schedule and replace(schedule, noise=None),
        aggregation=replace(spec.aggregation, clip=None, buckets=None),
        training=replace(spec.training, rounds=_rounds(setup)),
    )
    return baseline, setup.dataset


def shuffled(setup: LocalSetup) -> tuple[Spec, Dataset]:
    """Each client has as many rows as before, drawn from everyone's."""
    spec, block = setup.plan.spec, _everyone(setup.dataset)
    rows = Randomness(spec.setup_seed).generator("shuffle").permutation(block.groups.rows())
    clients = Block(block.x, block.y, Groups.consecutive(block.sizes, rows))
    return spec, replace_field(setup.dataset, clients=clients)


def centralized(setup: LocalSetup, test: HeldOut) -> tuple[Spec, Dataset]:
    """One client with all rows. With full batches it takes the spec's steps, and else its passes.

    A falling rate then stands in for the averaging that calms a federation's small batches.
    """
    spec, block = setup.plan.spec, _everyone(setup.dataset)
    if spec.boosts_trees:
        return _pooled_trees(setup, _row_by_row(block), test)
    training, server = replace(_local(spec), rounds=_rounds(setup)), spec.server
    if training.batch_size != "full":
        training = replace(training, rounds=min(epochs(setup), MAX_ROUNDS), local_epochs=1)
        server = Server(schedule="linear")
    else:
        training = replace(
            training, schedule=spec.training.schedule, warmup_rounds=spec.training.warmup_rounds
        )
    baseline = Spec(
        seed=spec.seed,
        data=spec.data,
        model=spec.model,
        training=training,
        server=server,
        run=replace(spec.run, backend="local", address=None),
    )
    pooled = Groups.consecutive(block.sizes.sum(keepdims=True), block.groups.rows())
    clients = Block(block.x, block.y, pooled)
    return baseline, Dataset(options=setup.dataset.options, clients=clients, test=test, notes=())


def alone(setup: LocalSetup, test: HeldOut) -> list[Quality]:
    """Of each client's own model: on its own held-out rows where it has some, else on all."""
    spec, dataset, own = setup.plan.spec, setup.dataset, setup.dataset.own_test_rows
    chosen = sample_of(setup, len(dataset.clients.sizes))
    if spec.boosts_trees:
        chosen = chosen[dataset.clients.sizes[chosen] >= FEWEST_ROWS_ALONE]
    chosen = (
        chosen[own.sizes[chosen] > 0][:MOST_ALONE] if own else chosen[:MOST_ALONE_ON_SHARED_TEST]
    )
    learner, found = whole_learner(setup), []
    for place, params in _models_alone(setup, dataset.clients.select(chosen)):
        tested = test
        if own:
            rows = own.select(chosen[place : place + 1]).rows()
            tested = HeldOut(
                test.x[rows], test.y[rows], None, test.segment and test.segment.select(rows)
            )
        found.append(evaluate(learner, params, tested, dataset.encoding, by_segment=True))
    return found


def _models_alone(setup: LocalSetup, clients: Block) -> Iterator[tuple[int, Tensor | nn.Module]]:
    spec = setup.plan.spec
    if not spec.boosts_trees:
        training = replace(_local(spec), local_epochs=max(epochs(setup), FEWEST_EPOCHS_ALONE))
        first = whole_learner(setup).layout.read(setup.learner.module)
        yield from trained_alone(setup, training, first, clients)
        return
    for place in range(min(len(clients.sizes), MOST_ALONE_ON_SHARED_TEST)):
        rows = _row_by_row(clients.select(slice(place, place + 1)))
        own = set_up_on(*_pooled_trees(setup, rows, None))
        with TemporaryDirectory(prefix="hushfed-") as path:
            module, summary = run_simulation(own, RunFolder(Path(path)), resume=False)
        if summary.stopped == "interrupted":
            raise KeyboardInterrupt
        yield place, module


def _pooled_trees(setup: LocalSetup, units: Block, test: HeldOut | None) -> tuple[Spec, Dataset]:
    """What `auto` fits without privacy, where each of these units counts once."""
    spec = setup.plan.spec
    baseline = Spec(
        seed=spec.seed,
        automatic=("training.rounds", "aggregation.weighting"),
        data=spec.data,
        model=Model(kind="auto"),
        run=replace(spec.run, backend="local", address=None),
    )
    return baseline, Dataset(options=setup.dataset.options, clients=units, test=test, notes=())


def _row_by_row(block: Block) -> Block:
    rows = block.groups.rows()
    return Block(block.x, block.y, Groups(rows, np.ones_like(rows)))


def pooled_quality(parts: Sequence[Quality]) -> Quality:
    """As if one model had made all these predictions. Areas and R² do not pool."""
    weights, pooled = [part["examples"] for part in parts], {}
    scales = {"rmse": (np.square, np.sqrt), "perplexity": (np.log, np.exp)}
    for name in (METRICS.keys() & parts[0].keys()) - {"auc", "pr_auc", "r2"}:
        there, back = scales.get(name, (np.positive, np.positive))
        values = np.array([part[name] for part in parts], float)
        pooled[name] = float(back(np.average(there(values), weights=weights)))
    return pooled


def epochs(setup: LocalSetup) -> int:
    """The passes that a row gets if all who are invited answer; with full batches, the steps."""
    training, rounds = setup.plan.spec.training, _rounds(setup)
    if training.batch_size == "full":
        return rounds * training.local_epochs
    joined = sum(
        setup.plan.mechanism.at_charge(number + 1).sampler.rate for number in range(rounds)
    )
    joined = min(joined, training.max_participations or rounds)
    return max(1, math.ceil(round(joined * training.local_epochs, 6)))


def _rounds(setup: LocalSetup) -> int:
    return setup.plan.affordable(setup.plan.spec.training.rounds)


def _local(spec: Spec) -> Training:
    own = spec.training
    return Training(
        local_epochs=own.local_epochs,
        batch_size=own.batch_size,
        optimizer=own.optimizer,
        weight_decay=own.weight_decay,
        lr=own.lr,
        momentum=own.momentum,
    )


def _everyone(dataset: Dataset) -> Block:
    return dataset.clients.select(np.arange(len(dataset.clients.sizes)))
