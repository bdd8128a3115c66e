"""A block's local training on shared weights, as one call of the kernel in factors.h."""

import ctypes
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hushfed import kernels
from hushfed.kernels.sharing import share
from hushfed.kernels.training import BlockTraining, InFile

BAND_ROWS = 60  # Enough to pay for a pass over the weights, and few enough for the cache.
VECTOR, PANEL = 16, 64  # The widest of any kernel.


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


def train_factors(job: BlockTraining, measured: list[bool]) -> list[Change]:
    """For each layer, with Gram matrices where it is `measured`."""
    clients, start, rows = len(job.starts), job.starts[0], job.epochs * int(job.sizes.max())
    dense = all(layer.length == layer.taps == 1 for layer in job.layers)
    if not dense or isinstance(job.x, InFile) or (clients > 1 and job.starts.stride(0)):
        raise ValueError("factors need dense layers, rows in memory and one start for all")
    empty, found, memory = start.new_empty, [], []
    for place, (layer, wanted) in enumerate(zip(job.layers, measured, strict=True)):
        forward = empty(_whole(layer.outputs, PANEL), layer.inputs)
        backward = empty(_whole(layer.inputs, PANEL), layer.outputs) if place else None
        steps = empty(clients, rows, _whole(layer.outputs, VECTOR))
        inputs = empty(clients, rows, _whole(layer.inputs, VECTOR))
        biases = empty(clients, layer.outputs)
        grams = empty(2, clients, rows, rows, dtype=torch.float64) if wanted else None
        memory += [forward, backward, steps, inputs, biases, grams]  # As in Factors in factors.h.
        found.append(
            Change(steps[..., : layer.outputs], inputs[..., : layer.inputs], biases, grams)
        )
    table = np.array([0 if part is None else part.data_ptr() for part in memory], np.uintp)
    piece = max(1, BAND_ROWS // job.batch)
    factoring = ctypes.byref(_Factoring(0, piece, rows, table.ctypes.data, start.data_ptr()))
    recipe, block = job.described()
    kernels.call("lay_out_weights", recipe, factoring)
    call = partial(kernels.call, "train_factors", recipe, block, factoring)
    share(call, -(-clients // piece), (job, table, memory))
    return found


def _whole(count: int, unit: int) -> int:
    return -(-count // unit) * unit
