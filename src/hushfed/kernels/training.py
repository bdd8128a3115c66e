"""A block's local training as one call of the kernel in clients.h."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, from_numpy

from hushfed import kernels
from hushfed.errors import RunError
from hushfed.kernels.sharing import share

LOSSES = ("cross_entropy", "mse", "mae")
MOST_PIECES = 64  # Enough for threads to end together. Each costs a sum of the model's size.
Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
Weights = NDArray[np.float32]  # A line for each client, or one for all.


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


class InFile(NamedTuple):
    """Contiguous float32 rows in an open file. `owner` keeps it open."""

    owner: object
    file: int
    offset: int
    shape: tuple[int, ...]


class _Recipe(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("depth", "size", "loss", "batch", "epochs")),
        *((name, ctypes.c_double) for name in ("lr", "pull")),
    )


class _Block(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "y", "order", "firsts", "sizes", "seeds")),
        *((name, ctypes.c_int64) for name in ("clients", "longest", "row", "file", "offset")),
    )


class _Work(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("next_piece", "next_added", "unread")),
        *((name, ctypes.c_int64) for name in ("piece", "size")),
        ("clip", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in ("changes", "weights", "norms", "total")),
        ("copies", ctypes.c_void_p * MOST_PIECES),
        ("ready", ctypes.c_char * (MOST_PIECES + 1)),
    )


@dataclass(kw_only=True)
class BlockTraining:
    """Client i has `sizes[i]` rows from `order[firsts[i]]`."""

    layers: Sequence[Layer]
    x: NDArray[np.float32] | InFile
    y: NDArray[Any]
    order: Indices | None
    firsts: Indices
    sizes: Indices
    seeds: NDArray[np.uint64]
    loss: str
    batch: int
    epochs: int
    lr: float
    pull: float
    # Pointers to training.h's Recipe and block.h's Block, which need this job alive.
    described: tuple[object, object] = field(init=False)
    size: int = field(init=False)

    def __post_init__(self) -> None:
        """The kernel trusts its pointers, so all that it will follow is checked here."""
        layers, clients, order, rows = self.layers, len(self.sizes), self.order, self.x.shape[0]
        taken = [layer.inputs * layer.length for layer in layers]
        *given, outputs = (layer.outputs * layer.output_length for layer in layers)
        self.size = max(max(own.weights + own.size, own.biases + own.outputs) for own in layers)
        classes, slots = self.loss == "cross_entropy", rows if order is None else len(order)
        arrays = (
            *(() if isinstance(self.x, InFile) else [(self.x, np.float32, rows * taken[0])]),
            (self.y, np.int64, rows) if classes else (self.y, np.float32, rows * outputs),
            (self.firsts, np.int64, clients),
            (self.sizes, np.int64, clients),
            (self.seeds, np.uint64, clients),
            *(() if order is None else [(order, np.int64, slots)]),
        )
        if not (
            all(a.flags.c_contiguous and a.dtype == kind and a.size == n for a, kind, n in arrays)
            and taken == [math.prod(self.x.shape[1:]), *given]
            and (order is None or not isinstance(self.x, InFile))
            and np.minimum(self.firsts, self.sizes).min() >= 0
            and (self.firsts + self.sizes).max() <= slots
            and (order is None or 0 <= order.min() <= order.max() < rows)
        ):
            raise ValueError("the rows are not those of the layers")
        self.described = self._describe()

    def stride_of(self, starts: Weights) -> int:
        """From one client's weights to the next one's. The kernel follows these too."""
        size, plain = self.size, starts.dtype == np.float32 and starts.flags.c_contiguous
        if not plain or starts.shape not in ((size,), (1, size), (len(self.sizes), size)):
            raise ValueError("the weights are not those of the layers")
        return size if starts.size > size else 0

    def checked(self, weights: Floats) -> Floats:
        if weights.shape != self.sizes.shape:
            raise ValueError("the weights are not those of the clients")
        return np.ascontiguousarray(weights, np.float64)

    def of_some(self, chosen: NDArray[np.bool_]) -> "BlockTraining":
        return replace(
            self, firsts=self.firsts[chosen], sizes=self.sizes[chosen], seeds=self.seeds[chosen]
        )

    def changes(self, starts: Weights) -> Tensor:
        """A line for each client."""
        lines = np.empty((len(self.sizes), self.size), np.float32)
        self._run(starts, 1, 0.0, lines)
        return from_numpy(lines)

    def clipped_sum(self, starts: Weights, weights: Floats, clip: float) -> tuple[Floats, Tensor]:
        """The changes' norms, and their sum when each is shrunk to the clip and then weighted."""
        clients, size = len(self.sizes), self.size
        piece, weights = -(-clients // MOST_PIECES), self.checked(weights)
        norms, total = np.empty(clients), np.zeros(size)
        self._run(starts, piece, clip, None, weights, norms, total)
        return norms, from_numpy(total)

    def _describe(self) -> tuple[object, object]:
        clients, size, table = len(self.sizes), self.size, np.array(self.layers, np.int64)
        options = LOSSES.index(self.loss), self.batch, self.epochs, self.lr, self.pull
        recipe = _Recipe(table.ctypes.data, len(table), size, *options)
        recipe.table = table  # Lives as long as the pointer to it.
        x = self.x
        in_memory, place = (None, (x.file, x.offset)) if isinstance(x, InFile) else (x, ())
        arrays = in_memory, self.y, self.order, self.firsts, self.sizes, self.seeds
        row_bytes = 4 * math.prod(x.shape[1:])
        block = _Block(*map(_address, arrays), clients, int(self.sizes.max()), row_bytes, *place)
        return ctypes.byref(recipe), ctypes.byref(block)

    def _run(self, starts: Weights, piece: int, clip: float, *results: NDArray[Any] | None) -> None:
        work = _Work(0, 0, 0, piece, self.size, clip, *map(_address, results))
        first = ctypes.byref(kernels.Matrix(starts.ctypes.data, self.stride_of(starts), 1))
        call = partial(kernels.call, "train", *self.described, ctypes.byref(work), first)
        share(call, -(-len(self.sizes) // piece), (self, starts, results))
        if work.unread:
            raise RunError("The data file was cut short or cannot be read. Restore it.")


def _address(array: NDArray[Any] | None) -> int | None:
    return None if array is None else array.ctypes.data
