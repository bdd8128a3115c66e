from collections import Counter
from dataclasses import replace as replace_field
from itertools import pairwise

import dp_accounting
import pytest
from privacy.specs import planned
from privacy.watching import Crash, Spy

import hushfed
from hushfed.privacy.claim import RenyiFilter
from hushfed.privacy.mechanism import Mechanism
from hushfed.privacy.steering import Controller
from hushfed.runs.ledger import read_chain

SETTINGS = {
    "population.size": 100,
    "training.rounds": 40,
    "training.cohort": 10,
    "controller.max_cohort": 30,
    "privacy": {"epsilon": 3.0, "delta": 1e-5},
}


def renyi_epsilon(events, order):
    accountant = dp_accounting.rdp.RdpAccountant([order])
    for event, count in Counter(events).items():
        gaussian = dp_accounting.GaussianDpEvent(event.multiplier)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(event.rate, gaussian), count)
    return accountant.get_epsilon(1e-5)


@pytest.fixture
def run(monkeypatch, tmp_path):
    def call(spy, cohort, settings=None):
        """From the second round on, the controller asks for `cohort`, whatever its limit."""
        monkeypatch.setattr(Controller, "after", lambda *_: Controller(cohort=cohort))
        return spy.run(monkeypatch, tmp_path, SETTINGS | (settings or {}), [0.0], padding=1)

    return call


@pytest.mark.parametrize("cohort", [30, 100])
@pytest.mark.parametrize("crashes", [False, True])
def test_a_hostile_schedule_is_stopped_before_the_release(cohort, crashes, run, tmp_path):
    spy = Spy(crashes_at=(1,) * crashes)
    if crashes:
        with pytest.raises(Crash):
            run(spy, cohort)
    run(spy, cohort)
    run(spy, cohort, {"training.rounds": 400})  # Asking again buys nothing.
    chain = read_chain(tmp_path / "ledger.sqlite")
    events, order = [seen.receipt.event for seen in spy.rounds], chain.opened.claim.filter.order
    refused = type(events[0])(rate=cohort / 100, multiplier=events[0].multiplier)
    assert events == chain.events and spy.summary.stopped == "budget"
    assert renyi_epsilon(events, order) <= spy.summary.privacy.epsilon <= 3
    assert renyi_epsilon([*events, refused], order) > 3
    assert hushfed.verify(tmp_path).problems == []


def test_a_schedule_that_lowers_the_noise_is_stopped_before_the_release(run, monkeypatch):
    def lowering(mechanism, skip=Mechanism.skip):
        following = skip(mechanism)
        lower = replace_field(following, multiplier=0.99 * following.multiplier)
        return lower if following.round == 3 else following

    monkeypatch.setattr(Mechanism, "skip", lowering)
    spy = Spy()
    with pytest.raises(hushfed.RunError, match="not on the run's terms"):
        run(spy, 10)
    assert len(spy.rounds) == len(spy.cohorts) == 2


def test_verify_catches_a_filter_that_let_too_much_through(run, monkeypatch, tmp_path):
    share = RenyiFilter.share
    with monkeypatch.context() as patch:
        patch.setattr(RenyiFilter, "share", lambda *terms: share(*terms) / 2)
        run(Spy(), 30)
    assert "over the bound of its Rényi filter" in " ".join(hushfed.verify(tmp_path).problems)


def test_the_noise_is_the_least_that_fits_all_rounds_at_the_first_cohort(run, tmp_path):
    spy = run(Spy(), 10)
    chain = read_chain(tmp_path / "ledger.sqlite")
    assert (spy.summary.stopped, chain.charges) == ("rounds", 40)
    assert 2.999 < renyi_epsilon(chain.events, chain.opened.claim.filter.order) <= 3


def test_epsilon_is_the_filters_whole_bound_however_soon_the_run_ends(run):
    plan, early = planned(settings=SETTINGS)["privacy"], run(Spy(), 100).summary.privacy
    assert early.charges < 5 and early.changes == "controller"
    assert early.epsilon == plan["epsilon"] == pytest.approx(3)
    assert (early.participations, early.epsilon_cohort_known) == (40, plan["epsilon_cohort_known"])


def cohorts(signals, variance=0.5, noise=100.0, limit=1000):
    now, seen = Controller(cohort=100), []
    for signal in signals:
        now = now.after(variance, signal, noise, limit)
        seen.append(now.cohort)
    return seen


def test_the_cohort_grows_until_the_error_is_back_at_its_share_of_the_signal():
    # At first, (0.5 / 100 + 100 / 100²) / 0.3 = 0.05. So is (0.5 / 200 + 100 / 200²) / 0.1.
    seen = cohorts([0.3] * 10 + [0.1] * 40)
    assert seen[:10] == [100] * 10 and seen == sorted(seen) and seen[-1] == 200


@pytest.mark.parametrize("wild", [-1e9, 0.0, 1e9])
def test_wild_estimates_keep_the_cohort_within_its_limits(wild):
    seen = cohorts([0.3] * 4 + [wild] * 30, limit=400)
    assert seen == sorted(seen) and seen[-1] == (100 if wild > 0 else 400)
    assert all(b <= 1.25 * a + 1 for a, b in pairwise(seen))
