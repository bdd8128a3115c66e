from pathlib import Path

import numpy as np
import pytest

import hushfed
from hushfed.data.dataset import load_dataset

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
