"""Runs of format 1 whose claim a fault touched, and a population's ledger of that format."""

import json
import math
import shutil
from pathlib import Path

import pytest
from runs.small_run import PLAIN, filter_epsilon, gaussian_epsilon, summary, train

import hushfed
from hushfed.privacy.costs import gathered
from hushfed.privacy.statement import rounded_up
from hushfed.runs.caveats import CHANGED_LENGTH, GIVEN_WEIGHTS
from hushfed.runs.population import read_population

STORED = Path(__file__).parent / "format1"


def copy_of(name, tmp_path):
    return shutil.copytree(STORED / "claims" / name, tmp_path / name)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("cut-calibrated", "Its ε is the plan&#39;s 1.0"),
        ("cut-stated", f"Its ε is the plan&#39;s {rounded_up(gaussian_epsilon(8 / 25))}"),
        ("dp-sgd", "not for adding, removing or replacing an example"),
        ("held-out-copy", "The holdout went by position"),
    ],
)
def test_it_verifies_says_what_is_covered_and_is_not_built_on(name, said, tmp_path, cli):
    run = copy_of(name, tmp_path)
    check, plain = cli("verify", run), said.replace("&#39;", "'")
    assert check.status == 0 and plain in check.out and not hushfed.verify(run).reliable
    assert cli("report", run).status == 0
    assert said in (run / "report.html").read_text(encoding="utf-8")
    refused = cli("publish", run, "--out", tmp_path / "copy")
    assert refused.status == 2 and plain in refused.err
    with pytest.raises(hushfed.SpecError, match="No ε can cover"):
        train(tmp_path / "child", PLAIN | {"model.init": str(run)})
    assert cli("predict", run, STORED / "rows.csv", "--out", tmp_path / "out.csv").status == 0


def test_a_run_that_no_fault_touched_is_published(tmp_path, cli):
    run = copy_of("sound", tmp_path)
    assert hushfed.verify(run).caveats == [GIVEN_WEIGHTS]
    assert cli("publish", run, "--out", tmp_path / "copy").status == 0
    assert hushfed.verify(tmp_path / "copy").caveats == [GIVEN_WEIGHTS]

    # As that release published it.
    published = json.loads((tmp_path / "copy/published.json").read_text())
    del published["caveats"]
    (tmp_path / "copy/published.json").write_text(json.dumps(published))
    assert hushfed.verify(tmp_path / "copy").ok


def test_frozen_values_in_a_model_of_ones_own_are_not_vouched_for(tmp_path, cli):
    run = copy_of("frozen", tmp_path)
    assert "ε covers the trained weights alone" in cli("verify", run).out
    assert cli("publish", run, "--out", tmp_path / "copy").status == 2


def test_dp_sgd_resumes_at_the_rate_that_it_began_with(tmp_path, cli):
    run, data = copy_of("dp-sgd", tmp_path), f"data.path={STORED / 'rows.csv'}"
    resumed = cli("simulate", run / "spec.toml", "--out", run, "--resume", "--set", data)
    assert resumed.status == 0, resumed.err
    privacy = summary(run)["privacy"]
    assert (privacy["charges"], privacy["adjacency"]) == (8, "zero-out")
    assert privacy["epsilon"] == pytest.approx(1, abs=1e-3) and hushfed.verify(run).ok


def test_a_populations_ledger_gets_the_filter_that_its_cap_gives(tmp_path, cli):
    ledger = shutil.copy(STORED / "claims/roomy.sqlite", tmp_path)
    train(tmp_path / "run", PLAIN | {"privacy.ledger": ledger})
    shown = cli("budget", "show", ledger, "--json").json
    assert (shown["status"], shown["order"], len(shown["runs"])) == ("verified", 4, 2)
    assert shown["epsilon"] == pytest.approx(filter_epsilon(13 / 25, 4))


