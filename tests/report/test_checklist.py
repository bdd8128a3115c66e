"""An open item's command, pasted as it stands, meets the item."""

import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from report.reading import open_items, part, source
from toys import blobs

import hushfed

SPEC = """
[data]
path = "rows.csv"
client = "id"
target = "y"
task = "regression"
holdout = 0.25
[training]
rounds = 1
"""


@pytest.fixture
def run(tmp_path, cli, request):
    x = np.random.default_rng(0).normal(size=(3, 32))
    rows = {"id": np.arange(32) // 2, "a": x[0], "b": x[1], "c": x[2], "y": x.sum(0)}
    pl.DataFrame(rows).write_csv(tmp_path / "rows.csv")
    (tmp_path / "spec.toml").write_text(getattr(request, "param", "") + SPEC)
    folder = tmp_path / "it's  a $run; <b>"
    assert cli("simulate", tmp_path / "spec.toml", "--out", folder).status == 0
    return folder


def meet(cli, run, item, *more):
    """The folder in which the item is now met."""
    program, *words = shlex.split(open_items(run)[item])
    done = cli(*words, *more)
    assert (program, done.status) == ("hushfed", 0), done.err
    folder = Path(words[words.index("--out") + 1])
    assert item not in open_items(folder)
    return folder


def test_the_commands_that_train_meet_their_items(cli, run):
    meet(cli, run, "clipping")
    assert {"unit", "boundary", "recomputed", "clipping"} <= open_items(run).keys()
    for item in ("unit", "population", "authorization", "collusion", "costs"):
        run = meet(cli, run, item)
    assert open_items(run).keys() == {"reference", "audit"}
    assert "8 of 10" in part(run, "verdict")


# Without a seed, so small an audit now and then finds no leak.
@pytest.mark.parametrize("run", ["seed = 0"], indirect=True)
def test_an_audit_joins_the_report(cli, run, monkeypatch):
    meet(cli, run, "audit", "--effort", "0.01")
    assert "Leaks" in part(run, "item-audit")


def test_a_comparison_joins_the_report_until_the_spec_changes(cli, run):
    meet(cli, run, "reference", "--seeds", "1")
    assert "Centralized" in part(run, "comparison")
    cli("simulate", run / "spec.toml", "--out", run, "--resume", "--set", "training.rounds=2")
    assert "not made for this spec" in part(run, "item-reference")
    assert 'id="comparison"' not in source(run)


def test_a_run_that_python_fed_gets_python_calls(tmp_path):
    data = hushfed.Federation.from_tensors(*blobs().values())
    hushfed.simulate({"training": {"rounds": 1}}, data=data, out=tmp_path / "it's")
    exec(open_items(tmp_path / "it's")["clipping"], {"hushfed": hushfed, "data": data})
    assert "clipping" not in open_items(tmp_path / "it's-clipped")
