import math

import numpy as np
import pytest
from scipy import stats
from secagg.stage import config_for, invite_for

from hushfed.errors import InputError
from hushfed.randomness import Stream
from hushfed.secagg.encoding import clipped
from hushfed.secagg.local import aggregate_locally
from hushfed.secagg.messages import Phase
from hushfed.secagg.outcome import Aborted
from hushfed.secagg.sizing import size_group
from hushfed.secagg.skellam import log_poisson, poisson, skellam

KEY = bytes(32)


def fits(draws, law):
    """A chi-square test in bins out to four deviations, and both tails."""
    edges = np.unique(np.floor(law.mean() + law.std() * np.linspace(-4, 4, 41)))
    edges = edges[law.cdf(edges) > 0]
    expected = np.diff([0, *law.cdf(edges), 1]) * len(draws)
    counts = np.bincount(np.searchsorted(edges, draws), minlength=len(expected))
    return stats.chisquare(counts, expected).pvalue > 1e-3


@pytest.mark.parametrize("rate", [0.3, 9.99, 10, 47.5, 9999.5, 1e4, 2.7e6, 1e12])
def test_poisson_draws_follow_the_law(rate):
    draws = poisson(Stream(KEY), rate, 300_000)
    law = stats.poisson(rate) if rate < 1e9 else stats.norm(rate, rate**0.5)
    assert fits(draws, law)
    assert not fits(draws, stats.poisson(rate + 0.03 * rate**0.5))


@pytest.mark.parametrize("variance", [1.0, 16.0, 5000.0])
def test_skellam_draws_follow_the_law(variance):
    assert fits(skellam(Stream(KEY), variance, 200_000), stats.skellam(variance / 2, variance / 2))


@pytest.mark.parametrize("rate", [20.0, 1e4, 1e12])
def test_the_log_probability_keeps_its_digits(rate):
    draws = np.floor(rate + math.sqrt(rate) * np.arange(-4.0, 9.0))
    ratios = log_poisson(draws + 1, rate) - log_poisson(draws, rate)
    assert ratios == pytest.approx(np.log(rate / (draws + 1)), abs=1e-8)
    mode = -0.5 * math.log(2 * math.pi * rate) - 1 / (12 * rate)
    assert log_poisson(np.array([rate]), rate) == pytest.approx(mode, abs=1e-6)


def test_a_large_rate_leaves_the_low_bits_uniform():
    counts = np.bincount(skellam(Stream(KEY), 2e12, 100_000) % 64)
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("variance", [2.1e12, -1.0, math.nan, math.inf])
def test_a_variance_out_of_range_is_refused(variance):
    with pytest.raises(InputError, match="variance from 0"):
        skellam(Stream(KEY), variance, 1)


def test_the_honest_noise_is_whole_at_the_most_dropout_and_one_more_stops_the_round():
    clients, dimension, z = 10, 40_000, 2.0
    encoding = clipped(dimension, 1.0, clients, noise=z * (10 / 6) ** 0.5, conditional=True)
    config = config_for(clients, dropout=0.2, corrupt=0.2, shape=encoding.shape)
    share = (z * encoding.scaled_clip) ** 2 / size_group(clients, config.policy).honest

    def inputs(asked):
        for member in asked:
            variance = 0 if member >= 8 else share  # The two corrupt clients add none.
            stream = Stream(bytes([member] * 32))
            yield member, encoding.encode(np.zeros(dimension), [], stream, variance=variance)

    def run(dropouts):
        drops = dict.fromkeys(range(dropouts), Phase.UPLOAD)
        return aggregate_locally(config, invite_for(range(clients)), inputs, drops)

    assert encoding.decode(run(2).total)[0].std() == pytest.approx(z, rel=0.012)
    assert isinstance(run(3), Aborted)
