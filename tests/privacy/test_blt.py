import shutil
from itertools import combinations

import msgspec
import numpy as np
import pytest
import torch
from privacy.figures import BLT_CASES, BLT_COEFFICIENTS, BLT_IMPULSE_RESPONSE
from privacy.specs import planned
from privacy.watching import HUGE, Crash, Spy, gaussian_mu
from runs.small_run import train, weights
from scipy.linalg import toeplitz

import hushfed
from hushfed.privacy import calibration, mechanism
from hushfed.privacy.blt import REFERENCE, Blt, fitted, squared_sensitivity
from hushfed.privacy.second_accountant import recount_known
from hushfed.runs.ledger import read_chain


def limits(separation, participations, sampling="fixed"):
    return {
        "privacy.noise": "blt",
        "privacy.min_separation": separation,
        "training.max_participations": participations,
        "training.sampling": sampling,
    }


def covariance(spy):
    """Of the noise on the sums, between rounds."""
    return np.cov(spy.updates[:, 1:] * spy.rounds[0].mechanism.sampler.cohort)


def shift_in_deviations(shift, spy):
    return np.sqrt(shift @ np.linalg.solve(covariance(spy), shift))


@pytest.mark.parametrize("case", BLT_CASES, ids=str)
def test_the_reference_cases_through_plan(case):
    rounds, separation, participations, z, squared, rho, epsilon = case
    privacy = planned(10**6, 100, z, rounds, 1e-10, limits(separation, participations))["privacy"]
    assert privacy["epsilon"] == privacy["epsilon_cohort_known"] == pytest.approx(epsilon, abs=1e-7)
    assert (privacy["adjacency"], privacy["amplified"]) == ("zero-out", False)
    found = squared_sensitivity(rounds, separation, participations)
    assert (found, found / 2 / z**2) == pytest.approx((squared, rho), rel=1e-10)


def test_the_separation_alone_bounds_the_participations():
    privacy = planned(10**6, 100, 1.0, 100, 1e-10, limits(50, None))["privacy"]
    assert (privacy["participations"], privacy["epsilon"]) == (2, pytest.approx(18.69782078))
    assert squared_sensitivity(100, 2**40, 1) == pytest.approx(2.661977201556789)


def test_the_reference_coefficients_and_impulse_response(monkeypatch, tmp_path):
    squares = np.diff([squared_sensitivity(rounds, 9, 1) for rounds in range(7)])
    assert np.sqrt(squares) == pytest.approx(BLT_COEFFICIENTS, rel=1e-12)
    monkeypatch.setattr(calibration, "fitted", lambda *_: REFERENCE)
    impulse = iter([1.0] + [0.0] * 5)
    monkeypatch.setattr(
        mechanism, "standard_normal", lambda size, _: torch.full([size], next(impulse)).double()
    )
    settings = limits(1, None, "all") | {"training.rounds": 6}
    spy = Spy().run(monkeypatch, tmp_path, settings, [0.0], padding=1)
    assert spy.updates[:, 0] == pytest.approx(BLT_IMPULSE_RESPONSE, abs=2**-17)


def test_the_first_client_shifts_the_whole_run_by_what_is_charged(monkeypatch, tmp_path):
    settings = limits(3, 3) | {"seed": 0, "training.rounds": 12, "training.cohort": 1}
    settings |= {"aggregation.clip": 0.3, "privacy.noise_multiplier": 1.7}
    zeros = Spy().run(monkeypatch, tmp_path / "zeros", settings, [0.0] * 3)
    updates = HUGE * (np.arange(3) == zeros.cohorts[0])
    shifted = Spy().run(monkeypatch, tmp_path / "shifted", settings, updates)
    shift = (shifted.updates - zeros.updates)[:, 0]
    assert shift == pytest.approx([0.3, 0, 0] * 3 + [0] * 3, abs=1e-4)
    charged = gaussian_mu(shifted.summary.privacy.epsilon)
    assert shift_in_deviations(shift, zeros) == pytest.approx(charged, rel=0.015)
    claim = read_chain(tmp_path / "zeros/ledger.sqlite").opened.claim
    assert recount_known(claim, 12, 3)[0].mu_squared == pytest.approx(9.486088480832104 / 1.7**2)
    # What it is for: less noise piles up in the model than from 12 independent draws.
    assert zeros.updates.sum(axis=0).std() < 0.5 * 12**0.5 * 1.7 * 0.3


