import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from toys import Constant, blobs, senders

import hushfed
from hushfed.algorithms.personalisation import personal_model
from hushfed.rounds.algorithm import Request
from hushfed.simulation.setup import set_up

SPEC = {
    "seed": 0,
    "data": {"holdout": 0.25, "holdout_by": "rows"},
    "training": {"rounds": 3, "batch_size": "full", "lr": 0.3},
    "aggregation": {"weighting": "equal"},
    "personalisation": {"layers": [-1]},
}
NOISE = {"privacy": {"delta": 1e-5, "noise_multiplier": 1.0}, "aggregation.clip": 1.0}
DATA = hushfed.Federation.from_tensors(**blobs(clients=4, rows=[4, 8, 8, 12]))


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), *middle, nn.ReLU(), nn.Linear(5, 3))


def rows_of(clients, member):
    x, y = clients.select(np.array([member])).take(np.arange(clients.sizes[member])[None])
    return torch.from_numpy(x[0]), torch.from_numpy(y[0]).long()


def stepped(model, rows, steps=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(rows[0]), rows[1]).backward()
        optimizer.step()
    return model


def in_plain_torch(dataset):
    """Each client's model after three rounds in which only the first layer is averaged."""
    models = [network() for _ in range(4)]
    for _ in range(3):
        bodies = [
            stepped(m, rows_of(dataset.clients, i))[0].state_dict() for i, m in enumerate(models)
        ]
        mean = {name: sum(body[name] for body in bodies) / 4 for name in bodies[0]}
        for model in models:
            model[0].load_state_dict(mean)
    return models


@pytest.mark.parametrize("engine", ["auto", "loop"])
def test_personal_layers_and_their_figures_match_plain_torch(engine, tmp_path):
    spec = hushfed.load_spec(SPEC, {"run.engine": engine})
    dataset = set_up(spec, network(), DATA).dataset
    summary = hushfed.simulate(spec, network(), DATA, out=tmp_path).summary
    models, shared = in_plain_torch(dataset), network()
    shared[0] = copy.deepcopy(models[0][0])
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(shared.state_dict()))
    assert summary["cost"]["bytes_up"] == summary["cost"]["bytes_down"] == 3 * 4 * 25 * 4

    losses = {"personal": [], "shared": [], "alone": []}
    for i, model in enumerate(models):
        rows, (x, y) = rows_of(dataset.clients, i), rows_of(dataset.own_test, i)
        three = stepped(model, rows), shared, stepped(network(), rows, 10)
        for found, each in zip(losses.values(), three, strict=True):
            found.append(nn.functional.cross_entropy(each(x), y).item())
    figures = summary["remedies"]["personalisation"]["loss"]
    for name, found in losses.items():
        assert figures[name] == pytest.approx(np.mean(found), rel=1e-4)
    assert figures["beats_alone"] == np.less(losses["personal"], losses["alone"]).mean()


def test_a_client_that_restarts_each_round_ends_with_its_personal_model():
    spec = hushfed.load_spec(SPEC)
    setup = set_up(spec, network(), DATA)
    dataset, engine, kept = setup.dataset, setup.choice.engine, {}
    params = setup.learner.layout.read(setup.learner.module)
    for number in range(3):
        side = setup.client_side()
        side.memory.restore(kept)
        uploads = side.uploads(
            Request.to_train(number, params, bytes(32)), dataset.clients, np.arange(4)[::-1]
        )
        params, kept = params + uploads.rows.mean(0), side.memory.arrays()
    model = personal_model(spec, engine.learner, dataset, side.memory, params, 2)
    expected = stepped(in_plain_torch(dataset)[2], rows_of(dataset.clients, 2))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_batch_norm_that_stays_on_the_client_may_train_privately_and_gets_no_noise():
    spec, first = hushfed.load_spec(SPEC, NOISE), network(nn.BatchNorm1d(5))
    with pytest.raises(hushfed.SpecError, match="privacy-needs-fixed-buffers"):
        hushfed.plan(spec, first, DATA)
    spec = hushfed.load_spec(spec, {"personalisation.layers": ["1"]})
    model = hushfed.simulate(spec, first, DATA).model
    torch.testing.assert_close(model[1].state_dict(), first[1].state_dict(), rtol=0, atol=0)
    assert not torch.equal(model[0].weight, first[0].weight)


def test_a_weight_that_is_tied_to_a_personal_layer_stays_too():
    model = network(nn.Linear(5, 5), nn.Linear(5, 5))
    model[2].weight = model[1].weight
    spec = hushfed.load_spec(SPEC, {"personalisation.layers": ["2"]})
    assert hushfed.plan(spec, model, DATA).summary["parameters"] == 25 + 5 + 18


@pytest.mark.parametrize(
    ("layers", "message"),
    [(["head"], "layers are: '0', '2'"), ([-3], "no such layer"), ([-1, "0"], "nothing is left")],
)
def test_layers_that_do_not_fit_the_model_are_named(layers, message):
    with pytest.raises(hushfed.ModelError, match=message):
        hushfed.plan(hushfed.load_spec(SPEC, {"personalisation.layers": layers}), network(), DATA)


def test_fine_tuning_figures_worked_out_by_hand():
    # Each step halves the distance to a client's target. The shared model ends at 4 × 7/8.
    settings = {"training.lr": 0.25, "personalisation": {"epochs": 2, "alone_epochs": 3}}
    data = senders([2.0, 4.0, 6.0], sizes=4)
    result = hushfed.simulate(hushfed.load_spec(SPEC, settings), Constant(), data)
    assert result.model.value.item() == 3.5
    assert result.summary["remedies"]["personalisation"]["mae"] == pytest.approx(
        {
            "shared": (1.5 + 0.5 + 2.5) / 3,
            "personal": (0.375 + 0.125 + 0.625) / 3,
            "alone": (0.25 + 0.5 + 0.75) / 3,
            "beats_shared": 1,
            "beats_alone": 2 / 3,
            "beats_both": 2 / 3,
            "beaten": 1 / 3,
        }
    )
