"""Each client's summed figures, beside a module that is run on that client's rows alone."""

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn import functional

from hushfed.data.clients import Block, Groups
from hushfed.learning.inspection import inspect_model
from hushfed.learning.losses import Loss, make_loss
from hushfed.learning.scores import score_clients
from hushfed.spec.schema import Encoding

SIZES = np.array([3, 0, 11, 1, 4, 9, 1])


class Branching(nn.Linear):
    """vmap cannot take it."""

    def forward(self, x):
        return super().forward(x if x.abs().sum() > 0 else -x)


def problem(build, loss):
    torch.manual_seed(0)
    classes = 3 if loss.name == "cross_entropy" else None
    x = torch.randn(SIZES.sum(), 5).numpy()
    y = (torch.randint(3, (len(x),)) if classes else torch.randn(len(x), 3)).numpy()
    learner = inspect_model(build(), loss, x[:12], y[:12], classes, 0)
    order = torch.randperm(len(x)).numpy()
    return (
        learner,
        learner.layout.read(learner.module),
        Block(x, y, Groups.consecutive(SIZES, order)),
    )


def dense():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("build", [dense, lambda: Branching(5, 3)])
@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (make_loss("cross_entropy", None), functional.cross_entropy),
        (make_loss("mae", None), functional.l1_loss),
        (Loss("own", torch.dist, by_row=False), torch.dist),
    ],
)
def test_scores_are_those_of_each_client_alone(own, build, loss, reference):
    learner, params, block = problem(build, loss)
    starts = params + own * torch.rand(len(SIZES), len(params))
    scores = score_clients(learner, starts if own else params, block)
    assert scores.loss[1] == scores.hits[1] == scores.squared[1] == 0
    for client in np.flatnonzero(SIZES):
        rows = block.groups.select([client]).rows()
        output = learner.fresh_module(starts[client]).eval()(torch.tensor(block.x[rows])).detach()
        y = torch.tensor(block.y[rows])
        assert scores.loss[client] == approx(len(y) * reference(output, y).item(), rel=1e-4)
        if learner.classifies:
            assert scores.hits[client] == (output.argmax(1) == y).sum()
        else:
            assert scores.absolute[client] == approx((output - y).abs().sum().item() / 3, rel=1e-4)
            assert scores.squared[client] == approx(torch.dist(output, y).item() ** 2 / 3, rel=1e-4)


@pytest.mark.parametrize("hostile", [1e30, np.nan])
def test_a_ceiling_bounds_each_row_and_one_client_spoils_no_other(hostile):
    learner, params, block = problem(dense, make_loss("mse", None))
    watts = Encoding(target_range=(0, 20))
    clean = score_clients(learner, params, block)
    block.x[block.groups.select([2]).rows()] = hostile
    scores = score_clients(learner, params, block, ceiling=5000.0, encoding=watts)
    assert scores.loss[2] == scores.absolute[2] == scores.squared[2] == 11 * 5000
    assert np.delete(scores.loss, 2) == approx(100 * np.delete(clean.loss, 2))
    assert np.delete(scores.absolute, 2) == approx(10 * np.delete(clean.absolute, 2))
