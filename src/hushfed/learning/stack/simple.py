"""The stages with no matrix product of their own to train."""

from collections.abc import Callable

import torch
from torch import Tensor

from hushfed.learning.dropout import Site, draw_masks
from hushfed.learning.stack.stage import Job, OwnWeights, Stage, Step
from hushfed.learning.stack.tracing import Shape
from hushfed.updates.updates import DenseUpdates, Updates


class Bias(Stage):
    """Adds in place: it only ever follows a product, which does not need its output again."""

    def __init__(self, name: str, shape: Shape, job: Job) -> None:
        self._name = name
        self._own = OwnWeights(job.start[name].view(-1, 1, *shape), job)
        self._summed = [axis for axis, length in enumerate((1, *shape), start=1) if length == 1]

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return x.add_(self._own.values[step.clients])

    def backward(self, gradient: Tensor, step: Step) -> Tensor:
        return gradient

    def learn(self, gradient: Tensor, step: Step) -> None:
        self._own.learn(gradient.sum(self._summed, keepdim=True), step)

    def updates(self) -> dict[str, Updates]:
        return {self._name: DenseUpdates(self._own.change().flatten(1))}


class Relu(Stage):
    """In place, and so only ever after a product or its bias."""

    def __init__(self, job: Job) -> None:
        pass

    def forward(self, x: Tensor, step: Step) -> Tensor:
        self._output = x.relu_()
        return x

    def backward(self, gradient: Tensor, step: Step) -> Tensor:
        torch.ops.aten.threshold_backward(gradient, self._output, 0, grad_input=gradient)
        return gradient


class Reshape(Stage):
    def __init__(self, shape: Shape, job: Job) -> None:
        self._shape = shape

    def forward(self, x: Tensor, step: Step) -> Tensor:
        self._before = x.shape
        return x.reshape(len(x), -1, *self._shape)

    def backward(self, gradient: Tensor, step: Step) -> Tensor:
        return gradient.reshape(self._before)


class Fixed(Stage):
    """A function with nothing to train, whose gradient autograd finds."""

    def __init__(self, function: Callable[[Tensor], Tensor], job: Job) -> None:
        self._function = function

    def forward(self, x: Tensor, step: Step) -> Tensor:
        self._x = x.detach().requires_grad_(x.is_floating_point())
        with torch.enable_grad():
            self._output = self._function(self._x)
        return self._output.detach()

    def backward(self, gradient: Tensor, step: Step) -> Tensor:
        return torch.autograd.grad(self._output, self._x, gradient)[0]


class Dropout(Stage):
    """Draws for each client the mask that the loop draws at the step's site of that `number`."""

    def __init__(self, share: float, number: int, job: Job) -> None:
        self._kept, self._number = 1.0 - share, number

    def forward(self, x: Tensor, step: Step) -> Tensor:
        site = Site(tuple(x.shape[1:]), self._kept, 1 / self._kept, x.dtype)
        self._mask = draw_masks(step.seeds, self._number, site).to(x.device)
        return x * self._mask

    def backward(self, gradient: Tensor, step: Step) -> Tensor:
        return gradient * self._mask


def on_rows(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of a batch to the rows of all clients at once."""
    return torch.unflatten(function(x.flatten(0, 1)), 0, x.shape[:2])


def on_channels(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of each channel, in the layout that a grouped convolution leaves."""
    result = function(x.transpose(0, 1).flatten(1, 2))
    return torch.unflatten(result, 1, (len(x), -1)).transpose(0, 1)
