"""The table, the files and the refusals."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from toys import blobs

import hushfed
from hushfed.studies.grid import parse_grid

CONSTANT = "from toys import Constant\ndef build(): return Constant()\n"


def test_leaving_one_client_out_gives_the_scores_worked_out_by_hand(write_spec, sweep):
    targets = np.array([1, 2, 4, 9], "f4")
    Path("model.py").write_text(CONSTANT)
    settings = {"data.task": "regression", "model.factory": "model.py:build", "training.rounds": 1}
    write_spec(settings, {"x": np.zeros((4, 1), "f4"), "y": targets, "client": np.arange(4)})
    found = sweep("training.lr=0.1,0.5,0.4", folds=4).json

    # One step takes the model from 0 to 2 · lr times the mean of the other three.
    rates = (0.1, 0.5, 0.4)
    losses = {lr: (2 * lr * (targets.sum() - targets) / 3 - targets) ** 2 for lr in rates}
    ranked = sorted(rates, key=lambda lr: losses[lr].mean())
    assert [row["settings"]["training.lr"] for row in found["rows"]] == ranked == [0.4, 0.5, 0.1]
    for row, lr in zip(found["rows"], ranked, strict=True):
        assert row["mean"]["loss"] == pytest.approx(losses[lr].mean(), rel=1e-5)
        assert row["deviation"]["loss"] == pytest.approx(losses[lr].std(ddof=1), rel=1e-5)
    assert found == json.loads(Path("out/sweep.json").read_text())
    assert (found["format"], found["privacy"]) == (1, None)
    assert found["statement"][0].startswith("No privacy is claimed")


def test_the_best_spec_runs_as_it_is_from_anywhere(write_spec, sweep, monkeypatch):
    path = write_spec({"data.holdout": 0.25, "training.cohort": 6, "server.optimizer": "adam"})
    found = sweep("model.hidden=[8,4],[8]").json
    monkeypatch.chdir("out")
    assert hushfed.load_spec("best.toml") == hushfed.load_spec(
        path, found["best"] | {"tuned_on_data": True}
    )
    summary = hushfed.simulate("best.toml").summary
    assert summary["clients"]["training"] == 9 and summary["quality"]["examples"] == 18


def test_a_point_that_diverges_is_the_last_row(write_spec, cli):
    write_spec({"training.lr": 1e10, "training.rounds": 3})
    done = cli("sweep", "spec.toml", "--grid", "server.lr=1e30,1e-11", "--out", "out")
    assert done.status == 0
    assert re.search(r"\n1e-11 +[\d.]+ ± [\d.]+ .*[\d.]+% ± .*\n1e\+30 +diverged", done.out)
    rows = list(csv.DictReader(Path("out/results.csv").read_text().splitlines()))
    assert [(row["diverged"], bool(row["accuracy"])) for row in rows] == [
        ("false", True),
        ("true", False),
    ]


def test_where_all_diverge_there_is_no_best(write_spec, sweep):
    write_spec({"training.lr": 1e10})
    done = sweep("server.lr=1e30")
    assert (done.status, done.json["best"], Path("out/best.toml").exists()) == (1, None, False)


def test_a_spreadsheet_runs_no_setting_as_a_formula(write_spec, sweep):
    write_spec()
    Path("=a.py").write_text("import torch\ndef build(): return torch.nn.Linear(4, 3)\n")
    assert sweep("model.factory==a.py:build").status == 0
    assert Path("out/results.csv").read_text().splitlines()[1].startswith("1,'=a.py:build,")


def test_values_are_toml():
    axes = ["model.hidden=[32,16], [8],[]", "aggregation.clip=0.5,adaptive", 'model.factory="a,]"']
    assert list(parse_grid(axes, {}, 2).values()) == [
        [[32, 16], [8], []],
        [0.5, "adaptive"],
        ["a,]"],
    ]


@pytest.mark.parametrize(
    ("axes", "problem"),
    [
        (["training.lr"], "lacks a key or a value"),
        (["training.lr=1,"], "lacks a key or a value"),
        (["training.lr=1,1.0"], "lists 1.0 twice"),
        (["training.lr=1", "training.lr=2"], "given twice"),
        (["training.rl=1"], "Unknown key 'training.rl'"),
        (["training={lr=1}"], "is not one key"),
        (["model.hidden=[1,2"], "model.hidden cannot be"),
        (["data.holdout=0.1,0.2"], "changes the data or its folds"),
        (["seed=1,2"], "changes the data or its folds"),
        (["privacy.unit=client,example"], "what the search's ε is about"),
        (["run.threads=1,2"], "changes no result"),
        (
            [f"{part}.lr={','.join(map(str, range(40)))}" for part in ("training", "server")],
            "2,000",
        ),
    ],
)
def test_a_bad_grid_is_refused(write_spec, sweep, axes, problem):
    write_spec()
    done = sweep(*axes)
    assert (done.status, Path("out").exists()) == (2, False)
    assert problem in done.json["error"]


@pytest.mark.parametrize(
    ("settings", "folds", "problem"),
    [
        ({}, 13, "the data has 12"),
        ({}, 1, "--folds"),
        ({"data.path": None}, 2, "names no data"),
        ({"data.partition": {"clients": 9, "examples": 9, "repeat": True}}, 2, "it trained on"),
    ],
)
def test_data_that_cannot_be_folded_is_refused(write_spec, sweep, settings, folds, problem):
    write_spec(settings)
    done = sweep("training.lr=0.1,0.2", folds=folds)
    assert (done.status, Path("out").exists()) == (2, False)
    assert problem in done.json["error"] and not done.json["error"].startswith("At ")


def test_all_refusals_come_together_before_any_training(write_spec, sweep):
    write_spec(arrays=blobs(12, rows=[9] + [2] * 11))
    done = sweep("training.cohort=3,13,many", "training.min_examples=1,9")
    assert (done.status, Path("out").exists()) == (2, False)
    schema, fold, whole = done.json["error"].splitlines()
    assert schema.startswith("At training.cohort=many training.min_examples=1 and 1 more: ")
    assert "In a fold" in fold and fold.endswith("[nobody-eligible]")
    assert whole.startswith("At training.cohort=13") and whole.endswith("[cohort-too-large]")


def test_no_file_is_overwritten(write_spec, sweep):
    write_spec()
    first = sweep("training.lr=0.1").json
    Path("out/best.toml").write_text("edited")
    assert "--resume" in sweep("training.lr=0.1").json["error"]
    assert sweep("training.lr=0.1", more=["--resume"]).json == first
    Path("out/trials.sqlite").unlink()
    assert "a file to lose" in sweep("training.lr=0.1", more=["--resume"]).json["error"]
    assert Path("out/best.toml").read_text() == "edited"
