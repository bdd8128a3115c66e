import math

import pytest
from privacy.figures import FIXED, POISSON, TINY_DELTA, UNSAMPLED
from privacy.specs import planned
from scipy.stats import norm

from hushfed.privacy.accounting import epsilon_of
from hushfed.privacy.costs import Sampled
from hushfed.privacy.events import PoissonGaussian
from hushfed.privacy.statement import rounded_up


def gaussian_delta(mu, epsilon):
    return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)


@pytest.mark.parametrize(("z", "rounds", "delta", "exact"), UNSAMPLED)
def test_unsampled_rounds_cost_the_exact_epsilon(z, rounds, delta, exact):
    privacy = planned(1000, None, z, rounds, delta)["privacy"]
    assert privacy["epsilon"] == privacy["epsilon_cohort_known"] == pytest.approx(exact, abs=1e-9)
    assert (privacy["adjacency"], privacy["amplified"]) == ("zero-out", False)


@pytest.mark.parametrize("case", POISSON, ids=str)
def test_poisson_rounds_agree_with_both_references(case):
    *terms, pld, lower, upper = case
    privacy = planned(*terms)["privacy"]
    assert lower <= privacy["epsilon"] <= upper
    assert privacy["epsilon"] == pytest.approx(pld, rel=1e-3)
    assert (privacy["unit"], privacy["adjacency"]) == ("client", "add-remove")


@pytest.mark.parametrize("case", TINY_DELTA, ids=str)
def test_a_tiny_delta_gets_the_renyi_bound(case):
    *terms, renyi = case
    assert planned(*terms)["privacy"]["epsilon"] == pytest.approx(renyi, rel=1e-6)


@pytest.mark.parametrize("case", FIXED, ids=str)
def test_fixed_cohorts_pay_for_twice_the_clip(case):
    *terms, _, tight, renyi = case
    privacy = planned(*terms, {"training.sampling": "fixed"})["privacy"]
    assert privacy["epsilon"] >= tight
    assert privacy["epsilon"] == pytest.approx(min(renyi, privacy["epsilon_cohort_known"]))
    assert privacy["adjacency"] == "replace-one"


def test_the_librarys_renyi_bound_leaves_the_doubling_under_replace_one_to_us():
    import dp_accounting

    relation = dp_accounting.NeighboringRelation.REPLACE_ONE
    everyone = dp_accounting.SampledWithoutReplacementDpEvent(
        10, 10, dp_accounting.GaussianDpEvent(2.0)
    )
    found = dp_accounting.rdp.RdpAccountant([3], relation).compose(everyone).rdp
    assert found == pytest.approx([3 / 2 / 2.0**2])  # α μ² / 2 at a sensitivity of 1.


@pytest.mark.parametrize(("limit", "joined"), [(None, 100), (21, 21), (500, 100)])
def test_the_cohort_known_epsilon_follows_participations_and_not_the_rate(limit, joined):
    settings = {"training.max_participations": limit}
    rare, common = (planned(cohort=m, settings=settings)["privacy"] for m in (10, 100))
    assert rare["epsilon"] < common["epsilon"]
    assert rare["epsilon_cohort_known"] == common["epsilon_cohort_known"]
    assert gaussian_delta(math.sqrt(joined), rare["epsilon_cohort_known"]) == pytest.approx(1e-5)


def test_knowing_less_never_costs_more():
    privacy = planned(settings={"training.max_participations": 1})["privacy"]
    assert privacy["epsilon"] == privacy["epsilon_cohort_known"] == pytest.approx(4.377178)


def test_dropout_earns_no_credit():
    assert planned(settings={"population.dropout": 0.5})["privacy"] == planned()["privacy"]


def test_only_poisson_cohorts_get_the_poisson_figure():
    assert planned(rounds=10)["privacy"]["epsilon"] == pytest.approx(2.855, abs=1e-3)
    for other in ("training.sampling", "fixed"), ("privacy.amplification", False):
        assert planned(rounds=10, settings=dict([other]))["privacy"]["epsilon"] > 10


@pytest.mark.parametrize(("z", "delta"), [(math.nan, 1e-5), (1, math.nan), (1, 2), (0, 1e-5)])
def test_nonsense_is_never_priced_at_zero(z, delta):
    with pytest.raises(ValueError, match="cannot account"):
        epsilon_of((Sampled(PoissonGaussian(rate=0.1, multiplier=z), 10),), delta)


@pytest.mark.parametrize(
    ("epsilon", "shown"), [(7.041, "7.05"), (1.0, "1.0"), (0.99999, "1.00"), (1234.5, "1240")]
)
def test_a_shown_epsilon_is_rounded_up(epsilon, shown):
    assert rounded_up(epsilon) == shown
