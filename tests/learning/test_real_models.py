"""Named inputs, embeddings, recurrent layers, ties and sequences, beside plain PyTorch."""

import copy
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn import functional
from toys import flat

import hushfed
from hushfed.data.clients import Block, Groups
from hushfed.data.fields import packed
from hushfed.learning.choice import choose_engine
from hushfed.learning.inspection import inspect_model
from hushfed.learning.losses import make_loss
from hushfed.learning.scores import score_clients
from hushfed.spec.schema import Training

FILE = Path(__file__).with_name("real_models.py")
MODELS = runpy.run_path(str(FILE))
ENGINES = {
    "Named": "batched",
    "OneDictionary": "batched",
    "Pretrained": "fused",
    "Recurrent": "batched",
    "Tied": "batched",
}
CLIENT = np.repeat(np.arange(4), [5, 3, 4, 2])
TRAINING = {"rounds": 2, "batch_size": "full", "local_epochs": 2, "lr": 0.3}


def rows(name, seed=0):
    rng = np.random.default_rng(seed)
    tokens = rng.integers(1, 7, size=(len(CLIENT), 6))
    mask = np.arange(5) < rng.integers(1, 6, size=(len(CLIENT), 1))
    if name in ("Recurrent", "Tied", "Dropping"):
        return tokens[:, :-1], np.where(mask, tokens[:, 1:], -100)
    age = rng.normal(size=(len(CLIENT), 2)).astype("f4")
    x = {"tokens": (tokens[:, 1:] * mask).astype("i2"), "mask": mask, "age": age}
    return x, np.arange(len(CLIENT)) % 3


def build(name):
    torch.manual_seed(0)
    named = isinstance(rows(name)[0], dict)
    return MODELS[name]({"age": (2,)}, 3) if named else MODELS[name]()


def logits(module, x, chosen=slice(None)):
    if isinstance(x, dict):
        x = {name: torch.tensor(part[chosen]) for name, part in x.items()}
        x["tokens"] = x["tokens"].long()
        output = module(x) if "OneDictionary" in type(module).__name__ else module(**x)
    else:
        output = module(torch.tensor(x[chosen]))
    return output["logits"] if isinstance(output, dict) else getattr(output, "logits", output)


def loss_of(module, x, y, chosen=slice(None)):
    scores = logits(module, x, chosen).flatten(0, -2)
    return functional.cross_entropy(scores, torch.tensor(y[chosen]).flatten())


