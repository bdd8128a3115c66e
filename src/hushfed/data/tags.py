"""A number for each id, which stands for it in every draw that is the unit's own."""

import re
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives import hashes

from hushfed.data.clients import Array, Indices
from hushfed.randomness import Words, client_words

WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,18}")


@dataclass(frozen=True)
class Tags:
    """Clients are numbered by position, so a seed from a number would depend on who else exists."""

    by_number: Indices | None = None  # None for made-up clients, whose numbers are their ids.

    def select(self, clients: Indices) -> "Tags":
        return Tags(clients if self.by_number is None else self.by_number[clients])

    def seeds(self, key: bytes, clients: Indices) -> Words:
        if self.by_number is None:
            return client_words(key, clients)
        # A real client has one tag, under whichever number the coordinator gives it.
        return client_words(key, self.by_number.take(clients, mode="clip"))


NUMBERS = Tags()


def tags_of(ids: Array) -> Indices:
    """Each depends on that id alone, and is the same for 7, 7.0 and "7"."""
    if np.can_cast(ids.dtype, np.int64) and ids.dtype != np.bool_:
        return ids.astype(np.int64)
    return np.fromiter(map(_tag, ids.tolist()), np.int64, len(ids))


def _tag(name: object) -> int:
    if isinstance(name, float) and name.is_integer():
        name = int(name)
    text = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
    if WHOLE_NUMBER.fullmatch(text) and -(2**63) <= int(text) < 2**63:
        return int(text)
    digest = hashes.Hash(hashes.SHA256())
    digest.update(text.encode(errors="replace"))
    return int.from_bytes(digest.finalize()[:8], signed=True)
