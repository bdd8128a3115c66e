"""Probabilities, channels-first outputs and targets in their own units, up to `predict`."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from pytest import approx
from torch import nn
from toys import blobs, flat

import hushfed
from hushfed.deployment.coordinator.setup import set_up_coordinator
from hushfed.runs.folder import RunFolder
from hushfed.studies.planning import plan_search

CODE = """
import torch
from torch import nn
from torch.nn import functional as F

def ending(width, *last):
    return lambda: nn.Sequential(nn.Linear(4, width), *last)

logit, logits = ending(1), ending(2)
sigmoid, log_sigmoid = ending(1, nn.Sigmoid()), ending(1, nn.LogSigmoid())
softmax, log_softmax = ending(2, nn.Softmax(1)), ending(2, nn.LogSoftmax(1))
logit_loss = lambda out, y: F.binary_cross_entropy_with_logits(out[:, 0], y.float())
sigmoid_loss = lambda out, y: F.binary_cross_entropy(out[:, 0], y.float())
log_sigmoid_loss = lambda out, y: sigmoid_loss(out.exp(), y)
logits_loss, log_softmax_loss = F.cross_entropy, F.nll_loss
softmax_loss = lambda out, y: F.nll_loss(out.log(), y)

rate = ending(1, nn.Softplus())
poisson = lambda rate, y: (rate - y * rate.log()).mean()

def convolution():
    return nn.Conv1d(2, 3, 1)
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(CODE)
    arrays = blobs(10, 20, classes=2)
    table = pl.DataFrame(arrays["x"] * 0.5, schema=list("abcd"))
    table.with_columns(id=arrays["client"], kind=arrays["y"], visits=2 + arrays["y"]).write_csv(
        "t.csv"
    )


def train(target, task, factory, loss, out="run", **settings):
    data = {"path": "t.csv", "client": "id", "features": list("abcd"), "target": target}
    spec = {
        "seed": 0,
        "data": data | {"task": task, "holdout": 0.3, "holdout_by": "rows"},
        "model": {"factory": f"own.py:{factory}", "loss": loss},
        "training": {"rounds": 8, "lr": 0.5},
        "evaluation": {},
    }
    return hushfed.simulate(hushfed.load_spec(spec, settings), out=out)


def predicted(cli, run, data="t.csv"):
    outcome = cli("predict", run, data, "--out", "out.csv", "--trust-code")
    assert outcome.status == 0, outcome.err
    return pl.read_csv("out.csv")


@pytest.mark.parametrize(
    ("plain", "ending"),
    [
        ("logit", "sigmoid"),
        ("logit", "log_sigmoid"),
        ("logits", "softmax"),
        ("logits", "log_softmax"),
    ],
)
def test_probabilities_are_scored_and_predicted_as_their_logits_are(plain, ending, cli):
    expected, found = (
        train("kind", "classification", name, f"own.py:{name}_loss", out=name).summary
        for name in (plain, ending)
    )
    assert expected["quality"]["accuracy"] > 0.8
    for measure in ("accuracy", "auc", "recall"):
        assert found["quality"][measure] == approx(expected["quality"][measure])
    assert found["client_quality"] == approx(expected["client_quality"], abs=1e-5)
    expected, found = predicted(cli, plain), predicted(cli, ending)
    assert found["prediction"].equals(expected["prediction"])
    assert found["probability_1"].to_numpy() == approx(
        expected["probability_1"].to_numpy(), abs=1e-5
    )


RANGE = {"data.encoding.target_range": [0, 100]}


def test_a_loss_of_ones_own_gets_the_target_in_its_units_whatever_range_is_stated(cli):
    stated = train("visits", "regression", "rate", "own.py:poisson", **RANGE)
    unstated = train("visits", "regression", "rate", "own.py:poisson", out="other")
    assert flat(stated.model).equal(flat(unstated.model))
    assert predicted(cli, "run")["prediction"].mean() == approx(2.5, abs=0.3)
    assert stated.summary["quality"]["mae"] < 0.5
    assert stated.summary["client_quality"] == unstated.summary["client_quality"]


def test_flipped_counts_stay_counts():
    hostile = {"hostile": {"share": 0.99, "attack": "flipped_labels"}}
    flipped = train("visits", "regression", "rate", "own.py:poisson", **RANGE, **hostile)
    pl.read_csv("t.csv").with_columns(visits=5 - pl.col("visits")).write_csv("t.csv")
    mirrored = train("visits", "regression", "rate", "own.py:poisson", out="other")
    torch.testing.assert_close(flat(flipped.model), flat(mirrored.model))