def local_change(module, x, y, chosen, steps, lr):
    own = copy.deepcopy(module)
    optimizer = torch.optim.SGD(own.parameters(), lr=lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(own, x, y, chosen).backward()
        optimizer.step()
    return flat(own) - flat(module)


def clipped(change, clip):
    return change * min(1, clip / change.norm())


def fedavg(module, x, y, clip=np.inf):
    module = copy.deepcopy(module)
    for _ in range(2):
        changes = [local_change(module, x, y, i == CLIENT, 2, 0.3) for i in range(4)]
        mean = sum(clipped(change, clip) for change in changes) / 4
        nn.utils.vector_to_parameters(flat(module) + mean, module.parameters())
    return module


def simulate(name, settings=None, module=None, data=None, **where):
    spec = {"seed": 0, "training": TRAINING, "aggregation": {"weighting": "equal"}}
    data = data or hushfed.Federation.from_tensors(*rows(name), CLIENT, test=rows(name, 1))
    return hushfed.simulate(hushfed.load_spec(spec, settings), module or build(name), data, **where)


@pytest.mark.parametrize("name", ENGINES)
def test_training_and_quality_are_plain_pytorchs(name):
    result, expected = simulate(name), fedavg(build(name), *rows(name))
    torch.testing.assert_close(flat(result.model), flat(expected))
    assert result.summary["engine"] == ENGINES[name], result.summary["engine_reason"]
    (x, y), quality = rows(name, 1), result.summary["quality"]
    assert quality["loss"] == approx(loss_of(expected, x, y).item(), rel=1e-5)
    assert quality["accuracy"] == approx(
        (logits(expected, x).argmax(-1).numpy() == y)[y >= 0].mean()
    )
    assert quality.get("perplexity") == (approx(np.exp(quality["loss"])) if y.ndim > 1 else None)


@pytest.mark.parametrize("name", ["Named", "Recurrent", "Tied"])
@pytest.mark.parametrize("unit", ["client", "example"])
def test_under_dp_the_clip_counts_each_trained_weight_once(name, unit):
    """So little noise that it is within the tolerance, but leaves its mark on what it reaches."""
    privacy = {"noise_multiplier": 1e-3, "delta": 1e-5, "unit": unit}
    settings, module, (x, y) = (
        {"privacy": privacy, "aggregation.clip": 0.1},
        build(name),
        rows(name),
    )
    if unit == "client":
        expected = flat(fedavg(module, x, y, clip=0.1))
    else:
        settings |= {"training.rounds": 1, "training.local_epochs": 1}
        steps = [clipped(local_change(module, x, y, [i], 1, 1.0), 0.1) for i in range(len(y))]
        expected = flat(module) + 0.3 / 4 * sum(map(torch.div, steps, np.bincount(CLIENT)[CLIENT]))
    found = simulate(name, settings).model
    assert (flat(found) - expected).norm() < 0.1 * (expected - flat(module)).norm()
    for before, after in zip(module.parameters(), found.parameters(), strict=True):
        assert (
            (before != after).float().mean() > 0.9 if before.requires_grad else before.equal(after)
        )


def test_dropout_draws_anew_for_each_client_and_round():
    """With an input of ones, a client's step is 2 where its mask keeps a weight, and else 0."""
    module = nn.Sequential(nn.Dropout(0.5), nn.Linear(4000, 1, bias=False))
    nn.init.zeros_(module[1].weight)
    data = hushfed.Federation.from_tensors(np.ones((2, 4000), "f4"), np.full(2, 1e9), [0, 1])
    settings = {"model.loss": "mae", "training.local_epochs": 1, "training.lr": 1.0}
    kept = flat(simulate("", settings, module, data).model).round().long()
    assert kept.bincount().numpy() / 4000 == approx(np.array([1, 4, 6, 4, 1]) / 16, abs=0.03)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """From an .npz and a factory, each stopped after one round and resumed."""
    folder, results = tmp_path_factory.mktemp("real"), {}
    for name in ("Named", "Recurrent", "Dropping"):
        arrays = {"client": CLIENT}
        for part, (x, y) in (("", rows(name)), ("_test", rows(name, 1))):
            named = x.items() if isinstance(x, dict) else [("", x)]
            arrays |= {f"x{part}.{key}".rstrip("."): a for key, a in named} | {f"y{part}": y}
        np.savez(folder / f"{name}.npz", **arrays)
        spec = {"seed": 0, "data": {"path": str(folder / f"{name}.npz")}, "training": TRAINING}
        spec |= {"model": {"factory": f"{FILE}:{name}"}}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("hushfed.simulation.api.write_report", lambda _: None)  # Slow.
            hushfed.simulate(hushfed.load_spec(spec, {"training.rounds": 1}), out=folder / name)
            resumed = hushfed.simulate(spec, out=folder / name, resume=True).model
        results[name] = resumed, hushfed.simulate(spec).model
    return folder, results


@pytest.mark.parametrize("name", ["Named", "Recurrent", "Dropping"])
def test_a_run_resumes_and_predicts(name, runs, cli):
    folder, (resumed, unbroken) = runs[0], runs[1][name]
    assert torch.equal(flat(resumed), flat(unbroken))
    out = folder / f"{name}.csv"
    done = cli("predict", folder / name, folder / f"{name}.npz", "--out", out, "--trust-code")
    assert done.status == 0, done.err
    expected = logits(resumed, rows(name, 1)[0]).argmax(-1).reshape(len(CLIENT), -1)
    assert pl.read_csv(out).select("^prediction.*$").rows() == list(map(tuple, expected.tolist()))


def test_a_stored_model_loads_without_hushfed(runs):
    folder, results = runs
    script = f"""
import runpy, sys
sys.modules["hushfed"] = None
import safetensors.torch, torch
model = runpy.run_path({str(FILE)!r})["Dropping"]().eval()
model.load_state_dict(safetensors.torch.load_file({str(folder / "Dropping/model.safetensors")!r}))
print(model(torch.arange(6).view(2, 3)).logits.square().sum().item())
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    expected = logits(results["Dropping"][0], np.arange(6).reshape(2, 3)).square().sum().item()
    assert float(printed) == approx(expected)


@pytest.mark.parametrize("name", ["Named", "Tied"])
def test_a_function_may_give_the_rows(name):
    x, y = rows(name)

    def load(i):
        own = i == CLIENT
        if isinstance(x, dict):  # In another order for some clients.
            return {k: torch.tensor(x[k][own]) for k in sorted(x, reverse=i % 2)}, y[own]
        return x[own], y[own]

    result = simulate(name, data=hushfed.Federation.from_callable(load, 4))
    torch.testing.assert_close(flat(result.model), flat(fedavg(build(name), x, y)))


def learner_and_block(name):
    x, y = rows(name)
    x = packed(x) if isinstance(x, dict) else x
    loss = make_loss("cross_entropy", None)
    learner = inspect_model(build(name), loss, x[:12], y[:12], 3 * (y.ndim == 1), 0)
    return learner, Block(x, y, Groups.consecutive(np.array([5, 4, 3, 2])))


def test_an_index_out_of_range_never_reaches_another_clients_table():
    learner, block = learner_and_block("Tied")
    choice = choose_engine(learner, Training(), "batched", block.x, block.y, block.sizes)
    block.x[0, 0], params = 8, learner.layout.read(learner.module)
    alike = Block(block.x, block.y, Groups.consecutive(np.array([3, 3])))
    assert choice.engine.name == "batched"
    with pytest.raises(hushfed.DataError, match="embedding has no entry"):
        choice.engine.train(params, alike, np.arange(2, dtype="u8"))


@pytest.mark.parametrize("name", ["Named", "Tied"])
def test_a_clients_score_is_the_sum_of_its_rows_losses(name):
    learner, block = learner_and_block(name)
    losses = [loss_of(build(name), *rows(name), [i]).item() for i in range(len(CLIENT))]
    scores = score_clients(learner, learner.layout.read(learner.module).expand(4, -1), block)
    assert scores.loss == approx(np.add.reduceat(losses, block.groups.starts), rel=1e-5)


def test_a_client_with_nothing_but_padding_sends_zero():
    x, y = rows("Tied")
    y[:] = np.where(CLIENT[:, None] == 0, y, -100)
    data = hushfed.Federation.from_tensors(x, y, CLIENT)
    found = flat(simulate("Tied", {"training.rounds": 1}, data=data).model) - flat(build("Tied"))
    torch.testing.assert_close(4 * found, local_change(build("Tied"), x, y, CLIENT == 0, 2, 0.3))


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize(("array", "words"), [(0, "embedding has no entry"), (1, "7 classes")])
def test_a_number_out_of_range_in_a_row_that_no_trial_saw_gets_its_cause(engine, array, words):
    arrays = rows("Tied")
    arrays[array][3, 0] = 7
    data = hushfed.Federation.from_tensors(*arrays, CLIENT)
    hushfed.plan({}, build("Tied"), data)
    with pytest.raises(hushfed.DataError, match=words):
        simulate("Tied", {"run.engine": engine}, data=data)


X, Y = rows("Tied")
NAMED = rows("Named")[0]


@pytest.mark.parametrize(
    ("name", "x", "y", "words"),
    [
        ("Tied", X, X, "only learn to copy"),
        ("Tied", X, Y[:, :4], r"needs \(12, 4, at least 7\)"),
        ("Tied", X, Y + 7 * (Y > 0), "at least 14"),
        ("Tied", X, Y.clip(-1), "-100 for padding"),
        ("Tied", X.astype("u1"), Y, "store indices in a wider type"),
        (None, X, Y, "Set model.factory for a sequence"),
        (None, NAMED, CLIENT, r"names \(age, mask, tokens\)"),
        ("Named", NAMED | {"more": CLIENT}, CLIENT % 3, "unexpected keyword argument 'more'"),
        ("Named", NAMED | {"age": X[:3]}, CLIENT, r"14 rows, and x\['age'\] has 3"),
        ("Named", NAMED | {"age": X * np.nan}, CLIENT, r"'age': x\[0\] is not finite"),
        ("Named", NAMED | {"age": X.astype(str)}, CLIENT, "rows of numbers"),
        ("Named", {}, CLIENT, "empty dictionary"),
    ],
)
def test_rows_that_do_not_fit_get_their_cause(name, x, y, words):
    with pytest.raises((hushfed.ModelError, hushfed.DataError), match=words):
        hushfed.plan({}, name and build(name), hushfed.Federation.from_tensors(x, y, CLIENT))
