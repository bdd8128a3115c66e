import itertools
import json
import math
import shutil
import signal
import sqlite3
from contextlib import closing, suppress

import pytest
from runs import victim
from runs.small_run import (
    PLAIN,
    UNSEEDED,
    charges,
    contents,
    filter_epsilon,
    gaussian_epsilon,
    spec_file,
    summary,
    train,
)

import hushfed
from hushfed.coordination import stages
from hushfed.privacy import mechanism
from hushfed.privacy.accounting import divergences, epsilon_of
from hushfed.privacy.costs import Gaussian, Sampled
from hushfed.privacy.events import FixedGaussian, PoissonGaussian
from hushfed.privacy.second_accountant import renyi_divergence
from hushfed.rounds.fleet import RoundLeftOpen
from hushfed.runs import reservation
from hushfed.runs.population import create_population, read_population

TEN_ROUNDS = 2.65


@pytest.fixture
def ledger(tmp_path):
    return create_population(
        tmp_path / "people.sqlite", TEN_ROUNDS, 1e-5, "client", "gaussian"
    ).path


@pytest.fixture
def roomy(tmp_path):
    return create_population(tmp_path / "roomy.sqlite", 100.0, 1e-5, "client").path


def on(ledger, rounds=3, settings=PLAIN):
    return settings | {"privacy.ledger": str(ledger), "training.rounds": rounds}


