"""Each compiled kernel that this processor can run, beside torch."""

import os
import shutil
import sysconfig
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from learning.problems import Problem, ragged, schedules
from torch import nn

from hushfed import kernels
from hushfed.data.clients import Block, Groups
from hushfed.learning.stack.compiled import CompiledEngine

RUNNABLE = {"AVX512": ["avx2", "avx512"], "AVX2": ["avx2"]}
HERE = RUNNABLE.get(torch.backends.cpu.get_cpu_capability(), [])
examples = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
lengths = st.sampled_from([1, 2, 7, 16, 17, 50, 64, 70, 130])
LOSSES = st.sampled_from(["cross_entropy", "mse", "mae"])


@pytest.fixture(autouse=True, params=HERE)
def instructions(request, monkeypatch):
    if (library := kernels._load(request.param)) is None:
        compiler = os.environ.get("CC", sysconfig.get_config_var("CC") or "cc").split()[0]
        assert not shutil.which(compiler), "The kernels were not built. Run `make install`."
        pytest.skip("there was no compiler to build the kernels")
    monkeypatch.setattr(kernels, "library", lambda: library)


def problem_of(layers, shape, outputs, loss="mse", sizes=(9, 6, 6, 1)):
    return Problem(nn.Sequential(*layers), shape, outputs, loss, sizes, torch.float32)


def changes(problem, choice, block=None, params=None):
    block = block or problem.block
    params = problem.learner.layout.read(problem.learner.module) if params is None else params
    return choice.engine.train(params, block, np.arange(len(block.sizes), dtype="u8")).matrix()


def small_network():
    return nn.Linear(20, 18), nn.ReLU(), nn.Linear(18, 3)


def small_convolution():
    layers = nn.Unflatten(1, (2, 10)), nn.Conv1d(2, 5, 3), nn.ReLU(), nn.Conv1d(5, 2, 2)
    return *layers, nn.Flatten(), nn.Linear(14, 3)


@examples
@given(
    widths=st.lists(lengths, min_size=2, max_size=4),
    relu=st.booleans(),
    bias=st.booleans(),
    loss=LOSSES,
    sizes=st.lists(st.integers(1, 90), min_size=1, max_size=3),
    schedule=schedules,
    batch=st.sampled_from([5, 16, 33, "full"]),
)
def test_dense_networks_train_as_in_the_loop(widths, relu, bias, loss, sizes, schedule, batch):
    widths, layers = [*widths[:-1], widths[-1] + (loss == "cross_entropy")], []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs, bias=bias), nn.ReLU() if relu else nn.Identity()]
    problem = problem_of(layers[:-1], widths[:1], widths[-1], loss, sizes)
    choice = problem.check("auto", **schedule | {"batch_size": batch})
    assert isinstance(choice.engine, CompiledEngine) and "compiled" in choice.reason


@examples
@given(
    channels=st.tuples(*[st.sampled_from([1, 3, 9])] * 3),
    taps=st.tuples(st.integers(1, 5), st.integers(1, 4)),
    dilation=st.integers(1, 2),
    bias=st.booleans(),
    loss=LOSSES,
    sizes=ragged,
    schedule=schedules,
)
def test_convolutions_train_as_in_the_loop(channels, taps, dilation, bias, loss, sizes, schedule):
    first = nn.Conv1d(*channels[:2], taps[0], dilation=dilation)
    layers = [first, nn.ReLU(), nn.Conv1d(*channels[1:], taps[1], bias=bias), nn.Flatten()]
    width = nn.Sequential(*layers)(torch.zeros(1, channels[0], 12)).shape[1]
    problem = problem_of([*layers, nn.Linear(width, 3)], (channels[0], 12), 3, loss, sizes)
    assert isinstance(problem.check("fused", **schedule).engine, CompiledEngine)


def frozen_bias():
    layers = small_network()
    layers[0].bias.requires_grad_(False)
    return layers


