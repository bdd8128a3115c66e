"""Ways in which a claim could come out stronger than what ran."""

import json
import math
import signal

import numpy as np
import pytest
import safetensors
from msgspec.structs import replace
from runs.small_run import (
    PLAIN,
    SPEC,
    UNSEEDED,
    charges,
    gaussian_epsilon,
    spec_file,
    sql,
    summary,
    train,
)
from scipy.stats import binom
from torch.nn.functional import cross_entropy
from toys import blobs

import hushfed
from hushfed.coordination import warm_start
from hushfed.data.default_unit import with_unit
from hushfed.privacy.costs import gathered
from hushfed.runs.population import create_population, read_population
from hushfed.simulation.population.turnout import Clock

PUBLIC = {"population.size": 10, "data.encoding": {"source": "public", "classes": [0, 1, 2]}}
CALIBRATED = PLAIN | PUBLIC | {"privacy.noise_multiplier": None, "privacy.epsilon": 1.0}
AMPLIFIED = (
    UNSEEDED | PUBLIC | {"population.size": 100, "training.cohort": 40, "training.min_cohort": 2}
)


def stop_after(number):
    return lambda progress: progress.round == number and signal.raise_signal(signal.SIGINT)


def with_claim_changed(monkeypatch, change):
    make_plan = warm_start.make_plan
    monkeypatch.setattr(
        warm_start, "make_plan", lambda *a: (plan := make_plan(*a)).continuing(change(plan.claim))
    )


def test_a_run_that_is_stopped_and_shortened_keeps_its_plan(tmp_path, cli):
    ledger = create_population(tmp_path / "people.sqlite", 2.0, 1e-5, "client", "gaussian").path
    run, settings = tmp_path / "run", CALIBRATED | {"privacy.ledger": str(ledger)}
    stopped = train(run, settings | {"training.rounds": 20}, observe=stop_after(3))
    ended = train(run, settings | {"training.rounds": 3}, resume=True)
    assert (ended["stopped"], ended["rounds"]["completed"]) == ("rounds", 3)
    assert cli("publish", run, "--out", tmp_path / "copy").status == 0
    published = json.loads((tmp_path / "copy/published.json").read_text())
    figures = [record["privacy"]["epsilon"] for record in (stopped, ended, published)]
    assert [*figures, read_population(ledger).epsilon()] == pytest.approx([1.0] * 4, abs=1e-3)
    said = "no ε covers the choice of the round at which the run stopped"
    assert said in published["caveats"][0] and said in cli("verify", tmp_path / "copy").out
    assert said in (tmp_path / "copy/report.html").read_text(encoding="utf-8")

    (tmp_path / "copy/published.json").write_text(json.dumps(published | {"caveats": []}))
    assert "leaves out a caveat" in hushfed.verify(tmp_path / "copy").problems[0]


def test_a_run_that_is_stopped_and_finished_has_no_caveat(tmp_path):
    train(tmp_path, CALIBRATED | {"training.rounds": 6}, observe=stop_after(3))
    assert (
        train(tmp_path, CALIBRATED | {"training.rounds": 6}, resume=True)["rounds"]["completed"]
        == 6
    )
    found = hushfed.verify(tmp_path)
    assert (found.ok, found.caveats, found.epsilon) == (True, [], pytest.approx(1, abs=1e-3))


def test_a_child_of_a_stopped_run_inherits_its_plan(tmp_path):
    train(tmp_path / "a", PLAIN | {"training.rounds": 9}, observe=stop_after(1))
    child = train(tmp_path / "b", PLAIN | {"model.init": str(tmp_path / "a")})
    assert child["privacy"]["epsilon_inherited"] == pytest.approx(gaussian_epsilon(9 / 25))
    (caveat,) = hushfed.verify(tmp_path / "b").caveats
    assert "descends from" in caveat and "the round at which the run stopped" in caveat


@pytest.fixture
def nobody_answers(monkeypatch):
    turnout = Clock.turnout
    monkeypatch.setattr(
        Clock, "turnout", lambda self, n, invited, now: turnout(self, n, invited[:0], now)
    )


