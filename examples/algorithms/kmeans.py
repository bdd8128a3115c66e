"""Private k-means: Lloyd's algorithm, in which each round releases every cluster's sum and size."""

import torch
from torch.nn.functional import one_hot

import hushfed

CLUSTERS = 3
RADIUS = 1.0  # Rows are expected within this distance of their centre. The clip holds regardless.


class KMeans(hushfed.Algorithm):
    """Each client counts once, and its rows share its weight. The target is not used."""

    def __init__(self, input_shape):
        (self.width,) = input_shape

    def start(self):
        # The first centres are public, so they cannot be drawn from anyone's rows.
        generator = torch.Generator().manual_seed(0)
        return {"centres": 0.1 * torch.randn(CLUSTERS, self.width, generator=generator)}

    def query(self, state):
        length = CLUSTERS * (self.width + 1)
        return hushfed.Query(length=length, broadcast=state, clip=RADIUS * 2**0.5)

    def answer(self, query, client):
        """For each cluster: its rows' offsets from its centre, and their share of all rows."""
        centres, x = query.broadcast["centres"], client.x.float()
        nearest = self.predict(query.broadcast, x)
        rows = torch.cat([x - centres[nearest], torch.full((len(x), 1), RADIUS)], dim=1)
        return one_hot(nearest, CLUSTERS).float().T @ rows / len(x)

    def update(self, state, release):
        offsets, shares = release.mean.float().view(CLUSTERS, -1).split([self.width, 1], dim=1)
        # A cluster that is lost in the noise stays where it is.
        seen = shares > 3 * release.deviation
        return {"centres": state["centres"] + torch.where(seen, RADIUS * offsets / shares, 0)}

    def predict(self, state, x):
        return torch.cdist(x.float(), state["centres"]).argmin(dim=1)


if __name__ == "__main__":
    truth = torch.tensor([[0.8, 0.0], [-0.4, 0.7], [-0.4, -0.7]])
    x = truth[torch.arange(6000) % 3] + 0.1 * torch.randn(6000, 2)
    data = hushfed.Federation.from_tensors(x, torch.zeros(6000), client=torch.arange(6000) // 2)
    spec = {
        "training": {"rounds": 6},
        "aggregation": {"clip": 1.0},
        "privacy": {"epsilon": 1.0, "delta": 1e-5},
    }
    result = hushfed.simulate(spec, data=data, algorithm=KMeans)
    print(result.model.centres, "at ε =", result.summary["privacy"]["epsilon"])
