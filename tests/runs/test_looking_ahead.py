"""Several threads draw a round during the one before. One never does, so it is the reference."""

import itertools

import pytest
from privacy.watching import Spy
from runs.small_run import UNSEEDED, charges, train, weights
from toys import round_log

from hushfed.rounds import draws
from hushfed.rounds.client import LocalTraining
from hushfed.runs.checkpoint import read_checkpoint
from hushfed.simulation.fleet import SimulatedFleet

BASE = {"training.rounds": 6, "run.engine": "fused"}
RATES = {"download_mbps": 1.0, "upload_mbps": 1.0, "examples_per_second": 1.0, "spread": 0.5}
CASES = {
    "plain": {},
    "loop": {"run.engine": "loop"},
    "limit": {"training.max_participations": 2},
    "schedule": {"schedule": {"from_round": [3], "cohort": [8], "noise": [2.0]}},
    "adaptive clip": {"aggregation.clip": "adaptive"},
    "dropout": {"population.dropout": 0.7},
    "clock": {"population.devices.all": RATES, "population.deadline": 3.0},
    "local noise": {"privacy.trust": "local"},
    "budget": {"training.rounds": 30, "privacy.epsilon": 7.0},
    "controller": {"controller.max_cohort": 9, "privacy.epsilon": 30.0},
    "correlated": {
        "privacy.noise": "blt",
        "privacy.min_separation": 2,
        "training.sampling": "fixed",
    },
}


@pytest.fixture(params=["short", "long"])
def noise_length(request, monkeypatch):
    if request.param == "long":
        monkeypatch.setattr(draws, "LONG_NOISE", 1)


def outcome(folder):
    arrays = read_checkpoint(folder / "checkpoint.safetensors")[1]
    stored = {name: array.tobytes() for name, array in arrays.items()}
    return weights(folder), round_log(folder), stored, charges(folder)


@pytest.mark.parametrize("case", CASES)
def test_it_changes_nothing_that_a_run_stores(case, noise_length, tmp_path, monkeypatch):
    expected, expect = [], SimulatedFleet.expect
    monkeypatch.setattr(SimulatedFleet, "expect", lambda *a: expected.append(a[1]) or expect(*a))
    train(tmp_path / "one", BASE | CASES[case])
    assert not expected
    summary = train(tmp_path / "two", BASE | CASES[case] | {"run.threads": 2})
    assert outcome(tmp_path / "two") == outcome(tmp_path / "one")
    assert bool(expected) == (case not in ("controller", "correlated"))
    assert (summary["stopped"] == "budget") == (case == "budget")


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    settings = BASE | CASES["limit"] | CASES["clock"] | {"run.threads": 2}
    train(tmp_path / "whole", settings)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "broken", settings, observe=lambda now: 1 / (3 - now.round))
    train(tmp_path / "broken", settings, resume=True)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_no_cohort_or_noise_serves_twice(noise_length, tmp_path, monkeypatch):
    spy = Spy()
    spy.attach(monkeypatch)
    settings = BASE | UNSEEDED | {"run.threads": 2, "training.cohort": 50, "training.lr": 0.0}
    train(tmp_path, settings, clients=100)
    assert len({tuple(cohort) for cohort in spy.cohorts}) == 6
    assert all((a != b).mean() > 0.8 for a, b in itertools.combinations(spy.updates, 2))


def test_a_block_that_was_readied_is_not_readied_again(tmp_path, monkeypatch):
    keys, ready = [], LocalTraining.ready
    monkeypatch.setattr(LocalTraining, "ready", lambda *a: keys.append(a[1]) or ready(*a))
    train(tmp_path, BASE | {"run.threads": 2, "training.sampling": "all"})
    assert len(keys) == len(set(keys)) == 6
