"""Each compiled kernel that this processor can run, beside torch."""

import os
import shutil
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from learning.problems import Problem, ragged, schedules
from torch import nn

from hushfed import RunError, kernels
from hushfed.data.clients import Block, Groups
from hushfed.data.disk import DiskRows
from hushfed.data.placement import DiskClients
from hushfed.kernels.sharing import helped_by
from hushfed.kernels.training import BlockTraining, InFile, Layer
from hushfed.learning.stack.compiled import FEW_ROWS, CompiledEngine
from hushfed.updates.clipping import Clipper
from hushfed.updates.updates import DenseUpdates, JoinedUpdates, PendingUpdates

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


def pending(problem, choice, block=None, params=None):
    block = block or problem.block
    params = problem.learner.layout.read(problem.learner.module) if params is None else params
    return choice.engine.train(params, block, np.arange(len(block.sizes), dtype="u8"))


def changes(*arguments):
    return pending(*arguments).matrix()


def small_network():
    return nn.Linear(20, 18), nn.ReLU(), nn.Linear(18, 3)


def small_convolution():
    layers = nn.Unflatten(1, (2, 10)), nn.Conv1d(2, 5, 3), nn.ReLU(), nn.Conv1d(5, 2, 2)
    return *layers, nn.Flatten(), nn.Linear(14, 3)


each_kernel = pytest.mark.parametrize(
    ("build", "asked"),
    [(small_network, "fused"), (small_convolution, "fused"), (small_network, "factored")],
)


@pytest.mark.parametrize("engine", ["auto", "factored"])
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
def test_dense_networks_train_as_in_the_loop(
    engine, widths, relu, bias, loss, sizes, schedule, batch
):
    widths, layers = [*widths[:-1], widths[-1] + (loss == "cross_entropy")], []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs, bias=bias), nn.ReLU() if relu else nn.Identity()]
    problem = problem_of(layers[:-1], widths[:1], widths[-1], loss, sizes)
    # Two steps of mae can cancel exactly, which leaves only the rounding of the loop's weights.
    slack = 1e-7 if (engine, loss) == ("factored", "mae") else 0.0
    choice = problem.check(engine, slack=slack, **schedule | {"batch_size": batch})
    assert isinstance(choice.engine, CompiledEngine) and "compiled" in choice.reason
    if engine != "auto" or int(np.median(sizes)) * schedule["local_epochs"] > FEW_ROWS:
        assert choice.engine.name == ("fused" if engine == "auto" else engine)


@pytest.mark.parametrize(("rows", "engine"), [(1, "factored"), (8, "factored"), (9, "fused")])
def test_the_few_rows_of_dp_sgds_units_keep_factors_in_a_smaller_model(rows, engine):
    layers = [nn.Linear(200, 100), nn.ReLU(), nn.Linear(100, 3)]
    problem = problem_of(layers, [200], 3, "mse", [rows] * 3)
    assert problem.check("auto", batch_size="full").engine.name == engine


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


class Backwards(nn.Module):
    """Its weights lie in the flat vector in another order than they are used."""

    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(390, 5), nn.Linear(400, 390)

    def forward(self, x):
        return self.last(self.first(x).relu()).relu()


@pytest.mark.parametrize("training", [{}, {"local_epochs": 2, "proximal": 3.0}])
@pytest.mark.parametrize("typical", [20, 300])
def test_a_wide_model_keeps_factors_for_its_small_clients_alone(typical, training):
    sizes = [300, *range(1, 41), *[typical] * 42]
    problem = problem_of([Backwards()], [400], 5, sizes=sizes)
    choice, loop = (problem.choose(e, batch_size=7, **training) for e in ("auto", "loop"))
    assert choice.engine.name == ("factored" if typical == 20 else "fused")
    for block, kind in (([0, 50], DenseUpdates), (np.arange(63, 83), JoinedUpdates)):
        block = problem.block.select(block)
        found, expected = (pending(problem, each, block) for each in (choice, loop))
        assert isinstance(found._trained(), kind)
        torch.testing.assert_close(found.norms(), expected.norms(), rtol=1e-4, atol=0)
        assert (found.matrix() - expected.matrix()).norm() <= 1e-4 * expected.matrix().norm()


