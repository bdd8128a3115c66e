"""Nothing but the clipped update leaves a client's computation, whatever its rows write to."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from learning.problems import Problem
from ray import cloudpickle
from torch import nn
from toys import blobs, flat

import hushfed
from hushfed.errors import RunError
from hushfed.learning.module_state import StateChangedError
from hushfed.learning.scores import score_clients

RARE = 99.0
PRIVATE = {"aggregation": {"clip": 1.0}, "privacy": {"delta": 1e-5, "noise_multiplier": 1.0}}
WRITES = {
    "in place": lambda owner: owner.table.add_(1),
    "through data": lambda owner: owner.table.data.add_(1),
    "through numpy": lambda owner: owner.table.numpy().fill(2),
    "new data": lambda owner: setattr(owner.table, "data", owner.table + 1),
    "renorm": lambda owner: nn.functional.embedding(torch.tensor([0]), owner.table, max_norm=0.1),
    "dropped": lambda owner: setattr(owner, "table", None),
}


class Marks(nn.Module):
    """Writes to its table only when it meets a rare value."""

    def __init__(self, kind="parameter", write=WRITES["through data"]):
        super().__init__()
        self.write, table = write, torch.ones(1, 4)
        if kind == "buffer":
            self.register_buffer("table", table)
        else:
            self.table = nn.Parameter(table, False) if kind == "parameter" else table

    def forward(self, x):
        output = x * self.table.clone()
        if np.max(x.detach().numpy()) == RARE:
            self.write(self)
        return output


def rows_with_a_rare_one():
    arrays = blobs(40, 5)
    arrays["x"][8, 0] = RARE  # No trial takes the second client.
    return arrays


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", ["parameter", "buffer", "attribute"])
def test_any_write_is_found_and_reaches_neither_template_nor_next_client(kind, write):
    module = nn.Sequential(Marks(kind, WRITES[write]), nn.Linear(4, 3))
    learner = Problem(module, [4], 3, dtype=torch.float32).learner
    named = rf"{kind} '0\.table'"
    with pytest.raises(StateChangedError, match=named), learner.working_copy() as used:
        used(torch.full((2, 4), RARE))
    for untouched in (learner.module, learner.fresh_module()):
        assert untouched[0].table.tolist() == [[1, 1, 1, 1]]


@pytest.mark.parametrize("engine", ["loop", "auto"])
@pytest.mark.parametrize("where", ["training", "testing"])
def test_a_rare_row_that_writes_ends_the_run_with_no_model(engine, where, tmp_path):
    rare = rows_with_a_rare_one()
    arrays = rare if where == "training" else blobs() | {"test": (rare["x"], rare["y"])}
    module = nn.Sequential(Marks(), nn.Linear(4, 3))
    spec = {"training": {"rounds": 1}, "run": {"engine": engine}, **PRIVATE}
    with pytest.raises(RunError, match=r"frozen parameter '0\.table'"):
        hushfed.simulate(spec, module, hushfed.Federation.from_tensors(**arrays), out=tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    assert module[0].table.tolist() == [[1, 1, 1, 1]]


@pytest.mark.parametrize("travels", [False, True])
def test_training_and_scoring_find_it_also_in_a_copy_for_a_ray_worker(travels):
    problem = Problem(nn.Sequential(Marks("buffer"), nn.Linear(4, 3)), [4], 3, dtype=torch.float32)
    choice = problem.choose("auto")
    if travels:
        choice = cloudpickle.loads(cloudpickle.dumps(choice))
    learner = choice.engine.learner
    assert problem.partial_sum(choice)[0].isfinite().all()
    problem.block.x[-1, 0] = RARE
    with pytest.raises(StateChangedError):
        problem.partial_sum(choice)
    with pytest.raises(StateChangedError):
        score_clients(learner, learner.layout.read(learner.module), problem.block)


def test_a_frozen_table_with_max_norm_is_refused_though_no_trial_row_is_too_long():
    table = torch.full((5, 4), 0.1)
    data = hushfed.Federation.from_tensors(**blobs() | {"x": blobs()["y"][:, None]})

    def train():
        look_up = nn.Embedding.from_pretrained(table, max_norm=1)
        module = nn.Sequential(look_up, nn.Flatten(), nn.Linear(4, 3))
        return hushfed.simulate({"training": {"rounds": 1}}, module, data).model

    assert train()[0].weight.equal(table)
    table[4] = 3
    with pytest.raises(hushfed.ModelError, match=r"'0\.weight'.*renorm\(2, 0, 1\)"):
        train()


class Peak(nn.Linear):
    """No ordinary row moves its buffer, and vmap would let one client's value stay in it."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("peak", torch.tensor(50.0))

    def forward(self, x):
        self.peak = torch.maximum(self.peak, x.max())
        return super().forward(x / self.peak)


def test_a_buffer_that_is_assigned_its_old_value_is_watched_on_the_loop():
    spec = {"training": {"rounds": 1}, **PRIVATE}
    calm = hushfed.simulate(spec, Peak(), hushfed.Federation.from_tensors(**blobs()))
    assert (calm.summary["engine"], calm.model.peak) == ("loop", 50)
    with pytest.raises(RunError, match="buffer 'peak'"):
        hushfed.simulate(spec, Peak(), hushfed.Federation.from_tensors(**rows_with_a_rare_one()))


