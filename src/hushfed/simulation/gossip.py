"""Training with no coordinator: each client trains its own model and averages with neighbours.

A client goes on from the model that it *sent*, noise and all. So its next start follows from
messages alone, and its rows move its next message by no more than they move a clipped update.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hushfed.data.clients import Clients, Indices
from hushfed.privacy.mechanism import LocalNoise
from hushfed.privacy.sampling import Cohort
from hushfed.rounds.client import Trainer
from hushfed.rounds.fleet import Attendance, Call, Train
from hushfed.rounds.memory import Memory
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure import SecureSum
from hushfed.secagg.outcome import Outcome
from hushfed.simulation.gossip_graph import Links, among, link_count, links_of, mixed, weighted_mean
from hushfed.updates.bounding import Floats, Tally, Uploads
from hushfed.updates.updates import Updates

MODEL = "model"


@dataclass(frozen=True, kw_only=True)
class Network:
    plan: Plan
    nodes: Indices  # The clients that can train.
    weights: Floats  # Of each of `nodes`.
    links: Links
    first: Tensor
    memory: Memory

    @staticmethod
    def of(plan: Plan, sizes: Indices, first: Tensor, memory: Memory) -> "Network":
        nodes, mechanism = np.flatnonzero(sizes >= plan.spec.training.min_examples), plan.mechanism
        weights = mechanism.bound.weights(sizes[nodes])
        if isinstance(mechanism, LocalNoise):  # A weight is then in the update, under the noise.
            weights = np.ones(len(nodes))
        links = links_of(plan.spec, nodes)
        return Network(
            plan=plan, nodes=nodes, weights=weights, links=links, first=first, memory=memory
        )

    def models(self, members: Indices) -> Tensor:
        return self.memory.read(MODEL, members, self.first)

    def exchange(self, parts: list[Uploads]) -> int:
        """Gives the count of messages. A client whose update was not finite only listens."""
        members = np.concatenate([part.members for part in parts])
        order = np.argsort(members)
        weights = np.concatenate([part.weights for part in parts])[order]
        sent = self.models(members).add_(torch.cat([part.rows for part in parts]))[order]
        links = among(self.links, members[order])
        if weights.any():
            self.memory.write(MODEL, members[order], mixed(sent, weights, links), sent)
        return link_count(links, len(members))

    def consensus(self) -> tuple[Tensor, float]:
        """The nodes' weighted mean, and the root of their mean squared distance from it."""
        models = self.models(self.nodes)
        mean = weighted_mean(models, self.weights)
        distances = torch.linalg.vector_norm(models.sub_(mean), dim=1).double().numpy()
        return mean, math.sqrt(np.average(distances**2, weights=self.weights))


@dataclass(frozen=True)
class FromOwnModels:
    trainer: Trainer
    network: Network

    def block_size(self, longest: int) -> int:
        return self.trainer.block_size(longest)

    def updates(
        self, request: Train, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        own = replace(request, params=self.network.models(members))
        return self.trainer.updates(own, clients, members)


@dataclass
class GossipCall:
    """Its tally moves the run's model to the nodes' mean, which the nodes never see."""

    call: Call
    request: Train
    network: Network
    messages: int = 0
    spread: float = 0.0

    @property
    def participating(self) -> Cohort:
        return self.call.participating

    def tally(self) -> Tally:
        parts, params = list(self.call.uploads()), self.request.params
        tally = Tally.sum(len(params), (part.tally() for part in parts))
        self.messages = self.network.exchange(parts) if parts else 0
        mean, self.spread = self.network.consensus()
        divisor = self.network.plan.mechanism.denominator(tally)
        return replace(tally, total=(mean - params) * divisor, squares=math.nan)

    def uploads(self) -> Iterator[Uploads]:
        raise ValueError("no coordinator gathers a gossip's updates")

    def hidden(self, sums: Sequence[SecureSum]) -> list[Outcome]:
        raise ValueError("no coordinator unmasks a gossip's updates")

    def close(self) -> Attendance:
        heard, size = self.call.close(), self.messages * self.request.params.nbytes
        details = {**heard.details, "spread": self.spread}
        return replace(heard, bytes_up=size, bytes_down=size, details=details)
