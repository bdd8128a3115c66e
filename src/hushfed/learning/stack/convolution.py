"""Convolutions on each client's own kernels: as shifted products, or as one grouped convolution."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from hushfed.learning.stack.stage import Job, OwnWeights, Stage, Step
from hushfed.updates.updates import DenseUpdates, Updates

FEW_CHANNELS = 8  # Below this a tap's product is too thin, and the windows are copied out instead.


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """An entry for each spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def slides(self) -> bool:
        return self.stride == (1,) and self.groups == 1

    @property
    def is_plain(self) -> bool:
        return self.slides and self.padding == (0,)


class SlidingConvolution(Stage):
    """With the rows last in memory, (channels, length × rows), a tap is a shift of one matrix.

    So a convolution is a few products on views, and flattening its output copies nothing.
    """

    def __init__(self, name: str, geometry: Geometry, job: Job) -> None:
        self._name, self._geometry = name, geometry
        start = job.start[name]
        self._channels, self._taps = start.shape[2:]
        self._unfolds = self._channels < FEW_CHANNELS
        matrices = [start.flatten(2)] if self._unfolds else start.unbind(3)
        self._own = [OwnWeights(matrix, job) for matrix in matrices]

    def forward(self, x: Tensor, step: Step) -> Tensor:
        [margin], clients, rows = self._geometry.padding, *x.shape[:2]
        x = x.permute(0, 2, 3, 1)
        x = pad(x, (0, 0, margin, margin)) if margin else x
        self._padded_shape = x.shape
        self._windows = self._shifts(x.contiguous().flatten(2), rows)
        if self._unfolds:
            self._windows = [torch.stack(self._windows, 2).flatten(1, 2)]
        output = torch.bmm(self._own[0].values[step.clients], self._windows[0])
        for own, window in zip(self._own[1:], self._windows[1:], strict=True):
            output.baddbmm_(own.values[step.clients], window)
        return output.view(clients, output.shape[1], -1, rows).permute(0, 3, 1, 2)

    def backward(self, gradient: Tensor, step: Step) -> Tensor:
        [margin], rows = self._geometry.padding, gradient.shape[1]
        flat, result = _rows_last(gradient), gradient.new_zeros(self._padded_shape)
        kernels = [own.values[step.clients] for own in self._own]
        if self._unfolds:
            kernels = [kernels[0][:, :, tap :: self._taps] for tap in range(self._taps)]
        for kernel, window in zip(kernels, self._shifts(result.flatten(2), rows), strict=True):
            window.baddbmm_(kernel.mT, flat)
        return result[:, :, margin : result.shape[2] - margin].permute(0, 3, 1, 2)

    def learn(self, gradient: Tensor, step: Step) -> None:
        flat = _rows_last(gradient)
        for own, window in zip(self._own, self._windows, strict=True):
            own.learn_product(flat, window.mT, step)

    def updates(self) -> dict[str, Updates]:
        changes = torch.stack([own.change() for own in self._own], -1)
        return {self._name: DenseUpdates(changes.flatten(1))}

    def _shifts(self, x: Tensor, rows: int) -> list[Tensor]:
        gap = self._geometry.dilation[0] * rows
        return list(x.unfold(2, x.shape[2] - (self._taps - 1) * gap, gap).unbind(2))


class GroupedConvolution(Stage):
    """Each client is a group of one two-dimensional convolution, with its channels last."""

    def __init__(self, name: str, geometry: Geometry, job: Job) -> None:
        self._name, self._geometry = name, geometry
        self._flat = len(geometry.stride) == 1
        start = job.start[name].unsqueeze(3) if self._flat else job.start[name]
        self._own = OwnWeights(start.permute(0, 1, 3, 4, 2), job)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        self._x = self._grouped(x)
        output = torch.convolution(self._x, self._kernels(step), None, *self._settings(len(x)))
        return self._by_client(output, len(x))

    def backward(self, gradient: Tensor, step: Step) -> Tensor:
        return self._by_client(self._gradient(0, gradient, step), len(gradient))

    def learn(self, gradient: Tensor, step: Step) -> None:
        kernels = self._gradient(1, gradient, step).permute(0, 2, 3, 1)
        self._own.learn(kernels.unflatten(0, (len(gradient), -1)), step)

    def updates(self) -> dict[str, Updates]:
        return {self._name: DenseUpdates(self._own.change().permute(0, 1, 4, 2, 3).flatten(1))}

    def _gradient(self, which: int, gradient: Tensor, step: Step) -> Tensor:
        wanted = [i == which for i in range(3)]
        arguments = (self._grouped(gradient), self._x, self._kernels(step), None)
        settings = self._settings(len(gradient))
        found: Tensor = torch.ops.aten.convolution_backward(*arguments, *settings, wanted)[which]
        return found

    def _kernels(self, step: Step) -> Tensor:
        return self._own.values[step.clients].flatten(0, 1).permute(0, 3, 1, 2)

    def _settings(
        self, clients: int
    ) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
        geometry, lead = self._geometry, [1] * self._flat
        padding = [0] * self._flat + list(geometry.padding)
        stride, dilation = [*lead, *geometry.stride], [*lead, *geometry.dilation]
        return stride, padding, dilation, False, [0, 0], clients * geometry.groups

    def _grouped(self, x: Tensor) -> Tensor:
        x = x.unsqueeze(3) if self._flat else x
        return x.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)

    def _by_client(self, x: Tensor, clients: int) -> Tensor:
        x = x.unflatten(1, (clients, -1)).transpose(0, 1)
        return x.squeeze(3) if self._flat else x


def _rows_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(2)