def test_an_abort_stops_a_run_at_its_own_budget(tmp_path, nobody_answers):
    settings = AMPLIFIED | {"privacy.noise_multiplier": 2.0, "privacy.epsilon": 3.0}
    assert gaussian_epsilon(3 / 2**2) > 3
    for resume in (False, True):
        found = train(tmp_path, settings, resume=resume, clients=100)
        assert (found["stopped"], charges(tmp_path)) == ("budget", 1)


def test_a_run_that_has_aborted_is_extended_at_the_unamplified_price(tmp_path, nobody_answers):
    settings = AMPLIFIED | {"privacy.noise_multiplier": 2.0, "privacy.epsilon": 4.5}
    assert gaussian_epsilon(4 / 2**2) < 4.5 < gaussian_epsilon(5 / 2**2)
    train(tmp_path, settings, clients=100)
    found = train(tmp_path, settings | {"training.rounds": 6}, resume=True, clients=100)
    assert (found["stopped"], charges(tmp_path)) == ("budget", 4)


def test_an_abort_stops_a_run_that_no_longer_composes(tmp_path, monkeypatch, nobody_answers):
    books = create_population(tmp_path / "people.sqlite", 9.0, 1e-5, "client")
    monkeypatch.setattr("hushfed.runs.population.filter_aborts", lambda *_: 1.0)
    settings = AMPLIFIED | {"privacy.ledger": str(books.path), "privacy.noise_multiplier": 9.0}
    settings |= {"training.sampling": "fixed"}
    train(tmp_path / "first", settings | {"training.min_cohort": 0}, clients=100)
    for resume in (False, True):
        train(tmp_path / "run", settings, resume=resume, clients=100)
        assert charges(tmp_path / "run") == 1


def test_a_run_that_can_abort_fits_a_high_cap(tmp_path):
    books = create_population(tmp_path / "people.sqlite", 12.0, 1e-5, "client")
    settings = AMPLIFIED | {"privacy.ledger": str(books.path), "privacy.noise_multiplier": 4.0}
    settings |= {"training.cohort": 50}
    for name in "ab":
        assert train(tmp_path / name, settings, clients=100)["stopped"] == "rounds"
    aborts = gathered(read_population(books.path).cost)[2]
    assert 6 * binom.cdf(1, 100, 0.5) <= aborts <= 1e-6 / (1 + math.exp(12))


def test_a_controller_may_take_a_whole_cap(tmp_path):
    books = create_population(tmp_path / "people.sqlite", 2.0, 1e-5, "client")
    settings = UNSEEDED | PUBLIC | {"privacy.noise_multiplier": None, "privacy.epsilon": 2.0}
    train(
        tmp_path / "run", settings | {"controller.max_cohort": 8, "privacy.ledger": str(books.path)}
    )
    assert 1.9 < read_population(books.path).epsilon() <= 2


def test_a_controller_needs_its_usual_noise_under_a_ledger_with_a_higher_cap(tmp_path):
    books = create_population(tmp_path / "people.sqlite", 8.0, 1e-5, "client")
    settings = UNSEEDED | PUBLIC | {"privacy.noise_multiplier": None, "privacy.epsilon": 2.0}
    settings |= {"controller.max_cohort": 8}
    free = train(tmp_path / "free", settings)["privacy"]
    charged = train(tmp_path / "run", settings | {"privacy.ledger": str(books.path)})["privacy"]
    assert charged["noise_multiplier"] == pytest.approx(free["noise_multiplier"], rel=0.01)
    assert 2 < read_population(books.path).epsilon() < 8 and hushfed.verify(tmp_path / "run").ok


@pytest.mark.parametrize(("cap", "rounds"), [(100.0, 3), (12.0, 1)])
def test_an_abort_is_entered_and_costs_the_unamplified_price(
    tmp_path, monkeypatch, nobody_answers, cli, cap, rounds
):
    books = create_population(tmp_path / "people.sqlite", cap, 0.5 if cap > 99 else 1e-5, "client")
    monkeypatch.setattr("hushfed.runs.population.filter_aborts", lambda *_: 1.0)
    run = tmp_path / "run"
    settings = AMPLIFIED | {"privacy.ledger": str(books.path), "privacy.noise_multiplier": 0.7}
    found = train(run, settings, clients=100)
    unamplified = gaussian_epsilon(3 / 0.7**2)
    assert (found["rounds"]["aborted"], found["privacy"]["amplified"]) == (rounds, False)
    assert found["privacy"]["epsilon"] == pytest.approx(unamplified)
    (spend,) = read_population(books.path).spends.values()
    assert (spend.cost, spend.adjacency) == (spend.cost_cohort_known, "zero-out")
    assert sql(run, "SELECT count(*) FROM entries WHERE body LIKE '%\"aborted\"%'") == [(1,)]

    # The summary is not what remembers it.
    (run / "summary.json").write_text(
        json.dumps(found | {"rounds": {"completed": rounds, "aborted": 0}})
    )
    check = hushfed.verify(run)
    assert (check.ok, check.reliable, check.epsilon) == (True, False, pytest.approx(unamplified))
    assert "Rounds aborted" in cli("publish", run, "--out", tmp_path / "copy").err


