import pickle
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as some

from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.serializer import raw, tensor

TURN, KEY, HASH = wire.Turn(1, 2, 3), bytes(32), "0" * 64
MESSAGES = [
    (wire.UP, wire.Join("ward 7", KEY, KEY)),
    (wire.UP, wire.Poll(TURN)),
    (wire.UP, wire.Update(TURN, 2.0, True, False, (0.1, 0.2, 0.3))),
    (wire.UP, wire.Secure(TURN, 4)),
    (wire.DOWN, wire.Train(TURN, HASH, 5, KEY, 1.0, HASH, wire.Charge(1, 2, "{}"))),
    (wire.DOWN, wire.Finished(TURN, HASH)),
]


def read(frame, decoder):
    header, _ = wire.lengths(frame[: wire.PREFIX.size])
    return wire.decode(frame[wire.PREFIX.size :][:header], decoder)


def framed(header):
    return wire.PREFIX.pack(wire.MAGIC, wire.VERSION, len(header), 0) + header


@pytest.mark.parametrize(("decoder", "message"), MESSAGES)
def test_a_message_comes_back_whole_and_no_part_of_it_passes(decoder, message):
    frame = wire.head_of(message)
    assert read(frame, decoder) == message
    for end in range(len(frame)):
        with pytest.raises(wire.WireError):
            read(frame[:end], decoder)


def test_the_format_is_the_documented_one():
    assert wire.head_of(wire.Accept(TURN), 7) == (
        b"HUSH\0\2\0\x20\0\0\0\0\0\0\0\7" + b'{"type":"accept","turn":[1,2,3]}'
    )
    assert bytes(raw(torch.tensor([1.0]))) == b"\0\0\x80\x3f"


EDIT = some.tuples(some.integers(0, 400), some.integers(0, 8), some.binary(max_size=8))
TOKENS = some.sampled_from([b"[", b"{", b"-1", b"1e999", b"NaN", b"null", b'"\\ud800"', b"9" * 400])


@settings(max_examples=600)
@given(
    some.sampled_from(MESSAGES),
    some.lists(
        EDIT | some.tuples(some.integers(0, 200), some.integers(0, 3), TOKENS),
        min_size=1,
        max_size=4,
    ),
    some.booleans(),
)
def test_a_mangled_message_is_refused_or_is_a_valid_one(example, edits, in_header):
    decoder, message = example
    frame = bytearray(wire.head_of(message)[wire.PREFIX.size * in_header :])
    for place, length, other in edits:
        place %= len(frame) + 1
        frame[place : place + length] = other
    try:
        found = read(framed(frame) if in_header else frame, decoder)
    except wire.WireError:
        return
    assert read(wire.head_of(found), decoder) == found


@pytest.mark.parametrize(
    "frame",
    [
        pickle.dumps(torch.zeros(3)),
        wire.PREFIX.pack(wire.MAGIC, 1, 0, 0),
        wire.PREFIX.pack(wire.MAGIC, 2, 65535, 2**63),
        framed(b"[" * 4000),
        framed(b'{"a":' * 800),
        framed(b'{"type":"update","turn":[1,2,3],"weight":-1}'),
        framed(b'{"type":"update","turn":[1,2,3],"weight":1e999}'),
        framed(b'{"type":"alive","client":"another"}'),
        framed(b'{"type":"join","client":"\xff"}'),
    ],
    ids=range(9),
)
def test_what_is_no_message_is_refused_without_a_large_allocation(frame):
    tracemalloc.start()
    try:
        with pytest.raises(wire.WireError):
            read(frame, wire.UP)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_keep_their_bits(dtype):
    values = torch.tensor([[0.1, -0.0], [1e-42, float("inf")]], dtype=dtype)[:, 1]
    assert tensor(bytearray(raw(values)), dtype).numpy().tobytes() == values.numpy().tobytes()