def test_a_loss_of_ones_own_cannot_go_on_from_scaled_targets():
    train("visits", "regression", "logit", "mse", **RANGE)
    with pytest.raises(hushfed.SpecError, match="in its own units"):
        start = {"model.init": "run"}
        train("visits", "regression", "logit", "own.py:poisson", out="next", **RANGE, **start)


class FixedLength(nn.Conv1d):
    def forward(self, x):
        return super().forward(x + torch.arange(3))


class ClassesLast(nn.Conv1d):
    def forward(self, x):
        return super().forward(x).mT


@pytest.mark.parametrize(
    ("kind", "length"), [(nn.Conv1d, 3), (nn.Conv1d, 5), (FixedLength, 3), (ClassesLast, 3)]
)
def test_the_classes_are_found_on_their_own_axis_also_where_the_sizes_agree(kind, length):
    torch.manual_seed(0)
    module, x, y = kind(2, 3, 1), torch.randn(12, 2, length), torch.randint(3, (12, length))
    data = hushfed.Federation.from_tensors(x, y, np.zeros(12, int), test=(x, y))
    result = hushfed.simulate({"training": {"rounds": 1, "lr": 1.0}}, module, data)

    def logits():
        return module(x).mT if kind is ClassesLast else module(x)

    nn.functional.cross_entropy(logits(), y).backward()
    torch.optim.SGD(module.parameters(), 1.0).step()
    torch.testing.assert_close(flat(result.model), flat(module))
    quality = result.summary["quality"]
    assert quality["accuracy"] == approx((logits().argmax(1) == y).double().mean().item())
    assert quality["loss"] == approx(nn.functional.cross_entropy(logits(), y).item())


def test_predict_takes_the_likeliest_class_along_that_axis(cli):
    torch.manual_seed(0)
    x, y = torch.randn(12, 2, 3), torch.randint(3, (12, 3))
    np.savez("rows.npz", x=x, y=y, client=np.arange(12) % 2)
    spec = {"data": {"path": "rows.npz"}, "model": {"factory": "own.py:convolution"}}
    model = hushfed.simulate(spec | {"training": {"rounds": 1}}, out="run").model
    found = predicted(cli, "run", "rows.npz").select("^prediction_.*$")
    assert found.to_numpy().tolist() == model(x).argmax(1).tolist()


# What the release that wrote format 1 predicted for every fifth row, after so many rounds.
RELEASED = {
    2: [0.766482949256897, 15.8363938331604, 30.906303226947784, 45.97621262073517],
    4: [-0.022274255752563477, 12.929767370223999, 25.88181346654892, 38.8338565826416],
}


@pytest.fixture
def format_1(tmp_path):
    """A run with a loss of its own on scaled targets, whose frozen BatchNorm learned."""
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)


def test_a_format_1_run_predicts_and_resumes_as_it_began(format_1, cli):
    for rounds, expected in RELEASED.items():
        if rounds > 2:
            spec = hushfed.load_spec("visits.toml", {"training.rounds": rounds})
            hushfed.simulate(spec, out="run", resume=True)
        found = predicted(cli, "run", "visits.csv")["prediction"][::5]
        assert found.to_list() == approx(expected, abs=1e-4)


def test_a_run_that_starts_from_it_keeps_its_scale(format_1, cli):
    spec = hushfed.load_spec("visits.toml", {"model.init": "run", "training.lr": 1e-12})
    hushfed.simulate(spec, out="next")
    found = predicted(cli, "next", "visits.csv")["prediction"][::5]
    assert found.to_list() == approx(RELEASED[2], abs=1e-4)


def test_a_sweep_and_a_coordinator_give_such_a_loss_the_same_units(format_1):
    stated = {"population.size": 4, "data.encoding.ranges.age": [20, 65], "purpose": "Count"}
    stated |= {"authorization": "Nobody's data", "data.features": ["age"]}
    stated |= {"data.encoding.source": "public"}
    served = set_up_coordinator(
        hushfed.load_spec("visits.toml", stated), RunFolder(Path("new")), True
    )
    assert served.plan.spec.data.encoding.target_range is None
    search = plan_search(Path("visits.toml"), {}, {"training.lr": [0.1, 0.2]}, 2)
    assert set(search.folds.whole.clients.y) == {1, 2, 3, 4}
