from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import trim_mean
from toys import Constant, flat, round_log, send

import hushfed
from hushfed.spec.schema import Aggregation
from hushfed.updates import robust
from hushfed.updates.clipping import Clipper
from hushfed.updates.updates import DenseUpdates

MEDIAN, TRIMMED = {"aggregation.rule": "median"}, {"aggregation.rule": "trimmed_mean"}
BUCKETS = {"secure_aggregation": {"max_dropout": 0.5}, "aggregation.buckets": 3}


def centre(rows, blocks=1, **options):
    parts = [
        Clipper(weighting="examples").uploads(
            np.arange(len(r)), DenseUpdates(r), 1 + np.arange(len(r))
        )
        for r in torch.from_numpy(rows).chunk(blocks)
    ]
    summed = robust.robust_sum(Aggregation(**options), rows.shape[1], parts)
    return (summed.total / summed.weight).numpy()


@given(st.integers(1, 30), st.integers(1, 4), st.sampled_from([0, 0.125, 0.25, 0.4375]))
def test_the_rules_agree_with_numpy_and_scipy_whatever_the_weights(count, blocks, trim):
    rows = np.random.default_rng(count).standard_cauchy((count, 7))
    assert centre(rows, blocks, rule="median") == pytest.approx(np.median(rows, axis=0))
    trimmed = centre(rows, blocks, rule="trimmed_mean", trim=trim)
    assert trimmed == pytest.approx(trim_mean(rows, trim))


def test_a_wide_model_is_sorted_in_pieces():
    rows = np.random.default_rng(0).normal(size=(5, robust.SORTED_VALUES // 2))
    np.testing.assert_allclose(centre(rows, 2, rule="median"), np.median(rows, axis=0))


def test_a_trim_that_is_a_whole_count_is_not_rounded_below_it():
    rows = np.r_[np.zeros(71), np.ones(29)][:, None]
    assert centre(rows, rule="trimmed_mean", trim=0.29) == 0


def test_a_median_of_an_even_number_averages_the_middle_pair():
    assert flat(send([1, 2, 4, 100], MEDIAN).model).item() == 3


class Faulty(Constant):
    """Trains to NaN on an input of 1, and to infinity on one of 2."""

    def forward(self, x):
        return super().forward(x) + torch.tensor([0, np.nan, np.inf])[x.long().clamp(0, 2)]


@pytest.mark.parametrize(
    "settings",
    [{}, MEDIAN, TRIMMED, MEDIAN | BUCKETS, TRIMMED | BUCKETS, {"gossip.graph": "complete"}],
    ids=str,
)
def test_ten_clients_send_one_and_two_send_nan_and_infinity(settings, tmp_path):
    x = np.array([0] * 10 + [1, 2], "f4")[:, None]
    data = hushfed.Federation.from_tensors(x, np.ones_like(x), np.arange(12))
    spec = {"seed": 0, "model": {"loss": "mse"}, "training": {"rounds": 1, "lr": 0.5}}
    result = hushfed.simulate(hushfed.load_spec(spec, settings), Faulty(), data, out=tmp_path)
    assert flat(result.model).item() == pytest.approx(1.0)
    [line] = round_log(tmp_path)
    assert line["included"] == 10
    assert "secure_aggregation" in settings or line["rejected"] == 2  # Under masks they drop out.


def test_a_round_in_which_nothing_is_finite_leaves_the_model_alone():
    result = send([1.0] * 3, MEDIAN | {"hostile": {"share": 1, "attack": "non_finite"}})
    assert (flat(result.model).item(), result.summary["rounds"]["aborted"]) == (0, 1)


def test_buckets_outvote_one_client_and_a_single_secure_sum_does_not():
    updates = [1.0] * 11 + [1201.0]
    assert flat(send(updates, MEDIAN | BUCKETS).model).item() == pytest.approx(1)
    assert flat(send(updates, {"secure_aggregation": {}}).model).item() == pytest.approx(101)


def test_buckets_that_are_not_trimmed_give_the_mean():
    settings = TRIMMED | BUCKETS | {"aggregation.trim": 0}
    assert flat(send(np.arange(12.0), settings).model).item() == pytest.approx(5.5)


def test_under_local_noise_the_median_is_of_the_noised_updates():
    local = {"delta": 1e-5, "noise_multiplier": 1.0, "trust": "local"}
    settings = MEDIAN | {"privacy": local, "aggregation.clip": 1.0}
    # The median of three standard normal values has the variance 1 − √3/π.
    found = flat(send(np.zeros((3, 4000)), settings).model).var()
    assert found == pytest.approx(1 - 3**0.5 / np.pi, rel=0.1)


def test_a_claimed_weight_changes_nothing():
    rows = torch.tensor([[1.0], [2.0], [9.0]])
    uploads = Clipper().uploads(np.arange(3), DenseUpdates(rows), np.ones(3))
    claimed = replace(uploads, weights=np.array([1, 1, 1e300]))
    summed = robust.robust_sum(Aggregation(rule="median"), 1, [claimed])
    assert (summed.total.item(), summed.weight) == (6, 3)
