"""What the coordinator asks and a client replies, phase by phase.

A set of members is a bitmap over the group's seats, so none can be listed as both alive and
dropped. Records for several members are joined in seat order, so every size is known in advance.
"""

from enum import IntEnum
from itertools import pairwise
from typing import ClassVar

import msgspec

from hushfed.errors import RunError
from hushfed.secagg.shamir import SECRET_BYTES

KEY_BYTES = 32
HASH_BYTES = 32
SIGNATURE_BYTES = 64
SEALED_BYTES = 2 * SECRET_BYTES + 16
MOST_MEMBERS = 100_000


class PeerError(RunError):
    """The other side broke the protocol."""


class Phase(IntEnum):
    KEYS = 0
    SHARES = 1
    UPLOAD = 2
    CONFIRM = 3  # In the signed mode only.
    UNMASK = 4


class Message(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """Its tag carries the version of the protocol."""

    phase: ClassVar[Phase]


class Invite(Message, frozen=True, tag="invite/1"):
    phase = Phase.KEYS
    group: int
    members: tuple[int, ...]
    ring: bytes

    def __post_init__(self) -> None:
        if len(self.members) > MOST_MEMBERS:
            raise PeerError(f"A group has at most {MOST_MEMBERS:,} members.")
        if any(first >= second for first, second in pairwise((-1, *self.members))):
            raise PeerError("A group's members must be distinct, ascending and not negative.")
        expect_size(self.ring, KEY_BYTES, "The ring's key")


class Keys(Message, frozen=True, tag="keys/1"):
    phase = Phase.KEYS
    session: bytes
    sealing: bytes
    masking: bytes
    signature: bytes

    def __post_init__(self) -> None:
        expect_size(self.sealing, KEY_BYTES, "The sealing key")
        expect_size(self.masking, KEY_BYTES, "The masking key")

    @property
    def record(self) -> bytes:
        return self.sealing + self.masking + self.signature


class Roster(Message, frozen=True, tag="roster/1"):
    phase = Phase.SHARES
    present: bytes
    records: bytes


class Shares(Message, frozen=True, tag="shares/1"):
    phase = Phase.SHARES
    commitment: bytes
    sealed: bytes

    def __post_init__(self) -> None:
        expect_size(self.commitment, HASH_BYTES, "The seed's commitment")


class Inbox(Message, frozen=True, tag="inbox/1"):
    phase = Phase.UPLOAD
    present: bytes
    sealed: bytes


class Upload(Message, frozen=True, tag="upload/1"):
    phase = Phase.UPLOAD
    masked: bytearray  # So that it is masked where it lies.


class Confirm(Message, frozen=True, tag="confirm/1"):
    phase = Phase.CONFIRM
    present: bytes


class Signature(Message, frozen=True, tag="signature/1"):
    phase = Phase.CONFIRM
    signature: bytes


class Unmask(Message, frozen=True, tag="unmask/1"):
    phase = Phase.UNMASK
    present: bytes
    signers: bytes = b""
    signatures: bytes = b""


class Revealed(Message, frozen=True, tag="revealed/1"):
    phase = Phase.UNMASK
    shares: bytes


Request = Invite | Roster | Inbox | Confirm | Unmask
Reply = Keys | Shares | Upload | Signature | Revealed


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def decode_request(data: bytes) -> Request:
    try:
        return msgspec.msgpack.decode(data, type=Request)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise PeerError(f"The request is malformed: {str(error)[:200]!r}.") from None


def decode_reply(data: bytes) -> Reply:
    try:
        return msgspec.msgpack.decode(data, type=Reply)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise PeerError(f"The reply is malformed: {str(error)[:200]!r}.") from None


def framed_size(kind: type[Message], *lengths: int) -> int:
    """The encoded size of a message whose fields are bytes of these lengths."""
    headers = sum(2 if length < 2**8 else 3 if length < 2**16 else 5 for length in lengths)
    return 2 + len(str(kind.__struct_config__.tag)) + headers + sum(lengths)


def encoded_size(message: Message) -> int:
    if isinstance(message, Invite):
        return len(encode(message))
    return framed_size(type(message), *map(len, msgspec.structs.astuple(message)))


def expect_size(data: bytes | bytearray | memoryview, size: int, what: str) -> None:
    if len(data) != size:
        raise PeerError(f"{what} has {len(data):,} bytes, not {size:,}.")


def records(data: bytes, seats: list[int], size: int) -> dict[int, bytes]:
    """Cut joined records apart, one for each seat."""
    expect_size(data, len(seats) * size, "A list of records")
    return {seat: data[at * size : (at + 1) * size] for at, seat in enumerate(seats)}
