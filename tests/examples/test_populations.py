"""The findings of examples/populations/README.md, scaled down."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import hushfed

EXAMPLE = Path(__file__).parents[2] / "examples/populations"
quadratic = SimpleNamespace(**runpy.run_path(str(EXAMPLE / "quadratic.py")))


def test_many_epochs_reach_the_mean_of_the_optima_and_fedprox_narrows_the_gap():
    def limit(rounds, epochs, mu):
        found = quadratic.limit(rounds, epochs, mu)
        assert found == pytest.approx(quadratic.closed_form(epochs, mu), abs=1e-4)
        return found

    best, drifted = 11 / 9.75, 14 / 6
    assert limit(30, 1, 0.0) == pytest.approx(best, abs=1e-4)
    assert limit(2, 250, 0.0) == pytest.approx(drifted, abs=1e-4)
    assert best < limit(45, 5, 8.0) < best + (drifted - best) / 4


def test_drift_is_the_distance_between_the_optima():
    found = quadratic.train({"population.drift_steps": 300})
    drift, distances = found.summary["population"]["drift"], abs(quadratic.OPTIMA - 11 / 9.75)
    assert (drift["mean"], drift["most"]) == pytest.approx((distances.mean(), distances.max()))
    assert drift["model_to_optimum"] == pytest.approx(11 / 9.75 - found.model.weight.item())


def test_identical_clients_neither_drift_nor_disagree_even_far_from_the_optimum():
    result = quadratic.train({"population.drift_steps": 3}, np.ones(3), np.full(3, 5.0))
    found = result.summary["population"]
    assert found["drift"]["most"] == pytest.approx(0, abs=1e-12)
    assert found["disagreement"] == pytest.approx(0, abs=1e-6)
    assert found["drift"]["model_to_optimum"] > 1


def test_a_deadline_costs_the_slow_writers(public_data, tmp_path):
    write = runpy.run_path(str(EXAMPLE / "writers.py"))["write"]
    write(public_data("mnist.npz"), public_data("mnist_writers.npz"), tmp_path)
    small = {"data.path": tmp_path / "writers.npz", "model": {"kind": "linear"}, "run.threads": 1}
    small |= {"training.rounds": 15, "training.cohort": 30}

    def students(deadline):
        spec = hushfed.load_spec(
            EXAMPLE / "deadline.toml", small | {"population.deadline": deadline}
        )
        summary = hushfed.simulate(spec).summary
        flagged = summary["population"]["segments"]["students"]["under_represented"]
        return flagged, summary["quality"]["segments"]["students"]["accuracy"]

    (flagged, tight), (still_flagged, relaxed) = students(20), students(120)
    assert (flagged, still_flagged) == (True, False)
    assert relaxed > tight + 0.02
    for file in tmp_path.glob("*.npz"):
        file.unlink()