@pytest.mark.parametrize("secure", [{}, {"secure_aggregation.masks": False, "training.cohort": 60}])
def test_verify_works_the_allowance_for_aborts_out_again(tmp_path, monkeypatch, secure):
    train(tmp_path / "honest", AMPLIFIED | secure, clients=100)
    assert hushfed.verify(tmp_path / "honest").ok
    with_claim_changed(monkeypatch, lambda claim: replace(claim, abort_probability=0.0))
    train(tmp_path / "run", AMPLIFIED | secure, clients=100)
    assert "not those of spec.toml" in hushfed.verify(tmp_path / "run").problems[0]


def test_verify_ties_the_rate_and_steps_of_dp_sgd_to_the_spec(tmp_path, monkeypatch):
    settings = PLAIN | {"privacy.unit": "example", "training.batch_size": 1}
    train(tmp_path / "honest", settings | {"training.min_examples": 2})
    assert hushfed.verify(tmp_path / "honest").ok
    monkeypatch.setattr(
        "hushfed.privacy.choice._batches", lambda *_: {"batch_rate": 1 / 3, "steps": 3}
    )
    train(tmp_path / "run", settings | {"training.min_examples": 2})
    assert "not those of spec.toml" in hushfed.verify(tmp_path / "run").problems[0]


@pytest.mark.parametrize(("seed", "said"), [(1, "true"), (None, None)])
def test_a_rehearsals_model_file_says_so(tmp_path, seed, said):
    train(tmp_path, {"seed": seed})
    with safetensors.safe_open(tmp_path / "model.safetensors", "numpy") as file:
        assert file.metadata().get("rehearsal") == said
    if said:
        content = (tmp_path / "model.safetensors").read_bytes()
        (tmp_path / "model.safetensors").write_bytes(content.replace(b"rehearsal", b"something"))
        assert "rehearsal" in hushfed.verify(tmp_path).problems[0]


def test_replacing_a_row_costs_twice_the_epsilon_only_at_a_higher_delta(tmp_path, cli):
    once = PLAIN | PUBLIC | {"privacy.unit": "example", "privacy.noise_multiplier": 1.0}
    once |= {"training.rounds": 1, "training.cohort": None, "training.batch_size": "full"}
    planned = cli("plan", spec_file(tmp_path, once)).out
    assert "twice this ε, at (1 + e^ε) times this δ" in " ".join(planned.split())
    epsilon = gaussian_epsilon(1)
    assert gaussian_epsilon(4, (1 + math.exp(epsilon)) * 1e-5) <= 2 * epsilon < gaussian_epsilon(4)


def test_publish_refuses_clients_that_were_made_up(tmp_path, cli):
    data = hushfed.Federation.from_tensors(*(blobs(10, rows=3)[name] for name in "xy"))
    spec = hushfed.load_spec(SPEC, PLAIN | PUBLIC | {"data.partition.clients": 10})
    hushfed.simulate(spec, data=data, out=tmp_path / "run")
    assert "made the clients up" in cli("publish", tmp_path / "run", "--out", tmp_path / "copy").err
    with pytest.raises(hushfed.SpecError, match="made the clients up"):
        train(tmp_path / "child", PLAIN | PUBLIC | {"model.init": str(tmp_path / "run")})


