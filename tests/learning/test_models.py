import numpy as np
import pytest
import torch
from pytest import approx
from toys import Constant, blobs, flat, senders

import hushfed


def simulate(model, shape=(4,), **training):
    arrays = blobs(features=int(np.prod(shape)))
    arrays["x"] = arrays["x"].reshape(-1, *shape)
    spec = {"seed": 0, "data": {"holdout": 0.2}, "model": model}
    spec["training"] = {"rounds": 1} | training
    return hushfed.simulate(spec, data=hushfed.Federation.from_tensors(**arrays))


def code(tmp_path, source, name="build"):
    (tmp_path / "mine.py").write_text(f"import torch\nfrom torch import nn\n{source}\n")
    return f"{tmp_path / 'mine.py'}:{name}"


@pytest.mark.parametrize(
    ("model", "shape", "weights"),
    [
        ({}, (8,), 27),
        ({"kind": "linear"}, (2, 4), 27),
        ({"kind": "mlp"}, (8,), 9 * 64 + 65 * 3),
        ({"hidden": [7, 5]}, (8,), 9 * 7 + 8 * 5 + 6 * 3),
        ({"kind": "cnn", "hidden": []}, (8,), 6 * 16 + 81 * 32 + 65 * 3),
        ({"kind": "cnn", "hidden": []}, (4, 5), 26 * 16 + 401 * 32 + 33 * 3),
        ({"kind": "cnn", "hidden": [8]}, (2, 4, 4), 51 * 16 + 401 * 32 + 33 * 8 + 9 * 3),
        ({"kind": "seq2point", "hidden": []}, (16,), 10 * 16 + 81 * 16 + 65 * 3),
        ({"kind": "seq2point"}, (2, 13), 19 * 16 + 81 * 16 + 17 * 64 + 65 * 3),
    ],
)
def test_a_built_in_model_fits_the_rows_and_learns(model, shape, weights):
    result = simulate(model, shape, rounds=10, local_epochs=4)
    assert len(flat(result.model)) == weights
    assert result.summary["quality"]["accuracy"] > 0.85
    assert result.summary["engine"] in ("fused", "factored")


def test_a_row_may_be_one_number():
    assert len(flat(simulate({}, ()).model)) == 6


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"kind": "cnn"}, "at least 4 long"),
        ({"kind": "seq2point"}, "at least 13 long"),
        ({"hidden": [10**9]}, r"Lower model\.hidden"),
        ({"hidden": [20_000, 20_000]}, r"Lower model\.hidden"),
        ({"hidden": [2] * 20_000}, "100 layers"),
    ],
)
def test_a_built_in_model_that_cannot_be_made_is_refused(model, words):
    with pytest.raises(hushfed.ModelError, match=words):
        simulate(model, (3,))


@pytest.mark.parametrize(
    "source",
    [
        "def build(): return nn.Linear(4, 3)",
        "def build(outputs, input_shape): return nn.Linear(*input_shape, outputs)",
        "def build(outputs): return nn.LazyLinear(outputs)",
        "class build(nn.Linear):\n def __init__(self, outputs): super().__init__(4, outputs)",
    ],
)
def test_a_factory_is_given_what_it_names_and_is_seeded(source, tmp_path):
    first, second = (simulate({"factory": code(tmp_path, source)}).model for _ in range(2))
    assert first.weight.shape == (3, 4)
    assert torch.equal(flat(first), flat(second))


def test_a_factory_imports_the_files_beside_it(tmp_path):
    (tmp_path / "beside_the_factory.py").write_text("WIDTH = 4")
    source = "from beside_the_factory import WIDTH\ndef build(): return nn.Linear(WIDTH, 3)"
    assert simulate({"factory": code(tmp_path, source)}).model.in_features == 4


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def build(:", r"SyntaxError.*line 3"),
        ("import absent_package", r"absent_package.*line 3"),
        ("raise SystemExit(0)", r"SystemExit.*line 3"),
        ("def built(): pass", "no function 'build'. Did you mean 'built'"),
        ("def build():\n return 1 / 0", r"ZeroDivisionError.*line 4"),
        ("def build(width): pass", "input_shape and outputs"),
        ("def build(): return [1]", "returned list"),
    ],
)
def test_a_broken_factory_is_named_with_its_fault(source, words, tmp_path):
    with pytest.raises(hushfed.ModelError, match=words):
        simulate({"factory": code(tmp_path, source)})


@pytest.mark.parametrize("engine", ["loop", "auto"])
def test_a_users_loss_sees_each_clients_own_rows(engine, tmp_path):
    loss = code(tmp_path, "def total(out, y): return (out - y).square().sum()", "total")
    spec = {"model": {"loss": loss}, "training": {"rounds": 1, "lr": 0.5}}
    spec = hushfed.load_spec(spec, {"run.engine": engine, "aggregation.weighting": "equal"})
    result = hushfed.simulate(spec, Constant(), senders([1.0, 2.0], [1, 3]))
    assert flat(result.model).item() == approx((1 + 3 * 2) / 2)


@pytest.mark.parametrize(("proximal", "expected"), [(0.0, 0.75), (1.0, 0.625)])
def test_fedprox_pulls_under_dp_sgd_too(proximal, expected):
    """Two steps towards 1: w = 0.5, then w += (2 (1 - w) - μ w) / 4. The noise is about 1e-4."""
    training = {"rounds": 1, "batch_size": "full", "local_epochs": 2, "lr": 0.25}
    spec = {"seed": 0, "training": training | {"proximal": proximal}, "aggregation": {"clip": 3.0}}
    spec["privacy"] = {"unit": "example", "noise_multiplier": 1e-3, "delta": 1e-5}
    result = hushfed.simulate(spec, Constant(), senders([1.0], [10]))
    assert flat(result.model).item() == approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("body", "words"),
    [("1.0", "return a tensor"), ("out.detach().sum()", "no gradient"), ("z", "NameError")],
)
def test_a_broken_loss_is_refused(body, words, tmp_path):
    with pytest.raises(hushfed.ModelError, match=words):
        simulate({"loss": code(tmp_path, f"def loss(out, y): return {body}", "loss")})
