"""The protocol as a user meets it, through `simulate`."""

import numpy as np
import pytest
import torch
from toys import blobs, flat, round_log, send

import hushfed
from hushfed.secagg.encoding import unclipped
from hushfed.secagg.messages import Phase
from hushfed.simulation.fleet import SimulatedCall

SECURE = {"secure_aggregation.max_dropout": 0.34}
WEIGHTED = SECURE | {"aggregation.weighting": "examples"}


@pytest.fixture
def drop(monkeypatch):
    def these(*members, phase=Phase.UPLOAD):
        monkeypatch.setattr(SimulatedCall, "_drops", lambda _: dict.fromkeys(members, phase))

    return these


@pytest.mark.parametrize("signed", [False, True])
def test_the_weighted_mean_is_of_those_who_uploaded(drop, signed):
    def mean():
        settings = WEIGHTED | {"secure_aggregation.signed": signed}
        return flat(send([1, 2, 4], settings, sizes=[1, 2, 5]).model).item()

    assert mean() == pytest.approx(3.125, abs=1e-6)
    drop(2)
    assert mean() == pytest.approx(5 / 3, abs=1e-6)
    drop(2, phase=Phase.UNMASK)
    assert mean() == pytest.approx(3.125, abs=1e-6)


def test_values_of_mixed_size_give_their_mean_or_the_stated_clip():
    sent = np.array([0.5, 9, -100])
    assert flat(send([sent] * 3, SECURE).model).tolist() == pytest.approx(sent, abs=1e-5)
    result = send([sent] * 3, SECURE | {"aggregation.clip": 8.0})
    assert flat(result.model).tolist() == pytest.approx(8 * sent / np.linalg.norm(sent), abs=1e-5)
    assert result.summary["population"]["clip_rate"] == 1


def test_heavy_clients_at_both_limits_give_the_plain_mean_and_one_past_them_is_reported():
    limits = np.array([1, -1]) * unclipped(2, 65).limit / 60_000
    settings = WEIGHTED | {"secure_aggregation.masks": False}
    result = send([0.998 * limits] * 64 + [1.002 * limits], settings, sizes=60_000)
    assert flat(result.model).tolist() == pytest.approx(0.998 * limits, rel=1e-3)
    assert any("too large for the secure sum" in note for note in result.summary["notes"])


@pytest.mark.parametrize("phase", [Phase.KEYS, Phase.SHARES, Phase.UPLOAD, Phase.UNMASK])
def test_with_two_of_three_gone_nothing_is_released(drop, phase, tmp_path):
    drop(0, 1, phase=phase)
    result = send([1, 2, 4], SECURE, out=tmp_path)
    assert result.summary["secure_aggregation"]["threshold"] == 2
    assert result.summary["rounds"] == {"completed": 0, "aborted": 1}
    assert flat(result.model).item() == 0
    assert "2 are needed" in round_log(tmp_path)[0]["secure_aborts"][0]


def test_skipping_the_masks_changes_no_bit_abort_or_byte(tmp_path):
    def run(masks):
        spec = {
            "seed": 3,
            "training": {"rounds": 6},
            "population": {"dropout": 0.2},
            "aggregation": {"clip": 1.0},
            "privacy": {"trust": "distributed", "noise_multiplier": 1.0, "delta": 1e-5},
            "secure_aggregation": {"bits": 16, "masks": masks},
        }
        data, out = hushfed.Federation.from_tensors(**blobs(10)), tmp_path / str(masks)
        result = hushfed.simulate(hushfed.load_spec(spec), data=data, out=out)
        assert result.summary["secure_aggregation"]["masks"] == masks
        fields = ("aborted", "included", "bytes_up", "bytes_down")
        return flat(result.model), [[line[key] for key in fields] for line in round_log(out)]

    (masked, log), (unmasked, twin_log) = run(True), run(False)
    assert torch.equal(masked, unmasked) and log == twin_log
    assert {aborted for aborted, *_ in log} == {False, True}
