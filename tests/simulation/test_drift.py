"""Quadratic clients, where each fixed point has a closed form."""

import numpy as np
import pytest
from torch import nn
from toys import flat

import hushfed

# A client's loss is h (w - optimum)², from rows with x = √h.
CURVATURES, OPTIMA, SIZES = np.array([1.0, 4.0, 0.25]), np.array([0.0, 1.0, 4.0]), [1, 2, 3]
LR = 0.1


def train(settings, curvatures=CURVATURES, optima=OPTIMA):
    client = np.repeat(np.arange(3), SIZES)
    x = np.sqrt(curvatures)[client, None]
    data = hushfed.Federation.from_tensors(x, x[:, 0] * optima[client], client)
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    spec = {"seed": 0, "training": {"batch_size": "full", "lr": LR}}
    return hushfed.simulate(hushfed.load_spec(spec, settings), model, data)


def fixed_point(epochs, mu=0.0):
    """A round moves each client this part of the way to its own optimum."""
    pull = 2 * CURVATURES + mu
    part = 2 * CURVATURES / pull * (1 - (1 - LR * pull) ** epochs)
    return np.average(OPTIMA, weights=SIZES * part)


GLOBAL = np.average(OPTIMA, weights=SIZES * CURVATURES)


def test_many_epochs_reach_the_mean_of_the_optima_and_fedprox_narrows_the_gap():
    def limit(rounds, epochs, mu):
        settings = {"rounds": rounds, "local_epochs": epochs, "proximal": mu}
        found = flat(train({f"training.{k}": v for k, v in settings.items()}).model).item()
        assert found == pytest.approx(fixed_point(epochs, mu), abs=1e-4)
        return found

    assert limit(40, 1, 0.0) == pytest.approx(GLOBAL, abs=1e-4)
    drifted = limit(2, 250, 0.0)
    assert drifted == pytest.approx(np.average(OPTIMA, weights=SIZES), abs=1e-4)
    assert GLOBAL < limit(50, 20, 8.0) < GLOBAL + (drifted - GLOBAL) / 4


def test_drift_is_the_distance_between_the_optima():
    found = train({"training.rounds": 1, "population.drift_steps": 300})
    drift, distances = found.summary["population"]["drift"], abs(OPTIMA - GLOBAL)
    assert (drift["mean"], drift["most"]) == pytest.approx((distances.mean(), distances.max()))
    assert drift["model_to_optimum"] == pytest.approx(abs(flat(found.model).item() - GLOBAL))


def test_identical_clients_neither_drift_nor_disagree_even_far_from_the_optimum():
    settings = {"training.rounds": 1, "population.drift_steps": 3}
    found = train(settings, np.ones(3), np.full(3, 5.0)).summary["population"]
    assert found["drift"]["most"] == pytest.approx(0, abs=1e-12)
    assert found["disagreement"] == pytest.approx(0, abs=1e-6)
    assert found["drift"]["model_to_optimum"] > 1
