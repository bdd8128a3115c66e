"""Node and Python clients in one rehearsal give what the simulator gives."""

import numpy as np
import polars as pl
import pytest
from javascript.mixed import CENTRAL, RANGES, Mixed
from safetensors.numpy import load_file
from visits import visits

import hushfed
from hushfed.algorithms.tables.method import OnTables

LINEAR = {"model.kind": "linear", "training.batch_size": 16, "aggregation.clip": 0.3}
TREES = {
    "model.kind": "trees",
    "model.additive_share": 0.5,
    "training.rounds": 3,
    "scaling.rounds": 1,
}
SCALED = CENTRAL | {"scaling.rounds": 2}
SEGMENTS = {"data.segment": "stay", "data.encoding.segments": ["no", "yes"]}
RANGED_TARGET = RANGES | {"data.encoding.target_range": [4.5e4, 5.5e4]}
RUNS = {
    "statistics": (None, SEGMENTS | {"scaling.rounds": 2}),
    "trees without privacy": ("stay", TREES),
    "trees with every kind of round": ("cost", CENTRAL | TREES | {"training.rounds": 9}),
    "linear without privacy": (
        "level",
        LINEAR
        | RANGES
        | {"training.optimizer": "adam", "data.holdout": 0.3, "data.holdout_by": "rows"},
    ),
    "local trust": ("cost", LINEAR | SCALED | {"privacy.trust": "local"}),
}


@pytest.fixture
def releases(monkeypatch):
    """The served run's, and then the simulation's. Few clients would drown in any figure."""
    seen, update = [], OnTables.update

    def noting(self, state, release):
        seen.append(release.mean.numpy().copy())
        return update(self, state, release)

    monkeypatch.setattr(OnTables, "update", noting)
    return seen


def assert_released_alike(releases, least):
    served, simulated = releases[: len(releases) // 2], releases[len(releases) // 2 :]
    assert len(served) >= least
    for own, expected in zip(served, simulated, strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-5)


def assert_predicts_alike(rig):
    hushfed.predict(rig.out, rig.rows("0"), out=(file := rig.root / "predicted.csv"))
    expected = pl.read_csv(file)["prediction"].to_list()
    found = [each["value"] for each in rig.predicted_in_node("0", rig.rows("0"))]
    amounts = rig.spec.data.task == "regression"
    assert found == (pytest.approx(expected, rel=1e-4, abs=1e-4) if amounts else expected)


@pytest.mark.parametrize("name", RUNS)
def test_a_mixed_rehearsal_is_its_simulation(tmp_path, releases, name):
    rig = Mixed(tmp_path, *RUNS[name])
    outcomes = rig.together()
    rig.assert_as_simulated(outcomes)
    assert_released_alike(releases, rig.spec.reads_cells)
    if rig.spec.privacy:
        own, python = outcomes[0], outcomes[-1]
        assert own["privacy"]["epsilon"] == pytest.approx(python["privacy"]["epsilon"], rel=1e-3)
    if RUNS[name][0]:
        assert_predicts_alike(rig)


@pytest.mark.parametrize(
    ("target", "model"),
    [
        ("level", TREES),
        ("cost", TREES),
        ("stay", LINEAR | SCALED),
        ("cost", LINEAR | RANGED_TARGET),
    ],
    ids=["trees, classes", "trees, amounts", "linear, classes", "linear, amounts"],
)
def test_held_out_clients_evaluate_as_in_the_simulation(tmp_path, releases, target, model):
    held_out = {"data.holdout": 0.4, "privacy.evaluate": True, "privacy.noise_multiplier": 0.005}
    sizes = {"population.size": 2, "training.cohort": 2, "seed": 2}  # It holds out client 0.
    segments = (
        {"data.segment": "level", "data.encoding.segments": [0, 1]}
        if target == "stay"
        else SEGMENTS
    )
    rig = Mixed(tmp_path, target, CENTRAL | model | held_out | sizes | segments)
    rig.assert_as_simulated(rig.together())
    assert_released_alike(releases, 3)
    assert rig.summary["stage_costs"]["evaluate"]["client_updates"] >= 2
    assert_predicts_alike(rig)


def test_a_skewed_target_and_more_categories_than_slots_are_read_alike(tmp_path, releases):
    wards = [f"w{number}" for number in range(130)]
    table = visits(390, sites=3).with_columns(
        ward=np.tile(wards, 3), cost=(pl.col("cost") / 3e3 - 15).exp()
    )
    many = {"data.encoding.categories": {"ward": wards}, "privacy.noise_multiplier": 0.005}
    rig = Mixed(tmp_path, "cost", CENTRAL | TREES | many, table=table)
    rig.assert_as_simulated(rig.together())
    model = load_file(rig.out / "model.safetensors")
    assert model["log_link"] and model["sources"].tolist() == [0, 1, 2, 3, 3, 3]
    assert_released_alike(releases, 3)
    assert_predicts_alike(rig)


def test_windows_of_readings_train_and_forecast_alike(tmp_path):
    hours = np.tile(np.r_[0:60, 63:100], 3)
    table = visits(len(hours), sites=1).with_columns(
        site=np.repeat([0, 1, 2], len(hours) // 3),
        time=pl.Series(hours * 3_600_000 + 1_700_000_000_000).cast(pl.Datetime("ms")),
    )
    window = {"length": 12, "horizon": 4, "period": 6, "stride": 3}
    series = {"data.time": "time", "data.window": window, "data.encoding.scale": "level"}
    series |= {"data.holdout": 0.2, "data.holdout_by": "time"}
    rig = Mixed(tmp_path, "cost", RANGES | LINEAR | series, table=table.reverse())
    rig.assert_as_simulated(rig.together())
    assert_predicts_alike(rig)
