"""Check-in rounds: who gets a place, what they cost, and a round that is left open."""

import math
import shutil

import numpy as np
import pytest
import torch
from scipy.stats import norm
from toys import blobs
from visits import spec_for, visits

import hushfed
from hushfed.rounds.fleet import RoundLeftOpen
from hushfed.simulation.fleet import SimulatedFleet
from hushfed.simulation.population.arrivals import Arrivals
from hushfed.simulation.population.turnout import Clock

SPEC = {
    "training": {"sampling": "check-in", "cohort": 5, "rounds": 6, "max_participations": 2},
    "aggregation": {"clip": 0.1},
    "privacy": {"delta": 1e-5, "noise_multiplier": 3.0, "min_separation": 2},
    "population": {"size": 20},
}


def run(out, settings=None):
    data = hushfed.Federation.from_tensors(**blobs())
    return hushfed.simulate(hushfed.load_spec(SPEC, settings), data=data, out=out, resume=True)


def test_no_unit_gets_more_than_its_turns():
    arrivals = Arrivals(Clock(hushfed.load_spec(SPEC), np.ones(20), np.ones(20), None, 0, 0))
    taken = np.array([np.isin(range(20), arrivals.fill(n, 0.0).completing) for n in range(1, 7)])

    assert (taken.sum(1) == 5).all()
    assert taken.sum(0).max() == 2
    assert not (taken[1:] & taken[:-1]).any()


def test_epsilon_is_that_of_the_participations_with_no_credit_for_sampling(tmp_path):
    privacy = run(tmp_path).summary["privacy"]

    mu, epsilon = math.sqrt(2) / 3, privacy["epsilon"]
    delta = norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
    assert delta == pytest.approx(1e-5, rel=1e-3)
    assert (privacy["adjacency"], privacy["amplified"]) == ("zero-out", False)
    assert hushfed.verify(tmp_path).ok


@pytest.mark.parametrize("noise", ["independent", "blt"])
def test_an_open_round_is_taken_up_under_its_charge_and_a_closed_one_never(
    tmp_path, monkeypatch, noise
):
    def stopping(fleet, request, invited, receipt, real=SimulatedFleet.sum):
        if request.round == 6:
            raise RoundLeftOpen
        return real(fleet, request, invited, receipt)

    out, settings = tmp_path / "run", {"privacy.noise": noise}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SimulatedFleet, "sum", stopping)
        run(out, settings)
    shutil.copy(out / "checkpoint.safetensors", tmp_path / "older")

    summary = run(out, settings).summary
    assert (summary["rounds"]["completed"], summary["privacy"]["charges"]) == (6, 6)
    assert hushfed.verify(out).ok

    shutil.copy(tmp_path / "older", out / "checkpoint.safetensors")
    with pytest.raises(hushfed.RunError, match="older than the ledger"):
        run(out, settings)


def test_trees_scale_and_evaluation_run_in_check_in_rounds(tmp_path):
    settings = {"training.sampling": "check-in", "training.cohort": 600, "privacy.epsilon": 4.0}
    summary = hushfed.simulate(
        spec_for(tmp_path, visits(), "stay", settings), out=tmp_path / "run"
    ).summary

    assert summary["quality"]["auc"] > 0.85
    assert summary["private_quality"]["auc"]["value"] > 0.8
    assert hushfed.verify(tmp_path / "run").ok


def test_a_release_that_a_users_algorithm_has_seen_is_never_drawn_again(tmp_path):
    seen = []

    class FailsOnce(hushfed.Algorithm):
        def start(self):
            return {"mean": torch.zeros(1)}

        def query(self, state):
            return hushfed.Query(length=1)

        def answer(self, query, client):
            return torch.ones(1)

        def update(self, state, release):
            seen.append(release.round)
            if len(seen) == 2:
                raise ValueError("a bug")
            return {"mean": release.mean}

    data = hushfed.Federation.from_tensors(**blobs())
    options = {"data": data, "out": tmp_path, "resume": True, "algorithm": FailsOnce()}
    with pytest.raises(ValueError, match="a bug"):
        hushfed.simulate(hushfed.load_spec(SPEC), **options)
    hushfed.simulate(hushfed.load_spec(SPEC), **options)

    assert seen == [1, 2, 3, 4, 5, 6]
    assert hushfed.verify(tmp_path).ok
