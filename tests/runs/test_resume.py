import shutil

import numpy as np
import pytest
import tomlkit
import torch
from runs.small_run import SPEC, UNSEEDED, charges, contents, sql, train, weights
from torch import nn
from toys import blobs, round_log

import hushfed
from hushfed.privacy.events import PoissonGaussian
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import Ledger, LedgerBudget
from hushfed.simulation.api import train_in

BUDGETED = UNSEEDED | {
    "training.sampling": "all",
    "privacy.noise_multiplier": 5.0,
    "privacy.epsilon": 2.65,
}


def rounds(number, settings=None):
    return (settings or {}) | {"training.rounds": number}


@pytest.mark.parametrize("seed", [7, None])
def test_a_resumed_run_starts_from_what_was_spent(tmp_path, seed):
    base, checkpoint = {"seed": seed, "training.cohort": 1}, tmp_path / "checkpoint.safetensors"
    assert train(tmp_path, rounds(50, base))["privacy"]["epsilon"] == pytest.approx(5.148, abs=1e-3)
    older = checkpoint.read_bytes()
    spent = train(tmp_path, rounds(100, base), resume=True)["privacy"]
    assert spent["epsilon"] == pytest.approx(7.047, abs=1e-3)
    checkpoint.write_bytes(older)
    again = train(tmp_path, rounds(51 if seed else 100, base), resume=True)["privacy"]
    assert again["charges"] == (100 if seed else 150)
    assert again["epsilon"] >= spent["epsilon"]
    assert again["epsilon_cohort_known"] >= spent["epsilon_cohort_known"]
    assert hushfed.verify(tmp_path).problems == []


def test_the_round_past_the_budget_is_refused_after_a_restart_too(tmp_path):
    first = train(tmp_path, rounds(20, BUDGETED))
    model = weights(tmp_path)
    again = train(tmp_path, rounds(30, BUDGETED), resume=True)
    assert first["privacy"] == again["privacy"] and first["privacy"]["epsilon"] <= 2.65
    assert (again["stopped"], charges(tmp_path), weights(tmp_path)) == ("budget", 10, model)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(hushfed.RunError, match="Restore the newer checkpoint"):
        train(tmp_path, rounds(30, BUDGETED), resume=True)
    assert (charges(tmp_path), weights(tmp_path)) == (10, model)


def test_calibrated_noise_is_kept_and_more_rounds_buy_nothing(tmp_path):
    settings = BUDGETED | {"privacy.noise_multiplier": None}
    first = train(tmp_path, settings)
    again = train(tmp_path, rounds(9, settings), resume=True)
    assert (again["stopped"], again["privacy"]) == ("budget", first["privacy"])


def test_the_ledger_itself_refuses_a_charge_off_the_terms_or_past_the_budget(tmp_path):
    train(tmp_path, UNSEEDED)
    ledger = Ledger(tmp_path / "ledger.sqlite")
    for allowed, multiplier, cause in (3, 1.0, "budget"), (9, 0.5, "terms"):
        event = PoissonGaussian(rate=0.4, multiplier=multiplier)
        with pytest.raises(hushfed.RunError, match=cause):
            LedgerBudget(ledger, allowed).charge(4, event)
    ledger.close()
    assert charges(tmp_path) == 3


@pytest.mark.parametrize(
    "change",
    [
        {"privacy.noise_multiplier": 0.5},
        {"privacy.epsilon": 50.0},
        {"privacy": None},
        {"aggregation.clip": 2.0},
        {"training.cohort": 5},
        UNSEEDED,
    ],
    ids=str,
)
def test_a_resume_on_other_terms_is_refused(tmp_path, change):
    train(tmp_path)
    model = weights(tmp_path)
    with pytest.raises(hushfed.SpecError, match=next(iter(change))):
        train(tmp_path, rounds(5, change), resume=True)
    assert weights(tmp_path) == model and hushfed.verify(tmp_path).ok


def test_a_resume_on_other_data_is_refused_even_without_a_checkpoint(tmp_path):
    train(tmp_path, UNSEEDED)
    with pytest.raises(hushfed.DataError, match="not that of the run"):
        train(tmp_path, UNSEEDED, resume=True, data_seed=1)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(hushfed.DataError, match="another number of clients"):
        train(tmp_path, UNSEEDED, resume=True, clients=5)
    assert charges(tmp_path) == 3


@pytest.mark.parametrize("kept", ["checkpoint.safetensors", "summary.json", "model.safetensors"])
def test_any_one_witness_of_a_cut_ledger_stops_a_resume(tmp_path, kept):
    train(tmp_path, UNSEEDED)
    sql(tmp_path, "DELETE FROM entries WHERE number > 2")
    for name in {"checkpoint.safetensors", "summary.json", "model.safetensors"} - {kept}:
        (tmp_path / name).unlink()
    with pytest.raises(hushfed.RunError, match="would lower the spend"):
        train(tmp_path, UNSEEDED, resume=True)


def test_resuming_a_finished_run_changes_neither_ledger_nor_model(tmp_path):
    first = train(tmp_path, UNSEEDED)
    model = weights(tmp_path)
    assert train(tmp_path, UNSEEDED, resume=True)["ledger_head"] == first["ledger_head"]
    assert weights(tmp_path) == model


@pytest.mark.parametrize("fixed", ["weight", "shift"])
def test_a_live_model_must_have_the_frozen_weights_that_the_run_began_with(tmp_path, fixed):
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3))
    model[0].register_buffer("shift", torch.arange(4.0))
    data, values = hushfed.Federation.from_tensors(**blobs()), getattr(model[0], fixed)

    def go_on(number):
        spec = hushfed.load_spec(SPEC, rounds(number))
        train_in(RunFolder(tmp_path), spec, model, data, resume=True)

    go_on(1)
    values[0] *= 1 + 1e-6
    go_on(2)
    values[1] += 1
    with pytest.raises(hushfed.ModelError, match="frozen weights or buffers"):
        go_on(3)


def test_a_log_line_cut_short_by_a_crash_is_dropped(tmp_path):
    train(tmp_path)
    with (tmp_path / "rounds.jsonl").open("a") as log:
        log.write('{"format": 1, "rou')
    train(tmp_path, rounds(4), resume=True)
    assert [line["round"] for line in round_log(tmp_path)] == [1, 2, 3, 4]


def test_a_run_is_never_overwritten_and_may_move_with_its_data(tmp_path, cli):
    home, out = tmp_path / "before", tmp_path / "before/run"
    home.mkdir()
    np.savez(home / "data.npz", **blobs(10, rows=3))
    (home / "spec.toml").write_text(tomlkit.dumps(SPEC | {"data": {"path": "data.npz"}}))
    assert cli("simulate", home / "spec.toml", "--out", out).status == 0
    before = contents(out)
    refused = cli("simulate", home / "spec.toml", "--out", out)
    assert (refused.status, contents(out)) == (2, before) and "--resume" in refused.err

    home = shutil.move(home, tmp_path / "after")
    resume = ("simulate", home / "spec.toml", "--out", home / "run", "--resume")
    assert cli(*resume, "--set", "training.rounds=4", "--json").json["privacy"]["charges"] == 4

    (home / "run/ledger.sqlite").unlink()
    before = contents(home / "run")
    assert (cli(*resume).status, contents(home / "run")) == (2, before)
