import threading

import numpy as np
import pytest
import torch
from torch import nn
from toys import blobs, flat

import hushfed


class Then(nn.Linear):
    def __init__(self, after, outputs=3):
        super().__init__(4, outputs)
        self.after = after

    def forward(self, x):
        return self.after(super().forward(x))


class Forgets(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("kept", torch.zeros(1))

    def forward(self, x):
        self.kept = None
        return super().forward(x)


def simulate(model, arrays=None, engine="auto", **where):
    spec = {"seed": 0, "data": {"holdout": 0.2}, "training": {"rounds": 2, "batch_size": 4}}
    data = hushfed.Federation.from_tensors(**(arrays or blobs()))
    return hushfed.simulate(spec | {"run": {"engine": engine}}, model, data, **where)


def not_finite():
    model = nn.Linear(4, 3)
    nn.init.constant_(model.bias, torch.nan)
    return model


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (nn.Linear(5, 3), r"Make it take rows of shape \(4,\)"),
        (nn.Linear(4, 2), r"shape \(12, 2\), and 3 classes need \(12, 3\)"),
        (nn.LSTM(4, 3), "returns tuple"),
        (nn.Linear(4, 3).requires_grad_(False), "no trainable parameters"),
        (not_finite(), "non-finite weights"),
        (Then(threading.Lock()), "cannot be copied"),
        (Then(lambda out: out.view(12, 3)), "batches of any size"),
        (nn.Linear(4, 3, device="meta"), "cannot be copied"),
        (nn.LazyBatchNorm1d(), "Give its layer a size"),
        (Forgets(), "sets the buffer 'kept' to None"),
        (nn.Linear, r"Give a torch\.nn\.Module"),
    ],
)
def test_a_model_that_cannot_train_is_refused_before_anything_is_written(model, words, tmp_path):
    with pytest.raises(hushfed.ModelError, match=words):
        simulate(model, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_refused():
    with pytest.raises(hushfed.ModelError, match="TorchScript"):
        simulate(torch.jit.script(nn.Linear(4, 3)))


def test_regression_takes_one_output_in_either_shape_and_no_more():
    arrays = blobs()
    arrays["y"] = arrays["y"].astype("f4")
    models = []
    for after in (torch.clone, torch.squeeze):
        torch.manual_seed(0)
        models.append(flat(simulate(Then(after, 1), arrays).model))
    torch.testing.assert_close(*models)
    with pytest.raises(hushfed.ModelError, match=r"the target needs \(12, 1\)"):
        simulate(nn.Linear(4, 2), arrays)


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (Then(lambda out: out if out.sum() > 0 else -out), "control flow"),
        (Then(lambda out: out * out.mean().item()), "item"),
    ],
)
def test_a_module_that_vmap_cannot_take_falls_back_and_says_why(model, why):
    result = simulate(model)
    assert result.summary["engine"] == "loop"
    assert why in result.summary["engine_reason"]
    assert any("loop engine" in note and why in note for note in result.summary["notes"])
    assert torch.equal(flat(result.model), flat(simulate(model, engine="loop").model))


def test_dropout_layers_are_repeatable_and_off_in_the_result():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 3)).eval()
    first, second = simulate(model).model, simulate(model).model
    assert torch.equal(flat(first), flat(second))
    assert not torch.equal(flat(first), flat(simulate(model[1]).model))
    assert not first.training


def test_whole_numbers_are_indices_for_an_embedding_and_amounts_otherwise():
    arrays = blobs()
    arrays["x"] = np.stack([arrays["y"]] * 4, axis=1)
    embeds = nn.Sequential(nn.Embedding(3, 2), nn.Flatten(), nn.Linear(8, 3))
    for model in (embeds, nn.Linear(4, 3)):
        assert (flat(simulate(model, arrays).model) != flat(model)).all()


def test_a_mask_of_bytes_is_not_scaled_as_pixels_are():
    arrays = blobs()
    arrays["x"] = {"input": (arrays["x"] > 0).astype(np.uint8)}
    with pytest.raises(hushfed.ModelError, match="'input' has only 0 and 1"):
        simulate(nn.Linear(4, 3), arrays)


def test_a_forward_pass_may_not_change_a_frozen_parameter():
    arrays = blobs()
    arrays["x"] = arrays["y"][:, None]
    table = nn.Embedding.from_pretrained(torch.ones(3, 4), max_norm=1)
    with pytest.raises(hushfed.ModelError, match=r"frozen parameter '0\.weight'"):
        simulate(nn.Sequential(table, nn.Flatten(), nn.Linear(4, 3)), arrays)
