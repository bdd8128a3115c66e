"""The vectors that are summed, and the masks that hide them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from hushfed.secagg.messages import expect_size

WORD_BITS = (16, 32, 64)
# A stretch of the vector stays in the processor's cache while every mask is added to it.
STRETCH_BYTES = 1 << 17
_ZEROS = memoryview(bytes(STRETCH_BYTES))


class Vector(NamedTuple):
    """Unsigned words that add with wrap-around. The scalars have 64 bits whatever the words."""

    words: NDArray[Any]
    scalars: NDArray[Any]

    def add(self, other: "Vector") -> None:
        for mine, theirs in zip(self, other, strict=True):
            np.add(mine, theirs, out=mine)

    def to_bytes(self) -> bytearray:
        return bytearray().join(np.ascontiguousarray(part).data for part in self)


@dataclass(frozen=True)
class Shape:
    words: int
    bits: int = 32
    scalars: int = 0

    def __post_init__(self) -> None:
        if self.bits not in WORD_BITS:
            raise ValueError(f"A word has 16, 32 or 64 bits, not {self.bits}.")

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"<u{self.bits // 8}")

    @property
    def size(self) -> int:
        """In bytes."""
        return self.words * self.bits // 8 + 8 * self.scalars

    def zeros(self) -> Vector:
        return Vector(np.zeros(self.words, self.dtype), np.zeros(self.scalars, "<u8"))

    def check(self, vector: Vector) -> Vector:
        found = [(part.shape, part.dtype) for part in vector]
        if found != [((self.words,), self.dtype), ((self.scalars,), np.dtype("<u8"))]:
            raise ValueError(f"A vector of {found} does not have {self}.")
        return vector

    def read(self, data: bytes | bytearray | memoryview) -> Vector:
        expect_size(data, self.size, "The upload")
        words = np.frombuffer(data, self.dtype, self.words)
        return Vector(words, np.frombuffer(data, "<u8", self.scalars, words.nbytes))


class Mask(NamedTuple):
    seed: bytes
    """An AES key, then the first counter."""
    added: bool


def apply_masks(vector: Vector, masks: Iterable[Mask]) -> None:
    """Add or subtract each mask's AES-CTR stream, in place."""
    streams = [
        (
            Cipher(algorithms.AES(seed[:-16]), modes.CTR(seed[-16:])).encryptor().update_into,
            np.add if added else np.subtract,
        )
        for seed, added in masks
    ]
    buffer = bytearray(STRETCH_BYTES + 16)
    for part in vector:
        step = STRETCH_BYTES // part.itemsize
        for start in range(0, len(part), step):
            stretch = part[start : start + step]
            zeros, mask = _ZEROS[: stretch.nbytes], np.frombuffer(buffer, part.dtype, len(stretch))
            for expand, combine in streams:
                expand(zeros, buffer)
                combine(stretch, mask, stretch)