def test_a_factored_norm_is_never_below_that_of_the_update():
    problem = problem_of([Backwards()], [400], 5, sizes=range(1, 41))
    updates = pending(problem, problem.choose("auto"))
    picked = torch.stack([updates.weighted_sum(pick) for pick in torch.eye(40)])
    ratios = updates.norms() / picked.double().norm(dim=1)
    assert ratios.min() >= 1 and ratios.max() < 1 + 1e-4


def wide_problem(clients):
    """Its first layer is two strips wide. The clients are large enough for several slabs."""
    return problem_of([Backwards()], [400], 5, sizes=np.arange(clients) % 23 + 1)


@settings(examples, max_examples=20)
@given(
    clients=st.sampled_from([1, 7, 40]),
    clip=st.sampled_from([None, 1e-6, 0.3]),
    weighting=st.sampled_from(["equal", "examples"]),
    poison=st.sampled_from([1.0, 1e10, np.nan, np.inf]),
    batch=st.sampled_from([4, 30]),
    epochs=st.integers(1, 2),
)
def test_the_factors_clipped_sum_is_that_of_the_written_rows(
    clients, clip, weighting, poison, batch, epochs
):
    problem = wide_problem(clients)
    choice = problem.choose("factored", batch_size=batch, local_epochs=epochs)
    bound, sizes = Clipper(clip=clip, weighting=weighting), problem.block.sizes
    clean = bound.partial_sum(pending(problem, choice), sizes)
    problem.block.x[problem.block.groups.starts[0]] *= poison
    updates = pending(problem, choice)
    found = bound.partial_sum(updates, sizes)
    expected = bound.partial_sum(DenseUpdates(updates.matrix().double()), sizes)
    assert isinstance(updates, PendingUpdates) and found.included == expected.included
    np.testing.assert_array_equal(found.norms[1:], clean.norms[1:])
    np.testing.assert_allclose(found.norms, expected.norms, rtol=1e-4)
    assert (found.total - expected.total).norm() <= 1e-4 * expected.total.norm()


def test_a_clipped_factored_update_is_never_over_the_clip():
    problem = wide_problem(23)
    updates, clip = pending(problem, problem.choose("factored")), 1e-6
    for pick in np.eye(23):
        norms, total = updates.clipped_sum(pick, clip)
        assert (pick @ norms == 0) or 1 - 1e-4 < total.double().norm() / clip <= 1


def test_steps_that_cancel_are_multiplied_out_for_their_client_alone(monkeypatch):
    problem = problem_of([nn.Linear(400, 390, bias=False)], [400], 390, sizes=[2] * 5)
    problem.block.x[3], problem.block.y[2] = problem.block.x[2], problem.block.y[2] * 1e6
    problem.block.y[3] = -problem.block.y[2]
    again, of_some = [], BlockTraining.of_some
    monkeypatch.setattr(
        BlockTraining, "of_some", lambda job, some: again.append(some) or of_some(job, some)
    )
    updates = pending(problem, problem.choose("factored", batch_size="full"))
    _, total = updates.clipped_sum(np.eye(5)[1], 1e-4)
    assert np.flatnonzero(again).tolist() == [1]
    assert total.double().norm() == pytest.approx(1e-4, rel=1e-5)


def test_factors_are_not_kept_for_a_convolution():
    choice = problem_of(small_convolution(), [20], 3).check("factored")
    assert not isinstance(choice.engine, CompiledEngine)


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
    monkeypatch.setattr(BlockTraining, "__post_init__", lambda _: tried.append(1))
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


@each_kernel
@pytest.mark.parametrize("stored", ["scattered", "bytes", "float64", "strided", "own starts"])
def test_rows_and_starts_in_any_form(build, asked, stored):
    problem = problem_of(build(), [20], 3, "cross_entropy")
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
        for engine in (asked, "loop")
    )
    torch.testing.assert_close(found, expected)


