"""Canaries against exact ε and planted faults, membership, and the difference of two sums."""

from dataclasses import replace

import numpy as np
import pytest
from privacy.specs import private_spec
from privacy.watching import HELPER, MECHANISMS
from toys import Constant, senders

import hushfed
from hushfed.leakage.canaries import audit_canaries, lower_bound
from hushfed.leakage.differencing import audit_differences
from hushfed.leakage.membership import audit_membership
from hushfed.privacy import mechanism
from hushfed.privacy.noise import add_noise
from hushfed.rounds.secure_sum import SecureSum
from hushfed.simulation.setup import set_up
from hushfed.updates.clipping import Clipper

SAMPLED = {"training.rounds": 10, "training.cohort": 200}


def canaries(epsilon, settings=None, clients=2000, effort=1.0):
    budget = {"seed": 0, "privacy.noise_multiplier": None, "privacy.epsilon": epsilon}
    spec = private_spec(budget | (settings or {}))
    return audit_canaries(set_up(spec, Constant(), senders([0.0] * clients, 2)), effort)


def weaken_noise(monkeypatch, share):
    def weak(total, deviation, stream):
        return add_noise(total, deviation * share, stream) if share else total.double()

    monkeypatch.setattr(mechanism, "add_noise", weak)


@pytest.mark.parametrize("epsilon", [1.0, 4.0, 8.0])
def test_the_estimate_is_the_exact_epsilon_of_a_gaussian_release(epsilon):
    found = canaries(epsilon)
    assert found.estimate == pytest.approx(epsilon, rel=0.2)
    assert 0.2 * epsilon < found.lower_bound < found.claimed <= epsilon < found.ceiling


@pytest.mark.parametrize("fault", ["no noise", "a tenth of the noise", "no clip"])
@pytest.mark.parametrize(("epsilon", "settings"), [(1.0, {}), (8.0, {}), (4.0, SAMPLED)])
def test_a_planted_fault_is_flagged(fault, epsilon, settings, monkeypatch):
    if fault == "no clip":
        partial_sum = Clipper.partial_sum
        monkeypatch.setattr(
            Clipper, "partial_sum", lambda b, *rest: partial_sum(replace(b, clip=None), *rest)
        )
    else:
        weaken_noise(monkeypatch, 0.1 if "tenth" in fault else 0)
    found = canaries(epsilon, settings, effort=0.1)
    assert found.lower_bound > found.claimed
    assert "do not rely" in " ".join(found.findings())


@pytest.mark.parametrize("name", ["fixed", "adaptive", "blt", "local", "dp-sgd", "distributed"])
def test_each_mechanism_passes_with_its_noise_and_fails_without(name, monkeypatch):
    settings = {"training.rounds": 2, "training.cohort": 100} | MECHANISMS[name]
    honest = canaries(1.0, settings, clients=200, effort=0.02)
    assert honest.lower_bound < honest.claimed < honest.ceiling
    weaken_noise(monkeypatch, 0)
    monkeypatch.setattr(mechanism, "on_grid", lambda total, *_: total.double())
    monkeypatch.setattr(SecureSum, "noise_share", 0.0)
    assert canaries(1.0, settings, clients=200, effort=0.02).lower_bound > 1.0


@pytest.mark.parametrize("noise", ["independent", "blt"])
def test_a_helper_that_adds_no_noise_is_flagged_though_the_coordinator_adds_its_own(
    noise, monkeypatch
):
    settings = HELPER | {"training.rounds": 2, "training.cohort": 100, "privacy.noise": noise}
    honest = canaries(1.0, settings, clients=200, effort=0.02)
    assert honest.lower_bound < honest.claimed < honest.ceiling
    monkeypatch.setattr("hushfed.secagg.helper._standard_normal", lambda size, _: np.zeros(size))
    assert canaries(1.0, settings, clients=200, effort=0.02).lower_bound > 1.0


def test_two_sums_with_a_helper_differ_by_a_client_unless_it_adds_noise():
    settings = HELPER | {"seed": 0, "training.cohort": 4, "privacy.noise_multiplier": None}
    spec = private_spec(settings | {"privacy.epsilon": 1.0}, width=200)
    updates = np.random.default_rng(0).normal(size=(12, 200))
    setup = set_up(spec, Constant(200), senders(updates, 2))
    quiet, noised = audit_differences(setup, setup.first_state().params)
    assert quiet.score > 0.999 and abs(noised.score) < 0.15


def test_pure_noise_raises_at_most_one_false_alarm_in_twenty():
    rng = np.random.default_rng(0)
    bounds = [lower_bound(*rng.normal(size=(2, 500)), 1e-5) for _ in range(400)]
    assert np.mean(np.array(bounds) > 0) <= 0.05


def test_the_bound_on_randomised_response_nears_its_epsilon_from_below():
    rng, truthful = np.random.default_rng(0), np.e**2 / (1 + np.e**2)
    scores = [(rng.random(40_000) < p).astype(float) for p in (truthful, 1 - truthful)]
    assert 1.9 < lower_bound(*scores, 0.0) < 2


def memorising(settings):
    """Labels are coin flips, so all that a model learns is who its members are."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(600, 300)).astype("f4"), rng.integers(2, size=600)
    data = hushfed.Federation.from_tensors(x, y, np.arange(600) // 4)
    spec = hushfed.load_spec({"seed": 0, "training": {"rounds": 20, "lr": 1.0}}, settings)
    return set_up(spec, None, data)


@pytest.mark.parametrize("holdout", [0.0, 0.4])
def test_membership_shows_in_an_overfitted_model_and_stays_within_epsilon(holdout):
    plain = audit_membership(memorising({"data.holdout": holdout}), None, 1.0)
    assert plain.low > 0.85 and plain.limit is None
    private = {"privacy": {"epsilon": 1.0, "delta": 1e-5}, "aggregation.clip": 0.1}
    found = audit_membership(memorising(private | {"data.holdout": holdout}), None, 1.0)
    assert found.auc < found.limit == pytest.approx(np.e / (1 + np.e), abs=1e-3)


def test_a_checkpoint_is_used_only_where_the_run_left_clients_out():
    for holdout in (0.4, 0.0):
        setup = memorising({"data.holdout": holdout})
        found = audit_membership(setup, (setup.learner.layout.read(setup.learner.module), 7), 1.0)
        assert (found.retrained, found.rounds) == ((False, 7) if holdout else (True, 20))
        assert (found.low < 0.5 < found.high) == bool(holdout)


@pytest.mark.parametrize("name", ["poisson", "local", "dp-sgd", "distributed"])
def test_two_sums_give_a_client_away_until_there_is_noise(name):
    private = {"privacy": {"epsilon": 1.0, "delta": 1e-5}, "aggregation.clip": 1.0}
    setup = memorising(private | MECHANISMS[name])
    quiet, noisy = audit_differences(setup, setup.learner.layout.read(setup.learner.module))
    assert quiet.score > 0.999 and abs(quiet.prior_only) < 0.2 and abs(noisy.score) < 0.1
