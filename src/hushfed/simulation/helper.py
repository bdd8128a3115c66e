"""A helper in this process: the whole protocol, or its twin without the masks."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from hushfed.rounds.helper_sum import HelperSum, stage_terms
from hushfed.rounds.plan import Plan
from hushfed.runs.checkpoint import Arrays
from hushfed.secagg.helper import (
    SEALED_SEED_BYTES,
    Batch,
    Helper,
    HelperTerms,
    Masks,
    Progress,
    StageTerms,
    helper_noise,
    masked_upload,
)
from hushfed.secagg.vectors import Vector
from hushfed.updates.clipping import Uploads

BUFFERS = "helper_buffers"


class SimulatedHelper:
    """Of one stage. It gives the sums that a real helper gives in a rehearsal."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._buffers = plan, b""

    def kept(self) -> Arrays:
        return {BUFFERS: np.frombuffer(self._buffers, "<f8")} if self._buffers else {}

    def restore(self, kept: Arrays) -> None:
        self._buffers = kept[BUFFERS].tobytes() if BUFFERS in kept else b""

    def sum(self, secure: HelperSum, blocks: Iterable[Uploads]) -> tuple[Vector, int]:
        """With the helper's noise, and how many answers are in it."""
        vectors = (secure.vector(block, at) for block in blocks for at in range(len(block.members)))
        options = self._plan.spec.secure_aggregation
        if options and options.masks:
            return self._masked_sum(secure, vectors)
        words, count = secure.encoding.shape.words, 0
        total, self._buffers = helper_noise(self._stage, secure.round, words, self._buffers)
        for vector in vectors:
            total.add(vector)
            count += 1
        return total, count

    @cached_property
    def _stage(self) -> StageTerms:
        """A simulation may be resumed with more rounds, so none is its last."""
        return stage_terms(self._plan, rounds=2**32 - 1)

    def _masked_sum(self, secure: HelperSum, vectors: Iterable[Vector]) -> tuple[Vector, int]:
        helper = Helper(X25519PrivateKey.generate())
        terms = HelperTerms(run=bytes(32), stages=(self._stage,))
        key = helper.key.public_key().public_bytes_raw()
        round_ = secure.round_in(terms, None, secure.round, bytes(32))
        total, seeds = secure.zeros(), []
        for vector in vectors:
            upload = masked_upload(round_, vector, key)
            total.add(round_.shape.read(memoryview(upload)[SEALED_SEED_BYTES:]))
            seeds.append(upload[:SEALED_SEED_BYTES])
        batch = Batch(round=round_, seeds=b"".join(seeds))
        masks, after = helper.answer(batch, None, Progress(secure.round - 1, buffers=self._buffers))
        assert isinstance(masks, Masks)
        total.add(round_.shape.read(masks.total))
        self._buffers = after.buffers
        return total, len(seeds)
