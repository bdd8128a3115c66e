"""What a search costs."""

import math
from pathlib import Path

import pytest
from runs.small_run import filter_epsilon
from toys import blobs

import hushfed
from hushfed.privacy.mechanism import CentralGaussian
from hushfed.privacy.second_accountant import gaussian_epsilon
from hushfed.runs.folder import RunFolder
from hushfed.simulation.api import train_in
from hushfed.studies import cost, trials
from hushfed.studies.grid import parse_grid
from hushfed.studies.planning import plan_search

PRIVATE = {"aggregation.clip": 1.0, "privacy.delta": 1e-5, "privacy.noise_multiplier": 2.0}


def planned_price(path, *axes, folds):
    search = plan_search(path, {}, parse_grid(axes, {}, folds), folds)
    return cost.bill_for(search.trials, folds, rehearsal=False).price, search


def test_five_points_in_three_folds_are_the_references_ten_runs(write_spec):
    path = write_spec(PRIVATE | {"training.rounds": 100, "training.cohort": 3}, blobs(30))
    price, search = planned_price(path, "training.lr=1,2,3,4,5", folds=3)
    assert search.trials[0].terms.claim.epsilon(100) == pytest.approx(2.337460, rel=1e-3)
    assert (price.runs_composed, price.adjacency, price.amplified) == (10, "add-remove", True)
    assert price.epsilon == pytest.approx(8.279567, rel=2e-4)
    assert price.epsilon_recomputed == pytest.approx(8.279567, abs=0.02)
    assert price.epsilon_cohort_known == pytest.approx(gaussian_epsilon(1000**0.5 / 2, 1e-5))


def test_the_price_covers_the_rounds_that_ran_for_the_worst_client(write_spec, sweep, monkeypatch):
    """Counted where the noise is added, from the clients that each trial really holds."""
    mu_squared, present = dict.fromkeys(range(1, 13), 0.0), []
    run, release = trials.run_simulation, CentralGaussian.release

    def running(setup, *rest):
        present[:] = setup.dataset.clients.sizes  # Each client has its own size.
        return run(setup, *rest)

    def releasing(mechanism, *rest):
        for client in present:
            mu_squared[client] += mechanism.multiplier**-2
        return release(mechanism, *rest)

    monkeypatch.setattr(trials, "run_simulation", running)
    monkeypatch.setattr(CentralGaussian, "release", releasing)
    write_spec(PRIVATE | {"seed": None, "privacy.epsilon": 3.0}, blobs(12, list(range(1, 13))))
    found = sweep("privacy.noise_multiplier=2,5", "training.rounds=1,4", folds=3).json

    assert {row["folds"][0]["rounds"] for row in found["rows"]} == {1, 2, 4}  # One is cut short.
    expected = gaussian_epsilon(math.sqrt(max(mu_squared.values())), 1e-5)
    assert found["privacy"]["epsilon"] == pytest.approx(expected)
    said = " ".join(found["statement"])
    assert "scores are exact" in said and "Papernot–Steinke discount does not apply" in said
    assert not found["privacy"]["rehearsal"] and "rehearsal" not in said


def test_a_seeded_search_is_called_a_rehearsal(write_spec, sweep):
    write_spec(PRIVATE)
    found = sweep("training.lr=0.1").json
    assert found["privacy"]["rehearsal"] and "not private from" in " ".join(found["statement"])


def test_a_calibrated_trial_spends_the_specs_epsilon(write_spec):
    settings = {"privacy.noise_multiplier": None, "privacy.epsilon": 2.0}
    _, search = planned_price(write_spec(PRIVATE | settings), "training.rounds=2,7", folds=2)
    spent = [trial.terms.claim.epsilon(trial.terms.rounds) for trial in search.trials]
    assert spent == pytest.approx([2] * 4, rel=1e-3) and max(spent) <= 2


def test_aborts_that_no_longer_fit_in_delta_end_the_credit_for_sampling(write_spec):
    settings = {"training.cohort": 80, "training.min_cohort": 2, "privacy.noise_multiplier": 0.8}
    path = write_spec(PRIVATE | settings | {"training.rounds": 10}, blobs(160, rows=1))
    price, search = planned_price(path, "training.lr=1,2,3,4", folds=2)
    assert search.trials[0].terms.claim.claims_amplification(10)
    assert (price.amplified, price.adjacency) == (False, "zero-out")
    assert price.epsilon == pytest.approx(gaussian_epsilon(40**0.5 / 0.8, 1e-5))


@pytest.mark.parametrize(
    ("settings", "mu_squared"),
    [
        ({"privacy.trust": "local"}, 2 * 4 / 4),
        ({"training.max_participations": 1}, 1 / 4),
        ({"schedule": {"from_round": [2], "noise": [0.5]}}, 1 / 4 + 1),
        ({"privacy.unit": "example", "training.batch_size": "full"}, 2 / 4),
    ],
)
def test_other_mechanisms_compose_alike(write_spec, settings, mu_squared):
    price, _ = planned_price(write_spec(PRIVATE | settings), "training.lr=1,2", folds=3)
    assert price.epsilon == pytest.approx(gaussian_epsilon((4 * mu_squared) ** 0.5, 1e-5))


def test_a_starting_model_counts_once(write_spec, sweep):
    train_in(RunFolder(Path("parent")), hushfed.load_spec(write_spec(PRIVATE)))
    write_spec(PRIVATE | {"model.init": "parent"})
    found = sweep("training.lr=0.1,0.2").json["privacy"]
    assert found["epsilon_inherited"] == pytest.approx(gaussian_epsilon(0.5**0.5, 1e-5))
    assert found["epsilon"] == pytest.approx(min(filter_epsilon(1.5, n) for n in range(2, 30)))


def test_adjacencies_are_not_mixed(write_spec, sweep):
    write_spec(PRIVATE | {"training.cohort": 4, "privacy.amplification": False})
    done = sweep("training.sampling=poisson,fixed")
    assert done.status == 2 and "do not add up" in done.json["error"]


def test_nothing_trains_on_a_price_that_the_second_accountant_rejects(
    write_spec, sweep, monkeypatch
):
    monkeypatch.setattr(cost, "epsilon_of", lambda *_: 0.5)
    write_spec(PRIVATE)
    done = sweep("training.lr=0.1,0.2")
    assert (done.status, Path("out").exists()) == (1, False)
    assert "second accountant" in done.json["error"]
