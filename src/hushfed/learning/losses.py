"""The losses that local training minimises."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.func import grad, vmap
from torch.nn.functional import cross_entropy

from hushfed.data.clients import Indices
from hushfed.data.sequences import PADDING
from hushfed.errors import DataError
from hushfed.learning.usercode import UserCode

LossFunction = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Loss:
    """Where a loss is a mean over rows, padding can be masked out. A user's may not be one."""

    name: str
    function: LossFunction
    by_row: bool

    def rows(self, output: Tensor, target: Tensor) -> Tensor:
        """Each row's loss. Only for a loss that is `by_row`."""
        return self.function(output, target)

    def mean(self, output: Tensor, target: Tensor) -> Tensor:
        if output.shape == (*target.shape, 1) and target.is_floating_point():
            output = output.squeeze(-1)
        return self.function(output, target).mean()

    def gradient(self, outputs: Tensor, targets: Tensor, counts: Indices, scale: float) -> Tensor:
        """`scale` times the gradient of each client's mean loss, on axes (clients, rows, ...)."""
        if not self.by_row:
            gradient: Tensor = vmap(grad(self.mean))(outputs, targets)
            return gradient * scale
        values = outputs.reshape(*outputs.shape[:2], -1)
        slopes, factor = _SLOPES[self.name](values, targets.reshape(*outputs.shape[:2], -1))
        if counts[-1] == outputs.shape[1]:
            return slopes.mul_(scale * factor / outputs.shape[1]).view_as(outputs)
        weights = row_weights(counts, outputs).mul_(scale * factor)
        return slopes.mul_(weights[:, :, None]).view_as(outputs)


def row_weights(counts: Indices, like: Tensor) -> Tensor:
    """One over each client's count of real rows, and zero for its padding."""
    weights = (np.arange(like.shape[1]) < counts[:, None]) / counts[:, None]
    return torch.from_numpy(weights).to(like.device, like.dtype)


def make_loss(name: str, code: UserCode | None) -> Loss:
    if code is not None:
        return Loss(code.name, code.load(), by_row=False)
    return Loss(name, _BUILT_IN[name], by_row=True)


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


_BUILT_IN: dict[str, LossFunction] = {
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
