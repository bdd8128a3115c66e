"""Whole runs on the GPU, beside the same runs on the processor."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from privacy.specs import private_spec
from privacy.watching import MECHANISMS
from runs.small_run import SPEC, spec_file
from torch import nn
from toys import Constant, blobs, flat, senders

import hushfed
from hushfed.leakage.canaries import audit_canaries
from hushfed.simulation.setup import set_up

MODELS = runpy.run_path(str(Path(__file__).parents[1] / "learning/real_models.py"))
ON_GPU = {"run.device": "cuda"}
OPEN = {"privacy": None, "data.holdout": 0.25, "data.holdout_by": "rows"}
REMEDIES = {
    "robust": OPEN | {"aggregation.rule": "median", "hostile.attack": "flipped_labels"},
    "compressed": OPEN | {"compression.top_k": 0.2},
    "personal": OPEN | {"personalisation.layers": [-1]},
    "fine-tuned": OPEN | {"personalisation": {}},
    "gossip": OPEN | {"gossip.graph": "random", "training.cohort": None, "server": None},
    "scored": {"data.holdout": 0.25, "data.holdout_by": "rows", "evaluation": {}},
}


def run(settings=None, model=None, data=None, **where):
    spec = hushfed.load_spec(SPEC | {"run": {}}, settings)
    data = data or hushfed.Federation.from_tensors(**blobs(10, rows=[4, 8] * 5))
    return hushfed.simulate(spec, model, data, **where)


def assert_alike(settings, model=None, data=None):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    found, expected = run(settings | ON_GPU, model, data), run(settings, model, data)
    assert torch.cuda.max_memory_allocated() > before
    torch.testing.assert_close(flat(found.model), flat(expected.model), atol=1e-4, rtol=0)
    assert found.summary["privacy"] == expected.summary["privacy"]
    for name in ("quality", "client_quality"):
        if quality := expected.summary[name]:
            assert found.summary[name]["loss"] == pytest.approx(quality["loss"], rel=1e-3)
    return found.summary["engine"]


def images(clients=10, rows=32):
    arrays = blobs(clients, rows, features=3 * 16 * 16)
    return hushfed.Federation.from_tensors(**arrays | {"x": arrays["x"].reshape(-1, 3, 16, 16)})


def network(*middle):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, stride=2), *middle, nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32 * 36, 3))


@pytest.mark.parametrize("name", MECHANISMS | REMEDIES)
def test_each_mechanism_and_remedy(name):
    assert_alike((MECHANISMS | REMEDIES)[name] | {"model.hidden": [5]})


@pytest.mark.parametrize(
    ("name", "engine"),
    [("Named", "batched"), ("Pretrained", "fused"), ("Recurrent", "batched"), ("Tied", "batched")],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_models_as_users_write_them(name, engine):
    rng, named = np.random.default_rng(0), name in ("Named", "Pretrained")
    tokens = rng.integers(7, size=(40, 6))
    x, y = tokens[:, :-1], tokens[:, 1:]
    if named:
        x, y = {"tokens": x, "mask": x > 0, "age": rng.normal(size=(40, 2))}, y[:, 0] % 3
    data = hushfed.Federation.from_tensors(x, y, np.arange(40) // 4, test=(x, y))
    torch.manual_seed(0)
    model = MODELS[name]({"age": (2,)}, 3) if named else MODELS[name]()
    assert assert_alike({"training.lr": 0.01}, model, data) == engine


def test_batch_norms_statistics_travel():
    settings = {"privacy": None, "training.batch_size": 16, "training.lr": 0.001}
    assert assert_alike(settings, network(nn.BatchNorm2d(32)), images()) == "batched"


def test_a_model_and_rows_that_are_on_the_gpu_already():
    arrays = {name: torch.from_numpy(a).cuda() for name, a in blobs(10).items()}
    model, data = nn.Linear(4, 3).cuda(), hushfed.Federation.from_tensors(**arrays)
    assert_alike({}, model, data)
    assert model.weight.is_cuda


@pytest.mark.parametrize(
    ("engine", "dropout"), [("loop", 0.3), ("batched", 0), ("fused", 0.3), ("factored", 0)]
)
def test_threads_and_a_stop_change_no_bit(engine, dropout, tmp_path):
    settings = ON_GPU | {"run.engine": engine, "training.batch_size": 16, "training.lr": 0.001}
    given = network(nn.Dropout(dropout)), images()
    unbroken = run(settings | {"run.threads": 1}, *given)
    run(settings | {"training.rounds": 1}, *given, out=tmp_path)
    resumed = run(settings | {"run.threads": 3}, *given, out=tmp_path, resume=True)
    assert resumed.summary["engine"] == engine
    assert torch.equal(flat(resumed.model), flat(unbroken.model))
    assert hushfed.verify(tmp_path).ok


def test_a_run_may_change_its_device_when_it_resumes(tmp_path):
    run(ON_GPU | {"training.rounds": 1}, out=tmp_path)
    resumed = run(out=tmp_path, resume=True)
    torch.testing.assert_close(flat(resumed.model), flat(run().model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_callers_settings_change_nothing_and_are_kept(device):
    settings = {"run.device": device, "run.engine": "loop", "training.lr": 0.001}
    given = network(nn.Dropout(0.3)), images(rows=4)
    expected = flat(run(settings, *given).model)
    torch.cuda.manual_seed(5)
    state, cudnn = torch.cuda.get_rng_state(), torch.backends.cudnn
    torch.set_float32_matmul_precision("high")
    cudnn.benchmark = True
    try:
        with torch.autocast("cuda"), torch.device("cuda"):
            found = flat(run(settings, *given).model)
            assert torch.is_autocast_enabled("cuda") and torch.empty(1).is_cuda
        assert cudnn.benchmark and not cudnn.deterministic and cudnn.allow_tf32
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
        cudnn.benchmark = False
    assert torch.equal(found, expected)
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_canaries_find_the_claimed_epsilon():
    budget = {"seed": 0, "privacy.noise_multiplier": None, "privacy.epsilon": 4.0}
    setup = set_up(private_spec(budget | ON_GPU), Constant(), senders([0.0] * 2000, 2))
    found = audit_canaries(setup, 1.0)
    assert found.estimate == pytest.approx(4, rel=0.2) and found.lower_bound < found.claimed


def test_a_model_that_makes_tensors_on_the_processor_is_told_so():
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.ones(4))

    with pytest.raises(hushfed.ModelError, match="on the input's device"):
        run(ON_GPU, Shifted(4, 3))


def test_too_little_memory_is_named_and_the_run_resumes(tmp_path):
    class Greedy(nn.Linear):
        def forward(self, x):
            torch.empty(1 << 42 if rounds == [1] else 0, device=x.device)
            return super().forward(x)

    rounds, model = [], Greedy(4, 3)
    settings = ON_GPU | {"run.engine": "loop", "training.sampling": "all"}
    with pytest.raises(hushfed.RunError, match="ran out of memory"):
        run(settings, model, out=tmp_path, on_round=lambda line: rounds.append(line["round"]))
    rounds.clear()
    assert run(settings, model, out=tmp_path, resume=True).summary["rounds"]["completed"] == 3


@pytest.mark.parametrize(("engine", "array"), [("loop", "x"), ("batched", "x"), ("batched", "y")])
def test_a_number_out_of_range_gets_its_cause(engine, array, tmp_path):
    """In a process of its own, which cannot use the GPU afterwards."""
    factory = f"{MODELS['__file__']}:Tied"
    settings = ON_GPU | {"model.factory": factory, "run.engine": engine, "training.sampling": "all"}
    spec, tokens = spec_file(tmp_path, settings), np.random.default_rng(0).integers(7, size=(80, 6))
    arrays = {"x": tokens[:, :-1].copy(), "y": tokens[:, 1:].copy(), "client": np.arange(80) // 8}
    arrays[array][3, 0] = 7
    np.savez(tmp_path / "data.npz", **arrays)
    command = [sys.executable, "-m", "hushfed", "simulate", spec, "--out", tmp_path / "run"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "The GPU met an index out of range" in done.stderr and "Traceback" not in done.stderr
    assert done.returncode == 2 and not (tmp_path / "run/model.safetensors").exists()
