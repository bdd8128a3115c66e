"""Runs that an earlier release stored. A failure here breaks users' folders: mend the code."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from runs.small_run import summary
from toys import round_log

import hushfed
from hushfed.runs import model_file

STORED = Path(__file__).parent / "format1"


@pytest.fixture
def finished(tmp_path):
    return shutil.copytree(STORED / "finished", tmp_path / "run")


def resume(cli, run, *settings):
    data = ("--set", f"data.path={STORED / 'rows.csv'}")
    outcome = cli("simulate", run / "spec.toml", "--out", run, "--resume", *data, *settings)
    assert outcome.status == 0, outcome.err
    return summary(run)


def test_a_finished_run_verifies_and_reports(finished, cli):
    found = cli("verify", finished, "--json").json
    assert (found["problems"], found["epsilon"]) == ([], pytest.approx(8, abs=1e-3))
    assert cli("report", finished).status == 0
    assert "ε = 8.00" in (finished / "report.html").read_text(encoding="utf-8")


def test_a_finished_run_predicts_with_its_own_encoding(finished, cli, tmp_path):
    (tmp_path / "new.csv").write_text("hour,tariff\n0,flat\n23,night\n")
    assert cli("predict", finished, tmp_path / "new.csv", "--out", tmp_path / "out.csv").status == 0
    tensors = safetensors.numpy.load_file(finished / "model.safetensors")
    bias, weight, last_bias, last_weight = (tensors[name] for name in sorted(tensors))
    hidden = np.maximum(np.array([[-1, 1, 0], [1, 0, 1]]) @ weight.T + bias, 0)
    odds = np.exp(hidden @ last_weight.T + last_bias)
    found = pl.read_csv(tmp_path / "out.csv")["probability_yes"].to_numpy()
    assert found == pytest.approx(odds[:, 1] / odds.sum(1), abs=1e-6)


def test_a_finished_run_resumes_with_its_budget_spent(finished, cli):
    before = summary(finished)["privacy"]
    after = resume(cli, finished, "--set", "training.rounds=6")
    assert (after["stopped"], after["privacy"]["charges"]) == ("budget", 4)
    assert after["privacy"]["noise_multiplier"] == before["noise_multiplier"]
    assert hushfed.verify(finished).problems == []


def test_an_unfinished_run_resumes_and_keeps_its_lost_charge(cli, tmp_path):
    run = shutil.copytree(STORED / "unfinished", tmp_path / "run")
    assert "--resume" in cli("verify", run).out
    after = resume(cli, run)
    assert (after["rounds"]["completed"], after["privacy"]["charges"]) == (4, 5)
    assert round_log(run)[:2] == round_log(STORED / "unfinished")
    assert hushfed.verify(run).problems == []


@pytest.mark.parametrize("name", ["controller", "blt"])
def test_a_mechanisms_state_and_the_scores_carry_over(name, cli, tmp_path):
    run = shutil.copytree(STORED / "steered" / name, tmp_path / "run")
    expected = json.loads((STORED / "steered/expected.json").read_text())[name]
    after = resume(cli, run)
    for key, tensor in safetensors.numpy.load_file(run / "model.safetensors").items():
        assert tensor.ravel() == pytest.approx(expected["weights"][key], abs=1e-5)
    assert after["client_quality"] == pytest.approx(expected["client_quality"], abs=1e-5)
    assert after["privacy"]["epsilon"] == pytest.approx(expected["epsilon"])
    assert hushfed.verify(run).problems == []


def test_a_search_resumes_with_the_scores_that_it_had(cli, tmp_path):
    out = shutil.copytree(STORED / "search", tmp_path / "search")
    search = ("sweep", STORED / "search.toml", "--grid", "training.lr=0.1,0.5", "--folds", 2)
    outcome = cli(*search, "--out", out, "--resume", "--json")
    assert outcome.status == 0 and len(outcome.json["rows"]) == 2 and "to run" not in outcome.err
    changed = cli(*search, "--out", out, "--resume", "--set", "training.proximal=0.1")
    assert "the spec has changed" in changed.err


def test_the_summary_and_the_model_header_can_grow(finished, monkeypatch):
    fields = summary(finished) | {"later": 1}
    fields["privacy"]["later"] = 1
    (finished / "summary.json").write_text(json.dumps(fields))
    grown = msgspec.defstruct(
        "Interface", [("later", int, 0)], bases=(model_file.Interface,), frozen=True
    )
    monkeypatch.setattr(model_file, "Interface", grown)
    assert hushfed.verify(finished).problems == []