@pytest.mark.parametrize("sampling", ["fixed", "poisson"])
def test_limits_and_guarantee_outlast_crashes_and_an_old_checkpoint(
    sampling, monkeypatch, tmp_path
):
    settings = limits(3, 4, sampling) | {"training.rounds": 10, "training.cohort": 3}
    spy, checkpoint = Spy(crashes_at=(1, 4, 5, 9)), tmp_path / "checkpoint.safetensors"
    for crash in spy.crashes_at:
        with pytest.raises(Crash):
            spy.run(monkeypatch, tmp_path, settings, [0.0] * 9)
        if crash == 4:
            older = checkpoint.read_bytes()
    checkpoint.write_bytes(older)
    privacy = spy.run(monkeypatch, tmp_path, settings, [0.0] * 9).summary.privacy
    assert privacy.charges == len(spy.rounds) == 17
    joined = np.array([[client in cohort for cohort in spy.cohorts] for client in range(9)])
    assert joined.sum(axis=1).max() == privacy.participations == 4
    assert all((np.diff(np.flatnonzero(rounds)) >= 3).all() for rounds in joined)
    # Against someone who saw the lost rounds too: each has fresh noise, and ε covers them all.
    assert np.linalg.cholesky(covariance(spy)).diagonal() == pytest.approx(1, rel=0.025)
    worst = max(shift_in_deviations(rounds * 1.0, spy) for rounds in joined)
    assert worst < 1.02 * gaussian_mu(privacy.epsilon)
    assert hushfed.verify(tmp_path).problems == []


def test_two_copies_of_a_folder_never_share_their_next_noise(monkeypatch, tmp_path):
    settings, spy = limits(1, None, "all") | {"training.rounds": 2}, Spy()
    spy.run(monkeypatch, tmp_path / "one", settings, [0.0])
    for folder in (shutil.copytree(tmp_path / "one", tmp_path / "other"), tmp_path / "one"):
        spy.run(monkeypatch, folder, settings | {"training.rounds": 3}, [0.0])
    assert (spy.updates[2] - spy.updates[3]).std() == pytest.approx(2**0.5, rel=0.02)


def test_without_its_checkpoint_a_run_cannot_know_its_cohorts_and_stops(monkeypatch, tmp_path):
    settings = limits(2, None) | {"training.rounds": 2, "training.cohort": 1}
    spy = Spy().run(monkeypatch, tmp_path, settings, [0.0] * 2, padding=1)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(hushfed.RunError, match="checkpoint"):
        spy.run(monkeypatch, tmp_path, settings | {"training.rounds": 4}, [0.0] * 2, padding=1)
    assert len(spy.rounds) == 2


def errors_at_one_epsilon(blt, rounds, separation, participations):
    """The variance of each sum of releases, from the matrices written out."""
    later = [np.dot(blt.scales, np.power(blt.decays, i)) for i in range(rounds - 1)]
    matrix = np.tril(toeplitz([1.0, *later]))
    variances = np.square(np.linalg.inv(matrix).cumsum(axis=0)).sum(axis=1)
    shift = matrix[:, : separation * participations : separation].sum(axis=1)
    return variances * (shift @ shift)


