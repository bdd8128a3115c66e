"""Distributed trust: the Skellam bound, and the noise that the honest survivors really add."""

import math

import numpy as np
import pytest
from privacy.specs import planned, private_spec
from privacy.watching import HUGE, MECHANISMS, OVERFLOWING, Spy
from scipy.special import logsumexp
from scipy.stats import skellam
from toys import Constant, round_log, senders

import hushfed
from hushfed.privacy.accounting import divergences, epsilon_of
from hushfed.privacy.costs import Gaussian, Sampled, Skellam
from hushfed.privacy.events import LEAST_SKELLAM_STEPS, PoissonGaussian
from hushfed.privacy.second_accountant import opinion_of

DISTRIBUTED = MECHANISMS["distributed"]
# Variance, L2 and L1 sensitivity, rounds; then one round's divergence at order 2, and ε at 1e-5.
REFERENCE = [
    ((107374182400.0, 65538.50385841899, 67111427.95102105, 10), 0.04000305652647, 2.8142314289),
    ((419430400.0, 4128.434085703682, 4227516.503760571, 10), 0.04063598643683, 2.8395486250),
    ((1638400.0, 573.1038300343141, 328448.0, 10), 0.20046902530193, 7.0972406054),
    ((66571993088.0, 65538.50385841899, 67111427.95102105, 10), 0.06452105891395, 3.6975434098),
    ((16.0, 5.0990195135927845, 20.396078054371138, 1), 1.82068014484983, 6.6351042737),
]


@pytest.mark.parametrize(("terms", "divergence", "epsilon"), REFERENCE)
def test_both_accountants_give_the_reference_figures(terms, divergence, epsilon):
    assert divergences((Skellam(*terms[:3], 1),), (2,))[0] == pytest.approx(divergence)
    assert epsilon_of((Skellam(*terms),), 1e-5) == pytest.approx(epsilon)
    assert opinion_of((Skellam(*terms),), 1e-5, epsilon).epsilon == pytest.approx(epsilon)


@pytest.mark.parametrize(("variance", "shift", "order"), [(4, 1, 2), (16, 3, 4), (400, 10, 8)])
def test_the_bound_is_above_the_true_divergence_and_near_it(variance, shift, order):
    noise, reach = skellam(variance / 2, variance / 2), round(15 * variance**0.5)
    values = np.arange(-reach, reach + order * shift)
    terms = order * noise.logpmf(values - shift) + (1 - order) * noise.logpmf(values)
    true = logsumexp(terms) / (order - 1)
    assert true < divergences((Skellam(variance, shift, shift, 1),), (order,))[0] < 1.7 * true


@pytest.mark.parametrize("longer", [1, 1.5, 256])
def test_the_claim_covers_any_encoding_with_more_steps(longer):
    stated = planned(z=0.5, rounds=3, settings=DISTRIBUTED)["privacy"]["epsilon"]
    l2 = LEAST_SKELLAM_STEPS * longer
    assert 0.999 * stated < epsilon_of((Skellam((l2 / 2) ** 2, l2, l2**2, 3),), 1e-5) <= stated


def test_it_claims_no_amplification_and_names_its_assumption():
    few, many = (
        planned(cohort=cohort, settings=DISTRIBUTED | {"training.sampling": "poisson"})["privacy"]
        for cohort in (20, 500)
    )
    assert few["epsilon"] == many["epsilon"] == few["epsilon_cohort_known"]
    assert (few["trust"], few["adjacency"], few["amplified"]) == ("distributed", "zero-out", False)
    assert few["secure_aggregation"]["max_corrupt"] == 0.1


def test_it_composes_with_the_other_runs_on_a_population():
    shared = (Skellam(1e12, 2e5, 4e10, 10),)
    others = (Sampled(PoissonGaussian(rate=0.1, multiplier=2.0), 50), Gaussian(0.5))
    together = epsilon_of(shared + others, 1e-5)
    assert together > max(epsilon_of(shared, 1e-5), epsilon_of(others, 1e-5)) + 0.5
    assert together > epsilon_of((Gaussian(0.4), *others), 1e-5)  # The exact Gaussian twin.
    assert opinion_of(shared + others, 1e-5, together).epsilon == pytest.approx(together)


@pytest.mark.parametrize("bits", [16, 32])
def test_the_fewest_honest_survivors_add_all_the_noise(bits, monkeypatch, tmp_path):
    # Of ten, two may drop and one collude: seven must carry a variance of 1.
    settings = DISTRIBUTED | {"seed": 1, "training.rounds": 12, "population.dropout": 0.2}
    settings |= {"secure_aggregation.max_dropout": 0.2, "secure_aggregation.bits": bits}
    spy = Spy().run(monkeypatch, tmp_path, settings, [0.0] * 10, padding=10_000)
    log = round_log(tmp_path)
    assert {line["completing"] for line in log} >= {7, 8, 9}
    assert all(line["aborted"] == (line["completing"] < 8) for line in log)
    survivors = np.array([line["completing"] for line in log if not line["aborted"]])
    assert (10 * spy.updates).var(axis=1) == pytest.approx(survivors / 7, rel=0.05)
    assert spy.summary.privacy.charges == 12


def test_the_coordinator_keeps_the_same_records_whatever_was_sent(monkeypatch, tmp_path):
    settings, records = DISTRIBUTED | {"aggregation.weighting": "capped", "aggregation.cap": 9}, []
    for sent in (0.0, HUGE, OVERFLOWING):
        spy = Spy().run(monkeypatch, tmp_path / str(sent), settings, [0.0, 0.0, sent], padding=1)
        records.append((round_log(tmp_path / str(sent)), spy.summary.notes))
    assert records[0] == records[1] == records[2]


def test_calibration_spends_the_budget_and_verify_ties_the_assumption_to_the_spec(tmp_path):
    settings = DISTRIBUTED | {"privacy.noise_multiplier": None, "privacy.epsilon": 2.0}
    result = hushfed.simulate(private_spec(settings), Constant(), senders([1.0] * 4), out=tmp_path)
    assert math.isclose(result.summary["privacy"]["epsilon"], 2.0, rel_tol=1e-3)
    assert hushfed.verify(tmp_path).second_accountant == "the Skellam Rényi bound"
    summary = tmp_path / "summary.json"
    summary.write_text(summary.read_text().replace('"max_corrupt": 0.1', '"max_corrupt": 0.4'))
    assert "privacy.secure_aggregation" in hushfed.verify(tmp_path).problems[0]
