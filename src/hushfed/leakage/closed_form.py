"""One row, read off the first dense layer: each line of its update is a multiple of (input, 1)."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import Bounds, OptimizeResult, minimize
from torch import Tensor

from hushfed.data.clients import Array
from hushfed.leakage.knowledge import Attacker, Observed
from hushfed.leakage.layers import Dense, inputs_of
from hushfed.learning.dropout import KeyedDropout
from hushfed.learning.local_optimizer import ADAM_EPSILON

STARTS = 10
EXACT = 1e-5
FINEST_STEP = 1e-6  # Of the learning rate: what float32 weights can still show.
ROUNDING = 1e-2  # The most of a layer's update that may lie outside its one row's direction.


def layer_input(block: Tensor) -> Tensor:
    """By least squares over the layer's lines. Clip, learning rate and loss all cancel."""
    weights, biases = block.double()[..., :-1], block.double()[..., -1:]
    found = (biases.mT @ weights)[..., 0, :] / biases.square().sum(-2).clamp_min(1e-300)
    return found.to(block.dtype)


def recover(
    attacker: Attacker, observed: Observed, trials: int, iterations: int
) -> tuple[Tensor | None, bool]:
    """A row for each trial where this applies, and whether those explain the update in full.

    Layers before the first dense one are inverted, for so many trials.
    """
    layer, setting = attacker.first, observed.setting
    if layer is None or layer.bias is None or setting.rows > 1:
        return None, False
    block = attacker.block(layer, observed)
    wanted = layer_input(block)
    left = block[..., :-1] - block[..., -1:] * wanted[:, None]
    exact = bool(left.norm() <= ROUNDING * block.norm())
    if layer.takes_rows:
        return wanted.view(-1, *attacker.x.shape[1:]), exact
    if not iterations:
        return None, False
    exact &= not attacker.narrows  # Then many rows reach the layer alike.
    seed, tries = observed.dropout_seed, STARTS if exact else 1
    found = [_inverted(attacker, layer, one, seed, iterations, tries) for one in wanted[:trials]]
    errors, rows = zip(*found, strict=True)
    return torch.stack(rows), exact and bool(np.median(errors) <= ROUNDING)


def without_adam(attacker: Attacker, observed: Observed) -> Observed:
    """Adam's first step is g / (|g| + ε) for each value. Its last digits still show g's size."""
    setting, training = observed.setting, attacker.training
    if training.optimizer == "sgd" or setting.noise or setting.steps * setting.cohort > 1:
        return observed
    steps = observed.updates.double()
    longest = steps.abs().amax(1, keepdim=True)
    # Unless a clip has shrunk them, the longest steps are the learning rate.
    unit = longest.where(longest < 0.99 * training.lr, training.lr).clamp_min(1e-300)
    gradients = ADAM_EPSILON * steps / (unit - steps.abs()).maximum(unit * FINEST_STEP)
    return replace(observed, updates=(training.lr * gradients).to(observed.updates.dtype))


def _inverted(
    attacker: Attacker, layer: Dense, wanted: Tensor, seed: int, iterations: int, tries: int
) -> tuple[float, Tensor]:
    """The row that reaches the layer most like `wanted`, after its relative error."""
    known = attacker.x
    # In training mode, and under the client's own seed, dropout repeats the client's masks.
    module = attacker.learner.fresh_module().to(known.dtype).requires_grad_(False)
    length = float(wanted.square().sum()) or 1.0

    def misfit(values: Array) -> tuple[float, Array]:
        x = torch.from_numpy(values).to(known.dtype).view(1, *known.shape[1:]).requires_grad_()
        torch.default_generator.manual_seed(seed)
        with KeyedDropout(seed):
            error = (inputs_of(module, layer, x)[0] - wanted).square().sum() / length
        if not error.requires_grad:
            return error.item(), 0 * values
        slope = torch.autograd.grad(error, x)[0].nan_to_num(0, 0, 0)
        return error.item(), slope.double().numpy().ravel()

    def stop_when_exact(intermediate_result: OptimizeResult) -> None:
        if intermediate_result.fun < EXACT**2:
            raise StopIteration

    mean = best = known.mean(0).double().numpy().ravel()
    lowest, bounds = math.inf, attacker.box and Bounds(*attacker.box)
    with torch.random.fork_rng(devices=[]):
        for attempt in range(tries):
            # Pooling leaves local minima. Part of the way to another row is out of most of them.
            other = known[attempt % len(known)].double().numpy().ravel()
            found = minimize(
                misfit,
                (best + other) / 2 if attempt else mean,
                jac=True,
                method="L-BFGS-B",
                bounds=bounds,
                callback=stop_when_exact,
                options={"maxfun": iterations, "ftol": 0, "gtol": 0},
            )
            if found.fun < lowest:
                lowest, best = found.fun, found.x
            if lowest < EXACT**2:
                break
    return math.sqrt(lowest), torch.from_numpy(best).to(known.dtype).view(known.shape[1:])
