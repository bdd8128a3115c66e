"""What `plan` answers: schedules, the noise for an ε, δ by round, and the guarantee in words."""

import math

import pytest
from privacy.figures import ABORTS, COHORT_KNOWN, FOR_EPSILON_8, SCHEDULES
from privacy.specs import planned, private_spec, run
from privacy.watching import HUGE, MECHANISMS, Sender, Spy, gaussian_mu
from toys import round_log, senders

import hushfed
from hushfed.privacy.accounting import divergences
from hushfed.privacy.claim import Claim, Inherited
from hushfed.privacy.costs import Filtered, Gaussian, Sampled
from hushfed.privacy.events import FixedGaussian, PoissonGaussian, UnsampledGaussian
from hushfed.privacy.sampling import Poisson
from hushfed.privacy.statement import Statement, state

POISSON = PoissonGaussian(rate=0.1, multiplier=1.0)


def scheduled(columns):
    return {"schedule": dict(zip(("from_round", "cohort", "noise"), columns, strict=True))}


@pytest.mark.parametrize("case", SCHEDULES, ids=str)
def test_schedules_agree_with_both_references(case):
    *terms, schedule, pld, lower, upper = case
    privacy = planned(*terms, scheduled(schedule))["privacy"]
    assert lower <= privacy["epsilon"] <= upper
    assert (privacy["epsilon"], privacy["changes"]) == (pytest.approx(pld, rel=1e-3), "schedule")


def test_calibration_scales_a_whole_schedule_and_a_budget_cuts_it_short():
    size, cohort, z, rounds, delta, schedule, epsilon, *_ = SCHEDULES[1]
    settings = scheduled(schedule) | {"privacy.epsilon": epsilon}
    found = planned(size, cohort, None, rounds, delta, settings)["privacy"]["noise_multiplier"]
    assert found == pytest.approx(z, rel=2e-4)
    settings |= {"privacy.epsilon": epsilon + 0.01}
    assert planned(size, cohort, z, 90, delta, settings)["rounds"]["planned"] == rounds


def test_the_worst_client_is_taken_to_join_the_rounds_with_the_least_noise():
    settings = scheduled(([5, 7], None, [0.5, 2.0])) | {"training.max_participations": 3}
    privacy = planned(z=2.0, rounds=20, settings=settings)["privacy"]
    assert gaussian_mu(privacy["epsilon_cohort_known"]) == pytest.approx(math.sqrt(1 + 1 + 1 / 4))


@pytest.mark.parametrize("case", FOR_EPSILON_8, ids=str)
def test_the_noise_for_epsilon_8(case):
    size, cohort, rounds, delta, by_moments, by_pld, unamplified = case
    for amplification, z in (True, by_pld), (False, unamplified):
        settings = {"privacy.epsilon": 8.0, "privacy.amplification": amplification}
        privacy = planned(size, cohort, None, rounds, delta, settings)["privacy"]
        assert privacy["noise_multiplier"] == pytest.approx(z, abs=1e-3)
    cost = (Sampled(PoissonGaussian(rate=cohort / size, multiplier=by_moments), rounds),)
    moments = (divergences(cost, (a,))[0] - math.log(delta) / (a - 1) for a in range(2, 34))
    assert min(moments) == pytest.approx(8, abs=0.01)


@pytest.mark.parametrize(("joined", "epsilon"), COHORT_KNOWN.items())
def test_the_cohort_known_references(joined, epsilon):
    privacy = planned(settings={"training.max_participations": joined})["privacy"]
    assert privacy["epsilon_cohort_known"] == pytest.approx(epsilon)


def test_the_figure_for_those_who_see_exact_counts_is_not_the_amplified_one():
    privacy = planned()["privacy"]
    assert privacy["epsilon"] == pytest.approx(7.045675, abs=2e-3)
    # What exact counts cost, under zero-out and under add-remove.
    assert privacy["epsilon"] < 17.445956 < 31.473149 < privacy["epsilon_cohort_known"]


@pytest.mark.parametrize(("minimum", "chance"), ABORTS.items())
def test_the_abort_references(minimum, chance):
    # The sampler takes one client away first, as a neighbouring data set may.
    found = Poisson(1000, 100).abort_probability(minimum, 1001, 0.0)
    assert found == pytest.approx(chance, rel=1e-6, abs=0)


