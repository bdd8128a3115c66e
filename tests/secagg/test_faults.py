"""A bad message costs its sender the round, and nobody else."""

from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace as altered
from secagg.stage import SHAPE, Stage, as_lists, flip, in_phase, integer_sum

from hushfed.secagg.client import Client
from hushfed.secagg.coordinator import aggregate
from hushfed.secagg.messages import (
    PeerError,
    Phase,
    Revealed,
    Unmask,
    decode_reply,
    decode_request,
    encode,
)
from hushfed.secagg.outcome import Aborted
from hushfed.secagg.vectors import Shape


def last_field(change):
    def spoil(_, message):
        *head, last = msgspec.msgpack.decode(encode(message))
        return msgspec.msgpack.encode([*head, change(last)])

    return spoil


SPOILERS = {
    "cut": lambda _, message: encode(message)[:-1],
    "empty": lambda *_: b"",
    "short": last_field(lambda data: data[:-1]),
    "long": last_field(lambda data: data + bytes(32)),
    "text": last_field(lambda data: "text"),
    "huge": lambda *_: b"\x92\xa8upload/1\xc6\xff\xff\xff\xff",
    "a request": lambda *_: encode(Unmask(b"")),
}


@pytest.mark.parametrize("phase", list(Phase))
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_malformed_reply_is_a_dropout(phase, spoiler):
    outcome = Stage(3, signed=True, up=in_phase(phase, SPOILERS[spoiler], only=0)).run()
    assert outcome.included == ((1, 2) if phase <= Phase.UPLOAD else (0, 1, 2))
    assert as_lists(outcome.total) == integer_sum(SHAPE, outcome.included)


@pytest.mark.parametrize("field", ["sealing", "masking"])
def test_a_key_of_low_order_is_a_dropout(field):
    weak = in_phase(Phase.KEYS, lambda _, keys: altered(keys, **{field: bytes(32)}), only=0)
    assert Stage(3, up=weak).run().included == (1, 2)


def test_repeats_strangers_and_late_replies_are_ignored_and_a_retry_counts_once():
    stage = Stage(4, up=in_phase(Phase.UPLOAD, lambda *_: None, only=0))

    def exchange(requests):
        yield from stage.replies[Phase.UPLOAD].items()  # Late, in the next phase.
        for member, sent in stage.exchange(requests):
            yield from [(member, sent[:-3]), (99, sent), (member, sent), (member, sent)]

    outcome = aggregate(stage.config, stage.invite, exchange)
    assert as_lists(outcome.total) == integer_sum(SHAPE, [1, 2, 3])


@pytest.mark.parametrize(("liars", "survived"), [(1, True), (3, True), (4, False)])
def test_bad_shares_are_survived_while_a_threshold_of_good_ones_remains(liars, survived):
    def lie(member, reply):
        if member not in [m for m in stage.group.members if m != 0][:liars]:
            return reply
        shares = [reply.shares[at : at + 32] for at in range(0, len(reply.shares), 32)]
        return Revealed(b"".join(flip(share, 5 + member) for share in shares))

    stage = Stage(10, drops={0: Phase.UPLOAD}, up=in_phase(Phase.UNMASK, lie))
    assert stage.group.sizing.threshold == 6
    outcome = stage.run()
    if survived:
        assert as_lists(outcome.total) == integer_sum(SHAPE, range(1, 10))
    else:
        assert isinstance(outcome, Aborted) and "too few sound shares" in outcome.reason


@settings(max_examples=25)
@given(st.sampled_from(Phase), st.integers(0, 10_000), st.integers(1, 255))
def test_a_damaged_request_is_refused_or_harmless(phase, where, change):
    def damage(member, request):
        data = bytearray(encode(request))
        data[where % len(data)] ^= change
        with suppress(PeerError):
            return decode_request(bytes(data))

    outcome = Stage(3, signed=True, down=in_phase(phase, damage, only=0)).run()
    assert as_lists(outcome.total) == integer_sum(SHAPE, outcome.included)


@pytest.mark.parametrize(
    "fields",
    [
        ["invite/2", 0, [0, 1], bytes(32)],
        ["invite/1", 0, [1, 1], bytes(32)],
        ["invite/1", 0, [2, 1], bytes(32)],
        ["invite/1", 0, [-1, 1], bytes(32)],
        ["invite/1", 0, [0, 1], bytes(31)],
        ["invite/1", 0, range(100_001), bytes(32)],
        ["invite/1", 0, [0, 1], bytes(32), "more"],
        ["upload/1", b""],
        [],
    ],
)
def test_a_malformed_request_is_the_peers_fault(fields):
    with pytest.raises(PeerError):
        decode_request(msgspec.msgpack.encode(fields, enc_hook=list))


@pytest.mark.parametrize("data", [b"\x91" * 100_000, b"\x91\xa2\xff\xfe", b"\x80\x04K\x01."])
@pytest.mark.parametrize("decode", [decode_request, decode_reply])
def test_nesting_bad_text_and_pickles_are_refused(decode, data):
    with pytest.raises(PeerError, match="malformed"):
        decode(data)


def test_a_missing_or_misshapen_vector_is_the_callers_fault_and_may_be_mended():
    stage = Stage(3, drops={0: Phase.UPLOAD})
    stage.run()
    client, inbox = stage.clients[0], stage.requests[Phase.UPLOAD][0]
    for vector in (None, Shape(5, 64, 1).zeros(), Shape(4, 32, 1).zeros()):
        with pytest.raises(ValueError, match="vector"):
            client.answer(inbox, vector)
    assert len(client.answer(inbox, SHAPE.zeros()).masked) == SHAPE.size


def test_the_signed_mode_cannot_start_without_identities():
    stage = Stage(3, signed=True)
    with pytest.raises(ValueError, match="identit"):
        Client(stage.config, 0)
    with pytest.raises(ValueError, match="identit"):
        aggregate(stage.config, stage.invite, stage.exchange)
