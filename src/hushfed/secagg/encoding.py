"""Real vectors as words that can be summed: scale, rotation, rounding, noise and headroom."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from hushfed.errors import InputError, RunError
from hushfed.randomness import Stream
from hushfed.secagg.helper import MOST_WORDS
from hushfed.secagg.skellam import MOST_RATE, skellam
from hushfed.secagg.vectors import Shape, Vector

Floats = NDArray[np.floating[Any]]
Reals = NDArray[np.float64]

WRAP = 2.0**-30
FRACTION_BITS = 24
NOISED_SCALED_CLIP = 2.0**16
# Squared norms up to here are exact in float64, so the test of a rounded norm is exact.
MOST_SCALED_CLIP = 2.0**26
_CLIP_SLACK = 1e-4  # A vector that was clipped in float32 may be this much too long.
_STRETCH = 1 << 15


class RangeError(RunError):
    """A client's value is past the encoding's limit. Nothing is ever saturated."""


class PrecisionError(InputError):
    """The words are too narrow for this many clients."""


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """Made by `clipped` or `unclipped`, from public numbers alone."""

    dimension: int
    clients: int
    """The most vectors in one sum."""
    shape: Shape
    scale: float
    """Integer steps to a unit."""
    bounds: tuple[float, ...]
    """The largest magnitude of each trailing scalar."""
    clip: float = math.inf
    conditional: bool = False
    folded: bool = False
    """For noise that is added after decoding: see `_fold`."""
    wrap_probability: float = 0.0
    """A bound on the chance that a word of one sum leaves its range, which costs only accuracy."""

    @property
    def rotated(self) -> bool:
        return self.shape.bits == 16

    @property
    def scaled_clip(self) -> float:
        return self.clip * self.scale

    @property
    def l2(self) -> float:
        """The longest that a rounded vector can be, in integer steps."""
        clip, root = self.scaled_clip, math.sqrt(self.shape.words)
        likely = math.sqrt(clip**2 + self.shape.words / 4 + clip + root / 2)
        return min(clip + root, likely) if self.conditional else clip + root

    @property
    def l1(self) -> float:
        return min(math.sqrt(self.shape.words) * self.l2, self.l2**2)

    @property
    def limit(self) -> float:
        """The largest magnitude of one client's value."""
        return self.clip if math.isfinite(self.clip) else _room(self.clients) / self.scale

    def encode(
        self,
        values: Floats,
        scalars: Sequence[float],
        stream: Stream,
        *,
        rotation: bytes | None = None,
        variance: float = 0.0,
    ) -> Vector:
        """Round at random, then add Skellam noise of this variance, in squared integer steps.

        The scalars are rounded toward zero and get no noise. `rotation` is the round's public key.
        """
        if values.shape != (self.dimension,):
            raise ValueError(f"Expected {self.dimension} values, not {values.shape}.")
        tail = self._encode_scalars(scalars)
        scale = self._scale_for(values)
        if self.rotated:
            signed = np.multiply(values, self._signs(rotation), dtype=np.float64)
            values = fft.dct(signed, n=self.shape.words, norm="ortho", overwrite_x=True)
        words = _round(values, scale, stream, self.shape.bits)
        while self.conditional and _squared_norm(words) > self.l2**2:
            words = _round(values, scale, stream, self.shape.bits)
        if variance:
            words += skellam(stream, variance, len(words))
        signed_words = words.astype(f"<i{self.shape.bits // 8}", copy=False)
        return Vector(signed_words.view(self.shape.dtype), tail)

    def decode(self, total: Vector, *, rotation: bytes | None = None) -> tuple[Reals, Reals]:
        """The sum of the values, and of each scalar."""
        self.shape.check(total)
        words, scalars = map(_fold, total) if self.folded else total
        values = words.view(f"<i{self.shape.bits // 8}") / self.scale
        if self.rotated:
            values = fft.idct(values, norm="ortho")[: self.dimension] * self._signs(rotation)
        return values, scalars.view("<i8") / self._scalar_scales()

    def _scale_for(self, values: Floats) -> float:
        """Refuse what is past the limit, and take off the slack of a clip made in float32."""
        if math.isinf(self.clip):
            if not float(np.abs(values).max(initial=0)) <= self.limit:
                raise RangeError(
                    f"A weighted value is not finite or is past ±{self.limit:.3g}, the most "
                    f"that a sum of {self.clients:,} clients has room for. "
                    "Clip the updates, or use smaller weights."
                )
            return self.scale
        length = math.sqrt(_squared_norm(values)) / self.clip
        if not length <= 1 + _CLIP_SLACK:
            raise RangeError(f"An update is not finite or is longer than the clip, {self.clip:g}.")
        return self.scale / max(length, 1)

    def _encode_scalars(self, scalars: Sequence[float]) -> NDArray[np.uint64]:
        for at, (value, bound) in enumerate(zip(scalars, self.bounds, strict=True)):
            if not abs(value) <= bound:
                raise RangeError(f"Scalar {at} is not finite or is past its limit, ±{bound:.3g}.")
        return (np.array(scalars, np.float64) * self._scalar_scales()).astype("<i8").view("<u8")

    def _scalar_scales(self) -> Reals:
        """Powers of two, so that counts come out exact."""
        room = _room(self.clients) / (1 + self.folded)
        return np.exp2(np.floor(np.log2(room / np.array(self.bounds, np.float64))))

    def _signs(self, rotation: bytes | None) -> NDArray[np.int8]:
        if rotation is None:
            raise ValueError("Words of 16 bits need the round's rotation key.")
        bits = np.unpackbits(Stream(rotation).words(-(-self.dimension // 64)).view(np.uint8))
        return 1 - 2 * bits[: self.dimension].view(np.int8)


def clipped(
    dimension: int,
    clip: float,
    clients: int,
    *,
    bits: int = 32,
    noise: float = 0.0,
    conditional: bool = False,
    bounds: Sequence[float] = (),
) -> Encoding:
    """For vectors no longer than `clip`. The scaled clip D does not depend on `clip`.

    `noise` is the largest deviation of all the clients' noise together, in clips. `conditional` is
    for differential privacy. It rounds again until the norm is at most `l2`, which leaves a slight
    bias. Without `noise`, a client moves the decoded sum by at most `l2` whatever others send.

    Headroom: in one word, rounding adds less than 1 a client and the vectors at most clients × D.
    A rotation has random signs and entries of at most √(2 / words), so Hoeffding's bound shrinks
    the second term. Bernstein's bounds the noise. Each may fail with half of `WRAP`.
    """
    if not (0 < clip < math.inf and 0 <= noise < math.inf and min(dimension, clients) > 0):
        raise ValueError("The dimension, clip and clients must be positive, and all finite.")
    words = fft.next_fast_len(dimension, real=True) if bits == 16 else dimension
    shape = Shape(words, bits, len(bounds))
    exponent = math.log(4 * words / WRAP)
    deviations = math.sqrt(2 * exponent)
    spread = min(1.0, deviations * math.sqrt(2 / words)) if bits == 16 else 1.0
    folded = conditional and not noise
    room = 2.0 ** (bits - 1 - folded) - 1 - clients - (2 * exponent / 3 if noise else 0)
    scaled_clip = min(room / (clients * spread + deviations * noise), MOST_SCALED_CLIP)
    if noise:
        # At least two clients share the noise, and each draws it as two Poisson variables.
        scaled_clip = min(scaled_clip, NOISED_SCALED_CLIP, 2 * math.sqrt(MOST_RATE) / noise - 1)
    if scaled_clip < max(math.sqrt(words), 16):
        raise PrecisionError(
            f"Words of {bits} bits are too narrow for {clients:,} clients and {dimension:,} "
            "values: rounding would drown the updates. Use wider words, fewer clients a round "
            "or less noise."
        )
    return Encoding(
        dimension=dimension,
        clients=clients,
        shape=shape,
        scale=math.floor(scaled_clip) / clip,
        bounds=tuple(bounds),
        clip=clip,
        conditional=conditional,
        folded=folded,
        wrap_probability=WRAP if noise or spread < 1 else 0.0,
    )


def helper_bound(clients: int, multiplier: float) -> int:
    """The longest that each client's words may be, beside a helper's noise of so many bounds.

    It does not depend on a vector's length. Correlated noise is at most √2 times as large.
    """
    deviations = math.sqrt(2 * math.log(4 * MOST_WORDS / WRAP))
    room = (2.0**30 - 1) / (clients + deviations * math.sqrt(2) * multiplier)
    return math.floor(min(room, MOST_SCALED_CLIP))


def within_bound(dimension: int, clip: float, clients: int, bound: int) -> Encoding:
    """For a helper's noise: the finest 32-bit words whose `l2` is at most `bound`."""
    rest = bound**2 - dimension / 4 - math.sqrt(dimension) / 2
    # One step to spare, so that no error in floating point can pass the bound.
    scaled_clip = math.floor(math.sqrt(max(rest, 0))) - 1
    if scaled_clip < max(math.sqrt(dimension), 16):
        raise PrecisionError(
            f"Words of 32 bits are too narrow for {clients:,} clients and {dimension:,} values: "
            "rounding would drown the updates. Use fewer clients a round or less noise."
        )
    return Encoding(
        dimension=dimension,
        clients=clients,
        shape=Shape(dimension),
        scale=scaled_clip / clip,
        bounds=(),
        clip=clip,
        conditional=True,
        folded=True,
        wrap_probability=WRAP,
    )


def unclipped(dimension: int, clients: int, *, bounds: Sequence[float] = ()) -> Encoding:
    """For values with no known bound: 64-bit words, in steps of 2⁻²⁴, up to `limit` a client."""
    shape = Shape(dimension, 64, len(bounds))
    scale = 2.0**FRACTION_BITS
    return Encoding(
        dimension=dimension, clients=clients, shape=shape, scale=scale, bounds=tuple(bounds)
    )


def _room(clients: int) -> float:
    """A power of two such that this many integers up to it sum to less than 2⁶³."""
    return 2.0 ** (63 - clients.bit_length())


def _fold(words: NDArray[Any]) -> NDArray[Any]:
    """Keep the middle half of the range, and reflect the rest into it.

    Read plainly, a word jumps from its top to its bottom. A lying client could push the sum to
    that edge, and the jump would show the sign of the honest sum through any later noise.
    """
    half = words.dtype.type(1 << (8 * words.itemsize - 1))
    return np.where(words + half // 2 < half, words, half - words)


def _squared_norm(values: NDArray[Any]) -> float:
    """Not by BLAS, whose threads cost more to wake than a stretch takes."""
    stretches = (values[at].astype(np.float64) for at in _stretches(len(values)))
    with np.errstate(over="ignore"):
        return float(sum(np.einsum("i,i", stretch, stretch) for stretch in stretches))


def _round(values: Floats, scale: float, stream: Stream, bits: int) -> NDArray[Any]:
    """Scale, then round up with the chance of the fraction, to 2⁻³² or float64's precision."""
    # Rotated, one client's value may pass 16 bits, and its norm must be taken before it wraps.
    words = np.empty(len(values), "<i8" if bits == 64 else "<i4")
    for at in _stretches(len(values)):
        scaled = values[at].astype(np.float64)
        scaled *= scale
        draws = stream.words(-(-len(scaled) // 2)).view("<i4")[: len(scaled)].astype(np.float64)
        draws *= 2.0**-32  # From −½ to ½. Signed integers convert faster than unsigned ones.
        scaled += draws
        words[at] = np.rint(scaled, out=scaled)
    return words


def _stretches(length: int) -> Iterator[slice]:
    """Pieces whose working arrays stay in the processor's cache."""
    return (slice(start, start + _STRETCH) for start in range(0, length, _STRETCH))
