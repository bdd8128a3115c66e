"""Each mechanism's shift and noise are measured, and held against the event that it charges."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec.structs import replace as replace_term
from privacy.specs import planned
from privacy.watching import CONTROLLED, HUGE, MECHANISMS, OVERFLOWING, Spy, releases
from scipy import stats

from hushfed.privacy.steering import AdaptiveClip, Controller
from hushfed.runs.ledger import read_chain
from hushfed.updates.updates import DenseUpdates

BASE = {
    "seed": 3,
    "population.size": 10,
    "training.rounds": 6,
    "training.cohort": 4,
    "aggregation": {"clip": 0.3, "initial_clip": 0.3},
    "privacy.noise_multiplier": 1.7,
}
ADAPTIVE = MECHANISMS["adaptive"]
APART = ("dp-sgd", "blt", "distributed")
CASES = {name: MECHANISMS[name] for name in MECHANISMS if name not in APART} | {
    "adaptive, fixed": ADAPTIVE | MECHANISMS["fixed"],
    "adaptive, all": ADAPTIVE | MECHANISMS["all"],
    "adaptive, high quantile": ADAPTIVE | {"aggregation.clip_quantile": 0.8},
    "adaptive, capped, controller": ADAPTIVE | MECHANISMS["capped"] | CONTROLLED,
}


@pytest.fixture
def scripted(monkeypatch):
    """Neighbouring runs take the same turns, so each round is compared given the ones before."""

    def script(growth=1.0, step=1):
        monkeypatch.setattr(
            AdaptiveClip, "after", lambda clip, *_: AdaptiveClip(value=growth * clip.value)
        )
        monkeypatch.setattr(
            Controller, "after", lambda now, *_: replace_term(now, cohort=now.cohort + step)
        )

    return script


def scalars(release):
    """All that is released beside the update. V_c + U_c is the mean squared norm over d."""
    squared_norm = release.disagreement and sum(release.disagreement) * len(release.mean)
    return np.array([value for value in (release.unclipped, squared_norm) if value is not None])


def deviations_of_scalars(seen):
    summed = replace(seen.partial_sum, total=torch.zeros(1).double())
    repeats = 500 if len(scalars(seen.release)) else 1
    draws = [scalars(release) for release in releases(seen.mechanism, summed, repeats)]
    return np.std(draws, axis=0)


def shift_in_deviations(one, other):
    moved = (one.release.mean - other.release.mean).norm() / one.release.mean[1:].std()
    beside = (scalars(one.release) - scalars(other.release)) / deviations_of_scalars(one)
    return np.linalg.norm([moved, *beside])


@pytest.mark.parametrize("name", CASES)
def test_the_worst_client_shifts_a_release_by_what_its_event_says(
    name, scripted, monkeypatch, tmp_path
):
    settings, replaces = BASE | CASES[name], "fixed" in name or name == "local"
    scripted(growth=1 if replaces else 2)
    # The coordinator sees each local report alone, so nobody else's noise may help.
    others = [] if name == "local" else [0.1, -5.0, 0.0] * 3
    one = Spy().run(monkeypatch, tmp_path / "one", settings, [*others, HUGE])
    other = Spy().run(monkeypatch, tmp_path / "other", settings, others + [-0.2999] * replaces)
    events = read_chain(tmp_path / "one/ledger.sqlite").events
    assert events == [seen.receipt.event for seen in one.rounds] and len(events) == 6
    assert ({event.adjacency for event in events} == {"replace-one"}) == replaces

    joined = [number for number, cohort in enumerate(one.cohorts) if len(others) in cohort]
    assert len({events[number] for number in joined}) >= min(len(set(events)), 2)
    for number in set(range(6)) - set(joined):
        assert torch.equal(one.rounds[number].release.mean, other.rounds[number].release.mean)
    for number in joined if not len(scalars(one.rounds[0].release)) else joined[-1:]:
        measured = shift_in_deviations(one.rounds[number], other.rounds[number])
        assert measured == pytest.approx((1 + replaces) / events[number].multiplier, rel=0.015)
    assert joined[-1] > 0


def test_shared_noise_is_what_the_fewest_honest_clients_need_and_more(monkeypatch, tmp_path):
    settings, others = BASE | MECHANISMS["distributed"], [0.1, -5.0, 0.0] * 3
    one = Spy().run(monkeypatch, tmp_path / "one", settings, [*others, HUGE])
    zeroed = Spy().run(monkeypatch, tmp_path / "zeroed", settings, [*others, 0.0])
    group = one.summary.secure_aggregation
    honest = group.clients - group.dropouts - group.corrupt
    for seen, other in zip(one.rounds, zeroed.rounds, strict=True):
        event = seen.receipt.event
        assert (event.adjacency, group.clients) == ("zero-out", 10) and honest < 10
        measured = shift_in_deviations(seen, other)
        assert measured == pytest.approx((honest / 10) ** 0.5 / event.multiplier, rel=0.015)


def test_a_non_finite_update_moves_neither_the_update_nor_a_scalar(monkeypatch, tmp_path):
    settings = BASE | ADAPTIVE | CONTROLLED | {"training.cohort": 8}
    one = Spy().run(monkeypatch, tmp_path / "one", settings, [0.1] * 9 + [OVERFLOWING], padding=1)
    other = Spy().run(monkeypatch, tmp_path / "other", settings, [0.1] * 9, padding=1)
    assert any(9 in cohort for cohort in one.cohorts)
    assert np.array_equal(one.updates, other.updates)
    for first, second in zip(one.rounds, other.rounds, strict=True):
        assert scalars(first.release) == pytest.approx(scalars(second.release), abs=1e-12)


@pytest.mark.parametrize("name", ["poisson", "fixed", "schedule", "controller"])
def test_clients_are_invited_at_the_rate_that_is_charged(name, scripted, monkeypatch, tmp_path):
    scripted(step=300)
    settings = BASE | {"population": {"size": 4000, "dropout": 1.0}, "training.cohort": 500}
    settings |= MECHANISMS[name] | {"training.rounds": 4}
    settings |= {"controller.max_cohort": 4000} if name == "controller" else {}
    settings |= {"schedule.cohort": [1500, 4000]} if name == "schedule" else {}
    spy = Spy().run(monkeypatch, tmp_path, settings, [0.0] * 4000)
    planned_cohorts = {"schedule": [500, 500, 1500, 1500], "controller": [500, 800, 1100, 1400]}
    for seen, invited, cohort in zip(
        spy.rounds, spy.cohorts, planned_cohorts.get(name, [500] * 4), strict=True
    ):
        assert seen.receipt.event.rate == cohort / 4000
        assert stats.binomtest(len(invited), 4000, cohort / 4000).pvalue > 1e-4
        # Nobody answered, and the divisor is the round's planned cohort all the same.
        deviation = seen.receipt.event.multiplier * 0.3 / cohort
        assert seen.release.mean.std() == pytest.approx(deviation, rel=0.015)


@pytest.mark.parametrize("name", ["poisson", "blt"])
def test_three_of_ten_answer_and_one_claims_a_billion_examples(name, monkeypatch, tmp_path):
    settings = BASE | MECHANISMS["capped"] | MECHANISMS[name] | {"training.rounds": 1}
    settings |= {"population.size": 100, "training.cohort": 10}
    (seen,) = Spy().run(monkeypatch, tmp_path, settings, [0.0]).rounds

    def release(answers):
        rows = torch.zeros(answers, len(seen.partial_sum.total))
        rows[:, 0] = 50.0
        summed = seen.mechanism.clipper.partial_sum(
            DenseUpdates(rows), np.array([1, 2, 10**9][:answers])
        )
        return seen.mechanism.release(summed, seen.receipt)[0].mean

    assert (release(3) - release(2)).norm() == pytest.approx(0.3 / 10, rel=1e-4)
    assert release(3)[1:].std() == pytest.approx(1.7 * 0.3 / 10, rel=0.015)


@pytest.mark.parametrize("name", MECHANISMS)
def test_dropout_earns_no_mechanism_any_credit(name):
    plans = (
        planned(10, 4, 1.7, 6, settings=MECHANISMS[name] | {"population.dropout": dropout})
        for dropout in (0.0, 0.5)
    )
    assert next(plans)["privacy"] == next(plans)["privacy"]
