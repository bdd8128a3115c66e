import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from scipy.sparse import coo_array, csgraph
from torch import nn
from toys import blobs, flat, round_log, send

import hushfed
from hushfed.simulation.gossip import among, links_of, mixed

NOISE = {"privacy.delta": 1e-5, "privacy.noise_multiplier": 0.5, "aggregation.clip": 0.5}
LOCAL = NOISE | {"privacy.trust": "local"}


def trained(settings, clients):
    spec = {"seed": 2, "model": {"hidden": [6]}, "training": {"rounds": 4, "batch_size": 3}}
    data = hushfed.Federation.from_tensors(**blobs(clients, rows=2 + 2 * np.arange(clients)))
    return hushfed.simulate(hushfed.load_spec(spec, settings), data=data)


def node_models(folder):
    return load_file(folder / "checkpoint.safetensors")["fleet/memory/model/rows"]


@pytest.mark.parametrize(
    ("graph", "clients", "settings"),
    [
        ("complete", 6, {}),
        ("complete", 6, {"run.engine": "loop", "aggregation.clip": 0.1}),
        ("complete", 6, LOCAL | {"aggregation.weighting": "capped", "aggregation.cap": 7}),
        ("complete", 3, NOISE | {"privacy.unit": "example", "training.min_examples": 2}),
        ("ring", 3, {}),  # Complete as well, but mixed link by link.
    ],
    ids=str,
)
def test_gossip_on_the_complete_graph_is_fedavg(graph, clients, settings):
    gossip, fedavg = (trained(settings | s, clients) for s in ({"gossip.graph": graph}, {}))
    torch.testing.assert_close(flat(gossip.model), flat(fedavg.model))
    assert gossip.summary["privacy"] == fedavg.summary["privacy"]
    assert gossip.summary["cost"]["bytes_up"] == (clients - 1) * fedavg.summary["cost"]["bytes_up"]


def test_in_float64_the_two_stay_together_over_many_rounds():
    def weights(settings):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3)).double()
        spec = hushfed.load_spec({"seed": 0, "training": {"rounds": 20}}, settings)
        data = hushfed.Federation.from_tensors(**blobs(5, rows=[2, 3, 5, 8, 40]))
        return flat(hushfed.simulate(spec, model, data).model)

    assert (weights({"gossip.graph": "complete"}) - weights({})).abs().max() < 1e-12


def test_a_ring_follows_its_recurrence(tmp_path):
    targets, models = np.array([0.0, 9, 3, 1, 20]), np.zeros(5)
    for _ in range(3):
        sent = (models + targets) / 2
        models = (np.roll(sent, 1) + sent + np.roll(sent, -1)) / 3
    settings = {"gossip": {}, "training.rounds": 3, "training.lr": 0.25}
    result = send(targets, settings, out=tmp_path)
    assert node_models(tmp_path)[:, 0] == pytest.approx(models)
    assert flat(result.model).item() == pytest.approx(models.mean())
    assert round_log(tmp_path)[-1]["spread"] == pytest.approx(models.std())
    assert result.summary["cost"]["bytes_up"] == 3 * 10 * 4


@pytest.mark.parametrize("count", [1, 2, 5, 40])
def test_a_random_graph_is_connected_and_mixing_keeps_the_weighted_mean(count):
    nodes, rng = 3 * np.arange(count), np.random.default_rng(0)
    links = among(links_of(hushfed.load_spec({"gossip": {"graph": "random"}}), nodes), nodes)
    graph = coo_array((np.ones(links.shape[1]), links), shape=(count, count)).toarray()
    assert (graph == graph.T).all()
    assert graph.sum(1).max() <= 4
    assert csgraph.connected_components(graph)[0] == 1
    weights = rng.integers(1, 100, count).astype(float)
    shares = mixed(torch.eye(count, dtype=torch.float64), weights, links).numpy()
    assert ((shares > 0) == (graph + np.eye(count) > 0)).all()
    assert shares.sum(1) == pytest.approx(1)
    assert weights @ shares == pytest.approx(weights)


def test_a_client_that_drops_out_keeps_its_model(tmp_path):
    result = send([1.0] * 20, {"gossip": {}, "population.dropout": 0.5}, out=tmp_path)
    completing = round_log(tmp_path)[0]["completing"]
    assert 0 < completing < 20
    assert flat(result.model).item() == pytest.approx(completing / 20)


def test_a_client_goes_on_from_what_it_sent_and_so_its_rows_move_a_message_by_two_clips(tmp_path):
    """Were its own update kept unnoised, the next message would carry that along."""

    def models(target, name):
        send([[target] * 1000] + [[0] * 1000] * 4, LOCAL | {"gossip": {}}, out=tmp_path / name)
        return node_models(tmp_path / name)

    one, other = models(1e6, "one"), models(-1e6, "other")
    moved = np.linalg.norm(one - other, axis=1)
    assert moved == pytest.approx(np.array([1, 1, 0, 0, 1]) * 2 * 0.5 / 3, abs=1e-4)
    # Each is the mean of three messages, and all three have their noise.
    assert one.std(axis=1) == pytest.approx(0.5 * 0.5 / 3**0.5, rel=0.1)