@each_kernel
@pytest.mark.parametrize("batch", [8, 32])
@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e38])
def test_no_client_changes_a_bit_of_the_next_ones_update(build, asked, batch, poison):
    problem = problem_of(build(), [20], 3, "cross_entropy", sizes=[40, 19, 3])
    choice = problem.choose(asked, batch_size=batch)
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
    [
        {"order": np.array([0, 2])},
        {"order": np.array([-1, 0])},
        {"firsts": np.array([1])},
        {"firsts": np.array([-1])},
        {"sizes": np.array([3])},
        {"seeds": np.zeros(0, "u8")},
        {"x": np.zeros((2, 2), "f4")},
        {"x": InFile(None, 0, 0, (2, 2))},
        {"starts": np.zeros(3, "f4")},
        {"starts": np.zeros((2, 4), "f4")},
        {"starts": np.zeros(4, "f2")},
        {"starts": np.zeros(8, "f4")[::2]},
    ],
)
def test_no_pointer_is_followed_past_its_array(wrong):
    job = {"layers": [Layer(0, 3, 3, 1)], "seeds": np.zeros(1, "u8")}
    job |= {"x": np.ones((2, 3), "f4"), "y": np.ones(2, "f4")}
    job |= {"order": None, "firsts": np.array([0]), "sizes": np.array([2])}
    job |= {"loss": "mse", "batch": 2, "epochs": 1, "lr": 0.25, "pull": 0.0}

    def trained(starts, **job):
        return BlockTraining(**job).changes(starts).tolist()

    job["starts"] = np.zeros(4, "f4")
    assert trained(**job) == [[0.5] * 4]
    with pytest.raises(ValueError, match="not those of the layers"):
        trained(**job | wrong)


def test_a_large_client_is_shuffled_as_in_the_loop():
    problem = problem_of([nn.Linear(4, 2)], [4], 2, sizes=[3000])
    assert isinstance(problem.check("auto", batch_size=64, lr=0.2).engine, CompiledEngine)


@examples
@given(
    clients=st.sampled_from([1, 3, 50, 130]),
    clip=st.sampled_from([None, 1e-30, 0.01, 0.1]),
    weighting=st.sampled_from(["equal", "examples", "capped"]),
    poison=st.sampled_from([1.0, 1e9, 1e19, np.nan, np.inf]),
)
def test_the_kernels_clipped_sum_is_that_of_the_written_rows(clients, clip, weighting, poison):
    problem = problem_of([nn.Linear(20, 3)], [20], 3, sizes=np.arange(clients) % 4 + 1)
    problem.block.x[0] *= poison
    updates, sizes = pending(problem, problem.choose("auto")), problem.block.sizes
    bound, rows = Clipper(clip=clip, weighting=weighting, cap=3), updates.matrix()
    found, expected = (bound.partial_sum(u, sizes) for u in (updates, DenseUpdates(rows.double())))
    assert isinstance(updates, PendingUpdates)
    np.testing.assert_allclose(found.norms, expected.norms, rtol=1e-12)
    for figure in ("weight", "included", "clipped", "squares"):
        assert getattr(found, figure) == pytest.approx(getattr(expected, figure), rel=1e-9, abs=0)
    if (clip or 1) > 1e-30:  # There a huge update's factor underflows to zero, which is safe.
        assert (found.total - expected.total).norm() <= 1e-5 * expected.total.norm()
    assert found.total.double().norm() <= (clip or 1e300) * found.weight * (1 + 1e-6) + 1e-40


def test_a_factor_that_rounds_coarsely_never_lifts_an_update_over_the_clip():
    problem = problem_of([nn.Linear(20, 3)], [20], 3, sizes=[1])
    problem.block.x[0] *= 1e19
    updates = pending(problem, problem.choose("auto"))
    for clip in np.linspace(2, 4, 20) * 1e-45 * float(updates.norms()):
        total = Clipper(clip=clip).partial_sum(updates, problem.block.sizes).total
        assert 0.4 * clip < total.double().norm() <= clip * (1 + 1e-6)


