"""Each engine on the GPU, beside the loop on the processor."""

import numpy as np
import pytest
import torch
from learning.problems import LOSSES, Problem, assert_one_client_moves_the_sum_by_the_clip
from learning.traced_models import problem_of
from torch import nn

from hushfed.learning.torch_settings import own_torch_settings

ENGINES = ["loop", "batched", "fused", "factored", "auto"]


def dense(*middle):
    return nn.Sequential(nn.Linear(40, 50), *middle, nn.ReLU(), nn.Linear(50, 3))


def series():
    convolutions = nn.Conv1d(1, 8, 5), nn.ReLU(), nn.Conv1d(8, 8, 3, padding=1), nn.Tanh()
    return nn.Sequential(nn.Unflatten(1, (1, 40)), *convolutions, nn.Flatten(), nn.Linear(288, 3))


def images():
    layers = nn.Conv2d(2, 8, 2), nn.ReLU(), nn.Conv2d(8, 8, 2, padding=1), nn.MaxPool2d(2)
    return nn.Sequential(nn.Unflatten(1, (2, 4, 5)), *layers, nn.Flatten(), nn.Linear(32, 3))


def frozen_first(*middle):
    module = dense(*middle)
    module[0].requires_grad_(False)
    return module


@pytest.fixture(autouse=True)
def full_precision(gpu):
    with own_torch_settings():
        yield


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("build", [dense, series, images, frozen_first])
def test_the_gpu_gives_the_processors_result(engine, build):
    for loss in LOSSES:
        for dtype in (torch.float32, torch.float64):
            problem = Problem(build(), [40], 3, loss, dtype=dtype)
            choice = problem.check(engine, "cuda", local_epochs=2, proximal=1.0)
            assert choice.fell_back == (engine == "factored" and loss == "own"), choice.reason


@pytest.mark.parametrize("engine", ["loop", "batched", "fused"])
@pytest.mark.parametrize("training", [{"momentum": 0.9}, {"optimizer": "adam", "lr": 0.01}])
def test_each_local_optimizer(engine, training):
    assert not Problem(series(), [40], 3).check(engine, "cuda", **training).fell_back


@pytest.mark.parametrize("engine", ["fused", "factored"])
@pytest.mark.parametrize("build", [dense, frozen_first])
def test_a_chain_with_dropout_keeps_its_engine_and_the_processors_masks(engine, build):
    choice = Problem(build(nn.Dropout(0.5)), [40], 3).check(engine, "cuda")
    assert choice.engine.name == engine, choice.reason
    assert bool(choice.prefix) == (build is frozen_first)


def test_rare_dropout_is_not_kept_among_frozen_features():
    module = nn.Sequential(nn.Dropout(1e-6), *frozen_first())
    assert Problem(module, [40], 3).choose("auto", "cuda").prefix is None


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("hostile", ["cancelling", "1e30", "nan"])
def test_one_client_moves_the_clipped_sum_by_at_most_the_clip(engine, hostile):
    for scale in (1e3, 1e7, 1e15):
        assert_one_client_moves_the_sum_by_the_clip(engine, hostile, scale, "cuda")


@pytest.mark.parametrize("engine", ENGINES)
def test_the_clip_holds_where_the_caller_allows_tf32(engine):
    """Shapes that tensor cores take. One client at a time, so that no rounding averages out."""
    problem = Problem(nn.Linear(256, 128), [256], 128, sizes=[16] * 24, dtype=torch.float32)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with own_torch_settings():
        choice = problem.choose(engine, "cuda", batch_size=8)
        sums = [problem.partial_sum(choice, 1e-3, [client])[1].total for client in range(24)]
    norms = np.array([total.double().norm() for total in sums]) / 16e-3
    assert 1 - 1e-4 < norms.min() <= norms.max() <= 1 + 1e-6


@pytest.mark.parametrize(
    "name", ["deep gru", "deep lstm", "transformer", "layer norm", "embedding"]
)
def test_a_traced_step_has_the_processors_result_and_masks(name):
    choice = problem_of(name).check("batched", "cuda")
    assert choice.engine.name == "batched", choice.reason
