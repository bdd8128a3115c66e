"""What a classifier's outputs mean, and where its classes lie. The model itself is asked."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hushfed.data.clients import Array
from hushfed.learning.inputs import forward_all

OutputKind = Literal["logits", "probabilities", "log-probabilities"]
Copier = Callable[[], nn.Module]
PROBE_ROWS = 4
PROBE_SCALES = (0.03, 0.3, 3.0, 30.0)


def output_kind(fresh: Copier, x: Array, integers: bool) -> OutputKind:
    """Logits pass any bound once the weights are large. A sigmoid or softmax never does."""
    values = torch.cat([torch.zeros(0), *_under_random_weights(fresh(), x, integers)])
    values = values[values.isfinite()]
    if not values.any():
        return "logits"
    if values.max() <= 0:
        return "log-probabilities"
    return "probabilities" if values.min() >= 0 and values.max() <= 1.001 else "logits"


def class_scores(outputs: Tensor, kind: OutputKind) -> Tensor:
    """One logit a class. A single output speaks of the second class."""
    scores = outputs.reshape(len(outputs), -1).double()
    if kind == "probabilities":
        scores = _log(scores)
    if scores.shape[1] > 1:
        return scores
    return (
        pad(scores, (1, 0)) if kind == "logits" else torch.cat([_log(-scores.expm1()), scores], 1)
    )


def has_classes_first(fresh: Copier, x: Array, integers: bool, positions: tuple[int, ...]) -> bool:
    """Whether the output's axes are (rows, classes, positions...), as a convolution gives them."""
    output = forward_all(fresh(), x, integers)
    first, last = output.shape[2:] == positions, output.shape[1:-1] == positions
    if not (first and last):
        return first
    # The sizes agree. Shorter rows have fewer positions, and as many classes.
    for axis in (axis for axis in range(1, x.ndim) if x.shape[axis] == positions[0]):
        with suppress(Exception):
            shorter = forward_all(fresh(), x.take(range(1, positions[0]), axis), integers)
            if shorter.shape[1] != shorter.shape[-1]:
                return shorter.shape[1] == output.shape[1]
    return set(_axes_with_own_weights(fresh(), x, integers, output)) == {1}


def _axes_with_own_weights(
    module: nn.Module, x: Array, integers: bool, output: Tensor
) -> Iterator[int]:
    """A last layer has a row of weights for each class, which moves no other class's output."""
    for layer in module.modules():
        for weight in layer.parameters(recurse=False):
            if weight.shape[:1] == output.shape[1:2] and not isinstance(layer, nn.Embedding):
                before = weight.data[0].clone()
                weight.data[0] += 1
                moved = forward_all(module, x, integers) != output
                weight.data[0] = before
                for axis in (1, -1):
                    if moved.any() and not moved.movedim(axis, 0)[1:].any():
                        yield axis


def _under_random_weights(module: nn.Module, x: Array, integers: bool) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(0)
    weights = [weight.data for weight in module.parameters() if weight.requires_grad]
    for scale in PROBE_SCALES:
        draws = [torch.randn(weight.shape, generator=generator) * scale for weight in weights]
        for sign in (1, -1):
            for weight, draw in zip(weights, draws, strict=True):
                weight.copy_(sign * draw)
            with suppress(Exception):  # A model may check its weights, say for being positive.
                yield forward_all(module, x[:PROBE_ROWS], integers).flatten().float()


def _log(chances: Tensor) -> Tensor:
    return chances.clamp(min=torch.finfo(chances.dtype).tiny).log()
