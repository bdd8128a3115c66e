import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hushfed.updates.codec import Codec

CODECS = st.builds(
    Codec,
    dimension=st.integers(3, 700),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    exact=st.integers(0, 2),
    top_k=st.none() | st.floats(1e-6, 0.5),
    bits=st.none() | st.integers(1, 16),
)


def codec(dimension, **options):
    return Codec(dimension=dimension, dtype=torch.float32, **options)


@given(CODECS, st.integers(0, 99), st.sampled_from([0.0, 0.5, 0.99, 1.0]), st.floats(1e-6, 1))
def test_the_bytes_hold_what_a_simulation_sums_also_after_a_clip(codec, seed, zeros, shrink):
    rng = np.random.default_rng(seed)
    values = rng.standard_t(2, codec.dimension) * (rng.random(codec.dimension) >= zeros)
    sent, _ = codec.compress(torch.from_numpy(values).to(codec.dtype), rng)
    message = codec.encode(sent * shrink)
    assert len(message) == codec.nbytes
    torch.testing.assert_close(codec.decode(message), sent * shrink, rtol=1e-6, atol=0)
    lossy = codec.dimension - codec.exact
    assert sent[lossy:].tolist() == pytest.approx(values[lossy:])


def test_a_message_worked_out_by_hand():
    row = torch.tensor([0, 3, 0, 0, 0, 0, -1, 0.0])
    # Positions 1 and 6: low bits 01 and 10, then marks at 0 + 0 and 1 + 1. Levels 3 and 1 of 0..3.
    message = bytes([0b1001, 0b101]) + np.array(3, "<f4").tobytes() + bytes([0b0111])
    assert codec(8, top_k=0.25, bits=2).encode(row) == message
    assert codec(8, top_k=0.25, bits=2).decode(message).tolist() == row.tolist()
    assert codec(8).encode(row) == row.numpy().astype("<f4").tobytes()


def test_top_k_sends_the_largest_sizes_and_leaves_the_rest():
    row = torch.tensor([1, -5, 2, 4, -3, 0.5])
    sent, left = codec(6, top_k=1 / 3).compress(row, np.random.default_rng(0))
    assert sent.tolist() == [0, -5, 0, 4, 0, 0]
    assert left.tolist() == [1, 0, 2, 0, -3, 0.5]


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_rounding_has_no_bias_and_stays_within_a_step(bits):
    values, copies = torch.tensor([1, -0.7, 0.31, 0.02]), 20_000
    sent, _ = codec(4 * copies, bits=bits).compress(values.repeat(copies), np.random.default_rng(0))
    errors, step = sent.view(copies, 4) - values, 2 / max(2**bits - 2, 1)
    assert errors.abs().max() < step
    assert errors.mean(0).abs().max() < 4 * step / 2 / copies**0.5
    assert len(sent.unique()) <= 2**bits


@pytest.mark.parametrize("options", [{"bits": 1}, {"top_k": 0.1}, {"top_k": 0.1, "bits": 4}])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_stays_so_and_can_be_rejected(options, value):
    row, some = torch.arange(40.0).index_fill(0, torch.tensor([3]), value), codec(40, **options)
    sent, _ = some.compress(row, np.random.default_rng(0))
    assert not sent.isfinite().all()
    assert not some.decode(some.encode(row)).isfinite().all()


@given(CODECS, st.integers(0, 99))
def test_a_damaged_message_is_refused_or_gives_a_row_of_the_right_size(codec, seed):
    rng = np.random.default_rng(seed)
    message = bytearray(codec.encode(torch.from_numpy(rng.normal(size=codec.dimension))))
    for wrong in (message[:-1], message + b"\0", b""):
        with pytest.raises(ValueError, match="bytes"):
            codec.decode(bytes(wrong))
    message[rng.integers(len(message))] = rng.integers(256)
    try:
        row = codec.decode(bytes(message))
    except ValueError as error:
        row = str(error)
    assert "positions" in row if isinstance(row, str) else row.shape == (codec.dimension,)


@pytest.mark.parametrize(
    "positions", [(0b11, 0b00011), (0b01, 0b00011), (0b11, 0b10001), (0, 0b111), (0, 0b1)]
)
def test_positions_that_repeat_or_lie_outside_or_are_miscounted_are_refused(positions):
    some = codec(7, top_k=2 / 7)  # One low bit, and five marks.
    assert some.decode(bytes([0b01, 0b10001]) + bytes(8)).shape == (7,)
    with pytest.raises(ValueError, match="positions"):
        some.decode(bytes(positions) + bytes(8))
