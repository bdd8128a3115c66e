"""What stages cost, by closed forms on the ledger's own rows, and who takes part in them."""

import json
import math
import sqlite3
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm
from visits import spec_for, visits

import hushfed
from hushfed.coordination import stages
from hushfed.privacy.accounting import epsilon_of
from hushfed.privacy.costs import Either, FixedOrder, Gaussian, Sampled
from hushfed.privacy.events import PoissonGaussian
from hushfed.privacy.second_accountant import opinion_of
from hushfed.rounds.algorithm import Request
from hushfed.runs.database import SELECT
from hushfed.simulation.setup import set_up

TABLE = visits(800)
SHORT = {"training.rounds": 6}
SITES = {"data.client": "site", "data.person": "person", "privacy.unit": "person-at-site"}
SITES |= {"data.holdout_by": "rows", "population.size": 4, "training.min_examples": 100}


def charges(folder):
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as ledger:
        entries = [json.loads(body) for _, body, _ in ledger.execute(SELECT)]
    return [(e.get("stage"), e["event"]["multiplier"]) for e in entries if "event" in e]


def gaussian_delta(multipliers, epsilon):
    mu = math.sqrt(sum(z**-2 for z in multipliers))
    return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)


@pytest.mark.parametrize("kind", ["auto", "linear"])
def test_each_side_spends_the_whole_budget_and_no_more(tmp_path, kind):
    spec = spec_for(tmp_path, TABLE, "cost", SHORT | {"model.kind": kind})
    summary = hushfed.simulate(spec, out=tmp_path / "run").summary

    found = charges(tmp_path / "run")
    assert list(dict.fromkeys(stage for stage, _ in found)) == ["scale", None, "evaluate"]
    for held_out in (False, True):
        side = [z for stage, z in found if (stage == "evaluate") == held_out]
        assert 0.99e-5 < gaussian_delta(side, summary["privacy"]["epsilon"]) < 1.0001e-5
    share = sum(z**-2 for stage, z in found if stage == "scale") / sum(z**-2 for z in side)
    assert share == pytest.approx(hushfed.load_spec(tmp_path / "run/spec.toml").scaling.share, 0.01)


@pytest.mark.parametrize(
    "settings",
    [
        {"training.cohort": 200, "training.min_cohort": 50},
        {"training.cohort": 200, "training.sampling": "fixed", "population.size": 600},
        {"training.cohort": 100, "privacy.noise": "blt", "privacy.min_separation": 3},
        {"privacy.trust": "local"},
        {"privacy.trust": "distributed", "secure_aggregation.masks": False},
        {"privacy.epsilon": None, "privacy.noise_multiplier": 6.0},
        SITES | {"model.kind": "linear", "training.batch_size": 25},
    ],
    ids=str,
)
def test_the_second_accountant_agrees_under_each_mechanism(tmp_path, settings):
    spec = spec_for(tmp_path, TABLE, "stay", SHORT | settings)
    hushfed.simulate(spec, out=tmp_path / "run")

    check = hushfed.verify(tmp_path / "run")
    assert check.ok, check.problems
    assert check.epsilon <= (spec.privacy.epsilon or math.inf)
    if spec.training.sampling != "fixed":  # There the first accountant's bound is the looser.
        assert check.epsilon_recomputed == pytest.approx(check.epsilon, rel=0.15)


def test_units_on_two_sides_pay_for_the_worse_one_at_each_order():
    trained, held = (Sampled(PoissonGaussian(rate=0.1, multiplier=1.0), 50),), (Gaussian(0.9),)
    for before in [(), (FixedOrder(2),), (FixedOrder(12),)]:
        worse = max(epsilon_of(before + side, 1e-5) for side in (trained, held))
        assert epsilon_of((*before, Either(trained, held)), 1e-5) == pytest.approx(worse)
        second = opinion_of((*before, Either(trained, held)), 1e-5, worse)
        assert second.epsilon == pytest.approx(worse, abs=0.02)