def test_a_model_that_was_given_is_published_as_such_and_so_is_its_child(tmp_path, cli):
    data = hushfed.Federation.from_tensors(**blobs(10, rows=3))
    model = hushfed.simulate(hushfed.load_spec(SPEC, {"privacy": None}), data=data).model
    for name, init in {"a": {}, "b": {"model.init": str(tmp_path / "a")}}.items():
        spec = hushfed.load_spec(SPEC, PLAIN | PUBLIC | init)
        hooks = {} if init else {"loss": lambda scores, y: cross_entropy(scores, y)}
        hushfed.simulate(spec, model, data, out=tmp_path / name, **hooks)
        assert cli("publish", tmp_path / name, "--out", tmp_path / f"{name}-copy").status == 0
        published = json.loads((tmp_path / f"{name}-copy/published.json").read_text())
        loss, weights = published["caveats"]
        assert "loss came from Python" in loss and "not the starting weights" in weights


@pytest.mark.parametrize("stated", [10, 5])
def test_publish_refuses_a_delta_that_could_expose_a_unit(tmp_path, cli, stated):
    train(tmp_path / "run", PLAIN | PUBLIC | {"privacy.delta": 0.1, "population.size": stated})
    refused = cli("publish", tmp_path / "run", "--out", tmp_path / "copy")
    assert refused.status == 2 and "exposed in full" in refused.err


@pytest.mark.parametrize(
    ("settings", "unit"),
    [
        ({"data.account": "a"}, "account"),
        ({"data.person": "p", "data.account": "a"}, "person"),
        ({"data.person": "p", "privacy.unit": "client"}, "client"),
    ],
)
def test_the_unit_is_the_widest_that_the_spec_names(settings, unit):
    assert hushfed.load_spec(SPEC, settings).privacy.unit == unit


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(
    ("owners", "stated", "unit", "units"),
    [
        ((), None, "client", 10),
        (("account",), None, "account", 5),
        (("account", "person"), None, "person", 5),
        (("person",), "client", "client", 10),
    ],
)
def test_the_unit_is_the_widest_that_the_arrays_name(
    tmp_path, in_file, owners, stated, unit, units
):
    arrays = blobs(10, rows=3)
    arrays |= dict.fromkeys(owners, np.unique(arrays["client"], return_inverse=True)[1] // 2)
    np.savez(path := tmp_path / "data.npz", **arrays)
    settings = {"privacy.unit": stated, "data.path": str(path) if in_file else None}
    data = None if in_file else hushfed.Federation.from_tensors(**arrays)
    found = hushfed.plan(hushfed.load_spec(SPEC, settings), data=data).summary
    assert (found["privacy"]["unit"], found["population"]) == (unit, units)


def test_a_run_of_format_1_keeps_the_client_as_its_unit():
    arrays = blobs(10, rows=3)
    data = hushfed.Federation.from_tensors(**arrays, person=arrays["client"])
    assert with_unit(hushfed.load_spec(SPEC), data, format_1=True).privacy.unit == "client"


def test_a_tuned_spec_is_published_as_tuned_and_so_is_its_child(tmp_path, cli):
    spec = spec_file(tmp_path, PLAIN | PUBLIC)
    grid = ("--grid", "training.lr=0.1,0.2", "--folds", 2)
    assert cli("sweep", spec, *grid, "--out", tmp_path / "search").status == 0
    assert cli("simulate", tmp_path / "search/best.toml", "--out", tmp_path / "a").status == 0
    train(tmp_path / "b", PLAIN | PUBLIC | {"model.init": str(tmp_path / "a")})
    for name in "ab":
        published = cli("publish", tmp_path / name, "--out", tmp_path / f"{name}-copy")
        assert "chosen by exact scores" in published.out
        assert "chosen by exact scores" in (tmp_path / f"{name}-copy/published.json").read_text()


def test_no_flipped_bit_of_a_checkpoint_changes_a_resume(tmp_path):
    from hushfed.runs.checkpoint import read_checkpoint

    train(tmp_path)
    path = tmp_path / "checkpoint.safetensors"
    whole, (position, arrays) = path.read_bytes(), read_checkpoint(path)
    for place in range(len(whole)):
        path.write_bytes(
            whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
        )
        try:
            found, values = read_checkpoint(path)
        except hushfed.RunError:
            continue
        assert found == position and all((values[name] == arrays[name]).all() for name in arrays)
    path.write_bytes(whole[:-40] + bytes([whole[-40] ^ 64]) + whole[-39:])
    with pytest.raises(hushfed.RunError, match="damaged"):
        train(tmp_path, {"training.rounds": 5}, resume=True)
    assert summary(tmp_path)["rounds"]["completed"] == 3