def test_delta_by_round_rises_to_the_stop(tmp_path):
    settings = {"training.rounds": 20, "privacy.noise_multiplier": 5.0, "privacy.epsilon": 2.65}
    run([0.0], settings, out=tmp_path)
    deltas = [line["delta"] for line in round_log(tmp_path)]
    assert len(deltas) == 10 and deltas == sorted(deltas) and deltas[-1] <= 1e-5
    for rounds, delta in enumerate(deltas, start=1):
        assert gaussian_mu(2.65, delta) == pytest.approx(math.sqrt(rounds) / 5)


def inherited(*cost):
    return Inherited(
        ledger_head="", adjacency="add-remove", cost=cost, cost_cohort_known=(Gaussian(100.0),)
    )


@pytest.mark.parametrize(
    "terms",
    [
        {"event": POISSON},
        {"event": FixedGaussian(population=1000, cohort=100, multiplier=2.0)},
        {"event": PoissonGaussian(rate=0.01, multiplier=8.0), "delta": 1e-12},
        {"event": UnsampledGaussian(multiplier=500.0), "inherited": inherited(Filtered(40, 0.1))},
    ],
    ids=["pld", "renyi", "high orders", "after a filter"],
)
def test_delta_at_the_epsilon_that_is_spent_is_the_stated_delta(terms):
    terms = {"delta": 1e-5} | terms
    claim = Claim(**terms, budget=Claim(**terms).epsilon(100))
    assert claim.delta_at_budget(100) == pytest.approx(claim.delta, rel=1e-3, abs=0)
    assert claim.delta_at_budget(50) < claim.delta < claim.delta_at_budget(150)


@pytest.mark.parametrize("name", ["all", "adaptive", "local"])
def test_the_planned_noise_to_signal_is_the_measured_one(name, monkeypatch, tmp_path):
    settings = MECHANISMS[name] | {"seed": 0, "privacy.noise_multiplier": 0.9}
    level = hushfed.plan(private_spec(settings), Sender(), senders([HUGE] * 8)).summary["noise"]
    one, other = (
        Spy().run(monkeypatch, tmp_path / str(y), settings, [y] * 8).updates[0] for y in (HUGE, 0)
    )
    ratio = math.hypot(*other) / (one - other)[0]
    assert level["noise_to_signal"] == pytest.approx(ratio, rel=0.015)
    needed = 8 * level["noise_to_signal"] ** (2 if name == "local" else 1)
    assert level["cohort_needed"] == level["population_needed"] == pytest.approx(needed, abs=1)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("poisson", ["adding or removing one client", "central", "never learns who was sampled"]),
        ("fixed", ["replacing one client's data", "central", "never learns who was sampled"]),
        (
            "all",
            [
                "zeroing out everything that one client sends",
                "central",
                "sees the released models.",
            ],
        ),
        (
            "blt",
            [
                "zeroing out everything that one client sends",
                "central",
                "sees the released models.",
            ],
        ),
        ("local", ["replacing one client's data", "locally", "the coordinator included."]),
        ("dp-sgd", ["one example", "locally", "the coordinator included."]),
    ],
)
def test_the_first_sentence_names_unit_adjacency_trust_and_observer(name, words):
    first = Statement(**planned(rounds=4, settings=MECHANISMS[name])["privacy"]).sentences()[0]
    assert [part for part in ["ε = ", "δ = 1e-05", *words] if part not in first] == []


def test_an_unsampled_child_of_a_sampled_run_still_rests_on_secret_cohorts():
    event, parent = UnsampledGaussian(multiplier=5.0), inherited(Sampled(POISSON, 100))
    text = " ".join(
        state(Claim(event=event, delta=1e-5, inherited=parent), 1, False, 1).sentences()
    )
    assert "never learns who was sampled" in text and "the same ε" not in text


@pytest.mark.parametrize(("delta", "warns"), [(1e-3, True), (9e-4, False)])
def test_a_delta_of_one_over_the_units_is_warned_of(delta, warns):
    assert any("exposed in full" in note for note in planned(delta=delta)["notes"]) == warns
