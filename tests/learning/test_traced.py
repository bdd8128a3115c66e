"""The batched engine beside the loop, and the loop's dropout beside PyTorch's."""

import copy

import numpy as np
import pytest
import torch
from learning.problems import Problem
from learning.traced_models import MODELS, SHAPE, UNPADDED, Model, chain, problem_of
from ray import cloudpickle
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hushfed import kernels
from hushfed.data.clients import Block, Groups
from hushfed.learning.dropout import KeyedDropout, Site, draw_masks
from hushfed.learning.traced.step import trace_step
from hushfed.updates.factored import FactoredUpdates, LineUpdates

SEEDS = np.arange(4, dtype=np.uint64)


def changes(problem, engine, block=None, seeds=SEEDS):
    params = problem.learner.layout.read(problem.learner.module)
    return engine.train(params, block or problem.block, seeds)


@pytest.fixture(autouse=True)
def no_way_out(monkeypatch):
    """Or a fault in the batched engine would pass as agreement with the loop."""
    monkeypatch.setattr("hushfed.learning.traced.engine.LoopEngine", None)


@pytest.fixture(params=["avx2", "avx512", None])
def operators(request, monkeypatch):
    native = torch.backends.cpu.get_cpu_capability().lower()
    library = request.param and kernels._load(f"operators_{request.param}")
    if request.param and (library is None or native not in (request.param, "avx512")):
        pytest.skip(f"{request.param} is not built, or this processor lacks it")
    monkeypatch.setattr(kernels, "operator_library", lambda: library)


@pytest.mark.parametrize("name", MODELS)
def test_ragged_clients_train_as_in_the_loop(name):
    choice = problem_of(name).check("batched", local_epochs=2)
    assert choice.engine.name == "batched", choice.reason
    assert choice.engine.pad == (name not in UNPADDED)


@pytest.mark.parametrize("name", ["deep gru", "deep lstm", "layer norm"])
def test_each_build_of_the_operators(name, operators):
    assert problem_of(name).check("batched", batch_size=9).engine.name == "batched"


@pytest.mark.parametrize(
    ("name", "training"),
    [
        ("lstm", {"momentum": 0.9, "proximal": 1.0}),
        ("deep gru", {"optimizer": "adam", "lr": 0.01}),
        ("embedding", {"optimizer": "adamw", "weight_decay": 0.5}),
        ("transformer", {"momentum": 0.5, "weight_decay": 0.5}),
    ],
)
def test_each_optimizer_in_float64(name, training):
    assert problem_of(name, torch.float64).check("auto", **training).engine.name == "batched"


def test_wide_batches_of_near_sizes_share_a_trace():
    problem = problem_of("layer norm", sizes=[131, 130, 70])
    engine = problem.check("auto", batch_size="full").engine
    traced = len(engine.traces._steps)
    changes(problem, engine, problem.block.select([1, 2]), SEEDS[:2])
    assert len(engine.traces._steps) == traced


@pytest.mark.parametrize("name", ["deep lstm", "transformer", "embedding"])
@pytest.mark.parametrize("batch_size", [4, "full"])
def test_a_clients_update_depends_on_no_other_client_of_its_block(name, batch_size):
    problem = problem_of(name)
    engine = problem.choose("auto", batch_size=batch_size).engine
    alone = changes(problem, engine, problem.block.select([2]), SEEDS[2:3]).matrix()[0]
    if name != "embedding":
        problem.block.x[:15] = np.nan
    together = changes(problem, cloudpickle.loads(cloudpickle.dumps(engine))).matrix()
    torch.testing.assert_close(together[2], alone)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(50, 8), nn.LSTM(8, 24, batch_first=True)
        self.norm, self.head = nn.LayerNorm(24), nn.Linear(24, 3)

    def forward(self, x):
        words = self.words((x[..., 0].abs() * 3).nan_to_num().long().clamp(max=5)) * x[..., 1:2]
        return self.head(self.norm(self.lstm(words)[0][:, -1]))


@pytest.mark.parametrize("sizes", [[1] * 6, [2, 2, 2, 1, 1, 1]], ids=["examples", "persons"])
def test_each_units_gradient_is_measured_from_above_without_forming_it(sizes):
    problem = Problem(Wide(), SHAPE, 3, "cross_entropy", sizes, torch.float32)
    engine, block = problem.choose("auto", batch_size="full", lr=1.0).engine, problem.block
    block.x[0, 0, 1] = np.nan
    updates, module = changes(problem, engine, seeds=np.zeros(6, "u8")), problem.learner.module
    assert {FactoredUpdates, LineUpdates} <= set(map(type, updates.parts))
    expected = []
    for unit in range(1, 6):
        x, y = (torch.from_numpy(a[block.groups.select([unit]).rows()]) for a in (block.x, block.y))
        slopes = torch.autograd.grad(functional.cross_entropy(module(x), y), module.parameters())
        expected.append(-nn.utils.parameters_to_vector(slopes))
    norms, counted = updates.norms(), torch.arange(6) > 0
    assert norms.isfinite().equal(counted)
    for unit, gradient in enumerate(expected, start=1):
        added = updates.weighted_sum(torch.eye(6)[unit], counted)
        torch.testing.assert_close(added, gradient)
        assert 1 <= norms[unit] / added.double().norm() <= 1 + 1e-5


KEPT, COUNTS = [], []


def keeps(x):
    table = globals()["KEPT"]
    table += [x]
    return x