@pytest.mark.parametrize(
    ("build", "training"),
    [
        (lambda: (nn.Linear(20, 8), nn.Tanh(), nn.Linear(8, 3)), {}),
        (lambda: (nn.Linear(20, 8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 3)), {}),
        (lambda: (nn.Unflatten(1, (3, 20 // 3)), nn.Linear(6, 1), nn.Flatten()), {"width": 18}),
        (lambda: (nn.Unflatten(1, (20, 1)), nn.Conv1d(20, 1, 1, padding=1), nn.Flatten()), {}),
        (frozen_bias, {}),
        (small_network, {"momentum": 0.5}),
    ],
    ids=["tanh", "dropout", "positions", "padding", "frozen bias", "momentum"],
)
def test_what_the_kernel_lacks_is_never_given_to_it(build, training, monkeypatch):
    tried, training = [], dict(training)
    monkeypatch.setattr(kernels, "train", lambda *_, **__: tried.append(1))
    choice = problem_of(build(), [training.pop("width", 20)], 3).check("fused", **training)
    assert (choice.engine.name, tried) == ("fused", [])


def test_a_block_or_a_machine_that_does_not_suit_it_trains_all_the_same(monkeypatch):
    problem = problem_of(small_network(), [20], 3, sizes=[600, 5, 5])
    choice = problem.check("auto", batch_size="full")
    assert choice.engine.suits(5) and not choice.engine.suits(600)
    small = problem.block.select([1, 2])
    found = changes(problem, choice, small)
    monkeypatch.setattr(kernels, "library", lambda: None)
    torch.testing.assert_close(changes(problem, choice, small), found)


@pytest.mark.parametrize("stored", ["scattered", "bytes", "float64", "strided", "own starts"])
def test_rows_and_starts_in_any_form(stored):
    problem = problem_of(small_convolution(), [20], 3, "cross_entropy")
    block, params = problem.block, problem.learner.layout.read(problem.learner.module)
    order = np.random.default_rng(0).permutation(len(block.x)).astype("i4")
    block = {
        "scattered": replace(block, groups=Groups.consecutive(block.sizes, order)),
        "bytes": replace(block, x=(abs(block.x) * 50).astype("u1"), y=block.y.astype("u1")),
        "float64": replace(block, x=block.x.astype("f8")),
        "strided": replace(block, x=block.x[:, ::-1]),
    }.get(stored, block)
    if stored == "own starts":
        params = params + 0.05 * torch.rand(4, len(params))
    found, expected = (
        changes(problem, problem.choose(engine, local_epochs=2, proximal=1.0), block, params)
        for engine in ("fused", "loop")
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("build", [small_network, small_convolution])
@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e38])
def test_no_client_changes_a_bit_of_the_next_ones_update(build, poison):
    problem = problem_of(build(), [20], 3, "cross_entropy", sizes=[40, 19, 3])
    choice = problem.choose("auto", batch_size=32)
    clean = changes(problem, choice)
    problem.block.x[:40] = poison
    found = changes(problem, choice)
    assert torch.equal(found[1:], clean[1:]) and not found[0].norm() < 1e30


def test_logits_far_apart_and_a_class_that_does_not_exist():
    problem = problem_of([nn.Linear(20, 3)], [20], 3, "cross_entropy", sizes=[4, 4])
    block = Block(problem.block.x * 300, problem.block.y.copy(), problem.block.groups)
    found, expected = (changes(problem, problem.choose(e), block) for e in ("auto", "loop"))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    block.y[0] = 2**40
    assert changes(problem, problem.choose("auto"), block).isnan().any(1).tolist() == [True, False]


@pytest.mark.parametrize(
    "wrong",
    [{"rows": np.array([0, 2])}, {"x": np.zeros((2, 2), "f4")}, {"sizes": np.array([3])}],
    ids=["row", "width", "size"],
)
def test_no_pointer_is_followed_past_its_array(wrong):
    data = {"x": np.ones((2, 3), "f4"), "y": np.ones(2, "f4")}
    data |= {"rows": np.arange(2), "sizes": np.array([2])}
    recipe = {"loss": "mse", "batch": 2, "epochs": 1, "lr": 0.25, "pull": 0.0}
    model = [kernels.Layer(0, 3, 3, 1)], torch.zeros(1, 4)
    assert kernels.train(*model, **data, **recipe).tolist() == [[0.5] * 4]
    with pytest.raises(ValueError, match="not those of the layers"):
        kernels.train(*model, **data | wrong, **recipe)


@examples
@given(
    lines=st.integers(kernels.MANY_LINES, 90),
    columns=lengths,
    depth=st.sampled_from([1, 17, 256, 300]),
    turned=st.tuples(st.booleans(), st.booleans()),
)
def test_products_of_whole_numbers_are_exact_in_any_layout(lines, columns, depth, turned):
    generator = torch.Generator().manual_seed(0)
    shapes = (lines, depth), (depth, columns)
    left, right = (torch.randint(-9, 9, shape, generator=generator).float() for shape in shapes)
    laid = (
        m.T.contiguous().T if turn else m for m, turn in zip((left, right), turned, strict=True)
    )
    assert torch.equal(kernels.product(*laid), left @ right)


@examples
@given(count=st.integers(1, 3), lines=st.integers(1, 21), depth=lengths)
def test_gram_matrices_are_summed_in_float64(count, lines, depth):
    generator = torch.Generator().manual_seed(0)
    whole = torch.randint(-(2**22), 2**22, (count, lines, depth), generator=generator)
    assert torch.equal(kernels.gram_matrices(whole.float()), (whole @ whole.mT).double())