@pytest.mark.parametrize("target", ["cost", "level", None])
@pytest.mark.parametrize("person", [3, 4])
def test_one_unit_moves_one_side_of_each_round_by_at_most_the_clip(
    tmp_path, monkeypatch, target, person
):
    """With the earlier releases held fixed. The unit has many rows, of extreme values."""
    extreme = pl.col("income").fill_null(1) * 1e9, pl.col("cost") * -1e6
    table = pl.concat([TABLE, *[TABLE.filter(person=person).with_columns(*extreme)] * 30])
    settings = {"training.rounds": 9 if target else None, "population.size": 640}
    rounds = []

    def recording(algorithm, state, fleet, budget, plan, run=stages.run_round):
        rounds.append((algorithm, state.server, fleet.setup))
        return run(algorithm, state, fleet, budget, plan)

    monkeypatch.setattr(stages, "run_round", recording)
    monkeypatch.setattr("hushfed.simulation.runner.run_round", recording)
    hushfed.simulate(spec_for(tmp_path, table, target, settings))
    without = spec_for(tmp_path, table.filter(pl.col("person") != person), target, settings)
    neighbour, moved = set_up(without, None, None), {}

    for algorithm, state, setup in rounds:
        held_out = setup.dataset.clients.sizes.size < 400
        name = ("evaluate" if held_out else "scale") if setup.staged else None
        stage = name and neighbour.stage(name)
        request = Request(1, query := algorithm.query(state), bytes(32))
        first, second = (
            one.client_side().partial_sum(
                request, one.fed_clients, np.arange(len(one.fed_clients.sizes))
            )
            for one in (setup, neighbour.in_stage(stage) if stage else neighbour)
        )
        distance = (first.total - second.total).norm().item() / query.clip
        moved[held_out] = max(moved.get(held_out, 0), distance)

    assert 0.5 < max(moved.values()) < 1 + 1e-9
    assert sorted(moved.values())[:-1] < [1e-9]


def test_a_kill_in_the_scale_stage_refunds_nothing_and_repeats_no_charge(tmp_path, monkeypatch):
    from hushfed.runs.population import create_population, read_population

    create_population(tmp_path / "people.sqlite", epsilon=9.0, delta=1e-5, unit="client")
    settings = SHORT | {"seed": None, "privacy.ledger": tmp_path / "people.sqlite"}
    spec = spec_for(tmp_path, TABLE, "stay", settings | {"scaling.rounds": 3})

    def dying(*arguments, run=stages.run_round):
        run(*arguments)
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(stages, "run_round", dying)
        hushfed.simulate(spec, out=tmp_path / "run")
    assert read_population(tmp_path / "people.sqlite").epsilon() >= 1.99

    hushfed.simulate(spec, out=tmp_path / "run", resume=True)

    assert [stage for stage, _ in charges(tmp_path / "run")].count("scale") == 3
    assert hushfed.verify(tmp_path / "run").ok


def test_a_model_that_is_trained_further_loses_its_private_quality(tmp_path):
    settings = {"privacy.epsilon": None, "privacy.noise_multiplier": 6.0}

    def run(rounds):
        spec = spec_for(tmp_path, TABLE, "stay", settings | {"training.rounds": rounds})
        return hushfed.simulate(spec, out=tmp_path / "run", resume=True).summary

    first = run(6)["private_quality"]
    assert first is not None
    assert run(6)["private_quality"] == first
    assert run(8)["private_quality"] is None
    assert [stage for stage, _ in charges(tmp_path / "run")].count("evaluate") == 2
    assert hushfed.verify(tmp_path / "run").ok


def test_the_published_copy_has_the_private_quality_and_a_change_is_found(cli, tmp_path):
    spec = spec_for(tmp_path, TABLE, "stay", SHORT | {"seed": None, "privacy.epsilon": 6.0})
    quality = hushfed.simulate(spec, out=tmp_path / "run").summary["private_quality"]
    assert cli("publish", tmp_path / "run", "--out", tmp_path / "copy").status == 0
    published = json.loads((file := tmp_path / "copy" / "published.json").read_text())
    assert published["private_quality"] == quality

    published["private_quality"]["auc"]["value"] = 0.999
    file.write_text(json.dumps(published))

    assert "private_quality" in hushfed.verify(tmp_path / "copy").problems[0]


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("cost", {"privacy.epsilon": 4.0}),
        ("stay", SHORT | {"model.kind": "linear", "training.cohort": 300}),
        ("level", SHORT | SITES),
        (None, {}),
    ],
    ids=["trees", "network", "sites", "statistics"],
)
def test_the_plan_foresees_the_traffic_of_every_stage(tmp_path, target, settings):
    spec = spec_for(tmp_path, TABLE, target, settings)
    planned, real = (
        summary["stage_costs"] | {"own": summary["cost"]}
        for summary in (hushfed.plan(spec).summary, hushfed.simulate(spec).summary)
    )

    assert planned.keys() == real.keys()
    for name, cost in real.items():
        for key in ("client_updates", "bytes_up", "bytes_down"):
            assert planned[name][key] == pytest.approx(cost[key], rel=0.25), (name, key)
