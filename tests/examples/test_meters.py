import runpy
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import hushfed
from hushfed.data.dataset import load_dataset
from hushfed.data.draft import draft_spec

SPEC = Path(__file__).parents[2] / "examples/meters/meters.toml"
PRIVATE = {"privacy.epsilon": 3.0, "privacy.delta": 1e-6, "aggregation.clip": 0.3}


@pytest.fixture
def spec(public_data):
    return hushfed.load_spec(SPEC, {"data.path": public_data("solar_17_homes_hourly.parquet")})


def test_a_few_rounds_beat_the_best_constant_on_held_out_homes(spec):
    quality = hushfed.simulate(hushfed.load_spec(spec, {"training.rounds": 8})).summary["quality"]
    watts = 2500 * load_dataset(spec).test.y
    assert quality["clients"] == 7
    assert quality["rmse"] < 0.9 * np.std(watts)


def test_so_few_homes_drown_in_the_noise(spec):
    noise = hushfed.plan(hushfed.load_spec(spec, PRIVATE)).summary["noise"]
    assert (round(noise["noise_to_signal"]), noise["population_needed"]) == (119, 1192)


def test_the_forecast_is_the_draft_and_beats_the_weeks_median(public_data, tmp_path):
    train, test = (public_data(f"swiss_homes_hourly.{part}.parquet") for part in ("train", "test"))
    columns = {"client": "household", "target": "kwh", "time": "timestamp"}
    spec = hushfed.load_spec(SPEC.with_name("forecast.toml"), {"data.path": train})
    reviewed = {"name": spec.name, "purpose": spec.purpose, "data.encoding.source": "public"}
    drafted = draft_spec(train, columns, reviewed | {"model.loss": None}, 2.0, 24).spec
    assert drafted == spec
    hushfed.simulate(hushfed.load_spec(spec, {"seed": 0}), out=tmp_path)
    errors = runpy.run_path(SPEC.with_name("day_ahead.py"))["errors"](
        tmp_path, pl.read_parquet(test)
    )
    assert (round(errors["yesterday"], 3), round(errors["median"], 3)) == (0.398, 0.356)
    assert errors["prediction"] < 0.96 * errors["median"]


def test_homes_that_sleep_improve_the_forecast_at_epsilon_4_against_the_coordinator(public_data):
    settings = {"data.path": public_data("swiss_homes_hourly.train.parquet"), "seed": 0}
    spec = hushfed.load_spec(SPEC.with_name("sleeping.toml"), settings | {"run.evaluate_every": 30})
    summary = hushfed.simulate(spec).summary
    untrained = hushfed.simulate(hushfed.load_spec(spec, {"training.rounds": 1, "server.lr": 1e-9}))

    assert summary["quality"]["mae"] < 0.99 * untrained.summary["quality"]["mae"]
    assert summary["privacy"]["epsilon"] == pytest.approx(4, abs=1e-3)
    assert summary["privacy"]["trust"] == "distributed"
    # A round waits for the 100th of about 400 homes, each of which wakes once in ten hours.
    assert 80 < summary["population"]["clock"]["hours"] < 95
