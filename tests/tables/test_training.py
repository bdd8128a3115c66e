"""Models on columns with no range, against the truth that made the table."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.stats import mannwhitneyu
from torch import nn
from visits import spec_for, visits

import hushfed
from hushfed.coordination.progress import Figures
from hushfed.simulation.setup import set_up

FRESH = visits(2000, seed=9)


def predictions(cli, folder):
    FRESH.write_csv(folder / "fresh.csv")
    done = cli("predict", folder / "run", folder / "fresh.csv", "--out", folder / "predicted.csv")
    assert done.status == 0, done.err
    return pl.read_csv(folder / "predicted.csv")


@pytest.mark.parametrize("kind", ["auto", "trees", "mlp"])
def test_a_regression_is_learnt_and_its_private_quality_covers_the_exact(cli, tmp_path, kind):
    spec = spec_for(tmp_path, visits(), "cost", {"model.kind": kind})
    summary = hushfed.simulate(spec, out=tmp_path / "run").summary

    errors = predictions(cli, tmp_path)["prediction"] - FRESH["cost"]
    assert 1 - (errors**2).mean() / FRESH["cost"].var() > 0.7
    assert abs(errors.mean()) < 0.1 * FRESH["cost"].std()
    assert summary["quality"]["rmse"] == pytest.approx((errors**2).mean() ** 0.5, rel=0.15)
    private = summary["private_quality"]
    assert private["rmse"]["low"] < summary["quality"]["rmse"] < private["rmse"]["high"]
    assert private["baseline"]["rmse"]["value"] == pytest.approx(FRESH["cost"].std(), rel=0.2)


@pytest.mark.parametrize("kind", ["auto", "linear"])
def test_two_classes_are_learnt_and_their_private_auc_is_near_the_exact(cli, tmp_path, kind):
    spec = spec_for(tmp_path, visits(rows=2), "stay", {"model.kind": kind})
    summary = hushfed.simulate(spec, out=tmp_path / "run").summary

    chance, stays = predictions(cli, tmp_path)["probability_yes"], FRESH["stay"] == "yes"
    pairs = mannwhitneyu(chance.filter(stays), chance.filter(~stays)).statistic
    assert pairs / stays.sum() / (~stays).sum() > 0.88
    auc = summary["private_quality"]["auc"]
    assert auc["value"] == pytest.approx(summary["quality"]["auc"], abs=0.04)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"privacy": None},
        {"training.cohort": 600, "training.rounds": 20},
        {"population.dropout": 0.3},
        {"data.client": "site", "data.person": "person", "privacy.unit": "person-at-site"}
        | {"data.holdout_by": "rows", "population.size": 4, "training.min_examples": 500},
    ],
    ids=["central", "no privacy", "sampled", "dropout", "sites"],
)
def test_three_classes_are_learnt(tmp_path, settings):
    spec = spec_for(tmp_path, visits(), "level", settings)
    summary = hushfed.simulate(spec, out=tmp_path / "run").summary

    assert summary["quality"]["accuracy"] > 0.7
    assert hushfed.verify(tmp_path / "run").ok
    if spec.privacy:
        accuracy = summary["private_quality"]["accuracy"]["value"]
        assert accuracy == pytest.approx(summary["quality"]["accuracy"], abs=0.1)


def test_a_feature_with_hundreds_of_categories_is_learnt(tmp_path):
    rng, wards = np.random.default_rng(0), [f"w{number}" for number in range(200)]
    ward, effects = rng.integers(0, 200, 4000), rng.normal(0, 1, 200)
    table = visits(4000).with_columns(
        ward=np.array(wards)[ward], cost=effects[ward] + rng.normal(0, 0.3, 4000)
    )
    settings = {"data.encoding.categories": {"ward": wards}, "privacy.epsilon": 4.0}

    quality = hushfed.simulate(spec_for(tmp_path, table, "cost", settings)).summary["quality"]

    assert quality["r2"] > 0.7  # 61 of them would give under 0.4.


def test_a_module_of_the_users_gets_scaled_columns_and_settings(tmp_path):
    module = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))
    spec = spec_for(tmp_path, visits(1000), "stay", {"privacy.evaluate": False})

    assert hushfed.simulate(spec, module).summary["quality"]["auc"] > 0.85


def test_the_stored_spec_holds_the_choices_and_a_key_of_the_users_wins(tmp_path):
    spec = spec_for(tmp_path, visits(600), "stay", {"training.rounds": 100, "model.depth": 3})
    result = hushfed.simulate(spec, out=tmp_path / "run")

    stored = hushfed.load_spec(tmp_path / "run" / "spec.toml")
    assert (stored.model.kind, stored.model.depth, stored.training.rounds) == ("trees", 3, 100)
    assert stored.scaling.rounds
    assert result.summary["rounds"]["completed"] == len(result.rounds) == 100


def test_nothing_that_is_stored_in_the_open_follows_the_values(tmp_path):
    stored = []
    for name, table in {"a": visits(600), "b": visits(600, seed=5)}.items():
        spec = spec_for(tmp_path, table.with_columns(pl.col("blood") * len(stored)), "cost")
        hushfed.simulate(spec, out=tmp_path / name)
        summary = json.loads((tmp_path / name / "summary.json").read_text())
        stored.append(((tmp_path / name / "spec.toml").read_text(), summary["privacy"]))

    assert stored[0] == stored[1]


def test_plan_says_when_the_population_is_too_small(tmp_path):
    def notes(people):
        return " ".join(hushfed.plan(spec_for(tmp_path, visits(people), "stay")).summary["notes"])

    assert "population is too small" in notes(100)
    assert "population is too small" not in notes(1000)
    local = spec_for(tmp_path, visits(1000), "cost", {"privacy.trust": "local"})
    assert "scale may be far off" in " ".join(hushfed.plan(local).summary["notes"])


def test_init_says_when_the_population_is_too_small_and_its_way_out_works(tmp_path, cli):
    visits(800).write_csv(table := tmp_path / "visits.csv")

    def notes(out, *flags):
        words = ("init", table, "--client", "site", "--target", "stay", "--out", tmp_path / out)
        return " ".join(cli(*words, *flags, "--json").json["notes"])

    assert "population is too small" in (sites := notes("a.toml")) and "with --person" in sites
    persons = notes("b.toml", "--person", "person")
    assert "population is too small" not in persons and "Too few units are held out" in persons
    assert not hushfed.plan(tmp_path / "b.toml").summary["chosen"].get("privacy.evaluate")
    assert "held out" not in notes("c.toml", "--person", "person", "--set", "data.holdout=0.3")
    assert hushfed.plan(tmp_path / "c.toml").summary["chosen"]["privacy.evaluate"]
    population = hushfed.load_spec(tmp_path / "c.toml").population
    assert (population.size, population.units) == (4, pytest.approx(560, abs=40))


def test_a_child_keeps_its_parents_scale(tmp_path):
    settings = {"model.kind": "linear", "training.rounds": 10}
    table = visits(1000)
    hushfed.simulate(spec_for(tmp_path, table, "cost", settings), out=tmp_path / "parent")
    settings |= {"model.init": tmp_path / "parent", "privacy.epsilon": 6.0}
    child = hushfed.simulate(spec_for(tmp_path, table, "cost", settings), out=tmp_path / "child")

    assert [stage["name"] for stage in child.summary["privacy"]["stages"]] == ["evaluate"]
    assert child.summary["quality"]["rmse"] < 0.6 * np.std(table["cost"].to_numpy())
    assert hushfed.verify(tmp_path / "child").ok


def test_the_progress_counts_the_scale_before_the_first_round(tmp_path):
    spec = spec_for(tmp_path, visits(300), "cost", {"model.kind": "linear", "training.rounds": 2})
    setup = set_up(spec, None, None)
    assert Figures(setup).progress(setup.first_state(), 2).epsilon == setup.plan.claim.epsilon(1)


@pytest.mark.parametrize(("kind", "target"), [("auto", "cost"), ("auto", "stay"), ("mlp", "cost")])
def test_the_worst_tenth_small_segments_and_drift_are_measured(tmp_path, kind, target):
    table = visits(600, rows=3).with_columns(site=(pl.col("person") % 50).clip(0, 2))
    fresh = visits(200, rows=3, seed=3).with_columns(pl.col("person") + 1000)
    fresh = fresh.with_columns(site=(pl.col("person") % 50).clip(0, 2))
    fresh.write_csv(test := tmp_path / "test.csv")
    settings = {"model.kind": kind, "training.rounds": 12, "population.size": 600}
    settings |= {"data.holdout": 0, "data.test_path": test, "data.segment": "site"}
    settings |= {"data.encoding.segments": [0, 1, 2]}
    settings |= {"population.min_segment": 5, "population.drift_steps": 2}
    run = tmp_path / "run"
    summary = hushfed.simulate(spec_for(tmp_path, table, target, settings), out=run).summary

    hushfed.predict(run, test, out=tmp_path / "predicted.csv")
    guess = pl.read_csv(tmp_path / "predicted.csv")["prediction"]
    scores = (guess - fresh[target]).abs() if target == "cost" else guess == fresh[target]
    each = np.sort(scores.to_numpy().reshape(200, 3).mean(axis=1))
    measure, worst = ("mae", each[-20:]) if target == "cost" else ("accuracy", each[:20])
    population, segments = summary["population"], summary["quality"]["segments"]
    assert population["worst_tenth"][measure] == pytest.approx(worst.mean(), rel=1e-3)
    assert segments.keys() == {"2", "(small segments)"}
    small = scores.filter(fresh["site"] < 2).mean()
    assert segments["(small segments)"][measure] == pytest.approx(small, rel=1e-3)
    assert segments["2"]["baseline"][measure] == pytest.approx(
        summary["quality"]["baseline"][measure], rel=0.1
    )
    if kind == "mlp":
        assert population["drift"]["mean"] > 0
    else:
        assert "drift_steps has no effect" in " ".join(summary["notes"])
