"""One group's public facts, which each side derives for itself: seats, graph and checks."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache

import msgspec
import numpy as np
from numpy.typing import NDArray

from hushfed.randomness import Stream
from hushfed.secagg.messages import (
    KEY_BYTES,
    SIGNATURE_BYTES,
    Invite,
    PeerError,
    Phase,
    expect_size,
)
from hushfed.secagg.sizing import Policy, Sizing, size_group
from hushfed.secagg.vectors import Shape

Seats = NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class SumConfig:
    """What every key is bound to. Parties that differ in any of it share no key."""

    policy: Policy
    shape: Shape
    run: str
    round: int
    context: bytes
    """A hash of the model and the plan, which a client computes from what it trains with."""

    @property
    def phases(self) -> list[Phase]:
        return [phase for phase in Phase if self.policy.signed or phase != Phase.CONFIRM]

    @property
    def signature_size(self) -> int:
        return SIGNATURE_BYTES if self.policy.signed else 0

    @property
    def record_size(self) -> int:
        return 2 * KEY_BYTES + self.signature_size


class Group:
    """The members on a ring, in an order drawn from the invitation's key. A place is a seat."""

    def __init__(self, config: SumConfig, invite: Invite, sizing: Sizing) -> None:
        self.config, self.sizing = config, sizing
        order = np.argsort(Stream(invite.ring).words(sizing.clients), kind="stable")
        self.members = [invite.members[at] for at in order.tolist()]
        self.seats = {member: seat for seat, member in enumerate(self.members)}
        # The sizing stands for the policy, whose shares one side may hold as 0 and one as 0.0.
        bound = (
            config.run,
            config.round,
            config.context,
            config.shape,
            config.policy.signed,
            sizing,
        )
        self.session = hashlib.sha256(msgspec.msgpack.encode((invite, bound))).digest()

    def everyone(self) -> Seats:
        return np.ones(self.sizing.clients, bool)

    def members_at(self, seats: Seats) -> tuple[int, ...]:
        return tuple(sorted(self.members[seat] for seat in np.flatnonzero(seats).tolist()))

    def holders(self, seat: int, present: Seats) -> list[int]:
        """Those present who hold this seat's shares. It holds theirs in turn."""
        if self.sizing.complete:
            return np.flatnonzero(present).tolist()
        reach = self.sizing.neighbours // 2
        near = np.sort(np.arange(seat - reach, seat + reach + 1) % self.sizing.clients)
        return list(near[present[near] & (near != seat)].tolist())

    def neighbours(self, seat: int, present: Seats) -> list[int]:
        return [holder for holder in self.holders(seat, present) if holder != seat]

    def count_holders(self, present: Seats) -> NDArray[np.int64]:
        """For every seat at once, how many of its holders are present."""
        if self.sizing.complete:
            return np.full(len(present), present.sum())
        ahead = self._ahead(present)
        return ahead + np.roll(ahead, self.sizing.neighbours // 2 + 1)

    def shortfall(self, present: Seats) -> str | None:
        """Why the round must not go on with these members, if it must not."""
        sizing, count = self.sizing, int(present.sum())
        if count < sizing.floor:
            return f"{count} of {sizing.clients} clients remain, and {sizing.floor} are needed"
        if sizing.complete:
            return None
        if self.count_holders(present)[present].min() < sizing.threshold:
            return f"a client has fewer than {sizing.threshold} neighbours left"
        if np.count_nonzero(self._ahead(present)[present] == 0) > 1:
            return "the dropouts cut the ring in two, and the sum of each part would show"
        return None

    def pack(self, seats: Seats) -> bytes:
        return np.packbits(seats).tobytes()

    def unpack(self, bitmap: bytes) -> Seats:
        expect_size(bitmap, bitmap_size(self.sizing.clients), "A list of members")
        seats = np.unpackbits(np.frombuffer(bitmap, np.uint8)).astype(bool)
        if seats[self.sizing.clients :].any():
            raise PeerError("A list of members names a seat that the group does not have.")
        return seats[: self.sizing.clients]

    def _ahead(self, present: Seats) -> NDArray[np.int64]:
        """How many are present among each seat's neighbours on one side."""
        reach = self.sizing.neighbours // 2
        running = np.cumsum(np.concatenate([present, present[:reach]]), dtype=np.int64)
        return running[reach:] - running[:-reach]


@lru_cache(maxsize=8)  # The clients of a simulation derive one group a thousand times.
def form_group(config: SumConfig, invite: Invite) -> Group | None:
    sizing = size_group(len(invite.members), config.policy)
    return Group(config, invite, sizing) if sizing else None


def bitmap_size(clients: int) -> int:
    return -(-clients // 8)
