"""Hostile clients, gossip, compression and personalisation in a simulation, and their figures."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec.structs import replace as replace_figure

from hushfed.algorithms.local_training import codec_for
from hushfed.coordination.setup import LocalSetup
from hushfed.learning.metrics import evaluate
from hushfed.rounds.client import ClientSide
from hushfed.rounds.memory import Memory
from hushfed.rounds.round import RoundState
from hushfed.runs.summary import Summary
from hushfed.simulation.gossip import FromOwnModels, Network
from hushfed.simulation.hostile import hostile_clients, middle_of_targets, with_hostile
from hushfed.simulation.personal import personal_figures

NODES_TESTED = 10


def simulated_side(setup: LocalSetup) -> ClientSide:
    spec, side = setup.plan.spec, setup.client_side()
    if spec.gossip:
        side = replace(side, work=FromOwnModels(side.work, Network.of(setup, side.memory)))
    if not spec.hostile:
        return side
    classes = setup.interface.outputs if setup.learner.classifies else None
    hostile = hostile_clients(spec, setup.dataset.clients.sizes)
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
    sizes = setup.dataset.clients.sizes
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
