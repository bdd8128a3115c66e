"""What a trace, vmap or kept features would fix or drop still happens, as in plain PyTorch."""

import itertools
import random

import numpy as np
import pytest
import torch
from learning.problems import Problem
from torch import nn
from toys import blobs, flat

import hushfed

SHARED, TICKS, PHASE = np.random.default_rng(0), itertools.count(), {"late": False}
WARM = False
# So rare that no trial sees both sides.
SOURCES = {
    "torch": lambda _: torch.rand(1) < 1e-9,
    "random": lambda _: random.random() < 1e-9,
    "numpy": lambda _: np.random.rand() < 1e-9,
    "global generator": lambda _: SHARED.random() < 1e-9,
    "new generator": lambda _: np.random.default_rng().random() < 1e-9,
    "system": lambda _: random.SystemRandom().random() < 1e-9,
    "own numpy": lambda owner: owner.numpy.random() < 1e-9,
    "own torch": lambda owner: torch.rand(1, generator=owner.torch) < 1e-9,
    "counter": lambda _: next(TICKS) < 0,
    "dictionary": lambda _: 1 if PHASE["late"] else 0,
    "flag": lambda _: WARM,
}


def warm_up():
    global WARM
    WARM = True


class Flipping(nn.Module):
    def __init__(self, choose, frozen=True):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4).requires_grad_(not frozen), nn.Linear(4, 3)
        self.choose = choose
        self.numpy, self.torch = np.random.default_rng(0), torch.Generator()

    def forward(self, x):
        return self.head(self.body(-x if self.training and self.choose(self) else x))


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("source", SOURCES)
def test_a_choice_in_python_is_neither_traced_nor_kept(source, frozen):
    choice = Problem(Flipping(SOURCES[source], frozen), [4], 3).choose("auto")
    assert (choice.engine.name, choice.prefix) == ("loop", None)


def test_a_branch_on_the_mode_alone_costs_no_speed():
    choice = Problem(Flipping(lambda _: True), [4], 3).choose("auto")
    assert choice.prefix
    assert choice.engine.name in ("fused", "factored")


@pytest.mark.parametrize(
    "draw",
    [
        lambda _: torch.rand(1).item(),
        lambda _: random.random(),
        lambda _: np.random.rand(),
        lambda owner: owner.numpy.random(),
        lambda owner: torch.rand(1, generator=owner.torch).item(),
    ],
)
def test_each_client_and_round_draws_afresh_and_a_seed_repeats_it(draw):
    def draws():
        seen = []
        module = Flipping(lambda owner: seen.append(draw(owner)))
        data = hushfed.Federation.from_tensors(**blobs(5))
        hushfed.simulate(
            {"seed": 1, "training": {"rounds": 3}, "run": {"threads": 1}}, module, data
        )
        return seen[-15:]

    first = draws()
    assert len(set(first)) == 15
    assert draws() == first


class Rescales(nn.Linear):
    def forward(self, x):
        return super().forward(x / 255 if x.max() > 100 else x)


def test_a_frozen_block_that_branches_on_its_batch_is_not_kept():
    module = nn.Sequential(Rescales(4, 4).requires_grad_(False), nn.Linear(4, 3))
    assert Problem(module, [4], 3).choose("auto").prefix is None


def capped(gradient):
    """No trial's gradients are so large, so comparing an engine with the loop shows nothing."""
    return gradient.clamp(-30, 30)


class Capped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return capped(gradient)


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def hooked_result(x):
    if x.requires_grad:
        x.register_hook(capped)
    return x


def cap_stored_gradient(weight):
    weight.grad = capped(weight.grad)


HOOKS = {
    "gradient": lambda m: m[1].weight.register_hook(capped),
    "accumulated": lambda m: m[1].weight.register_post_accumulate_grad_hook(cap_stored_gradient),
    "backward": lambda m: m[2].register_full_backward_hook(lambda _, g, __: (capped(g[0]),)),
    "before backward": lambda m: m[2].register_full_backward_pre_hook(lambda _, g: (capped(g[0]),)),
    "forward": lambda m: m.register_forward_hook(lambda _, __, out: out.clamp(-30, 30)),
    "before forward": lambda m: m.register_forward_pre_hook(lambda _, x: x[0].clamp(-30, 30)),
    "result": lambda m: m.insert(2, Applies(hooked_result)),
    "function": lambda m: m.insert(2, Applies(Capped.apply)),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_acts_as_in_plain_pytorch(hook):
    def build(hooked=True):
        torch.manual_seed(0)
        frozen = nn.Linear(4, 4).requires_grad_(False)
        module = nn.Sequential(frozen, nn.Linear(4, 4), nn.Linear(4, 1))
        if hooked:
            HOOKS[hook](module)
        return module

    def by_hand(module):
        nn.functional.mse_loss(module(x), y).backward()
        torch.optim.SGD(module.parameters(), 1e-3).step()
        return flat(module)

    x, y = torch.randn(2, 24, 4, generator=torch.Generator().manual_seed(0))
    y = y[:, :1].clone()
    x[20], y[20] = 1e3, 1e4
    spec = {"training": {"rounds": 1, "batch_size": "full", "lr": 1e-3}}
    data = hushfed.Federation.from_tensors(x, y, np.zeros(24, int))
    expected = by_hand(build())
    assert not torch.allclose(expected, by_hand(build(hooked=False)), atol=1e-2)
    torch.testing.assert_close(flat(hushfed.simulate(spec, build(), data).model), expected)


def test_no_grad_after_a_frozen_layer_still_stops_the_gradient():
    class Stops(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            with torch.no_grad():
                x = self[1](x)
            return self[2](x)

    frozen = nn.Linear(4, 4).requires_grad_(False)
    Problem(Stops(frozen, nn.Linear(4, 4), nn.Linear(4, 3)), [4], 3).check("auto")
