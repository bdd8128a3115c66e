"""A person or an account with several devices."""

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn
from toys import Constant, blobs, flat, round_log

import hushfed

PRIVATE = {
    "seed": 0,
    "training": {"rounds": 1, "batch_size": "full", "lr": 1.0},
    "aggregation": {"clip": 1.0},
    "privacy": {"noise_multiplier": 1.0, "delta": 1e-5, "unit": "person"},
}


def release(updates, owners, settings=None, role="person"):
    """One round in which device i sends updates[i]. Equal seeds give equal noise."""
    y = np.array(updates, dtype="f4")
    data = hushfed.Federation.from_tensors(y * 0, y, np.arange(len(y)), **{role: owners})
    spec = hushfed.load_spec(PRIVATE, {"privacy.unit": role, **(settings or {})})
    return flat(hushfed.simulate(spec, Constant(2), data).model)


@pytest.mark.parametrize("role", ["person", "account"])
@pytest.mark.parametrize("devices", [1, 3, 40])
def test_aligned_maximal_devices_move_the_sum_by_one_clip(role, devices):
    owners = ["other"] + ["many"] * devices
    silent = release([[0.5, 0]] + [[0, 0]] * devices, owners, role=role)
    loud = release([[0.5, 0]] + [[3e6, 4e6]] * devices, owners, role=role)
    assert (2 * (loud - silent)).tolist() == pytest.approx([0.6, 0.8], abs=1e-4)


def test_devices_are_combined_before_the_one_clip():
    opposed = release([[9, 0], [-8, 0], [0, 0.5]], [7, 7, 2]) - release([[0, 0]] * 3, [7, 7, 2])
    assert (2 * opposed).tolist() == pytest.approx([0.5, 0.5], abs=1e-4)


def test_under_masks_one_device_drawn_anew_trains_for_its_person():
    def moved(updates, seed):
        masked = {"secure_aggregation": {}, "seed": seed}
        loud, silent = (release(u + [[0, 0]] * 2, [7, 7, 2, 3], masked) for u in updates)
        return tuple((3 * (loud - silent)).round(decimals=2).tolist())

    updates = [[9, 0], [0, 9]], [[0, 0], [0, 0]]
    assert {moved(updates, seed) for seed in range(4)} == {(1, 0), (0, 1)}


def test_one_broken_device_makes_its_person_count_as_zero():
    broken = release([[3e38, 0], [1, 0], [0, 0.5]], [7, 7, 2], {"training.lr": 4.0})
    assert torch.equal(broken, release([[0, 0], [0, 0], [0, 0.5]], [7, 7, 2], {"training.lr": 4.0}))


def test_persons_are_sampled_so_three_devices_cost_what_one_does(tmp_path):
    arrays = blobs(300, 2)
    data = hushfed.Federation.from_tensors(**arrays, person=arrays["client"] % 100)
    settings = {"training.rounds": 100, "training.cohort": 10, "privacy.noise_multiplier": 2.0}
    result = hushfed.simulate(hushfed.load_spec(PRIVATE, settings), data=data, out=tmp_path)
    privacy = result.summary["privacy"]
    assert (privacy["unit"], privacy["sampling_rate"]) == ("person", 0.1)
    assert privacy["epsilon"] == pytest.approx(2.337460413300824, abs=1e-3)  # Not 8.39.
    assert np.mean([line["invited"] for line in round_log(tmp_path)]) == pytest.approx(10, abs=1.5)
    assert hushfed.verify(tmp_path).ok


@pytest.mark.parametrize("engine", ["batched", "fused", "factored"])
def test_each_engine_combines_ragged_devices_as_the_loop_does(engine):
    rng = np.random.default_rng(0)
    arrays = blobs(12, rng.integers(1, 9, size=12), features=40)
    arrays["person"] = rng.integers(5, size=12)[arrays["client"]]
    order = rng.permutation(len(arrays["y"]))
    data = hushfed.Federation.from_tensors(**{name: a[order] for name, a in arrays.items()})
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 3))

    def train(engine):
        settings = {"run.engine": engine, "training.batch_size": 3, "training.lr": 0.05}
        return flat(hushfed.simulate(hushfed.load_spec(PRIVATE, settings), module, data).model)

    torch.testing.assert_close(train(engine), train("loop"), atol=1e-4, rtol=0)


def table(**changes):
    devices = np.arange(60).repeat(2)
    columns = {"device": devices, "owner": devices % 20, "x": devices / 60, "y": devices / 7}
    return hushfed.Federation.from_frame(
        pl.DataFrame(columns | changes), client="device", target="y"
    )


def test_whole_persons_are_held_out_and_their_id_is_no_feature():
    spec = hushfed.load_spec(PRIVATE, {"data.person": "owner", "data.holdout": 0.25})
    result = hushfed.simulate(spec, data=table())
    assert result.summary["clients"] == {"training": 14, "eligible": 14, "examples": 84}
    assert result.summary["quality"]["clients"] == 60 - 14 * 3
    assert len(flat(result.model)) == 2


def test_a_client_level_claim_says_that_it_is_not_for_persons():
    spec = hushfed.load_spec(PRIVATE, {"data.person": "owner", "privacy.unit": "client"})
    assert "not one person" in " ".join(hushfed.plan(spec, data=table()).summary["notes"])


@pytest.mark.parametrize(
    ("settings", "changes", "cause"),
    [
        ({}, {}, "data.person"),
        ({"data.person": "owner"}, {"owner": np.arange(120)}, "'0' has rows of the persons"),
        ({"data.person": "owner"}, {"owner": [None] + [1] * 119}, "'owner' in row 1 is empty"),
    ],
)
def test_a_client_without_one_person_is_refused(settings, changes, cause):
    with pytest.raises(hushfed.DataError, match=cause):
        hushfed.plan(hushfed.load_spec(PRIVATE, settings), data=table(**changes))
