from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn
from toys import blobs, flat

import hushfed
from hushfed.learning import frozen


class Backbone(nn.Module):
    """Frozen, and not traceable."""

    rows_seen: ClassVar[list[int]] = []

    def __init__(self, mixes_rows=False):
        super().__init__()
        self.layer = nn.Linear(4, 6).requires_grad_(False)
        self.mixes_rows = mixes_rows

    def forward(self, x):
        self.rows_seen.append(len(x))
        return self.layer(x - x.mean(0) if self.mixes_rows else x).tanh()


def train(module, rounds, engine="auto", data=None):
    Backbone.rows_seen.clear()
    spec = {"seed": 1, "training": {"rounds": rounds, "batch_size": 4}, "run": {"engine": engine}}
    data = hushfed.Federation.from_tensors(**data or blobs(5, [3, 4, 5, 6, 7]))
    return hushfed.simulate(spec, module, data), sum(Backbone.rows_seen)


@pytest.mark.parametrize("head", [nn.Identity, nn.Dropout, lambda: nn.LayerNorm(6)])
def test_the_prefix_runs_once_an_example_and_changes_no_result(head):
    torch.manual_seed(0)
    module = nn.Sequential(Backbone(), head(), nn.Linear(6, 3))
    (_, short), (result, long) = train(module, 1), train(module, 4)
    assert long == short
    assert "frozen" in result.summary["engine_reason"]
    torch.testing.assert_close(flat(result.model), flat(train(module, 4, "loop")[0].model))


def test_past_the_cache_the_result_is_the_same(monkeypatch):
    module = nn.Sequential(Backbone(), nn.Linear(6, 3))
    cached, fewer = train(module, 3)
    monkeypatch.setattr(frozen, "CACHE_BYTES", 0)
    uncached, more = train(module, 3)
    assert more - fewer == 2 * 25
    assert torch.equal(flat(cached.model), flat(uncached.model))


@pytest.mark.parametrize(
    "first", [lambda: [Backbone(mixes_rows=True)], lambda: [nn.Dropout(0.3), Backbone()]]
)
def test_a_prefix_that_depends_on_the_batch_is_not_kept(first):
    torch.manual_seed(0)
    module = nn.Sequential(*first(), nn.Linear(6, 3))
    result, _ = train(module, 2)
    assert "frozen" not in result.summary["engine_reason"]
    torch.testing.assert_close(flat(result.model), flat(train(module, 2, "loop")[0].model))


def test_a_frozen_embedding_takes_integer_rows():
    torch.manual_seed(0)
    data = blobs(5, 6) | {"x": np.random.default_rng(0).integers(9, size=(30, 2))}
    module = nn.Sequential(nn.Embedding(9, 3).requires_grad_(False), nn.Flatten(), nn.Linear(6, 3))
    result, _ = train(module, 2, data=data)
    assert result.summary["engine"] in ("fused", "factored")
    torch.testing.assert_close(flat(result.model), flat(train(module, 2, "loop", data)[0].model))


class Features(nn.Module):
    def forward(self, x):
        Backbone.rows_seen.append(len(x))
        return torch.cat([x, x.square()], dim=1)


def test_weightless_features_run_once_for_a_row_that_many_clients_share():
    def rows_seen(clients):
        Backbone.rows_seen.clear()
        partition = {"clients": clients, "examples": 10, "repeat": True}
        spec = {"data": {"partition": partition}, "training": {"rounds": 2}}
        data = hushfed.Federation.from_tensors(**blobs(5, 6) | {"client": None})
        hushfed.simulate(spec, nn.Sequential(Features(), nn.Linear(8, 3)), data)
        return sum(Backbone.rows_seen)

    assert rows_seen(4) == rows_seen(40)


class Untraceable(nn.Linear):
    def forward(self, x):
        return super().forward(x[: len(x)])


class Dropping(nn.Sequential):
    def forward(self, x):
        return nn.functional.dropout(self[1](self[0](x)), 0.5, self.training)


def test_evaluation_reruns_no_prefix_and_drops_nothing():
    def run(rounds):
        Backbone.rows_seen.clear()
        spec = {"training": {"rounds": rounds}, "run": {"evaluate_every": 1}}
        data = hushfed.Federation.from_tensors(**blobs(), test=(x, y))
        return hushfed.simulate(spec, Dropping(Backbone(), Untraceable(6, 3)), data)

    x, y, _ = map(torch.tensor, blobs(seed=1).values())
    run(1)
    short, result = sum(Backbone.rows_seen), run(4)
    assert sum(Backbone.rows_seen) == short
    expected = nn.functional.cross_entropy(result.model(x), y).item()
    assert result.summary["quality"]["loss"] == pytest.approx(expected, rel=1e-5)


def test_frozen_weights_are_in_no_checkpoint_and_no_clients_copy(tmp_path):
    places, address = [], torch._C._data_address  # data_ptr() would count as a write.

    class Table(nn.Linear):
        def forward(self, x):
            places.append(address(self.weight))
            return super().forward(x)[:, :3]

    module = nn.Sequential(nn.Linear(4, 4), Table(4, 100_000).requires_grad_(False))
    spec = {"training": {"rounds": 1}, "run": {"engine": "loop"}}
    data = hushfed.Federation.from_tensors(**blobs(8))
    result = hushfed.simulate(spec, module, data, out=tmp_path / "run")
    assert set(places[-8:]) == {address(result.model[1].weight)}
    assert result.summary["cost"]["bytes_up"] == 8 * 20 * 4
    assert (tmp_path / "run/checkpoint.safetensors").stat().st_size < 5_000