def counts(x):
    COUNTS.append(1)
    return x


UNTRACEABLE = {
    "branch": (lambda x: x if x.max() < 50 else -x, "control flow"),
    "numpy": (lambda x: x * float(x.detach().numpy().max() < 50), "reads a tensor's values"),
    "list": (lambda x: x * (max(x.flatten().tolist()) < 50), "reads a tensor's values"),
    "rebuilt": (lambda x: x * (torch.tensor([x.max().detach()]) < 50), "reads a tensor's values"),
    "shape": (lambda x: x + x[x > 50].sum(), "shape of a tensor depends"),
    "noise": (lambda x: x + torch.randn_like(x), "draws random numbers"),
    "keeps": (keeps, "keeps a tensor"),
    "counts": (counts, "'COUNTS'"),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_a_trace_cannot_hold_goes_to_the_loop(name):
    """No trial's rows reach 50, so comparing the two engines would show nothing."""
    function, cause = UNTRACEABLE[name]
    module = Model(4, lambda x, layer: function(layer(x)), nn.Linear(4, 4))
    choice = Problem(module, SHAPE, 3).choose("batched")
    assert choice.engine.name == "loop"
    assert cause in choice.reason


def test_a_model_that_mixes_only_large_batches_is_not_padded():
    module = Model(4, lambda x, layer: layer(x if len(x) < 13 else x - x.mean(0)), nn.Linear(4, 4))
    choice = Problem(module, SHAPE, 3, sizes=[16, 14, 5]).check("batched", batch_size=16)
    assert (choice.engine.name, choice.engine.pad) == ("batched", False)


def test_a_batch_size_that_cannot_be_traced_goes_to_the_loop(monkeypatch):
    monkeypatch.undo()
    module = Model(4, lambda x, f: f(-x if len(x) == 5 and x.sum() > 0 else x), nn.Linear(4, 4))
    problem = Problem(module, SHAPE, 3, sizes=[5] * 6)
    assert problem.check("batched", batch_size=5).engine.name == "batched"


@pytest.mark.parametrize("name", ["deep lstm", "gru", "transformer"])
def test_the_traced_step_is_a_plain_function_of_aten_operators(name):
    problem = problem_of(name)
    learner, (x, y) = problem.learner, (part[:4] for part in problem.sample)
    step, module = trace_step(learner, x, y, padded=True), problem.learner.fresh_module()
    masks = [draw_masks(SEEDS[3:], number, site)[0] for number, site in enumerate(step.sites)]
    weights = {name: weight.detach() for name, weight in module.named_parameters()}
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    given = weights, x, y, torch.arange(4) < 3, masks
    with KeyedDropout(3):
        functional.cross_entropy(module(x[:3]), y[:3]).backward()
    torch.testing.assert_close(step(*given), {n: w.grad for n, w in module.named_parameters()})
    if name == "gru":
        graph = make_fx(lambda *arguments: step(*arguments))(*given).graph
        assert {getattr(node.target, "namespace", "aten") for node in graph.nodes} == {"aten"}


def test_masks_are_independent_and_the_same_with_and_without_a_kernel(operators):
    site = Site((40, 3, 101), 0.7, 2.0, torch.float32)
    masks = torch.stack([draw_masks(SEEDS, number, site) for number in range(2)])
    wider = site._replace(shape=(41, 4, 120), dtype=torch.float64)
    assert masks[1].equal(draw_masks(SEEDS, 1, wider)[:, :40, :3, :101].float())
    assert masks.unique().tolist() == [0, 2]
    kept = masks / 2
    assert kept.mean() == pytest.approx(0.7, abs=0.006)
    for axis in range(kept.ndim):
        assert (kept * kept.roll(1, axis)).mean() == pytest.approx(0.49, abs=0.008)


@pytest.mark.parametrize("name", MODELS)
def test_keyed_dropout_is_torchs_own_but_for_the_masks(name):
    """Both get masks that keep the same values, in any layout: all, at half their size."""

    class Halved(KeyedDropout):
        def mask(self, site, device):
            return torch.full(site.shape, site.scale / 2, dtype=site.dtype)

    class Halving(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.bernoulli_.float:
                return args[0].fill_(0.5)
            return func(*args, **kwargs or {})

    module, x = MODELS[name]().double(), torch.randn(3, *SHAPE, dtype=torch.float64)
    state = torch.get_rng_state()
    with Halved(0):
        found = module(x.clone())
    assert state.equal(torch.get_rng_state())
    with Halving():
        torch.testing.assert_close(found, module(x))


def test_a_checkpointed_block_is_recomputed_with_the_masks_that_it_had():
    def body(x, *layers):
        return checkpoint(chain, x, *layers, use_reentrant=False)

    layers = nn.Linear(4, 400), nn.Dropout(), nn.Linear(400, 4)
    problem = Problem(Model(4, body, *layers), SHAPE, 3, sizes=[4])
    choice, module = problem.choose("auto", lr=1.0), copy.deepcopy(problem.learner.module)
    module.body, (x, y) = chain, (torch.from_numpy(part[:4]) for part in problem.sample)
    torch.manual_seed(0)
    slopes = torch.autograd.grad(functional.mse_loss(module(x), y), module.parameters())
    block = Block(*problem.sample, Groups.consecutive(np.array([4])))
    found = changes(problem, choice.engine, block, SEEDS[:1]).matrix()[0]
    torch.testing.assert_close(-found, nn.utils.parameters_to_vector(slopes))
