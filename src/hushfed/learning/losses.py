"""The losses that local training minimises."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import grad, vmap
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, huber_loss

from hushfed.data.clients import Array, Indices
from hushfed.data.sequences import PADDING
from hushfed.errors import DataError, ModelError
from hushfed.learning.inputs import logits_of
from hushfed.learning.usercode import name_of
from hushfed.spec.schema import Model

LossFunction = Callable[[Any, Tensor], Tensor]


@dataclass(frozen=True)
class Loss:
    """Where a loss is a mean over rows, padding can be masked out. A user's may not be one."""

    name: str
    function: LossFunction
    by_row: bool
    quantiles: tuple[float, ...] = ()  # The output has each of these for each target value.
    squeezes: bool = True  # An output of one column loses that axis, if the target lacks it.
    takes_whole: bool = False  # It gets the model's tuple or dictionary, and not its logits.

    @property
    def is_plain(self) -> bool:
        """Whether its gradient is written out, here and in the kernels."""
        return self.by_row and self.name in _SLOPES

    def prediction(self, output: Tensor) -> Tensor:
        """The amount that an output predicts, on the scale of the model's targets."""
        if 0.5 in self.quantiles:
            return output.reshape(len(output), -1, len(self.quantiles))[
                ..., self.quantiles.index(0.5)
            ]
        return output.exp() if self.by_row and self.name == "poisson" else output

    def shaped(self, output: Any, target: Tensor) -> Any:
        one_column = isinstance(output, Tensor) and output.shape == (*target.shape, 1)
        squeezed = self.squeezes and one_column and target.is_floating_point()
        return output.squeeze(-1) if squeezed else output

    def rows(self, output: Tensor, target: Tensor) -> Tensor:
        """Each row's loss. Only for a loss that is `by_row`."""
        return self.function(output, target)

    def mean(self, output: Any, target: Tensor) -> Tensor:
        return self.function(self.shaped(output, target), target).mean()

    def fused_mean(self, output: Any, target: Tensor) -> Tensor:
        """`mean` in one of torch's calls where there is one, which shows on a small model."""
        if self.function is _cross_entropy and output.ndim == 2:
            return cross_entropy(output, target)
        if self.function is _BUILT_IN["mse"] and output.shape == target.shape:
            return nn.functional.mse_loss(output, target)
        return self.mean(output, target)

    def of_output(self, output: Any, target: Tensor) -> Tensor:
        """`mean`, for whatever the model returns."""
        return self.mean(output if self.takes_whole else logits_of(output), target)

    def gradient(self, outputs: Tensor, targets: Tensor, counts: Indices, scale: float) -> Tensor:
        """`scale` times the gradient of each client's mean loss, on axes (clients, rows, ...)."""
        if not self.by_row:
            gradient: Tensor = vmap(grad(self.mean))(outputs, targets)
            return gradient * scale
        values = outputs.reshape(*outputs.shape[:2], -1)
        if self.is_plain:
            slopes, factor = _SLOPES[self.name](values, targets.reshape(*outputs.shape[:2], -1))
        else:
            flat = targets.flatten(0, 1)
            slopes, factor = grad(lambda v: self.rows(v.flatten(0, 1), flat).sum())(values), 1.0
        if counts[-1] == outputs.shape[1]:
            return slopes.mul_(scale * factor / outputs.shape[1]).view_as(outputs)
        weights = row_weights(counts, outputs).mul_(scale * factor)
        return slopes.mul_(weights[:, :, None]).view_as(outputs)


def row_weights(counts: Indices, like: Tensor) -> Tensor:
    """One over each client's count of real rows, and zero for its padding."""
    weights = (np.arange(like.shape[1]) < counts[:, None]) / counts[:, None]
    return torch.from_numpy(weights).to(like.device, like.dtype)


def make_loss(name: str, own: LossFunction | None, options: Model | None = None) -> Loss:
    options = options or Model()
    if own is not None:
        return Loss(name_of(own), _without_memory(own), by_row=False)
    if options.class_weights:
        weighted = partial(_weighted_cross_entropy, options.class_weights)
        return Loss("weighted_cross_entropy", weighted, by_row=True)
    if name == "huber":
        return Loss(name, partial(_huber, options.huber_delta or 1.0), by_row=True)
    if name == "pinball":
        return Loss(name, partial(_pinball, options.levels), by_row=True, quantiles=options.levels)
    return Loss(name, _BUILT_IN[name], by_row=True)


