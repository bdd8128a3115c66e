"""An update as bytes: whole, or as its largest values, or in few bits, or both."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Values = NDArray[np.floating[Any]]
Whole = NDArray[np.int64]
RUN = 256  # Neighbouring values that share a scale, where all are sent.


@dataclass(frozen=True, kw_only=True)
class Codec:
    """Every message has the same length, so its size tells nothing about the update.

    It holds the positions of the values that are sent, in Elias–Fano form; those values, or their
    scales and levels; and the exact values. Floats are little-endian, and bits come lowest first.
    """

    dimension: int
    dtype: torch.dtype
    exact: int = 0  # The last values travel whole: a rounded variance could fall below zero.
    top_k: float | None = None
    bits: int | None = None

    @property
    def nbytes(self) -> int:
        return sum(self._lengths)

    def compress(self, row: Tensor, generator: np.random.Generator) -> tuple[Tensor, Tensor]:
        """What is sent of this row, and the values that are left out. Rounding has no bias.

        `encode` loses no more of what is sent, nor of any multiple of it.
        """
        values = row.numpy()
        positions = self._positions(values)
        chosen, sent, left = values[positions], np.zeros_like(values), values.copy()
        if self.bits:
            draws = generator.random(len(chosen), dtype=np.float32)
            chosen = self._restored(*self._rounded(chosen, draws))
        sent[positions], sent[self._lossy :] = chosen, values[self._lossy :]
        left[positions] = left[self._lossy :] = 0
        return torch.from_numpy(sent), torch.from_numpy(left)

    def encode(self, row: Tensor) -> bytes:
        values = row.numpy().astype(self._float)
        positions, parts = self._positions(values), []
        if not isinstance(positions, slice):
            marks = np.zeros(self._marks, np.int64)
            marks[(positions >> self._low_bits) + np.arange(self._count)] = 1
            parts += [_packed(positions, self._low_bits), _packed(marks, 1)]
        if self.bits:
            scales, levels = self._rounded(values[positions], 0.5)
            parts += [scales.astype(self._float).tobytes(), _packed(levels, self.bits)]
        else:
            parts += [values[positions].tobytes()]
        return b"".join([*parts, values[self._lossy :].tobytes()])

    def decode(self, message: bytes) -> Tensor:
        """Raises ValueError for what is no message. The row may be of any size, or not finite."""
        if len(message) != self.nbytes:
            raise ValueError(f"an update has {self.nbytes:,} bytes, not {len(message):,}")
        edges = np.cumsum(self._lengths)[:-1]
        lows, marks, floats, levels, exact = np.split(np.frombuffer(message, np.uint8), edges)
        chosen: Values = floats.view(self._float)
        if self.bits:
            chosen = self._restored(chosen, _unpacked(levels, self._count, self.bits))
        row = torch.zeros(self.dimension, dtype=self.dtype)
        row.numpy()[self._read_positions(lows, marks)] = chosen
        row.numpy()[self._lossy :] = exact.view(self._float)
        return row

    def _positions(self, values: Values) -> Whole | slice:
        if not self.top_k:
            return slice(self._lossy)
        sizes = np.abs(values[: self._lossy])  # What is not a number sorts last, and is sent.
        return np.sort(np.argpartition(sizes, -self._count)[-self._count :])

    def _read_positions(self, lows: NDArray[np.uint8], marks: NDArray[np.uint8]) -> Whole | slice:
        if not self.top_k:
            return slice(self._lossy)
        marked = np.flatnonzero(_unpacked(marks, self._marks, 1))
        if len(marked) != self._count:
            raise ValueError(f"an update has {self._count:,} positions, not {len(marked):,}")
        highs = (marked - np.arange(self._count)) << self._low_bits
        positions = highs | _unpacked(lows, self._count, self._low_bits)
        if positions[-1] >= self._lossy or (np.diff(positions) <= 0).any():
            raise ValueError("an update's positions must rise, and lie within the model")
        return positions

    def _rounded(self, values: Values, draws: Values | float) -> tuple[Values, Whole]:
        """Each run's largest size, and each value's level between minus and plus that."""
        scales = np.maximum.reduceat(np.abs(values), np.arange(0, len(values), self._run))
        with np.errstate(all="ignore"):
            shares = values / np.where(scales > 0, scales, 1).repeat(self._run)[: len(values)]
            levels = ((shares + 1) * (self._top / 2) + draws).astype(np.int64)
        return scales, levels.clip(0, self._top)

    def _restored(self, scales: Values, levels: Whole) -> Values:
        shares = (2 * levels - self._top).astype(scales.dtype) / self._top
        with np.errstate(all="ignore"):
            return shares * scales.repeat(self._run)[: len(levels)]

    @property
    def _top(self) -> int:
        """The highest level. Zero is a level, but for the largest values, which are far from it."""
        assert self.bits
        return (1 << self.bits) - (1 if self.top_k or self.bits == 1 else 2)

    @property
    def _lossy(self) -> int:
        return self.dimension - self.exact

    @property
    def _count(self) -> int:
        return max(1, round(self.top_k * self._lossy)) if self.top_k else self._lossy

    @property
    def _run(self) -> int:
        return self._count if self.top_k else RUN

    @property
    def _low_bits(self) -> int:
        return (self._lossy // self._count).bit_length() - 1

    @property
    def _marks(self) -> int:
        return self._count + ((self._lossy - 1) >> self._low_bits)

    @property
    def _float(self) -> np.dtype[Any]:
        return np.dtype(f"<f{self.dtype.itemsize}")

    @property
    def _lengths(self) -> list[int]:
        count, width = self._count, 8 * self.dtype.itemsize
        positions = [count * self._low_bits, self._marks] if self.top_k else [0, 0]
        floats = -(-count // self._run) if self.bits else count
        bits = [*positions, floats * width, count * (self.bits or 0), self.exact * width]
        return [-(-length // 8) for length in bits]


def _packed(numbers: Whole, width: int) -> bytes:
    """The lowest bits of each number."""
    octets = numbers.astype("<u8").view(np.uint8).reshape(-1, 8)
    bits = np.unpackbits(octets, axis=1, count=width, bitorder="little")
    return np.packbits(bits, bitorder="little").tobytes()


def _unpacked(octets: NDArray[np.uint8], count: int, width: int) -> Whole:
    bits = np.unpackbits(octets, bitorder="little")[: count * width].reshape(count, width)
    return np.asarray(bits @ (1 << np.arange(width)))
