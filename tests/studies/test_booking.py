"""A search and its population's ledger. Each run is two unsampled rounds at z = 2: μ² = 1/2."""

import shutil
from pathlib import Path

import pytest

import hushfed
from hushfed.privacy.second_accountant import gaussian_epsilon
from hushfed.runs.population import create_population, read_population

CHARGED = {
    "seed": None,
    "aggregation.clip": 1.0,
    "privacy": {"delta": 1e-5, "noise_multiplier": 2.0, "ledger": "people.sqlite"},
}
RATES = "training.lr=0.1,0.2,0.3"


def epsilon(runs):
    return gaussian_epsilon((runs / 2) ** 0.5, 1e-5)


def with_room_for(runs, unit="client"):
    create_population(Path("people.sqlite"), epsilon(runs + 0.1), 1e-5, unit, "gaussian")


def spent():
    return pytest.approx(read_population("people.sqlite").epsilon())


def test_a_search_is_charged_once_and_the_best_run_on_top(write_spec, sweep, cli, scored):
    write_spec(CHARGED)
    with_room_for(4)
    assert sweep(RATES).json["privacy"]["epsilon"] == spent() == epsilon(3)
    assert sweep(RATES, more=["--resume"]).status == 0

    refused = sweep("training.lr=1,2", out="second")
    assert (refused.status, Path("second").exists(), len(scored)) == (2, False, 6)
    assert "Search fewer points" in refused.json["error"]

    hushfed.simulate("out/best.toml")
    shown = cli("budget", "show", "people.sqlite", "--json").json
    assert (shown["status"], shown["epsilon"]) == ("verified", pytest.approx(epsilon(4)))
    assert [(run["name"], run["state"]) for run in shown["runs"]] == [
        ("spec (sweep)", "settled"),
        ("spec", "settled"),
    ]


def test_the_charge_comes_first_and_a_resume_adds_only_what_is_repeated(write_spec, sweep, scored):
    write_spec(CHARGED)
    with_room_for(4)
    scored.fail = (1,)
    assert sweep(RATES).status == 1 and spent() == epsilon(3)
    shutil.copytree("out", "copy")
    assert sweep(RATES, more=["--resume"]).status == 0 and spent() == epsilon(4)
    assert "its cap" in sweep(RATES, out="copy", more=["--resume"]).json["error"]


def test_a_resume_that_does_not_fit_is_refused(write_spec, sweep, scored):
    write_spec(CHARGED)
    with_room_for(3)
    scored.fail = (1,)
    assert sweep(RATES).status == 1
    assert "cut off" in sweep(RATES, more=["--resume"]).json["error"]
    assert len(scored) == 1 and spent() == epsilon(3)


def test_a_rehearsal_is_not_charged(write_spec, sweep):
    write_spec(CHARGED | {"seed": 1})
    with_room_for(1)
    assert sweep(RATES).status == 0 and spent() == 0


def test_another_unit_or_adjacency_is_refused(write_spec, sweep):
    write_spec(CHARGED)
    with_room_for(100)
    assert sweep("training.lr=0.1").status == 0
    local = sweep(RATES, out="local", more=["--set=privacy.trust=local"])
    assert "do not compose" in local.json["error"]
    rows = sweep(
        RATES, out="rows", more=["--set=privacy.unit=example", "--set=training.batch_size=full"]
    )
    assert "budget for each client" in rows.json["error"] and spent() == epsilon(1)
