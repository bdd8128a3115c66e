"""Evaluation on the clients, and stopping early on it."""

import math

import numpy as np
import pytest
import torch
from privacy.watching import MECHANISMS, Spy
from torch import nn
from toys import Constant, blobs, round_log, senders

import hushfed
from hushfed.runs.checkpoint import read_checkpoint
from hushfed.runs.ledger import read_chain

OWN_ROWS = {"data.holdout": 0.5, "data.holdout_by": "rows", "evaluation.window": 1}
PRIVATE = {"privacy.delta": 1e-5, "privacy.noise_multiplier": 0.1, "aggregation.clip": 1.0}
FAINT = PRIVATE | {"privacy.noise_multiplier": 1e-3}


def simulate(settings, out=None, model=None, resume=False):
    spec = hushfed.load_spec({"seed": 0, "training": {"rounds": 1}}, settings)
    data = hushfed.Federation.from_tensors(**blobs(rows=8))
    return hushfed.simulate(spec, model, data, out=out, resume=resume).summary


@pytest.mark.parametrize("hiding", [{}, {"secure_aggregation": {}}, MECHANISMS["secure"] | FAINT])
def test_the_clients_scores_are_the_central_evaluations(hiding):
    torch.manual_seed(0)
    settings = OWN_ROWS | {"server.lr": 0.0, "evaluation.max_loss": 50.0} | hiding
    summary = simulate(settings, model=nn.Linear(4, 3))
    for name, slack in (("accuracy", 1e-3), ("loss", 0.05)):
        assert summary["client_quality"][name] == pytest.approx(summary["quality"][name], abs=slack)


def test_held_out_examples_that_score_each_round_do_not_score_the_final_model_too():
    settings = PRIVATE | {"data.holdout": 0.5, "data.holdout_by": "rows", "privacy.unit": "example"}
    settings |= {"training.batch_size": "full", "privacy.noise_multiplier": 1e-2}
    (stage,) = simulate(settings)["privacy"]["stages"]
    assert stage["name"] == "evaluate"

    assert not simulate(settings | OWN_ROWS)["privacy"]["stages"]
    with pytest.raises(hushfed.SpecError, match="evaluation-needs-held-out-units"):
        simulate(settings | OWN_ROWS | {"privacy.evaluate": True})


def with_scores(spy):
    """The noised sum of one round, with the scores at a third of the clip."""
    (seen,) = spy.rounds
    return np.r_[seen.release.mean * seen.release.count, np.array(seen.release.scores) / 3]


@pytest.mark.parametrize("name", ["all", "blt", "local", "secure", "distributed"])
def test_scores_and_update_together_have_the_noise_that_is_charged(name, monkeypatch, tmp_path):
    settings = MECHANISMS[name] | OWN_ROWS | {"training.sampling": "all", "seed": 2}
    settings |= {"privacy.min_separation": 1, "privacy.noise_multiplier": 1.0}
    # The worst client is at the clip, and its loss of 1e9 at the ceiling.
    quiet, loud = (
        Spy().run(monkeypatch, tmp_path / str(sent), settings, [0.0, 0.0, sent], padding=20_000)
        for sent in (0.0, 1e9**0.5)
    )
    quiet, loud = map(with_scores, (quiet, loud))
    longest = math.hypot(1, 1 / 3)
    noises = {"local": 3, "distributed": 3 / 1}.get(name, 1)
    assert quiet.std() == pytest.approx(longest * math.sqrt(noises), rel=0.02)
    # Without noise its scores would go from (1, -1, -1) to (1, 1, 1), over √3 and times a third.
    shift = loud - quiet
    assert shift[[0, -3, -2, -1]] == pytest.approx([1, 0, *[2 / 27**0.5] * 2], abs=2e-3)
    assert np.abs(quiet[-3:] - np.array([3, -3, -3]) / 27**0.5).min() > 1e-3


def test_under_dp_sgd_each_client_noises_its_scores_as_it_does_its_steps(tmp_path):
    settings = OWN_ROWS | PRIVATE | {"privacy.unit": "example", "privacy.noise_multiplier": 2.0}
    settings |= {"training.rounds": 60, "training.batch_size": "full", "training.local_epochs": 4}
    settings |= {"training.min_examples": 3}
    spec = hushfed.load_spec(
        {"seed": 0, "server": {"lr": 0.0}}, settings | {"evaluation.window": 60}
    )
    hushfed.simulate(spec, Constant(), senders([0.0], 6), out=tmp_path)
    scores = np.array(read_checkpoint(tmp_path / "checkpoint.safetensors")[1]["server/scores"])
    exact = 4 * 3 * np.array([1, -1, -1]) / math.sqrt(3)  # Four steps over three held-out rows.
    assert (scores - exact).mean() == pytest.approx(0, abs=1)
    assert (scores - exact).std() == pytest.approx(2 * math.sqrt(4), rel=0.2)


def test_a_run_stops_its_patience_after_its_best_round(tmp_path):
    settings = {"data.holdout": 0.3, "training.rounds": 200, "training.cohort": 3}
    settings |= {"training.lr": 3.0, "early_stopping.patience": 3, "run.evaluate_every": 1}
    summary = simulate(settings, tmp_path)
    losses = [line["quality"]["loss"] for line in round_log(tmp_path)]
    assert summary["stopped"] == "early" and len(losses) == np.argmin(losses) + 1 + 3 < 200
    assert simulate(settings, tmp_path, resume=True)["rounds"] == summary["rounds"]


@pytest.mark.parametrize("seed", [0, None])
def test_stopping_early_refunds_nothing(seed, tmp_path):
    settings = OWN_ROWS | PRIVATE | {"training.rounds": 40, "server.lr": 0.0, "seed": seed}
    settings |= {"early_stopping": {"patience": 1, "watch": "clients"}}
    whole = simulate(settings | {"early_stopping": None})["privacy"]["epsilon"]
    for resume in (False, True):
        summary = simulate(settings, tmp_path, resume=resume)
        assert summary["stopped"] == "early" and summary["rounds"]["completed"] < 20
        assert summary["privacy"]["epsilon"] == whole
        assert read_chain(tmp_path / "ledger.sqlite").priced == 40
        assert hushfed.verify(tmp_path).ok


@pytest.mark.parametrize("watch", ["test", "clients"])
def test_early_stopping_keeps_the_best_model_also_across_a_resume(watch, tmp_path):
    settings = OWN_ROWS | {"training.rounds": 200, "training.cohort": 5, "training.lr": 3.0}
    settings |= {"early_stopping": {"patience": 3, "watch": watch}, "run.evaluate_every": 1}
    summary = simulate(settings, tmp_path)
    key = "quality" if watch == "test" else "client_quality"
    losses = [line[key]["loss"] for line in round_log(tmp_path)]
    assert summary[key]["loss"] == min(losses) < losses[-1]
    # Clients score the model that they are sent, which is that of the round before.
    best = np.argmin(losses) + (watch == "test")
    shorter = simulate(settings | {"early_stopping": None, "training.rounds": best})
    assert summary["quality"] == shorter["quality"]
    assert simulate(settings, tmp_path, resume=True)["quality"] == shorter["quality"]
