import numpy as np
import pytest
import torch
from torch import nn
from toys import blobs, flat

import hushfed

SIZES = np.random.default_rng(0).integers(1, 30, size=40)


def train(engine, threads, dropout=0.0):
    torch.manual_seed(0)
    layers = nn.Linear(300, 400), nn.ReLU(), nn.Dropout(dropout), nn.Linear(400, 3)
    spec = {
        "seed": 3,
        "training": {"rounds": 2, "cohort": 30, "batch_size": 16, "lr": 0.01},
        "aggregation": {"clip": 0.5},
        "privacy": {"delta": 1e-5, "noise_multiplier": 1.0},
        "run": {"engine": engine, "threads": threads},
    }
    data = hushfed.Federation.from_tensors(**blobs(len(SIZES), SIZES, features=300))
    return flat(hushfed.simulate(spec, nn.Sequential(*layers), data).model)


@pytest.mark.parametrize(
    ("engine", "dropout"),
    [("loop", 0.3), ("batched", 0), ("fused", 0.3), ("fused", 0), ("factored", 0)],
)
def test_any_number_of_threads_gives_the_same_bits(engine, dropout):
    assert torch.equal(train(engine, 1, dropout), train(engine, 3, dropout))


def test_the_callers_torch_settings_change_nothing_and_are_kept():
    expected, threads = train("auto", 1), torch.get_num_threads()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.no_grad(), torch.autocast("cpu"):
            assert torch.equal(train("auto", 1), expected)
            assert not torch.is_grad_enabled()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.get_num_threads() == threads


def test_the_callers_default_device_changes_nothing_and_is_kept():
    data = hushfed.Federation.from_tensors(**blobs())
    spec = {"seed": 0, "training": {"rounds": 2}, "aggregation": {"clip": 1.0}}
    spec |= {"privacy": {"delta": 1e-5, "noise_multiplier": 1.0}}
    with torch.device("meta"):
        found = hushfed.simulate(spec, data=data).model
        assert torch.empty(1).is_meta
    assert torch.equal(flat(found), flat(hushfed.simulate(spec, data=data).model))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device here")
def test_cuda_without_a_device_is_refused_before_anything_is_written(tmp_path):
    data = hushfed.Federation.from_tensors(**blobs())
    with pytest.raises(hushfed.InputError, match="no CUDA device"):
        hushfed.simulate({"run": {"device": "cuda"}}, data=data, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
