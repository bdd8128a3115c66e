import math

import numpy as np
import pytest
import torch
from privacy.specs import private_spec, released, run
from scipy import stats
from torch import nn
from toys import Constant, blobs, flat, senders

import hushfed
from hushfed.privacy.events import Receipt, UnsampledGaussian
from hushfed.privacy.mechanism import CentralGaussian
from hushfed.privacy.noise import add_noise
from hushfed.privacy.sampling import Everyone
from hushfed.randomness import Randomness
from hushfed.updates.clipping import Clipper, PartialSum
from hushfed.updates.updates import DenseUpdates

# The deviation of so many draws is within 1% but for a chance below 1e-9.
WIDE = 200_000


class Padded(Constant):
    """Sends its target in the first place and zero in all others."""

    def __init__(self):
        super().__init__()
        self.padding = nn.Parameter(torch.zeros(WIDE))

    def forward(self, x):
        return super().forward(x) + 0 * self.padding.sum()


@pytest.mark.parametrize(("clients", "dropout"), [(50, 1.0), (1, 0.0), (50, 0.0)])
def test_the_noise_is_z_clip_over_cohort_for_any_number_of_reports(clients, dropout):
    settings = {
        "population": {"size": 50, "dropout": dropout},
        "aggregation.clip": 0.3,
        "privacy.noise_multiplier": 1.7,
    }
    result = run([0.0] * clients, settings, model=Padded())
    assert result.summary["cost"]["client_updates"] == clients * (1 - dropout)
    assert flat(result.model).square().mean().sqrt() == pytest.approx(1.7 * 0.3 / 50, rel=0.01)


@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
def test_each_sampled_round_adds_fresh_noise_of_the_calibrated_size(sampling):
    settings = {
        "training": {"rounds": 4, "cohort": 3, "sampling": sampling, "lr": 0.0},
        "privacy": {"epsilon": 8.0, "delta": 1e-5},
    }
    result = run([0.0] * 9, settings, model=Padded())
    one_round = result.summary["privacy"]["noise_multiplier"] / 3
    assert flat(result.model).std() == pytest.approx(math.sqrt(4) * one_round, rel=0.01)


@pytest.mark.parametrize("deviation", [1e-9, 0.7, 3e6])
def test_the_noise_is_gaussian_independent_and_on_its_grid(deviation):
    total = torch.linspace(-9, 9, WIDE + 1, dtype=torch.float64) * deviation
    noised = add_noise(total.clone(), deviation, Randomness(5).stream("noise"))
    draws = ((noised - total) / deviation).numpy()
    assert noised.dtype == torch.float64
    assert stats.kstest(draws, "norm").pvalue > 1e-4
    assert (
        stats.binomtest(int((abs(draws) > 3.5).sum()), WIDE, 2 * stats.norm.sf(3.5)).pvalue > 1e-4
    )
    for series in (draws, draws**2 - 1):
        at_every_lag = np.fft.irfft(abs(np.fft.rfft(series, 2**19)) ** 2)[:WIDE]
        assert abs(at_every_lag[1:] / at_every_lag[0]).max() < 6 / math.sqrt(WIDE)
    step = np.diff(np.unique(noised.numpy())).min()
    assert 2**-18 < step / deviation <= 2**-16
    assert not (noised.numpy() % step).any()


@pytest.mark.parametrize("weighting", [{}, {"weighting": "capped", "cap": 2.0}], ids=str)
@pytest.mark.parametrize("rows", [1, 500])
@pytest.mark.parametrize("sent", [3.0, 1e30])
def test_one_client_moves_the_release_by_at_most_clip_over_cohort(sent, rows, weighting):
    settings = {"seed": 3, "population.size": 10, "aggregation": {"clip": 0.5, **weighting}}
    others = [[0.1, 0.2, 0.3], [-4.0, 0.0, 4.0]]
    without = released(others, settings)
    moved = released([*others, [sent] * 3], settings, sizes=[1, 1, rows]) - without
    weight = 0.5 if weighting and rows == 1 else 1
    assert np.linalg.norm(moved) == pytest.approx(weight * 0.5 / 10, abs=2e-6)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_update_counts_as_zero_and_never_aborts_a_round(poison):
    class Poisoned(Constant):
        def forward(self, x):
            return super().forward(x) * torch.where(x > 5, poison, 1.0)

    def release(last_input, last_target):
        x, y = np.array([[0.0], [last_input]], "f4"), np.array([0.5, last_target], "f4")
        spec = private_spec({"seed": 3, "training.min_cohort": 2})
        data = hushfed.Federation.from_tensors(x, y, [0, 1])
        return flat(hushfed.simulate(spec, Poisoned(), data).model)

    assert release(9.0, 1.0) == release(0.0, 0.0) != 0


@pytest.mark.parametrize("weight", [10**9, -1])
def test_a_claimed_weight_cannot_lift_the_bound(weight):
    update = DenseUpdates(torch.tensor([[50.0]]))
    summed = Clipper(clip=2.0, weighting="capped", cap=10).partial_sum(update, np.array([weight]))
    assert 0 <= summed.total <= 2


def test_row_count_weights_and_learning_buffers_are_refused():
    with pytest.raises(hushfed.SpecError, match="privacy-needs-bounded-weights"):
        run([0.0], {"aggregation.weighting": "examples"})
    model, data = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), blobs()
    with pytest.raises(hushfed.SpecError, match="privacy-needs-fixed-buffers"):
        hushfed.simulate(private_spec(), model, hushfed.Federation.from_tensors(**data))


def test_unseeded_runs_differ_even_where_client_code_reseeds_everything():
    class Reseeding(Constant):
        def forward(self, x):
            torch.manual_seed(0)
            np.random.seed(0)
            return super().forward(x)

    def release(model, seed):
        spec = private_spec({"seed": seed, "run.engine": "loop"})
        return flat(hushfed.simulate(spec, model(8), senders([[0.0] * 8])).model)

    assert not torch.equal(release(Reseeding, None), release(Reseeding, None))
    assert torch.equal(release(Reseeding, 1), release(Constant, 1))
    assert not torch.equal(release(Constant, 1), release(Constant, 1 + 2**32))


@pytest.mark.parametrize("receipt", [Receipt(None), Receipt(UnsampledGaussian(multiplier=2.0))])
def test_nothing_is_released_without_its_own_receipt(receipt):
    mechanism = CentralGaussian(
        sampler=Everyone(3, 3), clipper=Clipper(clip=1.0), randomness=Randomness(0), multiplier=1.0
    )
    with pytest.raises(ValueError, match="receipt"):
        mechanism.release(PartialSum(total=torch.zeros(2)), receipt)