@pytest.mark.parametrize("rounds", [2, 7, 60, 400])
@pytest.mark.parametrize(("separation", "most"), [(1, 400), (1, 3), (4, 100), (20, 2), (400, 1)])
@pytest.mark.parametrize("at_same_cost", [False, True])
def test_a_fit_has_no_more_error_than_the_reference(rounds, separation, most, at_same_cost):
    limits = rounds, separation, min(most, -(-rounds // separation))
    found = fitted(*limits, at_same_cost)
    after, before = (errors_at_one_epsilon(blt, *limits) for blt in (found, REFERENCE))
    assert after.max() <= before.max() and after.mean() <= before.mean()
    if limits[2] >= 15:
        assert after.mean() < 0.92 * before.mean()
    if at_same_cost:
        assert squared_sensitivity(*limits, found) <= squared_sensitivity(*limits) * (1 + 1e-12)


def test_no_allowed_choice_of_rounds_costs_more_than_a_fit_is_charged():
    blt = fitted(12, 3, 3, False)
    later = [np.dot(blt.scales, np.power(blt.decays, i)) for i in range(11)]
    matrix = np.tril(toeplitz([1.0, *later]))
    allowed = (list(c) for c in combinations(range(12), 3) if (np.diff(c) >= 3).all())
    worst = max(np.square(matrix[:, chosen].sum(axis=1)).sum() for chosen in allowed)
    assert worst == pytest.approx(squared_sensitivity(12, 3, 3, blt))
    assert worst < 0.9 * squared_sensitivity(12, 3, 3)


@pytest.mark.parametrize(
    "blt", [[[0.5], [1.1]], [[1.01], [0.5]], [[0.5], [-0.1]], [[0.5, 0.5], [0.6, 0.6]], [[0.5], []]]
)
def test_parameters_for_which_the_sensitivity_is_not_proven_are_refused(blt):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(dict(zip(("decays", "scales"), blt, strict=True)), Blt)


def test_a_fitted_run_has_less_noise_at_its_epsilon_and_is_charged_for_what_ran(
    monkeypatch, tmp_path
):
    settings = limits(3, 4) | {"seed": 0, "training.rounds": 12, "training.cohort": 1}
    settings |= {"privacy.noise_multiplier": None, "privacy.epsilon": 4.0}
    fit = Spy().run(monkeypatch, tmp_path / "fit", settings, [0.0] * 3)
    monkeypatch.setattr(calibration, "fitted", lambda *_: REFERENCE)
    fixed = Spy().run(monkeypatch, tmp_path / "fixed", settings, [0.0] * 3)
    for spy in (fit, fixed):
        shift = shift_in_deviations(np.array([1.0, 0, 0] * 4), spy)
        assert shift == pytest.approx(gaussian_mu(4.0), rel=0.015)
    assert fit.updates.cumsum(axis=0).std() < 0.9 * fixed.updates.cumsum(axis=0).std()
    found = hushfed.verify(tmp_path / "fit")
    assert (found.status, found.epsilon_recomputed) == ("verified", pytest.approx(4, rel=1e-3))


def test_a_run_that_began_with_the_reference_resumes_with_it(monkeypatch, tmp_path):
    def crash(progress):
        if progress.round == 3:
            raise Crash

    settings = limits(2, None) | {"training.rounds": 8}
    with monkeypatch.context() as patch:
        patch.setattr(calibration, "fitted", lambda *_: REFERENCE)
        train(tmp_path / "whole", settings)
        with pytest.raises(Crash):
            train(tmp_path / "parts", settings, observe=crash)
    train(tmp_path / "parts", settings, resume=True)
    train(tmp_path / "fit", settings)
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole") != weights(tmp_path / "fit")
    assert hushfed.verify(tmp_path / "parts").status == "verified"


def test_a_stated_multiplier_buys_the_rounds_that_it_bought_with_the_reference(monkeypatch):
    def bought():
        settings = limits(5, None) | {"privacy.epsilon": 6.0}
        privacy = planned(10**6, 100, 9.0, 10**6, 1e-10, settings)["privacy"]
        return privacy["charges"], pytest.approx(privacy["epsilon"])

    fit = bought()
    monkeypatch.setattr(calibration, "fitted", lambda *_: REFERENCE)
    assert fit == bought() and 20 < fit[0] < 200
