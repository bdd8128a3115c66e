import pytest
from privacy.figures import FIXED, UNSAMPLED

from hushfed.privacy.claim import Claim
from hushfed.privacy.events import FixedGaussian, PoissonGaussian, UnsampledGaussian
from hushfed.privacy.second_accountant import second_opinion


@pytest.mark.parametrize(("z", "rounds", "delta", "exact"), UNSAMPLED)
def test_the_closed_form_is_exact(z, rounds, delta, exact):
    claim = Claim(event=UnsampledGaussian(multiplier=z), delta=delta)
    assert second_opinion(claim, rounds, exact, False).epsilon == pytest.approx(exact, abs=1e-8)


@pytest.mark.parametrize("case", FIXED, ids=str)
def test_fixed_cohorts_get_the_symmetrised_bound(case):
    size, cohort, z, rounds, delta, reached, tight, renyi = case
    claim = Claim(event=FixedGaussian(population=size, cohort=cohort, multiplier=z), delta=delta)
    opinion = second_opinion(claim, rounds, renyi, True)
    assert opinion.epsilon == pytest.approx(tight, abs=2e-3)
    assert not opinion.allows(reached)


@pytest.mark.parametrize(
    ("z", "rate", "rounds"),
    [(1, 0.3, 200), (0.5, 0.3, 200), (0.5, 0.1, 100), (0.3, 0.1, 10), (1, 0.1, 1), (50, 0.01, 3)],
)
def test_the_accountants_agree_on_light_and_heavy_runs(z, rate, rounds):
    claim = Claim(event=PoissonGaussian(rate=rate, multiplier=z), delta=1e-5)
    first = claim.epsilon(rounds)
    opinion = second_opinion(claim, rounds, first, True)
    assert opinion.epsilon == pytest.approx(first, rel=1e-4, abs=1e-3)
    assert opinion.allows(first)
    assert not opinion.allows(0.99 * first - 0.02)


@pytest.mark.parametrize("abort_probability", [2e-11, 1e-3])
def test_an_epsilon_that_ignores_aborts_is_caught(abort_probability):
    event = PoissonGaussian(rate=0.1, multiplier=1.0)
    claim = Claim(event=event, delta=1e-5, min_cohort=60, abort_probability=abort_probability)
    honest, amplified = claim.epsilon(100), claim.claims_amplification(100)
    assert second_opinion(claim, 100, honest, amplified).allows(honest)
    assert not second_opinion(claim, 100, 7.0467, True).allows(7.0467)
