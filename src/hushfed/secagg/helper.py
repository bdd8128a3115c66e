"""Secure aggregation with a helper: one message from each client, and a second server.

A client uploads its vector less a mask, with the mask's seed sealed to the helper. The helper
gives the coordinator the sum of a batch's masks, once for each round, with any noise of its own.
Neither learns a client's vector as long as the two do not collude.
"""

import hashlib
import math
import os
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from msgspec import Struct
from numpy.typing import NDArray
from scipy.special import ndtri

from hushfed.randomness import Randomness, Stream
from hushfed.secagg.messages import HASH_BYTES, KEY_BYTES, PeerError, expect_size
from hushfed.secagg.vectors import Mask, Shape, Vector, apply_masks

SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)
VERSION = b"hushfed/helper/1"
SEED_BYTES = 32
SEALED_SEED_BYTES = 32 + SEED_BYTES + 16  # The encapsulated key, the seed and its tag.
MOST_WORDS = 1 << 24
MOST_BATCH = 1_000_000
MOST_STAGES = MOST_BUFFERS = MOST_SCALARS = 8
Reals = NDArray[np.float64]


class _Record(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Validated when it is built, also from a message."""


class StageTerms(_Record, frozen=True, kw_only=True):
    """Rounds that have one least batch and one kind of noise. Their lengths may differ."""

    rounds: int
    batch: int  # The fewest seeds that the helper sums.
    bits: int = 32
    scalars: int = 0
    bound: int = 0  # Where the helper adds noise: no client's words have a greater L2 norm.
    multiplier: float = 0.0  # The deviation of the helper's noise, in bounds.
    decays: tuple[float, ...] = ()  # BLT's θ and ω, where that noise is correlated.
    scales: tuple[float, ...] = ()
    rehearsal_key: bytes = b""  # A seeded run's noise follows from it, and protects nobody.

    def __post_init__(self) -> None:
        noised = self.multiplier > 0
        if not (
            0 < self.rounds < 2**32
            and 2 <= self.batch <= MOST_BATCH
            and self.bits in (16, 32, 64)
            and 0 <= self.scalars <= MOST_SCALARS
            and 0 <= self.bound < 2**31
            and 0 <= self.multiplier <= 1e9
            and (self.bound > 0) == noised
            and not (noised and (self.scalars or self.bits != 32))  # Scalars get no noise.
            and len(self.decays) == len(self.scales) <= MOST_BUFFERS * noised
            and all(0 <= value <= 1 for value in (*self.decays, *self.scales))
            and len(self.rehearsal_key) in (0, KEY_BYTES)
        ):
            raise PeerError("A stage of the helper's terms is out of range.")

    def to_bytes(self) -> bytes:
        counts = (self.bits, self.scalars, len(self.decays), len(self.rehearsal_key))
        reals = (self.multiplier, *self.decays, *self.scales)
        layout = f"<III4B{len(reals)}d"
        packed = struct.pack(layout, self.rounds, self.batch, self.bound, *counts, *reals)
        return packed + self.rehearsal_key


class HelperTerms(_Record, frozen=True, kw_only=True):
    """What the helper pins at a run's first request. Each client builds them from its own plan."""

    run: bytes  # 32 bytes that name one run.
    stages: tuple[StageTerms, ...]

    def __post_init__(self) -> None:
        expect_size(self.run, HASH_BYTES, "The run's name")
        if not 0 < len(self.stages) <= MOST_STAGES:
            raise PeerError(f"The helper's terms have 1 to {MOST_STAGES} stages.")

    def to_bytes(self) -> bytes:
        return self.run + bytes([len(self.stages)]) + b"".join(s.to_bytes() for s in self.stages)


class HelperRound(_Record, frozen=True, kw_only=True):
    """One sum. A seed that was sealed for it opens for no other."""

    terms: HelperTerms
    stage: int  # Its place in `terms.stages`.
    number: int  # From 1 in each stage.
    words: int
    context: bytes  # A hash of the query, so that answers to different ones cannot be summed.

    def __post_init__(self) -> None:
        expect_size(self.context, HASH_BYTES, "The query's hash")
        if not 0 <= self.stage < len(self.terms.stages):
            raise PeerError(f"The run's terms have no stage {self.stage}.")
        if not 0 < self.number <= self.agreed.rounds:
            raise PeerError(f"Round {self.number} is not one of the {self.agreed.rounds} agreed.")
        if not 0 < self.words <= MOST_WORDS:
            raise PeerError(f"A sum with a helper has 1 to {MOST_WORDS:,} words.")

    @property
    def agreed(self) -> StageTerms:
        return self.terms.stages[self.stage]

    @property
    def shape(self) -> Shape:
        return Shape(self.words, self.agreed.bits, self.agreed.scalars)

    @property
    def upload_size(self) -> int:
        return SEALED_SEED_BYTES + self.shape.size

    @property
    def info(self) -> bytes:
        """HPKE's `info`."""
        place = struct.pack("<III", self.stage, self.number, self.words)
        return VERSION + hashlib.sha256(self.terms.to_bytes()).digest() + place + self.context


class Batch(_Record, frozen=True, kw_only=True):
    """The coordinator's one request."""

    round: HelperRound
    seeds: bytes  # Sealed, and joined.

    def __post_init__(self) -> None:
        count, rest = divmod(len(self.seeds), SEALED_SEED_BYTES)
        if rest or count > MOST_BATCH:
            raise PeerError(f"A batch has at most {MOST_BATCH:,} whole sealed seeds.")

    @property
    def sealed(self) -> list[bytes]:
        starts = range(0, len(self.seeds), SEALED_SEED_BYTES)
        return [self.seeds[start : start + SEALED_SEED_BYTES] for start in starts]


class Masks(_Record, frozen=True, kw_only=True, tag="masks/1"):
    """The sum of a batch's masks and the helper's noise."""

    total: bytes


class BadSeeds(_Record, frozen=True, kw_only=True, tag="bad-seeds/1"):
    """The places of the seeds that do not open, or repeat an earlier one. The round stays open."""

    places: tuple[int, ...]


def masked_upload(round_: HelperRound, vector: Vector, helper_key: bytes) -> bytes:
    """A client's one message. It keeps these bytes for a retry, and never answers a round twice."""
    seed, masked = os.urandom(SEED_BYTES), Vector(*map(np.copy, round_.shape.check(vector)))
    apply_masks(masked, [_mask(seed, added=False)])
    sealed = SUITE.encrypt(seed, X25519PublicKey.from_public_bytes(helper_key), round_.info)
    return b"".join((sealed, masked.words.data, masked.scalars.data))


def batch_of(round_: HelperRound, uploads: Iterable[bytes]) -> Batch:
    """The coordinator's request for these uploads, of which it needs only the first bytes."""
    return Batch(round=round_, seeds=b"".join(upload[:SEALED_SEED_BYTES] for upload in uploads))


def unmasked_sum(round_: HelperRound, uploads: Iterable[bytes], masks: Masks) -> Vector:
    """The sum of the batch's vectors and the helper's noise."""
    total = round_.shape.zeros()
    total.add(round_.shape.read(masks.total))
    for upload in uploads:
        total.add(round_.shape.read(memoryview(upload)[SEALED_SEED_BYTES:]))
    return total


class Progress(NamedTuple):
    """All that the helper remembers of one stage. It is secret."""

    answered: int = 0
    batch: bytes = b""  # A hash of the last round's request.
    answer: bytes = b""
    buffers: bytes = b""


@dataclass(frozen=True)
class Helper:
    key: X25519PrivateKey

    def answer(
        self, batch: Batch, pinned: bytes | None, progress: Progress
    ) -> tuple[Masks | BadSeeds, Progress]:
        """`pinned` is the terms of the run's first request, and `progress` that of this stage.

        Both must be on disk before the answer is sent: a second noise on one sum would average
        the first away, and a second batch would give away the difference.
        """
        round_, sealed = batch.round, batch.sealed
        if pinned not in (None, round_.terms.to_bytes()):
            raise PeerError("These are not the terms that the run began with. Start a new run.")
        request = hashlib.sha256(round_.info + b"".join(sorted(sealed))).digest()
        if round_.number == progress.answered and request == progress.batch:
            return Masks(total=progress.answer), progress
        if round_.number <= progress.answered:
            raise PeerError(
                f"Round {round_.number} was answered before, and takes no second batch."
            )
        if round_.number > progress.answered + 1:
            raise PeerError(f"Round {progress.answered + 1} comes before round {round_.number}.")
        if len(sealed) < round_.agreed.batch:
            raise PeerError(f"A batch of {len(sealed):,} is below {round_.agreed.batch:,}.")
        seeds, bad = self._opened(sealed, round_.info)
        if bad:
            return BadSeeds(places=bad), progress
        total, buffers = helper_noise(round_.agreed, round_.number, round_.words, progress.buffers)
        apply_masks(total, (_mask(seed, added=True) for seed in seeds))
        answer = bytes(total.to_bytes())
        if round_.number == round_.agreed.rounds:
            buffers = b""
        return Masks(total=answer), Progress(round_.number, request, answer, buffers)

    def _opened(self, sealed: Sequence[bytes], info: bytes) -> tuple[set[bytes], tuple[int, ...]]:
        seeds, bad = set[bytes](), []
        for place, each in enumerate(sealed):
            try:
                seed = SUITE.decrypt(each, self.key, info)
            except (InvalidTag, ValueError):  # The second is for a key of low order.
                seed = None
            if seed is None or seed in seeds:
                bad.append(place)
            else:
                seeds.add(seed)
        return seeds, tuple(bad)


def helper_noise(
    stage: StageTerms, number: int, words: int, buffers: bytes
) -> tuple[Vector, bytes]:
    """The helper's noise in one round, and its BLT buffers after it. The simulator calls it too.

    The sum is an integer, so rounding the noise is the same as rounding the noised sum, and the
    Gaussian accounting holds. A round that is shorter than an earlier one counts as padded.
    """
    vector = Shape(words, stage.bits, stage.scalars).zeros()
    if not stage.multiplier:
        return vector, b""
    seed = int.from_bytes(stage.rehearsal_key) if stage.rehearsal_key else None
    stream = Randomness(seed).stream("helper-noise", number)
    if stage.decays:
        held = np.frombuffer(buffers, "<f8").reshape(len(stage.decays), -1)
        held = np.pad(held, ((0, 0), (0, max(words - held.shape[1], 0))))
        # xₜ = wₜ − Σⱼ ωⱼSⱼ, then Sⱼ ← θⱼSⱼ + xₜ.
        noise = _standard_normal(held.shape[1], stream) - np.einsum("j,ji", stage.scales, held)
        buffers = (np.array(stage.decays)[:, None] * held + noise).astype("<f8").tobytes()
    else:
        noise = _standard_normal(words, stream)
    vector.words[:] = np.rint(noise[:words] * (stage.multiplier * stage.bound)) % 2.0**32
    return vector, buffers


def _standard_normal(count: int, stream: Stream) -> Reals:
    """By inversion. With 127 bits behind the magnitude, values reach 13 deviations."""
    words = stream.words(count)
    tail = ((words >> np.uint64(1)) + stream.uniform(count)) * math.ldexp(1, -64)
    return np.asarray(ndtri(tail) * np.where(words & np.uint64(1), 1.0, -1.0))


def _mask(seed: bytes, *, added: bool) -> Mask:
    """AES-256 in counter mode, from a counter of zero."""
    return Mask(seed + bytes(16), added)