def sql(ledger, statement):
    with closing(sqlite3.connect(ledger, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def held(ledger):
    """The rounds that each run holds, read without hushfed."""
    rows = [json.loads(body) for (body,) in sql(ledger, "SELECT body FROM entries ORDER BY number")]
    return list({row["run"]: row["charges"] for row in rows[1:]}.values())


def test_a_second_run_starts_from_what_was_spent_and_a_third_is_refused(ledger, tmp_path, cli):
    first = train(tmp_path / "a", on(ledger, 6) | {"name": "march", "purpose": "Forecast load"})
    assert first["stopped"] == "rounds"
    lifting = spec_file(tmp_path, on(ledger, 9) | {"privacy.epsilon": 99.0, "privacy.delta": 0.01})
    second = cli("simulate", lifting, "--out", tmp_path / "b", "--json")
    assert (second.status, second.json["stopped"], charges(tmp_path / "b")) == (0, "budget", 4)
    assert "pays for only 4 of this run's 9" in " ".join(second.json["notes"])
    assert hushfed.verify(tmp_path / "b").problems == []

    before = ledger.read_bytes()
    third = cli("simulate", lifting, "--out", tmp_path / "c")
    assert third.status == 2 and "No spec lifts the cap" in third.err
    assert not (tmp_path / "c").exists() and ledger.read_bytes() == before

    shown = cli("budget", "show", ledger, "--json").json
    assert shown["epsilon"] == pytest.approx(gaussian_epsilon(10 / 25), abs=1e-6)
    assert shown["epsilon_recomputed"] == pytest.approx(shown["epsilon"], abs=1e-6)
    assert (shown["status"], shown["adjacency"]) == ("verified", "zero-out")
    march = shown["runs"][0]
    assert (march["name"], march["purpose"], march["charges"]) == ("march", "Forecast load", 6)
    assert march["epsilon"] == pytest.approx(gaussian_epsilon(6 / 25), abs=1e-6)
    assert march["ledger_head"] == first["ledger_head"]
    text = cli("budget", "show", ledger).out
    assert "march: 6 rounds" in text and "Forecast load" in text and str(tmp_path / "b") in text


def test_a_choice_between_two_runs_that_each_fit_cannot_pass_the_cap(tmp_path):
    def cost(rate, z, rounds):
        return (Sampled(PoissonGaussian(rate=rate, multiplier=z), rounds),)

    books = create_population(tmp_path / "people.sqlite", 3.0, 1e-5, "client")
    first, options = cost(0.1, 1.45, 50), [cost(0.5, 6.806, 20), cost(0.002, 0.495, 20)]
    assert all(epsilon_of(first + second, 1e-5) <= 3.001 for second in options)
    assert not all(books.epsilon(first + second) <= 3 for second in options)


@pytest.mark.parametrize(("cap", "order"), [(0.1, 128), (1, 18), (3, 8), (8, 4), (100, 2)])
def test_the_order_follows_from_the_cap_and_never_from_the_runs(tmp_path, cap, order):
    books = create_population(tmp_path / "people.sqlite", cap, 1e-5, "client")
    assert books.order == order
    for mu_squared in (0.01, 1.0):
        assert books.epsilon((Gaussian(mu_squared),)) == pytest.approx(
            filter_epsilon(mu_squared, order)
        )


def test_a_gaussian_ledger_admits_no_credit_for_sampling(ledger, tmp_path):
    with pytest.raises(hushfed.SpecError, match="admits only Gaussian"):
        train(tmp_path / "run", on(ledger, 3, UNSEEDED))
    assert held(ledger) == []


@pytest.mark.parametrize("order", [2, 8, 40])
@pytest.mark.parametrize(("cohort", "z"), [(10, 2.0), (50, 8.0), (1, 1.0)])
def test_the_second_bound_for_fixed_cohorts_lies_between_poissons_and_the_first(cohort, z, order):
    event = FixedGaussian(population=100, cohort=cohort, multiplier=z)
    poisson = PoissonGaussian(rate=event.rate, multiplier=z / 2)
    first = divergences((Sampled(event, 1),), (order,))[0]
    slack = 1 + 1e-9
    assert (
        renyi_divergence(poisson, order)
        <= slack * renyi_divergence(event, order)
        <= slack**2 * first
    )


def test_two_sampled_halves_cost_what_the_whole_does(roomy, tmp_path, cli):
    for name in "ab":
        train(tmp_path / name, on(roomy, 50, UNSEEDED | {"training.cohort": 1}))
    shown = cli("budget", "show", roomy, "--json").json
    # At order 2, a round at rate q has the divergence log(1 + q² (e^(1/z²) − 1)).
    whole = filter_epsilon(0, 2) + 100 * math.log1p(0.1**2 * math.expm1(1))
    assert shown["epsilon"] == pytest.approx(whole) == shown["epsilon_recomputed"]
    assert shown["epsilon_cohort_known"] == pytest.approx(gaussian_epsilon(100))
    assert "never learns who was sampled" in cli("budget", "show", roomy).out


def test_a_run_calibrated_to_the_cap_fits_whole(ledger, tmp_path):
    calibrated = PLAIN | {"privacy.noise_multiplier": None, "privacy.epsilon": TEN_ROUNDS}
    assert train(tmp_path / "run", on(ledger, 3, calibrated))["stopped"] == "rounds"


def test_plan_shows_what_is_left_and_charges_nothing(ledger, tmp_path, cli):
    train(tmp_path / "a", on(ledger, 7))
    before, spec = ledger.read_bytes(), spec_file(tmp_path, on(ledger, 9))
    planned = cli("plan", spec, "--json").json
    assert planned["rounds"] == {"planned": 3, "limited_by_budget": True}
    assert planned["budget"] == pytest.approx(
        {
            "cap": TEN_ROUNDS,
            "delta": 1e-5,
            "spent": gaussian_epsilon(7 / 25),
            "after": gaussian_epsilon(10 / 25),
            "rounds_left": 3,
        }
    )
    assert "the rest pays for 3 rounds" in cli("plan", spec).out
    assert ledger.read_bytes() == before


def test_a_rehearsal_is_neither_charged_nor_stopped(ledger, tmp_path):
    before = ledger.read_bytes()
    found = train(tmp_path / "run", on(ledger, 12) | {"seed": 1})
    assert (found["stopped"], ledger.read_bytes()) == ("rounds", before)
    assert "does not charge privacy.ledger" in " ".join(found["notes"])
    assert hushfed.verify(tmp_path / "run").ok


POISSON, FIXED = UNSEEDED, UNSEEDED | {"training.sampling": "fixed"}


@pytest.mark.parametrize(
    ("first", "second", "total"),
    [
        (POISSON, PLAIN, "zero-out"),
        (PLAIN, POISSON, "zero-out"),
        (FIXED, PLAIN | {"privacy.trust": "local"}, "replace-one"),
        (POISSON, FIXED, None),
        (FIXED, PLAIN, None),
        (PLAIN, PLAIN | {"privacy.trust": "local"}, None),
    ],
)
def test_adjacencies_are_never_mixed(roomy, tmp_path, first, second, total):
    train(tmp_path / "a", on(roomy, 1, first))
    if total:
        train(tmp_path / "b", on(roomy, 1, second))
        assert (read_population(roomy).adjacency, held(roomy)) == (total, [1, 1])
        return
    with pytest.raises(hushfed.SpecError, match="do not compose"):
        train(tmp_path / "b", on(roomy, 1, second))
    assert held(roomy) == [1] and not (tmp_path / "b").exists()


def test_another_unit_is_refused(tmp_path):
    ledger = create_population(tmp_path / "people.sqlite", 8.0, 1e-5, "person").path
    with pytest.raises(hushfed.SpecError, match=r'privacy\.unit = "person"'):
        train(tmp_path / "run", on(ledger))


def test_a_controller_costs_its_whole_bound_however_soon_it_stops(tmp_path):
    ledger = create_population(tmp_path / "people.sqlite", 9.0, 1e-5, "client").path
    steered = {"controller.max_cohort": 8, "privacy.epsilon": 8.0, "privacy.noise_multiplier": 1.5}
    train(tmp_path / "a", on(ledger, 20, UNSEEDED | steered), observe=interrupt_after(1))
    assert held(ledger) == [20]
    assert read_population(ledger).epsilon() == pytest.approx(8, abs=0.05)
    with pytest.raises(hushfed.SpecError, match="whole bound"):
        train(tmp_path / "b", on(ledger, 20, UNSEEDED | steered))


def interrupt_after(number):
    return lambda progress: progress.round == number and signal.raise_signal(signal.SIGINT)


def test_rounds_are_reserved_first_and_a_stop_gives_none_back(ledger, tmp_path):
    seen = []

    def observe(progress):
        seen.append(ledger.read_bytes())
        assert held(ledger) == [8]
        interrupt_after(3)(progress)

    assert train(tmp_path / "a", on(ledger, 8), observe=observe)["stopped"] == "interrupted"
    assert (held(ledger), len(set(seen))) == ([8], 1)
    assert train(tmp_path / "b", on(ledger, 5))["stopped"] == "budget"
    assert train(tmp_path / "a", on(ledger, 8), resume=True)["stopped"] == "rounds"
    assert (held(ledger), charges(tmp_path / "a")) == ([8, 2], 8)

    before, head = ledger.read_bytes(), summary(tmp_path / "a")["ledger_head"]
    assert train(tmp_path / "a", on(ledger, 8), resume=True)["ledger_head"] == head
    assert ledger.read_bytes() == before and hushfed.verify(tmp_path / "a").ok


def test_a_failed_run_pays_for_its_plan(ledger, tmp_path, monkeypatch):
    monkeypatch.setattr(mechanism, "add_noise", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", on(ledger, 8))
    assert (held(ledger), charges(tmp_path / "run")) == ([8], 1)


def test_a_run_that_charged_nothing_pays_nothing(ledger, tmp_path):
    train(tmp_path / "run", on(ledger, 8), observe=interrupt_after(0))
    assert held(ledger) == [0]


def test_a_killed_run_stays_charged_and_resumes_without_paying_twice(ledger, tmp_path, cli):
    out, settings = tmp_path / "run", on(ledger, 10)
    assert victim.exit_code(victim.signal_in_round, 4, [signal.SIGKILL], out, settings) < 0
    assert cli("budget", "show", ledger, "--json").json["runs"][0]["state"] == "reserved"
    with pytest.raises(hushfed.SpecError, match="No spec lifts the cap"):
        train(tmp_path / "other", on(ledger, 1))
    assert train(out, settings, resume=True)["stopped"] == "budget"
    assert held(ledger) == [charges(out)] == [10]
    assert hushfed.verify(out).problems == []


def test_killed_at_any_write_the_population_covers_each_release_once(tmp_path):
    for moment in itertools.count():
        ledger = create_population(
            tmp_path / f"{moment}.sqlite", TEN_ROUNDS, 1e-5, "client", "gaussian"
        ).path
        out, record, settings = tmp_path / f"run{moment}", tmp_path / f"{moment}", on(ledger, 1)
        record.touch()
        if not victim.exit_code(victim.die_at_write, moment, out, settings, record):
            break
        assert len(record.read_text().split()) <= charges(out) <= sum(held(ledger))
        train(out, settings, resume=True)
        assert held(ledger) == [charges(out)]
        assert hushfed.verify(out).problems == []
    assert moment > 15


def test_concurrent_processes_cannot_both_take_the_last_of_it(ledger, tmp_path):
    outs = [tmp_path / name for name in "abcd"]
    codes = victim.side_by_side(victim.race_for_the_budget, [(o, on(ledger, 6)) for o in outs])
    assert sorted(codes) == [0, 0, 2, 2]
    assert [out.exists() for out in outs] == [code == 0 for code in codes]
    assert sorted(charges(out) for out in outs if out.exists()) == sorted(held(ledger)) == [4, 6]


def test_a_copy_of_a_folder_cannot_spend_the_same_reservation(ledger, tmp_path):
    train(tmp_path / "a", on(ledger, 2))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    train(tmp_path / "a", on(ledger, 5), resume=True)
    before = contents(tmp_path / "b")
    with pytest.raises(hushfed.RunError, match="another copy of this run"):
        train(tmp_path / "b", on(ledger, 5), resume=True)
    assert held(ledger) == [5] and contents(tmp_path / "b").keys() == before.keys()
    assert hushfed.verify(tmp_path / "b").ok


def test_a_copy_that_is_resumed_while_the_run_goes_on_is_counted_too(ledger, tmp_path, cli):
    def copy_and_resume(progress):
        if progress.round == 0:
            train(shutil.copytree(tmp_path / "a", tmp_path / "b"), on(ledger, 6), resume=True)

    train(tmp_path / "a", on(ledger, 6), observe=copy_and_resume)
    shown = cli("budget", "show", ledger)
    assert (held(ledger), shown.status) == ([6, 6], 1) and "over the cap" in shown.out


def test_two_copies_cannot_both_evaluate_under_one_reservation(roomy, tmp_path):
    settings = on(roomy, 2, PLAIN | {"data.holdout": 0.4, "privacy.evaluate": True})

    def resume_the_copy(_):
        with pytest.raises(hushfed.RunError, match="another copy of this run"):
            train(tmp_path / "b", settings, resume=True)

    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "a", settings, observe=lambda now: 1 / (now.round - 2))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    train(tmp_path / "a", settings, resume=True, observe=resume_the_copy)
    assert held(roomy) == [2] and hushfed.verify(tmp_path / "a").ok


def test_two_copies_that_close_the_evaluations_last_round_both_pay(roomy, tmp_path, monkeypatch):
    check_in = {"training.sampling": "check-in", "training.cohort": 2}
    settings = on(roomy, 2, PLAIN | check_in | {"data.holdout": 0.4, "privacy.evaluate": True})
    run_round = stages.run_round

    def leaving_the_last_open(algorithm, state, fleet, budget, plan):
        state, counts = run_round(algorithm, state, fleet, budget, plan)
        if state.round == plan.spec.training.rounds:
            raise RoundLeftOpen
        return state, counts

    def copy_and_resume(_):
        train(shutil.copytree(tmp_path / "a", tmp_path / "b"), settings, resume=True)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(stages, "run_round", leaving_the_last_open)
        train(tmp_path / "a", settings)
    assert (summary(tmp_path / "a")["stopped"], held(roomy)) == ("interrupted", [2])
    train(tmp_path / "a", settings, resume=True, observe=copy_and_resume)
    assert held(roomy) == [2, 2]


def test_a_run_cannot_leave_its_ledger_which_may_move(ledger, roomy, tmp_path):
    out, older = tmp_path / "run", shutil.copy(ledger, tmp_path / "older.sqlite")
    train(out, on(ledger))
    for other in (roomy, older):
        with pytest.raises(hushfed.RunError, match="lacks this run's charges"):
            train(out, on(other, 20), resume=True)
    with pytest.raises(hushfed.SpecError, match=r"privacy\.ledger was set"):
        train(out, PLAIN | {"training.rounds": 20}, resume=True)
    assert hushfed.verify(out).ok
    moved = shutil.move(ledger, tmp_path / "moved.sqlite")
    assert train(out, on(moved, 20), resume=True)["privacy"]["charges"] == 10


def test_verify_names_a_reservation_that_was_skipped(ledger, tmp_path, monkeypatch):
    monkeypatch.setattr(reservation, "population_of", lambda _: None)
    train(tmp_path / "run", on(ledger))
    assert "not reserved" in hushfed.verify(tmp_path / "run").problems[0]


@pytest.mark.parametrize(
    ("statement", "named"),
    [
        ("UPDATE entries SET body = replace(body, '2.65', '9.0')", "row 1 was changed"),
        ("DELETE FROM entries WHERE number = 2", "row 2 is missing"),
        ("DELETE FROM entries", "its one cap"),
        ("PRAGMA user_version = 2", "Upgrade hushfed"),
    ],
)
def test_a_changed_ledger_is_named_and_pays_for_nothing(ledger, tmp_path, cli, statement, named):
    train(tmp_path / "a", on(ledger, 1))
    sql(ledger, statement)
    shown = cli("budget", "show", ledger)
    assert shown.status == 1 and named in shown.err
    with pytest.raises(hushfed.RunError, match=named):
        train(tmp_path / "b", on(ledger))
    assert not (tmp_path / "b").exists()


def test_what_is_no_ledger_is_refused_and_left_alone(tmp_path, cli):
    train(tmp_path)
    before = contents(tmp_path)
    for name in ("absent", "ledger.sqlite", "summary.json", "."):
        shown = cli("budget", "show", tmp_path / name)
        assert shown.status == 2 and "budget create" in shown.err
    assert contents(tmp_path) == before


def test_create_holds_its_terms_and_never_overwrites(tmp_path, cli):
    create = ("budget", "create", tmp_path / "new/people.sqlite", "--delta", "1e-6", "--epsilon")
    assert cli(*create, 4, "--unit", "person").status == 0
    again = cli(*create, 9)
    assert again.status == 2 and "never overwritten" in again.err
    shown = cli("budget", "show", create[2], "--json").json
    terms = [shown[key] for key in ("cap", "delta", "unit", "adjacency", "epsilon", "runs")]
    assert terms == [4, 1e-6, "person", None, 0, []]


@pytest.mark.parametrize(
    "bad", ["--epsilon=0", "--epsilon=nan", "--epsilon=inf", "--delta=1", "--delta=nan", "--unit=x"]
)
def test_create_refuses_bad_terms(tmp_path, cli, bad):
    outcome = cli("budget", "create", tmp_path / "a", "--epsilon=1", "--delta=1e-5", bad)
    assert outcome.status == 2 and bad.partition("=")[0] in outcome.err
    assert not any(tmp_path.iterdir())
