"""A model's dense layers, found by what a forward pass does. Their update is GᵀA: inputs A, and
output gradients G, a line for each row."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hushfed.learning.inputs import call

SPARE_DIRECTIONS = 8
# Given a layer's weight, input and output, what stands in for that output.
OnDense = Callable[[str, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Dense:
    weight: str
    bias: str | None
    takes_rows: bool  # Its input is the model's own, flattened.
    gives_output: bool

    def block(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Its part of an update, with the bias as the weight of one more input."""
        weight = tensors[self.weight]
        return torch.cat([weight, tensors[self.bias][..., None]], -1) if self.bias else weight

    def extended(self, inputs: Tensor) -> Tensor:
        return functional.pad(inputs, (0, 1), value=1.0) if self.bias else inputs


class Tap(TorchFunctionMode):
    """Shows each use of these weights as a dense layer to `on_dense`."""

    def __init__(self, weights: Mapping[str, Tensor], on_dense: OnDense) -> None:
        super().__init__()
        self._names = {id(weight): name for name, weight in weights.items()}
        self._on_dense = on_dense

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if func is functional.linear and len(args) > 1 and id(args[1]) in self._names:
            return self._on_dense(self._names[id(args[1])], args[0], output)
        return output


def inputs_of(module: nn.Module, layer: Dense, x: Tensor) -> Tensor:
    """What these rows are when they reach the layer."""
    if layer.takes_rows:
        return x.flatten(1) if x.ndim > 1 else x[:, None]
    seen = []

    def note(_: str, inputs: Tensor, output: Tensor) -> Tensor:
        seen.append(inputs)
        return output

    with Tap({layer.weight: module.get_parameter(layer.weight)}, note):
        call(module, x.clone())
    return seen[0]


def dense_layers(module: nn.Module, x: Tensor) -> tuple[Dense, ...]:
    """In the order of use, the trainable ones that see each row once and serve nothing else."""
    weights = {name: p for name, p in module.named_parameters() if p.requires_grad}
    calls: list[tuple[str, Tensor, Tensor]] = []

    def note(name: str, inputs: Tensor, output: Tensor) -> Tensor:
        calls.append((name, inputs.detach().clone(), output))
        return output.clone()

    with Tap(weights, note):
        result = call(module, x.clone())
    uses = Counter(name for name, _, _ in calls)
    calls = [c for c in calls if uses[c[0]] == 1 and c[1].shape[:-1] == (len(x),)]
    if not calls or not result.requires_grad:
        return ()
    wanted = [*weights.values(), *(output for _, _, output in calls)]
    found = torch.autograd.grad(result, wanted, torch.randn_like(result), materialize_grads=True)
    gradients, layers = dict(zip(weights, found, strict=False)), []
    for (name, inputs, output), slopes in zip(calls, found[len(weights) :], strict=True):
        if _same(slopes.T @ inputs, gradients[name]):
            bias = name.removesuffix("weight") + "bias"
            biased = bias in gradients and _same(slopes.sum(0), gradients[bias])
            last = _same(output, result) or _same(output.log_softmax(1), result)
            layers.append(Dense(name, bias if biased else None, _same(inputs, x), last))
    return tuple(layers)


def span_of(blocks: Tensor, rows: int) -> Tensor:
    """Orthonormal columns for the inputs behind each update of a layer, if there were so many."""
    rows, sketched = (min(count, *blocks.shape[-2:]) for count in (rows, rows + SPARE_DIRECTIONS))
    _, strengths, directions = torch.svd_lowrank(blocks.double(), sketched, niter=1)
    return (directions * (strengths > 1e-6 * strengths[..., :1])[..., None, :])[..., :rows]


def outside(inputs: Tensor, span: Tensor) -> Tensor:
    """The share of each input's squared length that lies outside the span."""
    left = inputs - inputs @ span @ span.mT
    return left.square().sum(-1) / inputs.square().sum(-1).clamp_min(1e-30)


def _same(one: Tensor, other: Tensor) -> bool:
    if one.numel() != other.numel():
        return False
    gap = (one.flatten() - other.flatten()).detach()
    return bool(gap.norm() <= 1e-3 * one.detach().norm())
