"""Gaussian noise from a cryptographic stream, in float64."""

import math

import numpy as np
import torch
from torch import Tensor

from hushfed.randomness import Stream

GRID_BITS = 16
CHUNK_PAIRS = 8192  # Keeps the transform's temporaries in the cache.
COARSE_BELOW = 2.0**40  # A word this small has few bits of its own left.


def add_noise(total: Tensor, deviation: float, stream: Stream) -> Tensor:
    """`total` plus N(0, deviation²), on the grid."""
    return on_grid(total, standard_normal(len(total), stream), deviation)


def on_grid(total: Tensor, noise: Tensor, deviation: float) -> Tensor:
    """`total + deviation * noise`, rounded to a public grid. `noise` is used up.

    The grid wipes the low bits, whose pattern could tell what the noise was added to.
    That is a mitigation of floating-point leaks, not a proof.
    """
    step = 2.0 ** (math.floor(math.log2(deviation)) - GRID_BITS)
    return noise.mul_(deviation / step).add_(total, alpha=1 / step).round_().mul_(step)


def standard_normal(count: int, stream: Stream) -> Tensor:
    """Box–Muller. With up to 127 bits behind the radius, values reach 13 deviations."""
    values = torch.empty(count + count % 2, dtype=torch.float64)
    for chunk in values.split(2 * CHUNK_PAIRS):
        # Signed, since processors widen those far faster.
        signed = stream.words(len(chunk)).view("<i8").astype(np.float64)
        radius, angle = torch.from_numpy(signed).chunk(2)
        radius.add_(0.5).abs_()
        if radius.min() < COARSE_BELOW:
            coarse = radius < COARSE_BELOW
            radius[coarse] = radius[coarse].floor() + torch.from_numpy(
                stream.uniform(int(coarse.sum()))
            )
        radius.mul_(2.0**-63).log_().mul_(-2).sqrt_()
        angle.mul_(math.pi * 2.0**-63)
        cosines, sines = chunk.chunk(2)
        torch.cos(angle, out=cosines).mul_(radius)
        torch.sin(angle, out=sines).mul_(radius)
    return values[:count]
