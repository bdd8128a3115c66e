import numpy as np
import pytest
import torch
from torch import nn
from toys import blobs, flat, send

import hushfed
from hushfed.algorithms.local_training import codec_for
from hushfed.rounds.algorithm import Request
from hushfed.simulation.setup import set_up

TARGETS = np.random.default_rng(0).normal(size=(3, 8))


@pytest.mark.parametrize("feedback", [True, False])
def test_top_k_follows_its_recurrence(feedback):
    model, left_out = np.zeros(8), np.zeros((3, 8))
    for _ in range(4):
        updates = TARGETS - model + left_out * feedback
        sent = updates * (np.abs(updates) >= np.sort(np.abs(updates))[:, -2:-1])
        model, left_out = model + sent.mean(0), updates - sent
    settings = {"compression": {"top_k": 0.25, "error_feedback": feedback}, "training.rounds": 4}
    assert flat(send(TARGETS, settings).model).numpy() == pytest.approx(model, abs=1e-5)


def test_clients_round_independently_so_that_their_errors_average_out():
    update = np.r_[1, np.linspace(-0.9, 0.9, 63)]
    errors = flat(send([update] * 400, {"compression.bits": 1}).model).numpy() - update
    assert np.mean(errors**2) == pytest.approx(np.mean(1 - update**2) / 400, rel=0.5)


@pytest.mark.parametrize("options", [{"bits": 1}, {"top_k": 0.2}, {"top_k": 0.2, "bits": 3}])
def test_what_leaves_a_client_is_within_the_clip_and_fits_the_bytes_that_are_counted(options):
    spec = {"seed": 0, "compression": options, "aggregation": {"clip": 0.01}}
    spec = hushfed.load_spec(spec, {"training.rounds": 3, "model.hidden": [9]})
    data = hushfed.Federation.from_tensors(**blobs(clients=4))
    setup = set_up(spec, None, data)
    side, layout = setup.client_side(), setup.learner.layout
    codec, params, sizes = codec_for(spec, layout), layout.read(setup.learner.module), []
    for number in range(3):  # What was left out piles up, and is clipped with the rest.
        request = Request.to_train(number, params, bytes(32))
        for row in side.uploads(request, setup.dataset.clients, np.arange(4)).rows:
            assert 0.0099 < row.double().norm() <= 0.01 * (1 + 1e-6)
            torch.testing.assert_close(codec.decode(codec.encode(row)), row, rtol=1e-6, atol=0)
            sizes.append(len(codec.encode(row)))
    summary = hushfed.simulate(spec, data=data).summary
    assert summary["cost"]["bytes_up"] == sum(sizes)
    assert hushfed.plan(spec, data=data).summary["cost"]["bytes_up"] == sum(sizes)
    assert summary["cost"]["bytes_down"] == 12 * params.nbytes
    assert summary["remedies"]["compression"]["ratio"] == params.nbytes / sizes[0]


def test_a_client_recovers_from_an_update_that_was_not_finite():
    spec = hushfed.load_spec({"compression": {"top_k": 0.2}})
    setup = set_up(spec, None, hushfed.Federation.from_tensors(**blobs(clients=2)))
    side = setup.client_side()
    counted = [
        side.partial_sum(
            Request.to_train(1, torch.full((15,), x), bytes(32)),
            setup.dataset.clients,
            np.arange(2),
        )
        for x in (np.nan, 0.0)
    ]
    assert [summed.included for summed in counted] == [0, 2]


def test_running_statistics_are_not_rounded():
    def variance(settings):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
        spec = hushfed.load_spec({"seed": 0, "training": {"rounds": 1}}, settings)
        data = hushfed.Federation.from_tensors(**blobs(clients=3))
        return hushfed.simulate(spec, model, data).model[0].running_var

    torch.testing.assert_close(variance({"compression": {"bits": 1, "top_k": 0.1}}), variance({}))