def test_a_ledger_that_is_over_its_cap_by_the_filter_admits_no_more(tmp_path, cli):
    ledger = shutil.copy(STORED / "claims/full.sqlite", tmp_path)
    shown = cli("budget", "show", ledger, "--json")
    assert shown.status == 0 and json.loads(shown.out)["epsilon"] > 2.65
    assert shown.json["epsilon_without_filter"] == pytest.approx(gaussian_epsilon(10 / 25))
    assert "An earlier release admitted" in cli("budget", "show", ledger).out
    with pytest.raises(hushfed.SpecError, match="No spec lifts the cap"):
        train(tmp_path / "run", PLAIN | {"privacy.ledger": ledger, "privacy.noise_multiplier": 99})


def test_a_ledger_whose_aborts_do_not_fit_its_cap_gets_the_highest_that_they_do(tmp_path, cli):
    ledger = shutil.copy(STORED / "plans/aborts.sqlite", tmp_path)
    aborts = gathered(read_population(ledger).cost)[2]
    before = cli("budget", "show", ledger, "--json").json
    cap = before["cap"]
    assert aborts * (1 + math.exp(cap)) <= 1e-6 < aborts * (1 + math.exp(cap + 0.01))
    assert before["status"] == "verified" and before["epsilon"] < cap < before["stated_cap"] == 12
    train(tmp_path / "run", PLAIN | {"privacy.ledger": ledger, "privacy.noise_multiplier": 0.8})
    after = cli("budget", "show", ledger, "--json").json
    assert summary(tmp_path / "run")["stopped"] == "budget"
    assert before["epsilon"] < after["epsilon"] <= after["cap"] == cap


def resumed(name, tmp_path, cli, *settings):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    settings = (f"data.path={STORED / 'rows.csv'}", *settings)
    if (ledger := STORED / f"{name}.sqlite").exists():
        settings += (f"privacy.ledger={shutil.copy(ledger, tmp_path / 'people.sqlite')}",)
    options = (part for setting in settings for part in ("--set", setting))
    outcome = cli("simulate", run / "spec.toml", "--out", run, "--resume", *options)
    assert outcome.status == 0, outcome.err
    return run


@pytest.mark.parametrize("name", ["killed", "stopped"])
def test_a_shortened_run_is_charged_its_plan_by_its_population(name, tmp_path, cli):
    resumed(f"plans/{name}", tmp_path, cli, "training.rounds=4")
    total = read_population(tmp_path / "people.sqlite").epsilon()
    assert total == pytest.approx(filter_epsilon(8 / 25, 4))


def test_a_controller_that_was_cut_short_says_so():
    assert hushfed.verify(STORED / "plans/controller").caveats == [CHANGED_LENGTH]


def test_a_run_that_its_populations_cap_stopped_was_not_cut_short(tmp_path, cli):
    before = hushfed.verify(STORED / "plans/capped")
    after = hushfed.verify(resumed("plans/capped", tmp_path, cli))
    assert before.caveats == after.caveats == [] and before.epsilon == after.epsilon < 0.6


@pytest.mark.parametrize(
    ("name", "rounds", "epsilon"),
    [
        ("plans/stopped", 3, gaussian_epsilon(8 / 25)),
        ("plans/stopped", 9, gaussian_epsilon(9 / 25)),
        ("claims/cut-stated", 2, gaussian_epsilon(8 / 25)),
        ("claims/cut-calibrated", 2, 1.0),
        ("plans/controller", 2, 1.0),
    ],
)
def test_a_resumed_run_is_published_with_its_longest_plan(name, rounds, epsilon, tmp_path, cli):
    run = resumed(name, tmp_path, cli, f"training.rounds={rounds}")
    assert cli("publish", run, "--out", tmp_path / "copy").status == 0
    published = json.loads((tmp_path / "copy/published.json").read_text())
    assert published["privacy"]["epsilon"] == pytest.approx(epsilon, abs=1e-3)
    assert published["caveats"] == [CHANGED_LENGTH]
