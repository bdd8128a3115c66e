"""Training with no coordinator: each client trains its own model and averages with neighbours.

A client goes on from the model that it *sent*, noise and all. So its next start follows from
messages alone, and its rows move its next message by no more than they move a clipped update.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hushfed.coordination.setup import LocalSetup
from hushfed.data.clients import Clients, Indices
from hushfed.errors import DivergedError
from hushfed.privacy.events import Budget
from hushfed.privacy.sampling import Cohort
from hushfed.randomness import Randomness
from hushfed.rounds.algorithm import PARAMS, ClientWork, Request
from hushfed.rounds.fleet import Aggregate, Call
from hushfed.rounds.memory import Memory
from hushfed.rounds.round import RoundCounts, RoundState
from hushfed.spec.schema import Spec
from hushfed.updates.clipping import Floats, PartialSum, Uploads
from hushfed.updates.updates import Updates

MODEL = "model"
Links = Indices | None  # Two lines: who hears, and whom. None links everyone.


@dataclass(frozen=True, kw_only=True)
class Network:
    nodes: Indices  # The clients that can train.
    weights: Floats  # Of each of `nodes`.
    links: Links
    first: Tensor
    memory: Memory

    @staticmethod
    def of(setup: LocalSetup, memory: Memory) -> "Network":
        plan, sizes = setup.plan, setup.dataset.clients.sizes
        nodes = np.flatnonzero(sizes >= plan.spec.training.min_examples)
        weights = plan.mechanism.clipper.weights(sizes[nodes])
        if plan.mechanism.public_divisor:  # A weight is then in the update, under the noise.
            weights = np.ones(len(nodes))
        first = setup.learner.layout.read(setup.learner.module)
        links = links_of(plan.spec, nodes)
        return Network(nodes=nodes, weights=weights, links=links, first=first, memory=memory)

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
    work: ClientWork
    network: Network

    def block_size(self, longest: int) -> int:
        return self.work.block_size(longest)

    def updates(
        self, request: Request, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        own = request.starting_from(self.network.models(members))
        return self.work.updates(own, clients, members)


def gossip_round(
    network: Network,
    call_clients: Callable[[Request, Cohort], Call],
    state: RoundState,
    budget: Budget,
) -> tuple[RoundState, RoundCounts]:
    """Nothing is summed: each client sends its model to its neighbours.

    The run's model becomes the mean of all clients' models, which none of them sees.
    """
    mechanism = state.mechanism
    budget.charge(mechanism.round, mechanism.event).wait()
    invited, mechanism = mechanism.sample()
    key = mechanism.randomness.key("local", mechanism.round)
    request = Request.to_train(mechanism.round, state.params, key, mechanism.clip)
    call = call_clients(request, invited)
    sent = list(call.uploads())
    size = request.nbytes * (network.exchange(sent) if sent else 0)
    (mean, spread), attendance = network.consensus(), call.close()
    if not mean.isfinite().all():
        raise DivergedError(f"The models diverged in round {request.round}. Lower training.lr.")

    total = PartialSum.of(len(mean), (uploads.partial_sum() for uploads in sent))
    figures = Aggregate(
        **vars(
            replace(
                attendance,
                bytes_up=size,
                bytes_down=size,
                details={**attendance.details, "spread": spread},
            )
        ),
        total=replace(total, squares=math.nan),
        summed=attendance.completing,
    )
    if not (aborted := mechanism.aborts(attendance.completing, total, failed=False)):
        server = state.server | {PARAMS: mean.to(state.params.dtype)}
        state = replace(state, server=server, steps=state.steps + 1)
    counts = RoundCounts.of(mechanism, invited, figures, None, aborted)
    return counts.entered_in(state, mechanism.skip()), counts


def links_of(spec: Spec, nodes: Indices) -> Links:
    """Each link both ways. A random graph is several rings in random order, so it is connected."""
    assert spec.gossip
    if spec.gossip.graph == "complete":
        return None
    rings = [nodes]
    if spec.gossip.graph == "random":
        generator = Randomness(spec.setup_seed).generator("gossip")
        rings = [generator.permutation(nodes) for _ in range(spec.gossip.neighbours // 2)]
    pairs = np.hstack([(ring, np.roll(ring, step)) for ring in rings for step in (1, -1)])
    return np.unique(pairs[:, pairs[0] != pairs[1]], axis=1)


def among(links: Links, members: Indices) -> Links:
    """The links between these members, who are in rising order, by their places."""
    if links is None:
        return None
    return members.searchsorted(links[:, np.isin(links, members).all(0)])


def link_count(links: Links, nodes: int) -> int:
    return nodes * (nodes - 1) if links is None else links.shape[1]


def mixed(models: Tensor, weights: Floats, links: Links) -> Tensor:
    """Each node's model after one exchange. Their weighted mean stays as it is.

    Node i takes the share wⱼ / max(Wᵢ, Wⱼ) of its neighbour j's model, where W is the weight of a
    node and its neighbours together. On the complete graph that gives all the weighted mean.
    """
    if links is None:
        return weighted_mean(models, weights).to(models.dtype).expand_as(models)
    (hearer, heard), nodes = links, np.arange(len(models))
    around = weights + np.bincount(hearer, weights[heard], len(nodes))
    larger = np.maximum(around[hearer], around[heard])
    shares = weights[heard] / np.where(larger > 0, larger, 1)
    mixing = torch.sparse_coo_tensor(
        torch.from_numpy(np.hstack([links, (nodes, nodes)])),
        models.new_tensor(np.r_[shares, 1 - np.bincount(hearer, shares, len(nodes))]),
        check_invariants=True,
    )
    return mixing @ models


def weighted_mean(models: Tensor, weights: Floats) -> Tensor:
    return torch.from_numpy(np.einsum("i,ij->j", weights / weights.sum(), models.numpy()))
