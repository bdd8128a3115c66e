import math

import numpy as np
import pytest
import torch
from privacy.specs import run
from privacy.watching import Sender, Spy, releases
from toys import flat, round_log, send

from hushfed.privacy.events import PoissonGaussian
from hushfed.privacy.mechanism import CentralGaussian, multiplier_beside
from hushfed.privacy.sampling import Poisson
from hushfed.privacy.steering import AdaptiveClip
from hushfed.randomness import Randomness
from hushfed.updates.clipping import Clipper, PartialSum

ADAPTIVE = {"seed": 0, "aggregation.clip": "adaptive"}


def counting(z, cohort, quantile=0.5):
    return CentralGaussian(
        sampler=Poisson(1000, cohort),
        clipper=Clipper(clip=1.0),
        randomness=Randomness(0),
        multiplier=z,
        quantile=quantile,
        adaptive_clip=AdaptiveClip(value=1.0),
    )


@pytest.mark.parametrize(
    ("z", "deviation", "z_u"),
    [(1, 5.0, 1.005037815259212), (1, 1.0, 1.1547005383792515), (2, 5.0, 2.041241452319315)],
)
def test_the_update_pays_for_the_count(z, deviation, z_u):
    assert multiplier_beside(z, 1, deviation) == pytest.approx(z_u, rel=1e-12)


def test_a_cohort_of_a_hundred_has_the_usual_noise_and_is_charged_at_z():
    mechanism = counting(1.0, 100)
    assert mechanism.scalar_deviation == 5
    assert mechanism.noise_on_sum(0) == pytest.approx(1.005038, abs=1e-6)
    assert mechanism.event == PoissonGaussian(rate=0.1, multiplier=1.0)


@pytest.mark.parametrize("cohort", [1, 10, 20])
def test_a_small_cohort_takes_the_counts_noise_from_z(cohort):
    with pytest.raises(ValueError, match="whole round"):
        multiplier_beside(1, 1, 10 / 20)
    assert counting(1.0, cohort).noise_on_sum(0) == pytest.approx(0.9**-0.5)


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.9])
def test_the_noised_share_is_unbiased(quantile):
    summed = PartialSum(total=torch.zeros(1), included=100, clipped=30)
    shares = [each.unclipped for each in releases(counting(1.0, 100, quantile), summed, 400)]
    assert np.mean(shares) == pytest.approx(0.7, abs=0.015)
    assert np.std(shares) == pytest.approx(0.1 * max(quantile, 1 - quantile), rel=0.12)


def test_the_clip_follows_the_noised_share_and_no_raw_norm(monkeypatch, tmp_path):
    settings = ADAPTIVE | {"training.rounds": 2, "aggregation.initial_clip": 1.0}
    spy = Spy().run(monkeypatch, tmp_path, settings, [0.5] * 12 + [7.0] * 8, padding=1)
    noised = spy.rounds[0].release.unclipped
    assert 0 < noised < 1 and noised != 0.6
    clips = [line["clip"] for line in round_log(tmp_path)]
    assert clips == pytest.approx([1.0, math.exp(-3.2 * (noised - 0.5))])


@pytest.mark.parametrize(
    ("first", "quantile", "settings"),
    [
        (0.005, 0.5, {}),
        (50.0, 0.5, {}),
        (50.0, 0.5, {"privacy": None}),
        (0.5, 0.8, {"population.dropout": 0.5}),
        (0.5, 0.8, {"population.size": 200}),  # Half of those planned for never answer.
    ],
    ids=str,
)
def test_the_clip_finds_the_quantile(first, quantile, settings, tmp_path):
    settings = ADAPTIVE | {"training.rounds": 30} | settings
    settings |= {"aggregation.initial_clip": first, "aggregation.clip_quantile": quantile}
    run(np.linspace(0, 1, 100), settings, out=tmp_path, model=Sender(padding=1))
    clips = [line["clip"] for line in round_log(tmp_path)]
    assert np.median(clips[15:]) == pytest.approx(quantile, rel=0.2)


def test_noise_from_a_clip_far_too_high_stays_out_of_the_model():
    settings = ADAPTIVE | {"training.rounds": 12, "aggregation.initial_clip": 1000.0}
    model = run(np.linspace(0, 1, 100), settings, model=Sender(padding=100)).model
    # One step at the first clip would leave a deviation of 10.
    assert 0 < flat(model)[1:].std() < 0.1


@pytest.mark.parametrize("privacy", [None, {"delta": 1e-5, "noise_multiplier": 1.0}], ids=str)
def test_a_local_learning_rate_of_zero_completes_every_round(privacy):
    settings = ADAPTIVE | {"training.lr": 0.0, "training.rounds": 30, "privacy": privacy}
    result = send([1.0] * 40, settings)
    assert result.summary["rounds"] == {"completed": 30, "aborted": 0}
    assert flat(result.model).abs() < 0.01