def check_targets(options: Model, y: Array, classes: int | None) -> None:
    if (weights := options.class_weights) and classes and len(weights) != classes:
        raise ModelError(
            f"model.class_weights has {len(weights)} weights, and there are {classes} classes. "
            "Give one for each of data.encoding.classes."
        )
    most = {"poisson": np.inf, "multi_label": 1}.get(options.loss or "")
    if most and (y.min() < 0 or y.max() > most):
        span = "labels of 0 or 1" if most == 1 else "counts from 0 up"
        raise DataError(
            f'model.loss = "{options.loss}" takes {span}, and some target is not. Mend the '
            "targets, or choose another loss."
        )


def _without_memory(own: LossFunction) -> LossFunction:
    """Each batch meets its own copy of a loss object, which so cannot carry rows to the next."""
    if isinstance(own, nn.Module) and any(weight.requires_grad for weight in own.parameters()):
        raise ModelError(
            f"The loss {name_of(own)} has trainable parameters, and only the model's are trained. "
            "Move them into the model, or freeze them with .requires_grad_(False)."
        )

    def fresh(output: Any, target: Tensor) -> Tensor:
        loss = copy.deepcopy(own)
        value: Tensor = (loss.to(target.device) if isinstance(loss, nn.Module) else loss)(
            output, target
        )
        return value

    return own if copy.deepcopy(own) is own else fresh


def position_losses(output: Tensor, target: Tensor) -> Tensor:
    """Flat, and zero for padding."""
    logits = output.flatten(0, -2).to(torch.promote_types(output.dtype, torch.float32))
    try:
        return cross_entropy(logits, target.flatten(), ignore_index=PADDING, reduction="none")
    except (IndexError, RuntimeError) as error:
        if "out of bounds" in str(error):
            raise DataError(
                f"Some row has a target past the model's {logits.shape[-1]:,} classes. "
                "Mend that row, or widen the model's last layer."
            ) from error
        raise


def _mean_over_positions(output: Tensor, target: Tensor) -> Tensor:
    return position_losses(output, target).sum() / (target != PADDING).sum().clamp(min=1)


def _with_classes_first(output: Tensor, target: Tensor) -> Tensor:
    return _mean_over_positions(output.movedim(1, -1), target)


# For an output with its classes last, and with them first.
SEQUENCE_LOSSES = tuple(
    Loss("cross_entropy", function, by_row=False)
    for function in (_mean_over_positions, _with_classes_first)
)


def _cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    return cross_entropy(output.reshape(len(target), -1), target, reduction="none")


def _errors(output: Tensor, target: Tensor) -> Tensor:
    return output.reshape(len(target), -1) - target.reshape(len(target), -1)


def _weighted_cross_entropy(weights: tuple[float, ...], output: Tensor, target: Tensor) -> Tensor:
    # Torch's mean divides by the batch's weights, which cancels them where a batch has one class.
    return _cross_entropy(output, target) * output.new_tensor(weights)[target]


def _huber(delta: float, output: Tensor, target: Tensor) -> Tensor:
    errors = _errors(output, target)
    return huber_loss(errors, torch.zeros_like(errors), reduction="none", delta=delta).mean(1)


def _pinball(levels: tuple[float, ...], output: Tensor, target: Tensor) -> Tensor:
    short = target.reshape(len(target), -1, 1) - output.reshape(len(target), -1, len(levels))
    return (short * (output.new_tensor(levels) - (short < 0).to(short.dtype))).mean((1, 2))


def _poisson(output: Tensor, target: Tensor) -> Tensor:
    """Half the deviance, so that a perfect prediction scores 0. The output is the log rate."""
    logs, counts = output.reshape(len(target), -1), target.reshape(len(target), -1)
    return (logs.exp() - counts * logs + counts.xlogy(counts) - counts).mean(1)


def _multi_label(output: Tensor, target: Tensor) -> Tensor:
    logits, labels = output.reshape(len(target), -1), target.reshape(len(target), -1)
    return binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)


_BUILT_IN: dict[str, LossFunction] = {
    "poisson": _poisson,
    "multi_label": _multi_label,
    "cross_entropy": _cross_entropy,
    "mse": lambda output, target: torch.square(_errors(output, target)).mean(1),
    "mae": lambda output, target: torch.abs(_errors(output, target)).mean(1),
}


def _cross_entropy_slopes(logits: Tensor, target: Tensor) -> tuple[Tensor, float]:
    # Softmax runs along the axis that lies last in memory unless it is told of the layout.
    chances = logits.mT.softmax(1).mT if logits.stride(1) == 1 else logits.softmax(2)
    return chances.scatter_add_(2, target, chances.new_full((), -1).expand(target.shape)), 1.0


# The gradient of a row's loss, and a factor that it still lacks.
_SLOPES: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, float]]] = {
    "cross_entropy": _cross_entropy_slopes,
    "mse": lambda output, target: (output - target, 2 / target.shape[2]),
    "mae": lambda output, target: ((output - target).sign_(), 1 / target.shape[2]),
}
