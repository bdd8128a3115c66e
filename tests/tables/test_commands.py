"""One spec on a table goes through the audit, a comparison and a search."""

from operator import attrgetter

import polars as pl
import pytest
from visits import spec_for, visits

import hushfed
from hushfed.coordination.client_view import portable
from hushfed.leakage.canaries import audit_canaries, audit_held_out_canaries
from hushfed.privacy import mechanism
from hushfed.runs.audit_record import ABLATIONS
from hushfed.simulation.setup import set_up
from hushfed.spec.loading import dump_spec

TABLE = visits(800)
SHORT = {"training.rounds": 6}
SITES = {"data.client": "site", "data.person": "person", "privacy.unit": "person-at-site"}
SITES |= {"data.holdout_by": "rows", "population.size": 4, "population.units": 640}
LINEAR = {"model.kind": "linear"}


def spec_file(folder, target, settings=None):
    (path := folder / "given.toml").write_text(dump_spec(spec_for(folder, TABLE, target, settings)))
    return path


@pytest.mark.parametrize(
    ("target", "settings"),
    [("stay", SHORT), (None, {}), ("cost", SHORT | LINEAR), ("stay", SHORT | SITES)],
    ids=["trees", "statistics", "network", "sites"],
)
def test_canaries_find_the_epsilon_and_missing_noise_in_any_stage(
    tmp_path, monkeypatch, target, settings
):
    setup = set_up(spec_for(tmp_path, TABLE, target, settings), None, None)
    honest = audit_canaries(setup, 0.02)
    assert honest.lower_bound < honest.claimed < honest.ceiling
    assert honest.estimate == pytest.approx(2.0, rel=0.3)

    noisy, scale = mechanism.add_noise, setup.plan.claim.stage("scale").event.multiplier

    def silent_in_the_scale_stage(total, deviation, stream):
        silent = deviation == pytest.approx(3 * scale)
        return noisy(total, deviation * (1e-3 if silent else 1), stream)

    monkeypatch.setattr(mechanism, "add_noise", silent_in_the_scale_stage)
    assert audit_canaries(setup, 0.02).lower_bound > 2.0


def test_canaries_test_the_private_evaluation(tmp_path, monkeypatch):
    setup = set_up(spec_for(tmp_path, TABLE, "stay", SHORT), None, None)
    honest = audit_held_out_canaries(setup, 0.05)
    assert honest.claimed == pytest.approx(2.0, rel=0.01)
    assert honest.estimate == pytest.approx(2.0, rel=0.3)
    monkeypatch.setattr(mechanism, "add_noise", lambda total, *_: total.double())
    assert audit_held_out_canaries(setup, 0.05).lower_bound > 2.0


@pytest.mark.parametrize(("target", "settings"), [("stay", SHORT), (None, {})], ids=str)
def test_an_audit_of_sums_says_what_it_left_out(cli, tmp_path, target, settings):
    spec = spec_file(tmp_path, target, settings)
    assert cli("simulate", spec, "--out", tmp_path / "run").status == 0
    done = cli("audit", spec, "--out", tmp_path / "run", "--effort", "0.01")

    assert done.status == 0, done.err
    assert done.out.startswith("Untested")
    assert "for a network's updates" in done.out
    assert "canaries give" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


def test_an_audit_of_a_scaled_network_shows_rows_in_their_own_units(cli, tmp_path, monkeypatch):
    for ablation in ABLATIONS:
        monkeypatch.setitem(ABLATIONS, ablation, (1,))
    spec = spec_file(tmp_path, "cost", SHORT | LINEAR)
    assert cli("simulate", spec, "--out", tmp_path / "run").status == 0
    for out in ("run", "fresh"):
        done = cli("audit", spec, "--out", tmp_path / out, "--effort", "0.01", "--json")
        assert done.status == 0, done.err
        found = done.json

        assert (found["verdict"], found["control"]) == ("leaks", "passed")
        assert found["release"]["membership"]["retrained"] == (out == "fresh")
        page = (tmp_path / out / "audit-private.html").read_text(encoding="utf-8")
        assert any(f">{year}<" in page for year in range(1980, 2020))


@pytest.mark.parametrize("kind", ["auto", "linear"])
@pytest.mark.parametrize("sites", [False, True])
def test_a_comparison_has_sound_baselines(cli, tmp_path, kind, sites):
    settings = {"model.kind": kind, "training.rounds": 20} | (SITES if sites else {})
    spec = spec_file(tmp_path, "cost", settings)
    done = cli("compare", spec, "--out", tmp_path / "out", "--seeds", "1", "--json")
    assert done.status == 0, done.err

    rows = {row["name"]: row for row in done.json["rows"]}
    for name in ("spec", "non-private", "iid", "centralized", *["alone"] * sites):
        figures = {key: found["mean"] for key, found in rows[name]["figures"].items()}
        assert 1000 < figures["mae"] < 2000, name  # The noise in the costs leaves about 1,200.
        assert name == "iid" or figures["mae"] <= figures["worst_tenth"] < 5000
    assert bool(rows["alone"]["failure"]) == (kind == "auto" and not sites)


