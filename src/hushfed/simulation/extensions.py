"""Hostile clients, gossip, compression and personalisation in a simulation, and their figures."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec.structs import replace as replace_figure
from torch import Tensor

from hushfed.algorithms.local_training import codec_for
from hushfed.algorithms.personalisation import OwnLayers, Tuner
from hushfed.coordination.setup import LocalSetup
from hushfed.data.clients import Array, Indices
from hushfed.learning.metrics import evaluate
from hushfed.learning.scores import score_clients
from hushfed.randomness import Randomness
from hushfed.rounds.client import ClientSide
from hushfed.rounds.memory import Memory
from hushfed.rounds.round import RoundState
from hushfed.runs.summary import Summary
from hushfed.simulation.gossip import FromOwnModels, Network
from hushfed.simulation.hostile import hostile_clients, middle_of_targets, with_hostile

NODES_TESTED = 10


def simulated_side(setup: LocalSetup) -> ClientSide:
    spec, side = setup.plan.spec, setup.client_side()
    if spec.gossip:
        side = replace(side, work=FromOwnModels(side.work, Network.of(setup, side.memory)))
    if not spec.hostile:
        return side
    classes = setup.interface.outputs if setup.learner.classifies else None
    hostile = hostile_clients(spec, setup.dataset.unit_counts)
    middle = middle_of_targets(spec, setup.dataset.clients) if classes is None else 0.0
    return with_hostile(spec, side, hostile, classes, middle)


def with_extensions(
    summary: Summary, setup: LocalSetup, memory: Memory, state: RoundState
) -> Summary:
    spec = setup.plan.spec
    if spec.compression or spec.personalisation or spec.hostile or spec.gossip:
        return replace_figure(summary, remedies=dict(_figures(summary, setup, memory, state)))
    return summary


def _figures(
    summary: Summary, setup: LocalSetup, memory: Memory, state: RoundState
) -> Iterator[tuple[str, Any]]:
    spec = setup.plan.spec
    sizes = setup.dataset.unit_counts
    hostile = hostile_clients(spec, sizes)
    if spec.hostile:
        yield "hostile", {"attack": spec.hostile.attack, "clients": int(hostile.sum())}
    if spec.compression:
        size = codec_for(spec, setup.learner.layout).nbytes
        yield "compression", {"upload_bytes": size, "ratio": state.params.nbytes / size}
    if spec.personalisation and summary.stopped != "interrupted":
        honest = np.flatnonzero(~hostile & (sizes >= spec.training.min_examples))
        updates = summary.cost.client_updates
        figures = personal_figures(setup, memory, state.params, honest, updates)
        yield "personalisation", figures
    if spec.gossip:
        network = Network.of(setup, memory)
        yield "gossip", {"spread": network.consensus()[1], **_nodes(setup, network)}


def _nodes(setup: LocalSetup, network: Network) -> dict[str, Any]:
    """The mean quality of some nodes' own models, which is what a client would have."""
    learner, dataset = setup.learner, setup.dataset
    if dataset.test is None:
        return {"node_quality": None}
    found = [
        evaluate(learner, model, dataset.test, dataset.encoding, by_segment=False)
        for model in network.models(network.nodes[:: -(-len(network.nodes) // NODES_TESTED)])
    ]
    names = (name for name in ("loss", "accuracy", "mae") if name in found[0])
    means = {name: np.array([each[name] for each in found], float).mean() for name in names}
    return {"node_quality": {name: float(mean) for name, mean in means.items()}}


MOST_JUDGED = 1000
LEAST_ALONE_EPOCHS = 10


def personal_figures(
    setup: LocalSetup, memory: Memory, params: Tensor, clients: Indices, updates: int
) -> dict[str, Any] | None:
    """For a run in which `clients` were honest and so many updates arrived. All are exact."""
    spec, dataset, held = setup.plan.spec, setup.dataset, setup.dataset.own_test
    if held is None or not len(members := clients[held.sizes[clients] > 0]):
        return None
    assert spec.personalisation
    options, order = spec.personalisation, Randomness(spec.setup_seed).generator("judged")
    members = np.sort(order.permutation(members)[:MOST_JUDGED])
    whole = replace(setup.learner, layout=setup.choice.engine.learner.layout)
    layers = OwnLayers.of(spec, whole, memory)
    passes = round(updates * spec.training.local_epochs / (setup.clients.eligible or 1))
    epochs = options.alone_epochs or max(passes + options.epochs, LEAST_ALONE_EPOCHS)

    def judge(models: Tensor, block: Indices) -> Array:
        scores = score_clients(whole, models, held.select(block), encoding=dataset.encoding)
        return np.asarray(np.stack([scores.loss, scores.of(whole.headline)]) / scores.rows)

    found = {name: np.empty((2, len(members))) for name in ("personal", "shared", "alone")}
    found["shared"] = judge(layers.whole(params), members)
    tuner = Tuner.of(spec, whole, dataset, options.epochs, options.lr)
    for block in tuner.blocks(members):
        models = tuner.tuned(layers.starts(params, block), block)
        found["personal"][:, members.searchsorted(block)] = judge(models, block)
    tuner = Tuner.of(spec, whole, dataset, epochs, None)
    for block in tuner.blocks(members):
        models = tuner.tuned(layers.first.repeat(len(block), 1), block)
        found["alone"][:, members.searchsorted(block)] = judge(models, block)

    figures: dict[str, Any] = {"clients": len(members), "alone_epochs": epochs}
    for line, measure in enumerate(("loss", whole.headline)):
        values = {name: lines[line] for name, lines in found.items()}
        figures[measure] = _compared(values, higher_is_better=measure == "accuracy")
    return figures


def _compared(values: dict[str, Array], higher_is_better: bool) -> dict[str, float]:
    """The means over the clients, and the shares for whom the personal model wins or loses."""
    sign = 1 if higher_is_better else -1
    personal, shared, alone = (np.nan_to_num(sign * v, nan=-np.inf) for v in values.values())
    shares = {
        "beats_shared": personal > shared,
        "beats_alone": personal > alone,
        "beats_both": personal > np.maximum(shared, alone),
        "beaten": personal < np.maximum(shared, alone),
    }
    return {name: float(each.mean()) for name, each in (values | shares).items()}
