"""Secure aggregation among simulated clients."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from hushfed.data.clients import Indices
from hushfed.randomness import Randomness, client_words
from hushfed.rounds.secure_sum import SecureSum
from hushfed.secagg.local import Drops, aggregate_locally
from hushfed.secagg.messages import Phase
from hushfed.secagg.outcome import Bytes, Outcome
from hushfed.secagg.twin import aggregate_unmasked
from hushfed.secagg.vectors import Vector
from hushfed.updates.clipping import Uploads

Training = Callable[[Indices], Iterator[Uploads]]


def hidden_sums(sums: Sequence[SecureSum], train: Training, drops: Drops) -> list[Outcome]:
    """Clients train when their upload is due, a block at a time."""
    outcomes = []
    for secure in sums:
        options = secure.plan.spec.secure_aggregation
        run = aggregate_locally if options and options.masks else aggregate_unmasked
        outcomes.append(run(secure.terms, secure.invite, partial(_vectors, secure, train), drops))
    return outcomes


def before_upload(leaving: Indices, seed: int | None, round_number: int) -> Drops:
    """For clients whose update never arrives, the phase that each is the first to miss."""
    words = client_words(Randomness(seed).key("leaving", round_number), leaving)
    return dict(zip(leaving.tolist(), map(Phase, (words % 3).tolist()), strict=True))


def traffic_of(outcomes: Sequence[Outcome]) -> Bytes:
    """The protocol's messages, without the model."""
    phases = [phase for outcome in outcomes for phase in outcome.traffic.values()]
    return Bytes(sum(p.down for p in phases), sum(p.up for p in phases))


def _vectors(
    secure: SecureSum, train: Training, members: list[int]
) -> Iterator[tuple[int, Vector]]:
    for uploads in train(np.array(members, dtype=np.int64)):
        for place, member in enumerate(uploads.members.tolist()):
            if (vector := secure.vector(uploads, place)) is not None:
                yield member, vector
