"""Quality client by client: the tenth whom a model serves worst, and the drift of their optima."""

import math
from collections.abc import Iterator
from dataclasses import replace as replace_field
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from hushfed.coordination.setup import LocalSetup
from hushfed.data.clients import Array, Block, Codes, Groups, Indices
from hushfed.data.dataset import Dataset
from hushfed.learning.choice import choose_engine
from hushfed.learning.learner import Learner
from hushfed.learning.scores import score_clients
from hushfed.randomness import Randomness
from hushfed.simulation.population.segments import names_of
from hushfed.spec.schema import Training


def quality_by_client(
    learner: Learner, model: Tensor | nn.Module, dataset: Dataset
) -> Array | None:
    """The headline metric of each client that has test rows, where those name their clients."""
    test = dataset.test
    if test is None or test.client is None:
        return None
    clients = Codes.of(test.client)
    if isinstance(model, nn.Module):  # Trees give logits, or amounts in their own units.
        outputs = learner.outputs_of(model, test.x).numpy()
        rows = outputs.argmax(1) == test.y if learner.classifies else abs(outputs[:, 0] - test.y)
        return np.bincount(clients.codes, rows) / np.bincount(clients.codes)
    block = Block(test.x, test.y, Groups.by_code(clients.codes, len(clients.names)))
    scores = score_clients(learner, model, block, encoding=dataset.encoding)
    return np.asarray(scores.of(learner.headline) / scores.rows)


def worst_tenth_by_luck(
    learner: Learner, model: Tensor | nn.Module, dataset: Dataset, least: int | None
) -> float | None:
    """The same figure with the test rows dealt to the clients at random, so that none differs."""
    if (test := dataset.test) is None or test.client is None:
        return None
    dealt = replace_field(test, client=np.random.default_rng(0).permutation(test.client))
    values = quality_by_client(learner, model, replace_field(dataset, test=dealt))
    return (
        None if values is None else worst_tenth(values, learner.headline, least)[learner.headline]
    )


def worst_of(values: Array, metric: str, least: int | None) -> Indices:
    """A tenth of the clients, and at least `least`. What is no number counts as the worst."""
    badness = np.nan_to_num(-values if metric == "accuracy" else values, nan=np.inf)
    return np.argsort(-badness, kind="stable")[: max(math.ceil(len(values) / 10), least or 1)]


def worst_tenth(values: Array, metric: str, least: int | None) -> dict[str, float | None]:
    worst = values[worst_of(values, metric, least)]
    return {"clients": len(worst), "of": len(values), metric: finite(worst.mean())}


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


MOST_CLIENTS = 1_000
MOST_ROWS = 100_000  # They make one batch.


def drift(setup: LocalSetup, params: Tensor, steps: int, segments: Codes | None) -> dict[str, Any]:
    """Both kinds of optimum are sought by the same full-batch steps from the trained model.

    So identical clients have no drift, however few the steps.
    """
    spec, clients = setup.plan.spec, setup.dataset.clients
    params = whole_learner(setup).layout.read(setup.learner.fresh_module(params))
    training = replace(spec.training, local_epochs=steps, batch_size="full", proximal=0.0)
    chosen = sample_of(setup, MOST_CLIENTS)
    chosen = chosen[: max(2, np.count_nonzero(np.cumsum(clients.sizes[chosen]) <= MOST_ROWS))]
    block = clients.select(chosen)
    pooled = Groups.consecutive(block.sizes.sum(keepdims=True), block.groups.rows())
    [(_, shared)] = trained_alone(setup, training, params, Block(block.x, block.y, pooled))
    distances = np.empty(len(chosen))
    for client, own in trained_alone(setup, training, params, block):
        distances[client] = torch.dist(own.double(), shared.double())
    by_segment = {}
    if segments is not None:
        names, codes = names_of(segments), segments.codes[chosen]
        by_segment = {names[code]: finite(distances[codes == code].mean()) for code in set(codes)}
    return {
        "clients": len(chosen),
        "mean": finite(distances.mean()),
        "most": finite(distances.max()),
        "model_to_optimum": finite(float(torch.dist(params.double(), shared.double()))),
        "segments": dict(sorted(by_segment.items())),
    }


def whole_learner(setup: LocalSetup) -> Learner:
    """With any personal layers, which the coordinator's learner leaves out."""
    learner, spec = setup.learner.on(setup.plan.spec.run.device), setup.plan.spec
    if spec.personalisation:
        return replace_field(learner, layout=setup.choice.engine.learner.layout)
    return learner


def sample_of(setup: LocalSetup, most: int) -> Indices:
    """Clients that may train, in a random order that the spec fixes."""
    spec = setup.plan.spec
    able = np.flatnonzero(setup.dataset.clients.sizes >= spec.training.min_examples)
    return Randomness(spec.setup_seed).generator("sample").permutation(able)[:most]


def trained_alone(
    setup: LocalSetup, training: Training, params: Tensor, clients: Block
) -> Iterator[tuple[int, Tensor]]:
    """Each client's number and weights, after it has trained from `params` on its own rows."""
    run, sizes = setup.plan.spec.run, clients.sizes
    asked = "auto" if run.engine == "factored" else run.engine  # Factors pay for few steps.
    x, y = setup.dataset.sample()
    choice = choose_engine(whole_learner(setup), training, asked, x, y, sizes)
    fed, waiting = choice.feeding(clients), np.argsort(-sizes, kind="stable")
    while len(waiting):
        some, waiting = np.split(waiting, [choice.engine.block_size(int(sizes[waiting[0]]))])
        seeds = np.full(len(some), setup.plan.spec.setup_seed, np.uint64)
        changes = choice.engine.train(params, fed.select(some), seeds).matrix().cpu()
        yield from zip(some.tolist(), params + changes, strict=True)
