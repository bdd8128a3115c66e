"""The compiled kernels for x86-64. They are optional: without them, torch does their work."""

import ctypes
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LOSSES = ("cross_entropy", "mse", "mae")
# Below this many lines, copying the right-hand matrix out costs more than the kernel wins.
MANY_LINES = 64


class Layer(NamedTuple):
    """As in training.h."""

    weights: int
    biases: int
    inputs: int
    outputs: int
    taps: int = 1
    dilation: int = 1
    length: int = 1
    relu: bool = False

    @property
    def size(self) -> int:
        return self.outputs * self.inputs * self.taps

    @property
    def output_length(self) -> int:
        return self.length - (self.taps - 1) * self.dilation


class _Matrix(ctypes.Structure):
    _fields_ = (("at", ctypes.c_void_p), ("down", ctypes.c_int64), ("across", ctypes.c_int64))


class _Recipe(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("depth", "size", "loss", "batch", "epochs")),
        *((name, ctypes.c_double) for name in ("lr", "pull")),
    )


class _Rows(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "y", "rows", "end", "sizes")),
        ("clients", ctypes.c_int64),
    )


@cache
def _load(instructions: str) -> ctypes.CDLL | None:
    found = find_spec(f"{__name__}.{instructions}") if instructions.startswith("avx") else None
    return ctypes.CDLL(found.origin) if found else None


def library() -> ctypes.CDLL | None:
    """The one for this processor, if it was built. A call into it lets go of Python's lock."""
    return _load(torch.backends.cpu.get_cpu_capability().lower())


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, of two matrices. On AMD's processors torch's uses no 512-bit vectors."""
    plain = left.is_cpu and left.dtype == right.dtype == torch.float32
    if not (plain and len(left) >= MANY_LINES and left.shape[1] == len(right) and library()):
        return left @ right
    result = left.new_zeros(len(left), right.shape[1])
    sizes = map(ctypes.c_int64, (*result.shape, len(right)))
    _call("multiply", _start(result), _matrix(left), _matrix(right), *sizes)
    return result


def gram_matrices(matrices: Tensor) -> Tensor:
    """Each matrix times its transpose, in float64."""
    if not (matrices.is_cpu and matrices.dtype == torch.float32 and library()):
        wide = matrices.double()
        return torch.bmm(wide, wide.mT)
    (count, lines, _), matrices = matrices.shape, matrices.contiguous()
    grams = matrices.new_empty(count, lines, lines, dtype=torch.float64)
    _call("gram_matrices", _start(grams), _start(matrices), *map(ctypes.c_int64, matrices.shape))
    return grams


def train(
    layers: Sequence[Layer],
    starts: Tensor,
    *,
    x: NDArray[np.float32],
    y: NDArray[Any],
    rows: NDArray[np.int64],
    sizes: NDArray[np.int64],
    loss: str,
    batch: int,
    epochs: int,
    lr: float,
    pull: float,
) -> Tensor:
    """Each client's change to its line of `starts`. `rows` has each one's, epoch after epoch."""
    taken = [layer.inputs * layer.length for layer in layers]
    *given, outputs = (layer.outputs * layer.output_length for layer in layers)
    size = max(max(layer.weights + layer.size, layer.biases + layer.outputs) for layer in layers)
    arrays = (
        (x, np.float32, len(x) * taken[0]),
        (y, np.int64, len(x)) if loss == "cross_entropy" else (y, np.float32, len(x) * outputs),
        (rows, np.int64, epochs * sizes.sum()),
        (sizes, np.int64, len(starts)),
    )
    # The kernel trusts its pointers, so all that it will follow is checked here.
    if not (
        all(a.flags.c_contiguous and a.dtype == kind and a.size == n for a, kind, n in arrays)
        and (starts.dtype, starts.stride(1), starts.shape[1]) == (torch.float32, 1, size)
        and taken[1:] == given
        and 0 <= rows.min() <= rows.max() < len(x)
    ):
        raise ValueError("the rows or the weights are not those of the layers")
    changes, table = starts.new_empty(starts.shape), np.array(layers, np.int64)
    which = LOSSES.index(loss)
    recipe = _Recipe(table.ctypes.data, len(table), size, which, batch, epochs, lr, pull)
    spans = x.ctypes.data, y.ctypes.data, rows.ctypes.data, rows.ctypes.data + rows.nbytes
    data = _Rows(*spans, sizes.ctypes.data, len(sizes))
    _call("train", ctypes.byref(recipe), ctypes.byref(data), _matrix(starts), _start(changes))
    return changes


def _matrix(values: Tensor) -> object:
    return ctypes.byref(_Matrix(values.data_ptr(), *values.stride()))


def _start(values: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(values.data_ptr())


def _call(name: str, *arguments: object) -> None:
    if not getattr(library(), name)(*arguments):
        raise MemoryError
