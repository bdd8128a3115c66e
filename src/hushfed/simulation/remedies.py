"""Puts hostile clients, gossip and clients' memory into a simulated run, and reports on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec.structs import replace as replace_figure

from hushfed.coordination.training import RunFleet
from hushfed.learning.metrics import evaluate
from hushfed.privacy.sampling import Cohort
from hushfed.rounds.client import ClientHalf
from hushfed.rounds.compressing import codec_for
from hushfed.rounds.fleet import Call, Done, Foresight, Train
from hushfed.rounds.plan import Plan
from hushfed.rounds.state import State
from hushfed.runs.chain import Chain
from hushfed.runs.checkpoint import Arrays
from hushfed.runs.summary import Summary
from hushfed.simulation.gossip import FromOwnModels, GossipCall, Network
from hushfed.simulation.hostile import hostile_clients, middle_of_targets, with_hostile
from hushfed.simulation.personal import personal_figures
from hushfed.simulation.setup import Setup

MEMORY = "memory/"
NODES_TESTED = 10


def simulated_half(setup: Setup, plan: Plan, half: ClientHalf) -> ClientHalf:
    if network := _network(setup, plan, half):
        half = replace(half, trainer=FromOwnModels(half.trainer, network))
    if not plan.spec.hostile:
        return half
    classes = setup.interface.outputs if setup.learner.classifies else None
    hostile = hostile_clients(plan.spec, setup.dataset.clients.sizes)
    middle = middle_of_targets(plan.spec, setup.dataset.clients) if classes is None else 0.0
    return with_hostile(plan.spec, half, hostile, classes, middle)


def with_remedies(setup: Setup, plan: Plan, half: ClientHalf, fleet: RunFleet) -> RunFleet:
    """`fleet` trains by `half`, which `simulated_half` made."""
    spec = plan.spec
    if spec.compression or spec.personalisation or spec.hostile or spec.gossip:
        return RemediedFleet(setup, half, fleet, _network(setup, plan, half))
    return fleet


def _network(setup: Setup, plan: Plan, half: ClientHalf) -> Network | None:
    if not plan.spec.gossip:
        return None
    first = setup.learner.layout.read(setup.learner.module)
    return Network.of(plan, setup.dataset.clients.sizes, first, half.memory)


@dataclass(frozen=True)
class RemediedFleet:
    setup: Setup
    half: ClientHalf
    fleet: RunFleet
    network: Network | None

    @property
    def roster(self) -> int:
        return self.fleet.roster

    @property
    def foresight(self) -> Foresight | None:
        return self.fleet.foresight

    def begin(self, state: State, kept: Arrays, books: Callable[[], Chain]) -> None:
        own = {name.removeprefix(MEMORY): kept[name] for name in kept if name.startswith(MEMORY)}
        self.half.memory.restore(own)
        self.fleet.begin(state, {n: kept[n] for n in kept if not n.startswith(MEMORY)}, books)

    def kept(self) -> Arrays:
        own = {MEMORY + name: array for name, array in self.half.memory.arrays().items()}
        return self.fleet.kept() | own

    def prepare(self, work: Callable[[], Done]) -> Callable[[], Done]:
        return self.fleet.prepare(work)

    def call(self, request: Train, invited: Cohort) -> Call:
        call = self.fleet.call(request, invited)
        return GossipCall(call, request, self.network) if self.network else call

    def conclude(self, summary: Summary, state: State) -> Summary:
        summary = self.fleet.conclude(summary, state)
        return replace_figure(summary, remedies=dict(self._figures(summary, state)))

    def _figures(self, summary: Summary, state: State) -> Iterator[tuple[str, Any]]:
        spec = self.setup.plan.spec
        sizes = self.setup.dataset.clients.sizes
        hostile = hostile_clients(spec, sizes)
        if spec.hostile:
            yield "hostile", {"attack": spec.hostile.attack, "clients": int(hostile.sum())}
        if spec.compression:
            size = codec_for(spec, self.setup.learner.layout).nbytes
            yield "compression", {"upload_bytes": size, "ratio": state.params.nbytes / size}
        if spec.personalisation and summary.stopped != "interrupted":
            honest = np.flatnonzero(~hostile & (sizes >= spec.training.min_examples))
            updates = summary.cost.client_updates
            figures = personal_figures(self.setup, self.half.memory, state.params, honest, updates)
            yield "personalisation", figures
        if self.network:
            yield "gossip", {"spread": self.network.consensus()[1], **self._nodes(self.network)}

    def _nodes(self, network: Network) -> dict[str, Any]:
        """The mean quality of some nodes' own models, which is what a client would have."""
        learner, dataset = self.setup.learner, self.setup.dataset
        if dataset.test is None:
            return {"node_quality": None}
        found = [
            evaluate(learner, model, dataset.test, dataset.encoding, by_segment=False)
            for model in network.models(network.nodes[:: -(-len(network.nodes) // NODES_TESTED)])
        ]
        names = (name for name in ("loss", "accuracy", "mae") if name in found[0])
        means = {name: np.array([each[name] for each in found], float).mean() for name in names}
        return {"node_quality": {name: float(mean) for name, mean in means.items()}}
