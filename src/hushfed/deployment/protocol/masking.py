"""A check-in round as a sum with a helper, which coordinator and client must work out alike."""

import hashlib
import struct

from hushfed.deployment.protocol import wire
from hushfed.rounds.helper_sum import HelperSum
from hushfed.secagg.helper import HelperRound, HelperTerms


def helper_round(
    terms: HelperTerms, secure: HelperSum, place: wire.Place, payload: wire.Buffer
) -> HelperRound:
    """Bound to the query, so that the answers to two different ones cannot be summed."""
    context = hashlib.sha256(place.key + struct.pack("<d", place.clip or 0.0))
    context.update(payload)
    return secure.round_in(terms, wire.stage_of(place.stage), place.round, context.digest())


def words_of(secure: HelperSum) -> wire.Words | None:
    """None where the helper adds noise: there a client takes no scale from the coordinator."""
    if secure.plan.spec.helper_adds_noise:
        return None
    return wire.Words(secure.encoding.scale, secure.encoding.conditional, secure.encoding.bounds)
