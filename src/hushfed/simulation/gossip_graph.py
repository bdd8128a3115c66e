"""Who averages with whom, and by which shares."""

import numpy as np
import torch
from torch import Tensor

from hushfed.data.clients import Indices
from hushfed.randomness import Randomness
from hushfed.spec.schema import Spec
from hushfed.updates.bounding import Floats

Links = Indices | None  # Two lines: who hears, and whom. None links everyone.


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
