"""The wire format: a fixed prefix, a typed JSON header, and raw bytes.

Both lengths are in the prefix, so each is judged before anything is allocated for it.
docs/protocol.md is its specification.
"""

import struct
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from hushfed.errors import RunError
from hushfed.spec.stages import StageName

ROUTE, MEDIA_TYPE = "/exchange", "application/vnd.hushfed"
MAGIC, VERSION = b"HUSH", 2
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
StageKey = Literal["scale", "train", "evaluate"]  # "train" stands for the run's own rounds.
Code = Literal["denied", "revoked", "withdrawn", "malformed", "slow"]
Reason = Literal["counted", "late", "full", "not-your-turn", "busy", "other-run"]
IGNORABLE = "_"  # A key that begins with it may be ignored. Any other unknown key is refused.
NAMED_BY_USERS = ("ranges", "categories", "inputs")  # Their keys are no part of the protocol.


class WireError(RunError):
    """What arrived is no message of this format."""


class VersionError(WireError):
    """The other side speaks another version of it."""

    def __init__(self, version: int) -> None:
        super().__init__(
            f"One side speaks protocol {version} and the other {VERSION}. Upgrade the older."
        )
        self.version = version


class DeniedError(RunError):
    """The sender is not, or no longer, one of the run's clients."""

    def __init__(self, why: str, code: Code = "denied") -> None:
        super().__init__(why)
        self.code = code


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
    """Asks for a file that the terms or `Finished` list, by its hash."""

    file: Hash


class CheckIn(Message, frozen=True, tag="check-in"):
    """Asks for a place. `ready` has each stage that it would join, from which round on."""

    terms: Hash
    ready: dict[StageKey, Number]
    stays: bool = False  # It will come back when it is told to.


class Poll(Message, frozen=True):
    after: Turn
    eligible: bool = True  # As the device says. Its rows have no part in this.
    terms: Hash | None = None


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


class Answer(Message, frozen=True):
    """To a `Place`. The payload is as an `Update`'s, or with a helper the masked upload."""

    terms: Hash
    stage: StageKey
    round: Number
    weight: Annotated[float, Meta(ge=0, le=2**40)] = 1.0
    counted: bool = True
    clipped: bool = False
    scores: tuple[float, float, float] | None = None

    def as_update(self) -> Update:
        return Update(Turn(0, self.round, 0), self.weight, self.counted, self.clipped, self.scores)


class Secure(Message, frozen=True):
    """The payload is so many members' public identities, then a message of secure aggregation."""

    turn: Turn
    identities: Number = 0


class Noted(Message, frozen=True):
    """The answer where there is nothing to do. To `Join` and `Fetch` it comes with a payload."""

    idle_seconds: Seconds


class Refusal(Message, frozen=True):
    reason: str
    code: Code = "denied"


class ComeBack(Message, frozen=True, tag="come-back"):
    reason: Reason
    seconds: Seconds


class Invite(Message, frozen=True):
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


class Words(Struct, frozen=True, forbid_unknown_fields=True):
    """How values become the words of a sum with a helper that adds no noise."""

    scale: float
    conditional: bool
    bounds: tuple[float, ...]


class Place(Message, frozen=True):
    """In a check-in round, and held for `seconds`. The payload is what the query broadcasts."""

    terms: Hash
    stage: StageKey
    round: Number
    seconds: Annotated[float, Meta(ge=0)]
    member: Number  # It keys a rehearsal's noise, and is 0 in a real run.
    key: Key
    clip: Annotated[float, Meta(gt=0)] | None
    head: Hash
    charge: Charge | None
    query: QueryHead
    words: Words | None = None

    def as_train(self) -> Train:
        turn, stage = Turn(self.round, self.round, 0), stage_of(self.stage)
        asked = (self.member, self.key, self.clip, self.head, self.charge, self.query)
        return Train(turn, self.terms, *asked, stage)


class Listed(Struct, frozen=True, forbid_unknown_fields=True):
    """A file that `Fetch` gives."""

    name: Annotated[str, Meta(max_length=MOST_NAME)]
    sha256: Hash
    size: Number


class Finished(Message, frozen=True):
    """Under [personalisation] the payload is the last model."""

    turn: Turn
    head: Hash
    files: tuple[Listed, ...] = ()


Reply = Accept | Decline | Update | Secure
Task = Invite | Train | Secure | Finished
Up = Join | Fetch | Poll | Alive | Withdraw | CheckIn | Answer | Reply
Down = Noted | Refusal | Place | ComeBack | Task
UP: msgspec.json.Decoder[Up] = msgspec.json.Decoder(Up)
DOWN: msgspec.json.Decoder[Down] = msgspec.json.Decoder(Down)
M = TypeVar("M")


def key_of(stage: StageName | None) -> StageKey:
    return stage or "train"


def stage_of(key: StageKey) -> StageName | None:
    return None if key == "train" else key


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
        raise VersionError(version)
    if header > MOST_HEADER:
        raise WireError(f"The header has {header:,} bytes, over the limit of {MOST_HEADER:,}.")
    return header, payload


def upgrade_notice() -> bytes:
    """A refusal as protocol 1 has it, so that its clients show the reason."""
    reason = (
        f"This client speaks protocol 1, and the coordinator {VERSION}. Upgrade hushfed, and run "
        "the same command again: its state folder stays valid."
    )
    header = msgspec.json.encode({"type": "refusal", "reason": reason})
    return PREFIX.pack(MAGIC, 1, len(header), 0) + header


def without_ignorable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(without_ignorable, value))
    if not isinstance(value, dict):
        return value
    kept = ((key, inner) for key, inner in value.items() if not key.startswith(IGNORABLE))
    return {
        key: inner if key in NAMED_BY_USERS else without_ignorable(inner) for key, inner in kept
    }


def decode(header: Buffer, decoder: msgspec.json.Decoder[M]) -> M:
    try:
        if b'"_' in bytes(header):
            header = msgspec.json.encode(without_ignorable(msgspec.json.decode(header)))
        return decoder.decode(header)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise WireError(f"The header is malformed: {str(error)[:200]!r}.") from None