def test_a_comparison_joins_the_report_of_a_run_with_automatic_settings(cli, tmp_path):
    spec = spec_file(tmp_path, "stay", SHORT | LINEAR)
    assert cli("simulate", spec, "--out", tmp_path / "run").status == 0
    assert cli("compare", spec, "--out", tmp_path / "run", "--seeds=1", "--json").json["spec_hash"]


def test_a_search_cannot_mix_trees_with_networks_on_ranges(cli, tmp_path):
    spec = spec_file(tmp_path, "stay", SHORT | {"data.encoding": None, "aggregation.clip": 1.0})
    done = cli("sweep", spec, "--grid", "model.kind=auto,linear", "--out", tmp_path / "search")
    assert (done.status, "cannot share folds" in done.err) == (2, True)


def test_the_best_spec_of_a_search_over_kinds_runs(cli, tmp_path):
    grid = ("--grid", "model.kind=auto,linear", "--folds", "2", "--out", tmp_path / "search")
    assert cli("sweep", spec_file(tmp_path, "stay", SHORT), *grid).status == 0
    assert cli("simulate", tmp_path / "search/best.toml", "--out", tmp_path / "run").status == 0


@pytest.mark.parametrize("words", [("compare",), ("sweep", "--grid", "privacy.epsilon=1,2")])
def test_statistics_have_no_model_to_score(cli, tmp_path, words):
    done = cli(*words, spec_file(tmp_path, None), "--out", tmp_path / "out")
    assert (done.status, "has no model to score" in done.err) == (2, True)


@pytest.mark.parametrize("privacy", [{}, {"privacy": None, "data.person": None}], ids=str)
def test_one_small_site_does_not_make_the_model_a_constant(tmp_path, privacy):
    table = TABLE.with_columns(site=pl.when(pl.col("person") < 10).then(9).otherwise("site"))
    settings = SITES | {"population.size": 5, "training.min_examples": 5} | privacy
    summary = hushfed.simulate(spec_for(tmp_path, table, "stay", settings)).summary
    assert summary["quality"]["auc"] > 0.85


def test_a_refusal_does_not_ask_for_a_setting_that_the_plan_would_choose(cli, tmp_path):
    TABLE.write_csv(table := tmp_path / "visits.csv")
    spec = tmp_path / "draft.toml"
    assert cli("init", table, "--client", "person", "--target", "stay", "--out", spec).status == 0
    served = cli("serve", spec, "--out", tmp_path / "run").err
    assert "serve-needs-purpose" in served and "clip" not in served
    planned = cli("plan", spec, "--set", "data.test_path=visits.csv").err
    assert "one-test-set" in planned and "clip" not in planned


def test_plan_shows_its_choices_and_nothing_of_a_network(cli, tmp_path):
    spec = spec_file(tmp_path, "stay", {"model.depth": 3})
    planned = cli("plan", spec, "--json").json
    assert cli("simulate", spec, "--out", tmp_path / "run").status == 0

    stored = hushfed.load_spec(tmp_path / "run/spec.toml")
    assert {"model.kind", "training.rounds", "scaling.share"} <= planned["chosen"].keys()
    assert "model.depth" not in planned["chosen"]
    for key, value in planned["chosen"].items():
        assert attrgetter(key)(stored) == value
    assert (planned["parameters"], planned["noise"]) == (None, None)
    assert "curve for each column" in cli("plan", spec).out


def test_clients_plan_with_the_units_that_the_coordinator_does(tmp_path):
    assert portable(spec_for(tmp_path, TABLE, "stay", SITES)).population.units == 640


def test_a_draft_for_sites_states_their_units_and_takes_a_factory(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.drop("cost", "level").write_csv("sites.csv")
    (tmp_path / "net.py").write_text(
        "import torch\ndef build(input_shape, outputs):\n"
        "    return torch.nn.Linear(input_shape[0], outputs)\n"
    )
    flags = ("--client", "site", "--person", "person", "--target", "stay")
    assert cli("init", "sites.csv", *flags, "--out", "spec.toml").status == 0
    assert hushfed.load_spec("spec.toml").population.units == pytest.approx(720, abs=30)

    own = ("--set", "model.factory=net.py:build", "--set", "training.rounds=10")
    summary = cli("simulate", "spec.toml", *own, "--out", "run", "--json").json
    assert summary["quality"]["auc"] > 0.8
    assert cli("predict", "run", "sites.csv", "--out", "out.csv", "--trust-code").status == 0
