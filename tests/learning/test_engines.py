"""Every fast engine beside the loop, which tests/simulation holds to centralized training."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from learning.problems import (
    LOSSES,
    Problem,
    assert_one_client_moves_the_sum_by_the_clip,
    ragged,
    schedules,
)
from torch import nn
from torch.nn import functional
from toys import flat

FAST = ["batched", "fused", "factored", "auto"]
ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.LeakyReLU, nn.ELU, nn.Identity]


@pytest.mark.parametrize("engine", FAST)
@settings(max_examples=30)
@given(
    widths=st.lists(st.sampled_from([1, 2, 5, 17, 70]), min_size=2, max_size=4),
    activation=st.sampled_from(ACTIVATIONS),
    bias=st.booleans(),
    loss=st.sampled_from(list(LOSSES)),
    sizes=ragged,
    schedule=schedules,
)
def test_dense_networks_train_as_in_the_loop(
    engine, widths, activation, bias, loss, sizes, schedule
):
    widths = [*widths[:-1], max(widths[-1], 2) if loss == "cross_entropy" else widths[-1]]
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs, bias=bias), activation()]
    problem = Problem(nn.Sequential(*layers[:-1]), widths[:1], widths[-1], loss, sizes)
    name = problem.check(engine, **schedule).engine.name
    expected = {"auto": ("fused", "factored"), "factored": ("fused" if loss == "own" else engine,)}
    assert name in expected.get(engine, (engine,))


@pytest.mark.parametrize("engine", ["batched", "auto"])
@settings(max_examples=25)
@given(
    axes=st.sampled_from([1, 1, 2]),
    channels=st.sampled_from([(1, 8, 4), (2, 2, 2), (8, 10, 2)]),
    geometry=st.fixed_dictionaries(
        {
            "kernel_size": st.integers(1, 3),
            "stride": st.sampled_from([1, 1, 2]),
            "padding": st.integers(0, 2),
            "dilation": st.integers(1, 2),
            "groups": st.sampled_from([1, 1, 2]),
            "bias": st.booleans(),
        }
    ),
    pool=st.sampled_from([None, None, "MaxPool", "AvgPool", "AdaptiveAvgPool"]),
    activation=st.sampled_from([nn.ReLU, nn.Tanh]),
    sizes=ragged,
    schedule=schedules,
)
def test_convolutions_train_as_in_the_loop(
    engine, axes, channels, geometry, pool, activation, sizes, schedule
):
    conv = getattr(nn, f"Conv{axes}d")
    layers = [conv(*channels[:2], 3, padding="same"), activation(), conv(*channels[1:], **geometry)]
    layers += [getattr(nn, f"{pool}{axes}d")(2)] if pool else []
    layers += [activation(), nn.Flatten()]
    shape = (channels[0], *(9, 8)[:axes])
    width = nn.Sequential(*layers)(torch.zeros(1, *shape)).shape[1]
    problem = Problem(nn.Sequential(*layers, nn.Linear(width, 3)), shape, 3, "cross_entropy", sizes)
    name = problem.check(engine, **schedule).engine.name
    assert name in (("fused", "factored") if engine == "auto" else ("batched",))


def mlp(*middle):
    return nn.Sequential(nn.Linear(40, 50), *(middle or [nn.ReLU()]), nn.Linear(50, 3))


def small_cnn():
    convolutions = nn.Conv1d(1, 8, 5), nn.ReLU(), nn.Conv1d(8, 8, 3), nn.ReLU()
    return nn.Sequential(nn.Unflatten(1, (1, 40)), *convolutions, nn.Flatten(), nn.Linear(272, 3))


@pytest.mark.parametrize("engine", FAST)
@pytest.mark.parametrize("build", [mlp, small_cnn])
@pytest.mark.parametrize("training", [{}, {"momentum": 0.9}, {"optimizer": "adam", "lr": 0.01}])
def test_each_local_optimizer(engine, build, training):
    dtype = torch.float64 if training else torch.float32
    choice = Problem(build(), [40], 3, dtype=dtype).check(engine, local_epochs=2, **training)
    assert choice.engine.name != "loop"
    assert choice.fell_back == (engine == "factored" and bool(training))


@pytest.mark.parametrize("engine", ["loop", *FAST])
@pytest.mark.parametrize("training", [{}, {"momentum": 0.9}, {"optimizer": "adam"}])
def test_fedprox_is_the_penalty_in_the_loss(engine, training):
    problem = Problem(mlp(), [40], 3, sizes=[12])
    module = problem.learner.fresh_module()
    start = flat(module)
    kind, options = (
        (torch.optim.Adam, {}) if "optimizer" in training else (torch.optim.SGD, training)
    )
    optimizer = kind(module.parameters(), lr=0.05, **options)
    x, y = map(torch.from_numpy, problem.sample)
    for _ in range(4):
        optimizer.zero_grad()
        drift = nn.utils.parameters_to_vector(module.parameters()) - start
        (functional.mse_loss(module(x), y) + 3 / 2 * drift.square().sum()).backward()
        optimizer.step()
    choice = problem.choose(engine, batch_size="full", local_epochs=4, proximal=3.0, **training)
    torch.testing.assert_close(problem.partial_sum(choice)[1].total / 12, flat(module) - start)


def pooled():
    layers = nn.Unflatten(1, (2, 4, 5)), nn.Conv2d(2, 3, 2), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(6, 3))


@pytest.mark.parametrize(
    ("engine", "build", "used"),
    [
        ("loop", mlp, "loop"),
        ("batched", small_cnn, "batched"),
        ("auto", lambda: mlp(nn.BatchNorm1d(50)), "batched"),
        ("auto", lambda: Handwritten(), "fused"),
        ("auto", pooled, "fused"),
        ("factored", small_cnn, "fused"),
    ],
)
def test_each_client_may_start_from_its_own_weights(engine, build, used):
    problem, training = Problem(build(), [40], 3), {"local_epochs": 2, "proximal": 1.0}
    params, seeds = problem.learner.layout.read(problem.learner.module), np.arange(4, dtype="u8")
    starts = params + 0.05 * torch.rand(4, len(params), dtype=params.dtype)
    loop, kept = problem.choose("loop", **training).engine, starts.clone()
    alone = [loop.train(starts[i], problem.block.select([i]), seeds[[i]]) for i in range(4)]
    for own_starts in (False, True):
        choice = problem.choose(engine, own_starts=own_starts, **training)
        found = choice.engine.train(starts, problem.block, seeds).matrix()
        torch.testing.assert_close(found, torch.cat([updates.matrix() for updates in alone]))
    assert choice.engine.name == used
    assert torch.equal(starts, kept)


class Handwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.full((40,), 0.3))
        self.weight = nn.Parameter(torch.linspace(-0.2, 0.3, 1200).view(40, 30))
        self.bias = nn.Parameter(torch.zeros(30))
        self.each_position = nn.Linear(10, 4)
        self.last = nn.Linear(12, 3)

    def forward(self, x):
        x = (x.view(x.size(0), -1) - self.centre) / 2
        x = functional.relu(x @ self.weight + self.bias, inplace=True)
        x = self.each_position(x.reshape(x.shape[0], 3, 10)).tanh()
        return functional.log_softmax(self.last(torch.flatten(x, 1)), dim=1)


def frozen(module, *names):
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(not name.startswith(names))
    return module


CHAINS = {
    "handwritten": Handwritten,
    "dropout": lambda: nn.Sequential(nn.Dropout(0.2), mlp(nn.ReLU(), nn.Dropout(0.5))),
    "in place": lambda: mlp(nn.Tanh(), nn.Linear(50, 50), nn.LeakyReLU(inplace=True)),
    "frozen first": lambda: frozen(mlp(), "0."),
    "frozen last": lambda: frozen(mlp(), "2."),
    "frozen bias": lambda: frozen(mlp(), "0.bias"),
    "frozen convolution": lambda: frozen(small_cnn(), "3."),
}


@pytest.mark.parametrize("engine", ["fused", "factored"])
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_recognised_by_what_it_does(engine, name):
    choice = Problem(CHAINS[name](), [40], 3).check(engine, local_epochs=2)
    assert choice.engine.name == engine, choice.reason


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def tied():
    module = mlp(nn.Linear(50, 50), nn.Tanh(), nn.Linear(50, 50))
    module[3].weight = module[1].weight
    return module


def hooked():
    module = mlp()
    module.register_forward_hook(lambda _, __, output: 2 * output)
    return module


def relu(x):
    """Has a known name, and mixes the rows of batches larger than any trial's."""
    return x if len(x) < 13 else x - x.mean(0)