class Echo(nn.Linear):
    def forward(self, x):
        before, self.last = getattr(self, "last", 0), x.mean(0)
        return super().forward(x + before)


def test_an_attribute_that_each_pass_sets_stays_with_its_client():
    problem = Problem(Echo(4, 3), [4], 3)
    choice = problem.choose("auto")
    assert "sets the attribute 'last'" in choice.reason
    together = problem.partial_sum(choice)[0]
    assert together.tolist() == [
        problem.partial_sum(choice, clients=[i])[0].item() for i in range(4)
    ]
    assert not hasattr(problem.learner.module, "last")


def test_a_copy_that_still_uses_the_original_is_refused():
    class Closure(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = Marks(), nn.Linear(4, 3)
            self.features = lambda x: self.body(x)

        def forward(self, x):
            return self.head(self.features(x))

    with pytest.raises(hushfed.ModelError, match=r"the original's 'body\.table'"):
        Problem(Closure(), [4], 3)


DP_SGD = {
    "aggregation": {"clip": 1.0},
    "privacy": {"unit": "example", "delta": 1e-5, "noise_multiplier": 1.0},
    "training": {"rounds": 2, "batch_size": 3, "min_examples": 6},
}


@pytest.mark.parametrize("engine", ["loop", "auto"])
@pytest.mark.parametrize("settings", [{}, PRIVATE, DP_SGD])
def test_a_frozen_batch_norm_in_eval_mode_is_the_fixed_map_that_it_computes(engine, settings):
    torch.manual_seed(0)
    first, norm, head = nn.Linear(4, 4), nn.BatchNorm1d(4, eps=1e-12), nn.Linear(4, 3)
    norm.running_mean += 2
    norm.running_var *= 4
    same = nn.Linear(4, 4)
    same.load_state_dict({"weight": torch.eye(4) / 2, "bias": -torch.ones(4)})
    spec = {"seed": 0, "training": {"rounds": 2, "batch_size": 5}, "run": {"engine": engine}}
    data = hushfed.Federation.from_tensors(**blobs(6))
    found, expected = (
        hushfed.simulate(spec | settings, nn.Sequential(first, layer, head), data).model
        for layer in (norm.requires_grad_(False).eval(), same.requires_grad_(False))
    )
    torch.testing.assert_close(flat(found[::2]), flat(expected[::2]))
    torch.testing.assert_close(found[1].state_dict(), norm.state_dict(), rtol=0, atol=0)


def test_only_what_was_frozen_or_singled_out_stays_in_eval_mode():
    def modes(module):
        trained = Problem(module, [4], 4).learner.module
        return [layer.training for layer in trained.modules() if not any(layer.children())]

    def build():
        backbone = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).requires_grad_(False)
        return nn.Sequential(backbone, nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))

    assert modes(build()) == [True] * 5
    assert modes(build().eval()) == [False, False, True, True, True]
    singled_out = build()
    singled_out[1].eval()
    assert modes(singled_out) == [True, True, False, True, True]


MARKS = {
    "attribute": lambda owner: setattr(owner, "scale", 2.0),
    "new attribute": lambda owner: setattr(owner, "extra", 1.0),
    "list": lambda owner: owner.nested[0]["list"].append(1.0),
    "set": lambda owner: owner.nested[0]["set"].add(1.0),
    "object": lambda owner: setattr(owner.options, "more", 1.0),
    "on a weight": lambda owner: setattr(owner.weight, "extra", 1.0),
    "gradient": lambda owner: setattr(owner.bias, "grad", torch.ones_like(owner.bias)),
    "hook": lambda owner: owner.weight.register_hook(lambda gradient: 2 * gradient),
    "unregistered weight": lambda owner: owner.loose[0].data.add_(1),
    "mode": lambda owner: owner.eval(),
}


class Remembers(nn.Linear):
    """A rare row leaves a mark that no trial has seen, and that changes each later output."""

    def __init__(self, mark):
        super().__init__(4, 3)
        self.mark, self.scale, self.nested = MARKS[mark], 1.0, ({"list": [], "set": set()},)
        self.options = SimpleNamespace() if mark == "object" else None
        self.loose = [nn.Parameter(torch.zeros(1))] if mark == "unregistered weight" else []

    def forward(self, x):
        found = self.scale + sum(map(len, self.nested[0].values())) + self.training
        found += hasattr(self, "extra") + hasattr(self.weight, "extra")
        found += hasattr(self.options, "more") + (self.bias.grad is not None)
        output = super().forward(x) * (found + sum(weight.item() for weight in self.loose))
        if x.max() == RARE:
            self.mark(self)
        return output


@pytest.mark.parametrize("mark", MARKS)
def test_no_mark_on_the_loops_module_reaches_the_next_client(mark):
    problem = Problem(Remembers(mark), [4], 3, sizes=[13, 4, 4])
    problem.sample = tuple(part.copy() for part in problem.sample)
    choice = problem.choose("loop")
    calm = problem.partial_sum(choice)[0]
    problem.block.x[12, 0] = RARE
    marked = problem.partial_sum(choice)[0]
    assert marked[0] != calm[0]
    assert marked[1:].equal(calm[1:])
