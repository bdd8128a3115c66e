"""Each model here passes its input through and never learns, so the outputs are as written."""

import math

import numpy as np
import polars as pl
import pytest
from pytest import approx
from toys import Constant

import hushfed
from hushfed.learning.metrics import area_under_curve

STILL = {"training": {"rounds": 1, "lr": 0}}


class Echo(Constant):
    def forward(self, x):
        return x + self.value


def quality(outputs, y, settings=None):
    x, y = np.float32(outputs), np.array(y)
    data = hushfed.Federation.from_tensors(x, y, np.arange(len(y)), test=(x, y))
    return hushfed.simulate(hushfed.load_spec(STILL, settings), Echo(), data).summary["quality"]


def test_two_classes():
    positive = np.array([0.1, 0.6, 0.4, 0.6, 0.9])
    found = quality(np.log([1 - positive, positive]).T, [0, 0, 1, 1, 1])
    assert found["accuracy"] == approx(3 / 5)
    assert found["recall"] == approx({"0": 1 / 2, "1": 2 / 3})
    assert found["auc"] == approx(4.5 / 6)
    assert found["loss"] == approx(-math.log(0.9 * 0.4 * 0.4 * 0.6 * 0.9) / 5)
    assert found["log_loss"] == approx(found["loss"])
    assert found["pr_auc"] == approx((1 + 2 / 3 + 3 / 4) / 3)


def test_more_classes_are_each_ranked_against_the_rest_and_an_absent_class_has_no_recall():
    found = quality([[1, 0, 0], [0, 1, 0], [0, 0, 1]], [0, 2, 2])
    assert found["recall"] == {"0": 1.0, "1": None, "2": 0.5}
    # Class 0 is ranked rightly. One row of class 2 ties with the row of class 0.
    assert found["auc"] == approx((1 * 1 + 2 * 0.75) / 3)
    assert found["pr_auc"] == approx((1 * 1 + 2 * (1 + 2 / 3) / 2) / 3)


@pytest.mark.parametrize(("loss", "value"), [("mse", 25 / 3), ("mae", 7 / 3)])
def test_regression(loss, value):
    found = quality([[1], [2], [3]], [1.0, 5.0, -1.0], {"model.loss": loss})
    assert (found["loss"], found["mae"], found["rmse"]) == approx((value, 7 / 3, (25 / 3) ** 0.5))
    assert found["r2"] == approx(1 - 25 / 3 / np.var([1, 5, -1]))
    assert "accuracy" not in found


def test_segments_are_in_the_targets_own_units():
    frame = pl.DataFrame(
        {"id": [1, 1, 2], "x": [0, 1, 2], "site": ["n", "s", "s"], "y": [100.5, 170.0, 300.5]}
    )
    data = hushfed.Federation.from_frame(frame, client="id", target="y", segment="site", test=frame)
    # The model's 0 is the middle of the target's range, 200.5.
    found = hushfed.simulate(STILL, Constant(), data).summary["quality"]
    north, south = found["segments"]["n"], found["segments"]["s"]
    assert (north["loss"], north["mae"], north["clients"]) == approx((1e4, 100, 1))
    assert (south["mae"], south["clients"], south["examples"]) == approx((65.25, 2, 2))
    assert found["mae"] == approx(230.5 / 3)


def test_a_row_whose_scores_are_not_numbers_is_never_right():
    class Root(Constant):
        def forward(self, x):
            return x.sqrt() + self.value

    x, y = np.float32([[1, 0], [0, 1]]), np.array([0, 1])
    data = hushfed.Federation.from_tensors(x, y, [0, 1], test=(-1 - x, y))
    found = hushfed.simulate(STILL, Root(), data).summary["quality"]
    assert (found["accuracy"], found["loss"], found["auc"]) == (0, None, None)


def test_auc_counts_every_pair():
    rng = np.random.default_rng(0)
    scores, positive = rng.integers(5, size=60).astype(float), rng.random(60) < 0.3
    pairs = np.sign(scores[positive, None] - scores[~positive]) / 2 + 0.5
    assert area_under_curve(scores, positive) == approx(pairs.mean())
    assert area_under_curve(scores, np.ones(60, bool)) is None