torch.fx.wrap("relu")

OTHERS = {
    "residual": (lambda: mlp(Function(lambda x: x + x.tanh())), "batched", "branches"),
    "tied": (tied, "batched", "twice"),
    "layer norm": (lambda: mlp(nn.LayerNorm(50)), "batched", "layer_norm"),
    "batch norm": (lambda: mlp(nn.BatchNorm1d(50)), "batched", "buffer"),
    "hook": (hooked, "batched", "forward hook"),
    "softmax over rows": (lambda: mlp(Function(lambda x: x.softmax(0))), "batched", "softmax"),
    "rows reshaped": (
        lambda: mlp(Function(lambda x: x.view(-1, 25).view(-1, 50))),
        "batched",
        "rows",
    ),
    "namesake": (lambda: mlp(Function(lambda x: relu(x))), "batched", "relu"),
    "branch on data": (
        lambda: mlp(Function(lambda x: x if x.sum() > 0 else -x)),
        "loop",
        "control flow",
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_model_falls_back_and_says_why(name):
    build, engine, cause = OTHERS[name]
    choice = Problem(build(), [40], 3).check("auto")
    assert choice.engine.name == engine
    assert cause in choice.reason


@pytest.mark.parametrize(("rows", "engine"), [(20, "factored"), (600, "fused")])
def test_auto_factors_only_for_small_clients(rows, engine):
    module = nn.Sequential(nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 3))
    choice = Problem(module, [200], 3, sizes=[rows] * 3).choose("auto")
    assert choice.engine.name == engine
    assert f"clients of {rows} rows" in choice.reason


@pytest.mark.parametrize("engine", ["loop", *FAST])
@pytest.mark.parametrize("hostile", ["cancelling", "1e30", "nan"])
@pytest.mark.parametrize("scale", [1e3, 1e7, 1e15])
@pytest.mark.parametrize("with_kernels", [True, False])
def test_one_client_moves_the_clipped_sum_by_at_most_the_clip(
    engine, hostile, scale, with_kernels, monkeypatch
):
    if not with_kernels:
        monkeypatch.setattr("hushfed.kernels.library", lambda: None)
    assert_one_client_moves_the_sum_by_the_clip(engine, hostile, scale)


@pytest.mark.parametrize("engine", ["loop", "batched", "fused", "factored"])
@pytest.mark.parametrize("build", [mlp, small_cnn])
@pytest.mark.parametrize("training", [{}, {"optimizer": "adam"}])
def test_training_stays_on_the_learners_device(engine, build, training):
    """Torch's meta device stands in for a GPU: it refuses to mix with CPU tensors."""
    problem = Problem(build(), [40], 3, "cross_entropy", dtype=torch.float32)
    engine = replace(problem.choose(engine, **training).engine, learner=problem.learner.on("meta"))
    params = problem.learner.layout.read(problem.learner.module)
    updates = engine.train(params, problem.block, np.arange(4, dtype=np.uint64))
    parts = getattr(updates, "parts", [updates])
    assert parts[-1].norms().is_meta
