"""A model with a few ragged clients, to train on any engine beside the loop."""

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn

from hushfed.data.clients import Block, Groups
from hushfed.learning.choice import choose_engine
from hushfed.learning.inspection import inspect_model
from hushfed.learning.losses import Loss, make_loss
from hushfed.spec.schema import Training
from hushfed.updates.clipping import Clipper

LOSSES = {name: make_loss(name, None) for name in ("cross_entropy", "mse", "mae")}
# Its value for one row depends on the others in the batch, so padding would change it.
LOSSES["own"] = Loss("own", lambda out, y: (out - y).square().sum().add(1).sqrt(), by_row=False)


class Problem:
    def __init__(self, module, shape, outputs, loss="mse", sizes=(9, 6, 6, 1), dtype=torch.float64):
        torch.manual_seed(0)
        sizes = np.sort(sizes)[::-1].copy()
        rows, classes = max(sizes.sum(), 12), outputs if loss == "cross_entropy" else None
        x = torch.randn(rows, *shape, dtype=dtype).numpy()
        y = torch.randint(outputs, (rows,)) if classes else torch.randn(rows, outputs, dtype=dtype)
        self.block = Block(x, y.numpy(), Groups.consecutive(sizes))
        self.sample = x[:12], y[:12].numpy()
        for layer in module.modules():
            getattr(layer, "reset_parameters", lambda: None)()
        self.learner = inspect_model(module.to(dtype), LOSSES[loss], *self.sample, classes, 0)

    def choose(self, engine, device="cpu", own_starts=False, **training):
        training = Training(**{"batch_size": 4, "lr": 0.05} | training)
        learner = self.learner.on(device)
        sizes = self.block.sizes
        return choose_engine(learner, training, engine, *self.sample, sizes, own_starts=own_starts)

    def partial_sum(self, choice, clip=None, clients=None):
        clients = np.arange(len(self.block.sizes)) if clients is None else np.array(clients)
        block = choice.feeding(self.block).select(clients)
        params = self.learner.layout.read(self.learner.module)
        updates = choice.engine.train(params, block, clients.astype(np.uint64) + np.uint64(2**63))
        return updates.norms().cpu(), Clipper(clip=clip, weighting="examples").partial_sum(
            updates, block.sizes
        )

    def check(self, engine, device="cpu", slack=0.0, **training):
        choice = self.choose(engine, device, **training)
        norms, summed = self.partial_sum(choice, clip=0.1)
        expected_norms, expected = self.partial_sum(self.choose("loop", **training), clip=0.1)
        tolerance = 1e-8 if self.learner.layout.dtype == torch.float64 else 1e-4
        assert (norms - expected_norms).norm() <= tolerance * expected_norms.norm() + slack
        assert (summed.total - expected.total).norm() <= tolerance * expected.total.norm() + slack
        return choice


def assert_one_client_moves_the_sum_by_the_clip(engine, hostile, scale, device="cpu"):
    module = nn.Linear(60, 60, bias=False)
    problem = Problem(module, [60], 60, "mae", sizes=[4, 4, 4, 4], dtype=torch.float32)
    x, y = problem.block.x, problem.block.y
    if hostile == "cancelling":
        # Under mae the steps are ±lr·x, whatever the weights have become.
        x[4:8] = scale * x[4] * (1 + 2e-7 * np.arange(4))[:, None]
        y[4:8] = np.array([1e37, -1e37, 1e37, -1e37])[:, None]
    else:
        x[5, 0] = float(hostile)
    problem.sample = x[8:16].repeat(2, 0), y[8:16].repeat(2, 0)
    choice = problem.choose(engine, device, batch_size=2, lr=20.0)
    assert engine in ("auto", choice.engine.name)
    clip = 0.01
    with_it = problem.partial_sum(choice, clip)[1].total / 4
    without = problem.partial_sum(choice, clip, clients=[0, 2, 3])[1].total / 4
    assert without.norm() > clip
    assert (with_it - without).norm() <= clip * (1 + 1e-5)


ragged = st.lists(st.integers(1, 14), min_size=1, max_size=5)
schedules = st.fixed_dictionaries(
    {
        "batch_size": st.sampled_from([1, 3, 8, "full"]),
        "local_epochs": st.integers(1, 2),
        "proximal": st.sampled_from([0.0, 3.0]),
    }
)
