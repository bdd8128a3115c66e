"""An algorithm in one file of its own runs on every fleet, under every kind of trust."""

import math
import signal
from pathlib import Path

import numpy as np
import pytest
from deployment.processes import start, status
from deployment.rig import Rig
from privacy.watching import Spy
from runs.small_run import gaussian_epsilon, summary, weights
from safetensors.numpy import load_file
from toys import blobs

import hushfed
from hushfed.runs.folder import RunFolder
from hushfed.simulation.api import train_in

FILE = Path(__file__).with_name("column_mean.py")
CLIENTS, ROWS, ROUNDS, CLIP, Z = 12, 5, 4, 2.0, 0.05
OWN = {"training.algorithm": f"{FILE}:ColumnMean", "training.rounds": ROUNDS}
NOISED = {"privacy.delta": 1e-5, "privacy.noise_multiplier": Z, "aggregation.clip": 1.0}
SECURE = {"secure_aggregation.max_dropout": 0.34}
# The deviation that a round's noise gives the mean, in clips, and one unit's shift of its sum.
TRUST = {
    "central": ({}, Z / CLIENTS, 1),
    "central, secure": (SECURE, Z / CLIENTS, 1),
    "local": ({"privacy.trust": "local"}, Z / CLIENTS**0.5, 2),
    "example": (
        {"privacy.unit": "example", "training.min_examples": ROWS},
        Z / ROWS / CLIENTS**0.5,
        1,
    ),
}


def rows():
    """Within the clip of any estimate, and with a mean far from zero."""
    arrays = blobs(CLIENTS, ROWS)
    arrays["x"][:, 0] = np.random.default_rng(0).uniform(0.5, 1.5, CLIENTS * ROWS)
    return arrays


TRUTH = rows()["x"][:, 0].mean()


def estimate(folder):
    return load_file(folder / "model.safetensors")["mean"].item()


def simulate(out, settings, arrays=None, **options):
    spec = hushfed.load_spec({"seed": 0}, OWN | settings)
    data = hushfed.Federation.from_tensors(**(arrays or rows()))
    train_in(RunFolder(out), spec, None, data, **options)
    return estimate(out)


def verified_epsilon(folder):
    found = hushfed.verify(folder)
    assert (found.status, found.problems) == ("verified", [])
    assert found.epsilon_recomputed == pytest.approx(found.epsilon, rel=1e-3)
    return found.epsilon


@pytest.mark.parametrize("settings", [{}, SECURE], ids=["open", "masked"])
def test_without_noise_it_finds_the_mean(settings):
    spec = hushfed.load_spec({}, OWN | settings)
    result = hushfed.simulate(spec, data=hushfed.Federation.from_tensors(**rows()))
    assert result.model.mean.item() == pytest.approx(TRUTH, abs=1e-4)


@pytest.mark.parametrize(("settings", "deviation", "shift"), TRUST.values(), ids=TRUST)
def test_it_has_the_noise_that_its_verified_epsilon_needs(
    settings, deviation, shift, tmp_path, monkeypatch
):
    (spy := Spy()).attach(monkeypatch)
    found = simulate(tmp_path / "faint", NOISED | settings | {"training.rounds": 40})
    released = spy.updates[:, 0]
    estimates = np.cumsum(released / np.arange(1, 41))
    noise = released - (TRUTH - np.r_[0, estimates[:-1]])
    assert np.sqrt(np.mean(noise**2)) == pytest.approx(CLIP * deviation, rel=0.3)
    assert found == pytest.approx(TRUTH, abs=4 * CLIP * deviation / math.sqrt(40))
    simulate(tmp_path / "real", NOISED | settings | {"seed": None, "privacy.noise_multiplier": 4.0})
    epsilon = gaussian_epsilon(ROUNDS * (shift / 4) ** 2)
    assert verified_epsilon(tmp_path / "real") == pytest.approx(epsilon, rel=1e-3)


def test_clients_share_its_noise_between_them(tmp_path):
    shared = NOISED | SECURE | {"privacy.trust": "distributed"}
    error, least = simulate(tmp_path / "faint", shared) - TRUTH, CLIP * Z / CLIENTS / ROUNDS**0.5
    assert 0.01 * least < abs(error) < 5 * least
    simulate(tmp_path / "real", shared | {"seed": None, "privacy.noise_multiplier": 4.0})
    gaussian = gaussian_epsilon(ROUNDS / 16)
    assert gaussian < verified_epsilon(tmp_path / "real") < 1.15 * gaussian


def test_one_client_moves_it_by_no_more_than_the_querys_clip(tmp_path):
    settings, low, high = NOISED | {"training.rounds": 1}, rows(), rows()
    low["x"][:ROWS, 0], high["x"][:ROWS, 0] = 0, 1e6
    moved = simulate(tmp_path / "high", settings, high) - simulate(tmp_path / "low", settings, low)
    assert moved == pytest.approx(CLIP / CLIENTS, rel=1e-4)


@pytest.mark.parametrize("name", TRUST)
def test_it_resumes_bit_for_bit(name, tmp_path):
    settings, whole, parts = NOISED | TRUST[name][0], tmp_path / "whole", tmp_path / "parts"
    simulate(whole, settings)
    simulate(
        parts, settings, observe=lambda now: now.round == 2 and signal.raise_signal(signal.SIGINT)
    )
    assert summary(parts)["stopped"] == "interrupted" and weights(parts) != weights(whole)
    simulate(parts, settings, resume=True)
    assert weights(parts) == weights(whole)
    assert summary(parts)["privacy"] == summary(whole)["privacy"]


def test_real_processes_find_the_mean_under_masks_and_a_verified_epsilon(tmp_path):
    rig = Rig(tmp_path, OWN | NOISED | SECURE | {"privacy.noise_multiplier": 0.2}, rehearsal=False)
    means = [0.5, 1.0, 1.8]
    for name, mean in zip(rig.names, means, strict=True):
        np.savez(tmp_path / f"{name}.npz", x=np.full((6, 4), mean, "f4"), y=np.arange(6) % 3)
    rig.enrol()
    processes = [start(*rig.serve_command)]
    processes += [start(*rig.join_command(name), "--code", FILE) for name in rig.names]
    assert list(map(status, processes)) == [0] * 4
    assert estimate(rig.out) == pytest.approx(np.mean(means), abs=6 * CLIP * 0.2 / 3 / ROUNDS**0.5)
    assert verified_epsilon(rig.out) == pytest.approx(gaussian_epsilon(ROUNDS / 0.04), rel=1e-3)