class Eager(ThreadPoolExecutor):
    """Its helpers have begun by the time that they are offered the work."""

    offers = 0

    def submit(self, work, *arguments):
        begun, self.offers = threading.Event(), self.offers + 1
        future = super().submit(lambda: (begun.set(), work(*arguments)))
        begun.wait()
        return future


@pytest.mark.parametrize("engine", ["fused", "factored"])
def test_helpers_change_no_bit(engine):
    problem = problem_of(small_network(), [20], 3, sizes=np.arange(200) + 100)
    choice, (left, right) = problem.choose(engine), torch.rand(2, 700, 700)

    def results():
        tally = Clipper(clip=0.1).partial_sum(pending(problem, choice), problem.block.sizes)
        return tally.total, changes(problem, choice), kernels.product(left, right)

    alone = results()
    with Eager(2) as pool, helped_by(pool.submit, 2):
        assert all(map(torch.equal, results(), alone))
    assert pool.offers == 6


def test_helpers_change_no_bit_of_a_sum_of_factors():
    problem = wide_problem(150)
    updates = pending(problem, problem.choose("factored", batch_size=10))
    norms, total = updates.clipped_sum(np.ones(150), 0.1)
    with Eager(3) as pool, helped_by(pool.submit, 3):
        shared = updates.clipped_sum(np.ones(150), 0.1)
    assert np.array_equal(shared[0], norms) and torch.equal(shared[1], total) and pool.offers == 3


@each_kernel
def test_clients_in_a_file_train_as_in_memory_until_it_is_cut_short(build, asked):
    problem = problem_of(build(), [20], 3, "cross_entropy", sizes=[300, 200, 90, 1])
    block, choice, members = problem.block, problem.choose(asked), np.array([0, 2, 3])
    rows = DiskRows.temporary((len(block.x) + 5, 20), block.x.dtype).part(5, len(block.x))
    rows.write(0, block.x)
    params, file = problem.learner.layout.read(problem.learner.module), rows.file.number
    clients = DiskClients(rows, block.y, block.groups)
    train = partial(
        choice.engine.train_from_file, params, clients, members, np.arange(3, dtype="u8")
    )
    expected = changes(problem, choice, block.select(members))
    for _ in ("cached", "dropped from the cache"):
        assert torch.equal(train().matrix(), expected)
        os.fsync(file)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    os.ftruncate(file, rows.offset + block.x.nbytes - 4)
    with pytest.raises(RunError, match="cut short"):
        Clipper().partial_sum(train(), block.sizes[members])


LAYOUTS = [
    torch.clone,
    lambda m: m.T.contiguous().T,
    lambda m: torch.stack([m, m * torch.nan], dim=2)[:, :, 0],
]


@examples
@given(
    lines=st.integers(kernels.MANY_LINES, 210),
    columns=lengths | st.sampled_from([kernels.STRIP, 2 * kernels.STRIP + 19]),
    depth=st.sampled_from([1, 17, 256, 300]),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 2),
)
def test_products_of_whole_numbers_are_exact_in_any_layout(lines, columns, depth, layouts):
    generator = torch.Generator().manual_seed(0)
    shapes = (lines, depth), (depth, columns)
    left, right = (torch.randint(-9, 9, shape, generator=generator).float() for shape in shapes)
    assert torch.equal(kernels.product(layouts[0](left), layouts[1](right)), left @ right)


def test_a_product_over_nothing_is_zero():
    """As in a block whose clients are all multiplied out, or all not finite."""
    for _ in range(3):
        torch.full((100, 100), torch.nan)  # Memory that the result may be given.
        assert not kernels.product(torch.ones(100, 0), torch.ones(0, 100)).any()


@examples
@given(count=st.integers(1, 3), lines=st.integers(1, 21), depth=lengths)
def test_gram_matrices_are_summed_in_float64(count, lines, depth):
    generator = torch.Generator().manual_seed(0)
    whole = torch.randint(-(2**22), 2**22, (count, lines, depth), generator=generator)
    assert torch.equal(kernels.gram_matrices(whole.float()), (whole @ whole.mT).double())
