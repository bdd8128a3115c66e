"""Local optimisers and the clients' learning-rate schedule, beside loops over torch.optim."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from toys import blobs, flat

import hushfed

ROUNDS, WARMUP, EPOCHS, ROWS = 5, 2, 2, 6
OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
SETTINGS = [
    {"optimizer": "sgd", "lr": 0.1, "schedule": "cosine"},
    {"optimizer": "sgd", "lr": 0.1, "schedule": "linear", "weight_decay": 0.3, "momentum": 0.5},
    {"optimizer": "adam", "lr": 0.02, "schedule": "constant", "weight_decay": 0.3},
    {"optimizer": "adamw", "lr": 0.02, "schedule": "cosine", "weight_decay": 0.3},
]


def rates(lr, schedule):
    optimizer, later = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr), ROUNDS - WARMUP
    rising = lr_scheduler.LinearLR(optimizer, 1 / (WARMUP + 1), total_iters=WARMUP)
    if schedule == "cosine":
        falling = lr_scheduler.CosineAnnealingLR(optimizer, later)
    else:
        falling = lr_scheduler.LinearLR(optimizer, 1.0, float(schedule == "constant"), later)
    scheduler = lr_scheduler.SequentialLR(optimizer, [rising, falling], [WARMUP])
    for _ in range(ROUNDS):
        yield scheduler.get_last_lr()[0]
        optimizer.step()
        scheduler.step()


def by_hand(module, data, optimizer, lr, schedule, **options):
    x, y = (torch.from_numpy(data[name]).split(ROWS) for name in "xy")
    for rate in rates(lr, schedule):
        ends = []
        for rows, targets in zip(x, y, strict=True):
            own = copy.deepcopy(module)
            steps = OPTIMIZERS[optimizer](own.parameters(), lr=rate, **options)
            for _ in range(EPOCHS):
                steps.zero_grad()
                cross_entropy(own(rows), targets).backward()
                steps.step()
            ends.append(flat(own))
        nn.utils.vector_to_parameters(torch.stack(ends).mean(0), module.parameters())
    return flat(module)


def trained_and_expected(settings, spec):
    torch.manual_seed(0)
    module, data = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), blobs(3, ROWS)
    training = {"rounds": ROUNDS, "warmup_rounds": WARMUP, "local_epochs": EPOCHS}
    training |= {"batch_size": ROWS, "min_examples": ROWS} | settings
    result = hushfed.simulate(
        hushfed.load_spec({"seed": 0, "training": training} | spec),
        copy.deepcopy(module),
        hushfed.Federation.from_tensors(**data),
    )
    return flat(result.model), by_hand(module, data, **settings)


@pytest.mark.parametrize("engine", ["loop", "batched", "fused", "factored"])
@pytest.mark.parametrize("settings", SETTINGS)
def test_each_engine_steps_as_torch_optim_does(engine, settings):
    found, expected = trained_and_expected(settings, {"run": {"engine": engine}})
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("settings", SETTINGS)
def test_dp_sgd_steps_as_torch_optim_does(settings, monkeypatch):
    """Every row is in every batch, the clip is out of reach, and the noise is taken away."""
    monkeypatch.setattr("hushfed.privacy.mechanism.DpSgd.noised", lambda _, total, stream: total)
    privacy = {"unit": "example", "noise_multiplier": 1.0, "delta": 1e-5}
    spec = {"privacy": privacy, "aggregation": {"clip": 1e3}}
    torch.testing.assert_close(*trained_and_expected(settings, spec), atol=1e-5, rtol=0)


def test_adamw_has_the_defaults_of_torch():
    training = hushfed.load_spec({"training": {"optimizer": "adamw"}}).training
    defaults = torch.optim.AdamW([nn.Parameter(torch.zeros(1))]).defaults
    assert (training.lr, training.weight_decay) == (defaults["lr"], defaults["weight_decay"])
