"""A block's local training on shared weights, in one call of factors.h or factor_sums.h."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushfed import kernels
from hushfed.kernels.sharing import share
from hushfed.kernels.training import BlockTraining, Floats, InFile, Weights

BAND_ROWS = 60  # Enough to pay for a pass over the weights, and few enough for the cache.
SLAB_ROWS = 256  # The same, for a pass over the total.
VECTOR, PANEL = 16, 64  # The widest of any kernel.
Parts = Sequence[Tensor | None]


class Change(NamedTuple):
    """A layer's weights change by stepsᵀ inputs. Both lie as (clients, rows, width)."""

    steps: Tensor
    inputs: Tensor
    biases: Tensor
    grams: Tensor | None  # Those of the steps and of the inputs, in float64.


class _Factoring(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("next_piece", "piece", "rows")),
        *((name, ctypes.c_void_p) for name in ("layers", "start")),
    )


class _Summing(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("next_slab", "slab", "strip")),
        *((name, ctypes.c_double) for name in ("clip", "cancellation", "largest")),
        *((name, ctypes.c_void_p) for name in ("weights", "norms", "total", "slabs")),
        *((name, ctypes.c_void_p) for name in ("added", "next_added", "ready")),
    )


def train_factors(job: BlockTraining, start: Weights, measured: list[bool]) -> list[Change]:
    """For each layer, with Gram matrices where it is `measured`."""
    clients, rows, found, factors = len(job.sizes), _rows(job), [], []
    for layer, wanted in zip(job.layers, measured, strict=True):
        steps = _empty(clients, rows, _whole(layer.outputs, VECTOR))
        inputs = _empty(clients, rows, _whole(layer.inputs, VECTOR))
        biases = _empty(clients, layer.outputs)
        grams = _empty(2, clients, rows, rows, dtype=torch.float64) if wanted else None
        factors.append([steps, inputs, biases, grams])
        found.append(
            Change(steps[..., : layer.outputs], inputs[..., : layer.inputs], biases, grams)
        )
    factoring = _laid_out(job, start, factors)
    call = partial(kernels.call, "train_factors", *job.described, ctypes.byref(factoring))
    share(call, -(-clients // factoring.piece), job)
    return found


def sum_factors(
    job: BlockTraining, start: Weights, weights: Floats, clip: float, limits: tuple[float, float]
) -> tuple[Floats, Tensor]:
    """As `BlockTraining.clipped_sum`. A client past the `limits` is left out, with a norm of NaN.

    They are the cancellation and the length of a factor up to which Gram matrices are trusted.
    """
    factoring = _laid_out(job, start, [[None] * 4] * len(job.layers))
    slab = factoring.piece * max(1, SLAB_ROWS // (factoring.piece * factoring.rows))
    clients = len(job.sizes)
    slab, slabs = min(slab, clients), -(-clients // slab)
    strips = sum(-(-layer.inputs // kernels.STRIP) for layer in job.layers)
    norms, total = np.empty(clients), np.zeros(job.size, np.float32)
    counters = (np.zeros(count, np.int64) for count in (slabs, slabs, strips))
    ready = np.zeros((strips, slabs + 1), np.int8)
    arrays: list[NDArray[Any]] = [job.checked(weights), norms, total, *counters, ready]
    summing = _Summing(0, slab, kernels.STRIP, clip, *limits, *(a.ctypes.data for a in arrays))
    arguments = *job.described, ctypes.byref(factoring), ctypes.byref(summing)
    share(partial(kernels.call, "sum_factors", *arguments), slabs, (job, arrays))
    return norms, torch.from_numpy(total)


def _laid_out(job: BlockTraining, start: Weights, factors: Sequence[Parts]) -> _Factoring:
    """With the weights in panels. It keeps alive all that it points to."""
    dense = all(layer.length == layer.taps == 1 for layer in job.layers)
    if not dense or isinstance(job.x, InFile) or job.stride_of(start):
        raise ValueError("factors need dense layers, rows in memory and one start for all")
    memory: list[Tensor | None] = []
    for place, (layer, own) in enumerate(zip(job.layers, factors, strict=True)):
        forward = _empty(_whole(layer.outputs, PANEL), layer.inputs)
        backward = _empty(_whole(layer.inputs, PANEL), layer.outputs) if place else None
        memory += [forward, backward, *own]  # As in Factors in factors.h.
    table = np.array([0 if part is None else part.data_ptr() for part in memory], np.uintp)
    piece = max(1, BAND_ROWS // job.batch)
    factoring = _Factoring(0, piece, _rows(job), table.ctypes.data, start.ctypes.data)
    factoring.memory = table, start, memory
    kernels.call("lay_out_weights", job.described[0], ctypes.byref(factoring))
    return factoring


def _rows(job: BlockTraining) -> int:
    return job.epochs * int(job.sizes.max())


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _whole(count: int, unit: int) -> int:
    return -(-count // unit) * unit
