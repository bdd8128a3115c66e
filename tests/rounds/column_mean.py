"""A whole algorithm: the mean over clients of their first column. Nothing else knows of it."""

import torch

from hushfed import Algorithm, Query


class ColumnMean(Algorithm):
    """Each round asks how far a client's mean is from the last estimate, and averages that in."""

    def start(self):
        return {"mean": torch.zeros(1), "rounds": torch.zeros(1)}

    def query(self, state):
        return Query(length=1, broadcast={"mean": state["mean"]}, clip=2.0)

    def answer(self, query, client):
        return client.x[:, :1].mean(0) - query.broadcast["mean"]

    def update(self, state, release):
        rounds = state["rounds"] + 1
        return {"mean": state["mean"] + release.mean.float() / rounds, "rounds": rounds}
