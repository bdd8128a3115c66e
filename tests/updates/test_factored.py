import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hushfed.updates.clipping import Clipper
from hushfed.updates.factored import FactoredUpdates
from hushfed.updates.updates import DenseUpdates


def factors(seed, clients=5, rows=6):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(clients, rows, width, generator=generator) for width in (30, 45)]


def clipped_sum(left, right, clip=1.0):
    return Clipper(clip=clip).partial_sum(
        FactoredUpdates(left, right), np.ones(len(left), dtype=np.int64)
    )


def test_norms_bound_the_exact_ones_tightly():
    left, right = factors(0)
    exact = (left.double().mT @ right.double()).flatten(1).norm(dim=1)
    ratios = FactoredUpdates(left, right).norms() / exact
    assert ((ratios >= 1) & (ratios < 1 + 1e-5)).all()


@given(
    seed=st.integers(0, 999),
    size=st.integers(-3, 18),
    lopsided=st.integers(-18, 18),
    remainder=st.integers(-9, 0),
)
def test_huge_steps_that_nearly_cancel_stay_within_the_clip(seed, size, lopsided, remainder):
    left, right = factors(seed)
    left[2, 3:] = -left[2, :3] * (1 + 10.0**remainder)
    right[2, 3:] = right[2, :3]
    left[2] *= 10.0 ** (size + lopsided)
    right[2] *= 10.0 ** (size - lopsided)
    others = [0, 1, 3, 4]
    moved = clipped_sum(left, right).total - clipped_sum(left[others], right[others]).total
    assert moved.double().norm() <= 1 + 1e-5


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_a_non_finite_client_adds_nothing(value, side):
    pair = factors(1)
    expected = clipped_sum(*(factor[1:] for factor in pair))
    pair[side][0, 2, 3] = value
    summed = clipped_sum(*pair)
    assert summed.included == 4
    torch.testing.assert_close(summed.total, expected.total)


@pytest.mark.parametrize(("value", "moved"), [(torch.nan, 0), (1e12, 1)])
def test_a_block_with_no_factors_left_to_multiply_stays_within_the_clip(value, moved):
    """Wide enough for the compiled product."""
    for _ in range(3):
        left, right = torch.full((1, 2, 100), value), torch.ones(1, 2, 100)
        torch.full((100, 100), 1e9)  # Memory that the product may be given.
        assert clipped_sum(left, right).total.norm() == pytest.approx(moved, abs=1e-5)


@pytest.mark.parametrize("shape", [(3, 5), (50, 4096), (3, 70_001), (40_000, 1), (2, 0)])
@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1.0, 1e18, 1e30])
def test_dense_norms_are_never_below_the_float64_ones(shape, scale):
    rows = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * scale
    found, exact = DenseUpdates(rows).norms(), rows.double().norm(dim=1)
    assert found.dtype == torch.float64
    assert (found >= exact * (1 - 1e-14)).all()
    assert (found <= exact * (1 + 4e-6) + 1e-16).all()
