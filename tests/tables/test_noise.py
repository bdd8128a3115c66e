"""Where noise is large beside the signal, the model stays near the truth or near the constant."""

import numpy as np
import polars as pl
import pytest
import torch
from scipy import special
from visits import spec_for, visits

import hushfed
from hushfed.learning.metrics import area_under_curve

QUICK = {"privacy.epsilon": 1.0, "privacy.evaluate": False, "data.holdout": 0}


def outputs(folder, table, target, columns, settings=None, fresh=None):
    """The model's, on the training rows unless there are `fresh` ones."""
    own = {"data.features": columns, "population.size": len(table)}
    own |= {"data.encoding.numeric": columns, "data.encoding.categories": {}}
    spec = spec_for(folder, table, target, QUICK | own | (settings or {}))
    rows = (table if fresh is None else fresh).select(columns).to_numpy().astype(float)
    return hushfed.simulate(spec).model(torch.from_numpy(rows))[:, -1].numpy()


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, count: rng.normal(5e4, 4e3, count),
        lambda rng, count: rng.normal(0.004, 0.001, count),
        lambda rng, count: rng.negative_binomial(0.7, 0.2, count),
        lambda rng, count: rng.lognormal(8, 1, count),
    ],
    ids=["cost", "blood", "count", "price"],
)
def test_under_local_trust_the_constant_is_near_the_mean(tmp_path, draw):
    cost = draw(np.random.default_rng(0), 300)
    table = visits(300).with_columns(cost=cost)
    local = {"privacy.trust": "local", "privacy.epsilon": 4.0}  # A power of 8.

    found = outputs(tmp_path, table, "cost", ["year"], local)

    assert np.ptp(found) == 0
    assert abs(found[0] - cost.mean()) < 0.7 * cost.std()


def test_a_stated_range_holds_the_constant_however_large_the_noise(tmp_path):
    table = visits(40).with_columns(cost=pl.col("cost") + 1e9)
    bounds = {"data.encoding.target_range": [1e9, 1e9 + 1e5]}

    assert 1e9 < outputs(tmp_path, table, "cost", ["year"], bounds)[0] < 1e9 + 1e5


def test_a_skewed_count_gets_its_mean_and_is_never_negative(tmp_path):
    table, biases = visits(600), []
    rates = np.exp((table["year"].to_numpy() - 2000) / 12)
    cost = np.random.default_rng(0).negative_binomial(1, 1 / (1 + 2 * rates))
    for seed in range(4):
        found = outputs(tmp_path, table.with_columns(cost=cost), "cost", ["year"], {"seed": seed})
        assert found.min() >= 0
        biases.append((found.mean() - cost.mean()) / cost.std())

    assert np.abs(biases).mean() < 0.08


@pytest.mark.parametrize("least", [0, -50])
def test_with_enough_power_a_heavy_tail_is_fitted_and_not_clipped_away(tmp_path, least):
    rng = np.random.default_rng(0)
    large = rng.random(4000) < 0.04  # Most of these cost little, and some cost very much.
    cost = least + rng.lognormal(3, 0.5, 4000) + large * (rng.random(4000) < 0.4) * 2000
    table = visits(4000).with_columns(cost=cost, large=large * 1)

    found = outputs(tmp_path, table, "cost", ["year", "large"], {"privacy.epsilon": 8.0})

    assert found[large].mean() == pytest.approx(cost[large].mean(), rel=0.25)


def test_an_amount_that_is_a_product_of_its_causes_is_learnt(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4000, 5))
    expected = 100 * np.exp(x.sum(axis=1))
    cost = expected * rng.gamma(10, 0.1, 4000)
    table = pl.from_numpy(x).with_columns(person=np.arange(4000), cost=cost)

    found = outputs(tmp_path, table, "cost", table.columns[:5])

    # The best sum of one curve for each column leaves over half of the variance.
    assert np.mean((found - expected) ** 2) < 0.25 * expected.var()


def test_an_amount_that_is_mostly_zero_beats_the_constant(tmp_path):
    rng = np.random.default_rng(0)
    chance = special.expit(1.5 * (risk := rng.normal(size=4000)) - 2.3)
    cost = (rng.random(4000) < chance) * rng.lognormal(8, 0.5, 4000)

    found = outputs(tmp_path, visits(4000).with_columns(cost=cost, risk=risk), "cost", ["risk"])

    assert np.mean((found - cost) ** 2) < 0.9 * cost.var()


def test_a_rare_class_is_learnt_from_many_weak_columns(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.poisson(3 * rng.gamma(8, 1 / 8, (8000, 5)).repeat(12, axis=1))
    risk = 0.06 * (x[:, :12].sum(axis=1) - 36) - 3.1
    stay = rng.random(8000) < special.expit(risk)
    table = pl.from_numpy(x).with_columns(person=np.arange(8000), stay=np.where(stay, "yes", "no"))

    found = outputs(tmp_path, table[:4000], "stay", table.columns[:60], fresh=table[4000:])

    best, reached = (2 * area_under_curve(s, stay[4000:]) - 1 for s in (risk[4000:], found))
    assert reached > 0.78 * best
    assert special.expit(found).mean() == pytest.approx(stay.mean(), abs=0.015)
