"""A sum that is far too long is skipped, and an honest one never is."""

from dataclasses import replace

import numpy as np
import pytest
from toys import round_log, send

import hushfed
from hushfed.rounds import lengths
from hushfed.rounds.client import ClientSide
from hushfed.rounds.secure_sum import EncodedSum

CLIP = {"aggregation.clip": 1.0}
PRIVATE = CLIP | {"privacy.delta": 1e-5, "privacy.noise_multiplier": 2.0}
MASKED = {"secure_aggregation.masks": False}
HELPER = {
    "secure_aggregation.protocol": "helper",
    "training.sampling": "check-in",
    "training.cohort": 8,
}
DP_SGD = PRIVATE | {"privacy.unit": "example", "training.min_examples": 4, "training.lr": 0.1}
DISTRIBUTED = PRIVATE | {"privacy.trust": "distributed"}
UNCHECKED = {
    "masked": CLIP | MASKED,
    "masked, central": PRIVATE | MASKED,
    "distributed": DISTRIBUTED | MASKED,
    "helper": DISTRIBUTED | HELPER,
    "helper, blt": DISTRIBUTED | HELPER | {"privacy.noise": "blt"},
    "local": PRIVATE | {"privacy.trust": "local"},
    "dp-sgd": DP_SGD,
    "dp-sgd, masked": DP_SGD | MASKED,
}
STEPS = DP_SGD | {"training.batch_size": 2, "training.local_epochs": 3}
OPTIMIZERS = {
    "momentum": STEPS | {"training.momentum": 0.9},
    "decay and proximal": STEPS | {"training.weight_decay": 0.5, "training.proximal": 2.0},
    "adam": STEPS | {"training.optimizer": "adam"},
}


def spoil(monkeypatch, settings, number):
    """In that round, client 0 sends random words if they are masked, and else huge values."""

    def words(secure, uploads, place, real=EncodedSum._encoded):
        vector, rng = real(secure, uploads, place), np.random.default_rng(0)
        if (secure.round, uploads.members[place]) == (number, 0):
            for part in (vector.words, vector.scalars):
                part[:] = np.frombuffer(rng.bytes(part.nbytes), part.dtype)
        return vector

    def values(side, request, clients, members, real=ClientSide.uploads):
        uploads = real(side, request, clients, members)
        uploads.rows[members == 0] += 1e6 * (request.round == number)
        return replace(uploads, norms=None)

    if any(key.startswith("secure_aggregation") for key in settings):
        monkeypatch.setattr(EncodedSum, "_encoded", words)
    else:
        monkeypatch.setattr(ClientSide, "uploads", values)
        monkeypatch.setattr(ClientSide, "partial_sum", lambda *call: values(*call).partial_sum())


@pytest.mark.parametrize("name", [*UNCHECKED, "masked, no clip"])
def test_one_garbage_upload_costs_its_round_and_not_the_model(tmp_path, monkeypatch, name):
    settings, updates = UNCHECKED.get(name, MASKED), np.full((8, 400), 0.01)
    before = send(updates, settings, sizes=4).model.value
    spoil(monkeypatch, settings, 2)
    result = send(updates, settings | {"training.rounds": 2}, sizes=4, out=tmp_path)

    if "blt" not in name:  # Its parameters follow the run's length.
        assert result.model.value.equal(before)
    assert [line["skipped"] for line in round_log(tmp_path)] == [False, True]
    assert result.summary["rounds"]["skipped"] == 1
    assert any("were skipped" in note for note in result.summary["notes"])
    assert hushfed.verify(tmp_path).ok


@pytest.mark.parametrize("name", UNCHECKED | OPTIMIZERS)
@pytest.mark.parametrize(("width", "multiplier"), [(1, 0.05), (2000, 20.0)])
def test_honest_sums_stay_within_the_bound_without_its_margin(monkeypatch, name, width, multiplier):
    """All updates are alike and over the clip. One case is all signal, and the other all noise."""
    settings = (UNCHECKED | OPTIMIZERS)[name] | {"training.rounds": 4}
    settings |= {"privacy.noise_multiplier": multiplier} if "privacy.delta" in settings else {}
    monkeypatch.setattr(lengths, "FAR", 1.001)
    result = send(np.full((8, width), 1e4), settings, sizes=4)

    assert result.rounds["skipped"].to_list() == [False] * 4


def test_a_skipped_sum_does_not_move_an_adaptive_clip(tmp_path, monkeypatch):
    settings = MASKED | {"aggregation.clip": "adaptive", "training.rounds": 3}
    spoil(monkeypatch, settings, 2)
    send(np.full((8, 400), 1.0), settings, out=tmp_path)

    first, second, third = (line["clip"] for line in round_log(tmp_path))
    assert first < second == third
