"""The wire format: a fixed prefix, a typed JSON header, and raw bytes.

Both lengths are in the prefix, so each is judged before anything is allocated for it.
"""

import struct
from typing import Annotated, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from hushfed.errors import RunError
from hushfed.spec.stages import StageName

ROUTE, MEDIA_TYPE = "/exchange", "application/vnd.hushfed"
MAGIC, VERSION = b"HUSH", 1
PREFIX = struct.Struct(">4sHHQ")  # Magic, version, the header's length and the payload's.
MOST_HEADER = 4096
MOST_NAME = 200
MOST_EXTRA = 1 << 24  # Of a payload that is no model: the terms, or a step of secure aggregation.
LAST = 2**53

Number = Annotated[int, Meta(ge=0, le=LAST)]
Hash = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Key = Annotated[bytes, Meta(min_length=32, max_length=32)]
Seconds = Annotated[float, Meta(ge=0.1, le=1e7)]
ValueType = Literal["float32", "float64", "int64", "int32", "uint8", "bool"]
Buffer = bytes | bytearray | memoryview


class WireError(RunError):
    """What arrived is no message of this format."""


class CheatError(RunError):
    """The coordinator has left the plan or the protocol."""

    def __init__(self, how: str) -> None:
        super().__init__(
            f"Refused: the coordinator {how}. Nothing was sent in answer. Tell the operator, and "
            "keep the state folder."
        )


class Turn(NamedTuple):
    """Names one request of the coordinator. Turns only ever rise."""

    start: Number  # It rises with each stage and each restart, after which a round may come again.
    round: Number
    step: Number


class Message(Struct, frozen=True, forbid_unknown_fields=True, tag=str.lower):
    pass


class Join(Message, frozen=True):
    """Binds the sender's credential to an invitation. It may be repeated."""

    client: Annotated[str, Meta(max_length=MOST_NAME)]
    secret: Key
    identity: Key


class Fetch(Message, frozen=True):
    """Asks for the model that the run starts from."""


class Poll(Message, frozen=True):
    after: Turn
    eligible: bool = True  # As the device says. Its rows have no part in this.


class Alive(Message, frozen=True):
    pass


class Withdraw(Message, frozen=True):
    pass


class Accept(Message, frozen=True):
    turn: Turn


class Decline(Message, frozen=True):
    """It gives no reason: a low battery and too few rows look the same."""

    turn: Turn


class Update(Message, frozen=True):
    """The payload is the update, in the model's layout."""

    turn: Turn
    weight: Annotated[float, Meta(ge=0, le=2**40)] = 1.0
    counted: bool = True
    clipped: bool = False
    scores: tuple[float, float, float] | None = None


class Secure(Message, frozen=True):
    """The payload is so many members' public identities, then a message of secure aggregation."""

    turn: Turn
    identities: Number = 0


class Noted(Message, frozen=True):
    """The answer where there is nothing to do. To `Join` and `Fetch` it comes with a payload."""

    idle_seconds: Seconds


class Refusal(Message, frozen=True):
    reason: str


class CheckIn(Message, frozen=True):
    turn: Turn
    stage: StageName | None = None


class Charge(Struct, frozen=True, forbid_unknown_fields=True):
    """The ledger's row that pays for a round, from which a client works out the head."""

    count: Annotated[int, Meta(ge=1, le=LAST)]
    row: Annotated[int, Meta(ge=2, le=LAST)]
    body: str


class Shaped(Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(max_length=MOST_NAME)]
    type: ValueType
    shape: Annotated[tuple[Annotated[int, Meta(ge=0, le=2**40)], ...], Meta(max_length=8)]


class QueryHead(Struct, frozen=True, forbid_unknown_fields=True):
    """The length and type of the answer, and the tensors that follow each other in the payload."""

    length: Annotated[int, Meta(ge=1, le=2**30)]
    type: Literal["float32", "float64"]
    tensors: tuple[Shaped, ...]


class Train(Message, frozen=True):
    """The payload is what the query broadcasts. For FedAvg that is the model, and has no head."""

    turn: Turn
    terms: Hash
    member: Number
    key: Key
    clip: Annotated[float, Meta(gt=0)] | None
    head: Hash  # The ledger's, before the charge.
    charge: Charge | None
    query: QueryHead | None = None
    stage: StageName | None = None  # For a round before or after the run's own.


class Finished(Message, frozen=True):
    """Under [personalisation] the payload is the last model."""

    turn: Turn
    head: Hash


Reply = Accept | Decline | Update | Secure
Task = CheckIn | Train | Secure | Finished
Up = Join | Fetch | Poll | Alive | Withdraw | Reply
Down = Noted | Refusal | Task
UP: msgspec.json.Decoder[Up] = msgspec.json.Decoder(Up)
DOWN: msgspec.json.Decoder[Down] = msgspec.json.Decoder(Down)
M = TypeVar("M")


def head_of(message: Message, payload_size: int = 0) -> bytes:
    """All of a frame that comes before its payload."""
    header = msgspec.json.encode(message)
    return PREFIX.pack(MAGIC, VERSION, len(header), payload_size) + header


def lengths(prefix: Buffer) -> tuple[int, int]:
    """Of the header and the payload."""
    if len(prefix) != PREFIX.size or prefix[: len(MAGIC)] != MAGIC:
        raise WireError("This is no hushfed message.")
    _, version, header, payload = PREFIX.unpack(prefix)
    if version != VERSION:
        raise WireError(
            f"One side speaks wire format {version} and the other {VERSION}. Upgrade the older."
        )
    if header > MOST_HEADER:
        raise WireError(f"The header has {header:,} bytes, over the limit of {MOST_HEADER:,}.")
    return header, payload


def decode(header: Buffer, decoder: msgspec.json.Decoder[M]) -> M:
    try:
        return decoder.decode(header)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise WireError(f"The header is malformed: {str(error)[:200]!r}.") from None
