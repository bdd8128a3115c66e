"""A linear layer's product, on weights of each client's own or on the factors of its change."""

import torch
from torch import Tensor

from hushfed import kernels
from hushfed.learning.stack.stage import Job, OwnWeights, Stage, Step, is_plain_sgd, pull_back
from hushfed.updates.factored import FactoredUpdates
from hushfed.updates.updates import DenseUpdates, Updates

NARROW = 16  # With fewer outputs than this, vector registers are better filled along the rows.
MOST_GRAM_ROWS = 128  # The rounding margin of a factored norm grows with the rows.


def dense_stage(name: str, transposed: bool, positions: int, job: Job) -> Stage:
    """`positions` is how many vectors of one row pass through the layer."""
    _, outputs, inputs = job.start[name].shape
    if uses_factors(inputs, outputs, job.rows * positions, job):
        return FactoredDense(name, transposed, job.rows * positions, job)
    return FusedDense(name, transposed, job)


def uses_factors(inputs: int, outputs: int, rows: int, job: Job) -> bool:
    if job.factoring == "never" or not is_plain_sgd(job.training):
        return False
    return (
        job.factoring == "always" or job.steps == 1 or rows * (inputs + outputs) <= inputs * outputs
    )


def stays_factored(inputs: int, outputs: int, rows: int) -> bool:
    """Gram matrices cost rows² (inputs + outputs) in float64; the change, rows × its size."""
    return rows <= min(MOST_GRAM_ROWS, inputs * outputs / (inputs + outputs) / 1.5)


class _Dense(Stage):
    def __init__(self, name: str, transposed: bool, job: Job) -> None:
        self._name, self._transposed = name, transposed
        self._starts = job.start[name].mT if transposed else job.start[name]
        self._start = self._starts[0]  # (outputs, inputs). Only for clients that all share it.

    def _shared_product(self, x: Tensor) -> Tensor:
        if len(self._start) >= NARROW and x.is_contiguous():
            return _with_all_rows(x, self._start.mT)
        return _product(x, self._start.expand(len(x), -1, -1))

    def _as_stored(self, change: Tensor) -> dict[str, Updates]:
        change = change.mT if self._transposed else change
        return {self._name: DenseUpdates(change.reshape(len(change), -1))}


class FusedDense(_Dense):
    """The SGD step is the product that accumulates into the client's weights."""

    def __init__(self, name: str, transposed: bool, job: Job) -> None:
        super().__init__(name, transposed, job)
        self._own = OwnWeights(self._starts, job)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        self._x = x
        if step.shared:
            return self._shared_product(x)
        return _product(x, self._own.values[step.clients])

    def backward(self, gradient: Tensor, step: Step) -> Tensor:
        weights = self._own.values[step.clients]
        if self._x.stride(1) == 1:  # Keeps the input's layout.
            return torch.bmm(weights.mT, gradient.mT).mT
        return torch.bmm(gradient, weights)

    def learn(self, gradient: Tensor, step: Step) -> None:
        self._own.learn_product(gradient.mT, self._x, step)

    def updates(self) -> dict[str, Updates]:
        return self._as_stored(self._own.change())


class FactoredDense(_Dense):
    """The change so far is GᵀA, the stacked steps and inputs: x Wᵀ = x W₀ᵀ + (x Aᵀ) G.

    No client has weights of its own, so the block shares each large product. FedProx shrinks
    the change so far, and so G.
    """

    def __init__(self, name: str, transposed: bool, rows: int, job: Job) -> None:
        super().__init__(name, transposed, job)
        outputs, inputs = self._start.shape
        self._inputs = self._start.new_empty(job.clients, rows, inputs)
        self._steps = self._start.new_empty(job.clients, rows, outputs)
        self._filled, self._pull = 0, pull_back(job.training)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        self._x = x
        output = self._shared_product(x)
        if not self._filled:
            return output
        inputs, steps = self._so_far(step)
        return output.baddbmm_(torch.bmm(x, inputs.mT), steps)

    def backward(self, gradient: Tensor, step: Step) -> Tensor:
        result = _with_all_rows(gradient, self._start)
        if not self._filled:
            return result
        inputs, steps = self._so_far(step)
        return result.baddbmm_(torch.bmm(gradient, steps.mT), inputs)

    def learn(self, gradient: Tensor, step: Step) -> None:
        if self._pull:
            self._so_far(step)[1].mul_(1 - self._pull)
        span = slice(self._filled, self._filled + gradient.shape[1])
        for factor, values in ((self._inputs, self._x), (self._steps, gradient)):
            if len(values) < len(factor):
                factor[len(values) :, span] = 0
            factor[step.clients, span] = values
        self._filled = span.stop

    def updates(self) -> dict[str, Updates]:
        outputs, inputs = self._start.shape
        left, right = (
            (self._inputs, self._steps) if self._transposed else (self._steps, self._inputs)
        )
        if stays_factored(inputs, outputs, self._filled):
            return {self._name: FactoredUpdates(left, right)}
        return {self._name: DenseUpdates(torch.bmm(left.mT, right).flatten(1))}

    def _so_far(self, step: Step) -> tuple[Tensor, Tensor]:
        return self._inputs[step.clients, : self._filled], self._steps[step.clients, : self._filled]


def _with_all_rows(x: Tensor, matrix: Tensor) -> Tensor:
    return kernels.product(x.flatten(0, 1), matrix).view(*x.shape[:2], -1)


def _product(x: Tensor, weights: Tensor) -> Tensor:
    if weights.shape[1] < NARROW:
        return torch.bmm(weights, x.mT).mT
    return torch.bmm(x, weights.mT)
