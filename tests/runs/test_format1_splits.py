"""Runs and searches that began in format 1 go on with the rows that they had."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest
import torch

import hushfed
from hushfed.data.own_rows import load_own

STORED = Path(__file__).parent / "format1/splits"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def weights(result):
    return torch.nn.utils.parameters_to_vector(result.model.parameters()).tolist()


@pytest.mark.parametrize("by", ["clients", "rows"])
@pytest.mark.parametrize("spec", ["given", "stored"])
def test_a_run_ends_where_it_would_have_and_predicts(tmp_path, cli, by, spec):
    run = shutil.copytree(STORED / by, tmp_path / "run")
    settings = {"data.path": STORED / "rows.csv", "data.holdout_by": by}
    spec = hushfed.load_spec((STORED if spec == "given" else run) / "spec.toml", settings)
    ended = weights(hushfed.simulate(spec, out=run, resume=True))
    assert ended == pytest.approx(EXPECTED[by], abs=1e-5)
    assert hushfed.verify(run).problems == []
    assert cli("predict", run, STORED / "rows.csv", "--out", tmp_path / "out.csv").status == 0
    assert len(pl.read_csv(tmp_path / "out.csv")) == 60
    assert weights(hushfed.simulate(spec)) != pytest.approx(ended, abs=1e-3)  # A new run.


def test_a_real_client_keeps_its_test_rows():
    spec = hushfed.load_spec(STORED / "spec.toml", {"data.holdout_by": "rows"})
    alone = hushfed.Federation.from_frame(pl.read_csv(STORED / "rows.csv").filter(home="h3"))
    own = load_own(spec, alone, "h3", format_1=True)
    assert own.test.x[:, 1].tolist() == EXPECTED["own test rows"]


def test_a_search_runs_its_missing_trials_on_the_folds_that_it_had(tmp_path, cli):
    out = shutil.copytree(STORED / "search", tmp_path / "search")
    with closing(sqlite3.connect(out / "trials.sqlite")) as journal, journal:
        journal.execute("DELETE FROM trials WHERE fold = 1")
    grid = ("--grid", "training.lr=0.1,0.5", "--folds", 2)
    done = cli("sweep", STORED / "spec.toml", *grid, "--out", out, "--resume")
    assert done.status == 0 and "2 trials to run" in done.err
    before, after = (pl.read_csv(f / "results.csv")["loss"] for f in (STORED / "search", out))
    assert after.to_list() == pytest.approx(before.to_list(), abs=1e-5)
