import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hushfed.randomness import Stream
from hushfed.secagg.encoding import (
    Encoding,
    PrecisionError,
    RangeError,
    clipped,
    unclipped,
)
from hushfed.secagg.vectors import Shape, Vector

KEY = bytes(32)


def steps(vector):
    return vector.words.view(f"i{vector.words.itemsize}").astype(float)


def unit(dimension, seed=0):
    values = np.random.default_rng(seed).standard_normal(dimension)
    return values / np.linalg.norm(values)


def with_scale(scaled_clip, dimension, conditional=True):
    return Encoding(
        dimension=dimension,
        clients=2,
        shape=Shape(dimension),
        scale=scaled_clip,
        bounds=(),
        clip=1.0,
        conditional=conditional,
    )


@pytest.mark.parametrize(
    ("scaled_clip", "dimension", "l2", "l1"),
    [
        (65536, 2**20, 65538.50385841899, 67111427.95102105),
        (4096, 2**20, 4128.434085703682, 4227516.503760571),
        (256, 2**20, 573.1038300343141, 328448.0),
        (4, 16, 5.0990195135927845, 20.396078054371138),
    ],
)
def test_sensitivities_match_the_reference_values(scaled_clip, dimension, l2, l1):
    encoding = with_scale(scaled_clip, dimension)
    assert (encoding.l2, encoding.l1) == pytest.approx((l2, l1), rel=1e-12)


@pytest.mark.parametrize("fraction", [-2.75, -0.001, 0.5, 1e6 + 0.1])
def test_rounding_is_unbiased(fraction):
    encoding = unclipped(100_001, 2)
    rounded = steps(encoding.encode(np.full(100_001, fraction / encoding.scale), [], Stream(KEY)))
    assert set(rounded) == {math.floor(fraction), math.ceil(fraction)}
    deviation = math.sqrt(fraction % 1 * (1 - fraction % 1) / len(rounded))
    assert rounded.mean() == pytest.approx(fraction, abs=4 * deviation, rel=0)


def test_conditional_rounding_keeps_a_bound_that_plain_rounding_passes():
    values, stream, bound = np.full(64, 1 / 8), Stream(KEY), with_scale(20, 64)

    def longest(encoding, order):
        vectors = (steps(encoding.encode(values, [], stream)) for _ in range(300))
        return max(np.linalg.norm(vector, order) for vector in vectors)

    plain = with_scale(20, 64, conditional=False)
    assert longest(bound, 2) <= bound.l2 < longest(plain, 2) <= plain.l2
    assert longest(bound, 1) <= bound.l1


@given(
    st.integers(1, 3000),
    st.floats(1e-6, 1e6),
    st.integers(2, 300),
    st.sampled_from([16, 32, 64]),
    st.sampled_from([1, -1]),
    st.booleans(),
)
def test_a_full_group_of_aligned_vectors_never_wraps(dimension, clip, clients, bits, sign, spike):
    encoding = clipped(dimension, clip, clients, bits=bits, conditional=True)
    values = (
        sign * clip * (np.eye(1, dimension)[0] if spike else np.ones(dimension) / dimension**0.5)
    )
    one = encoding.encode(values.astype(np.float32), [], Stream(KEY), rotation=KEY)
    assert np.linalg.norm(steps(one)) <= encoding.l2
    total, _ = encoding.decode(Vector(one.words * clients, one.scalars), rotation=KEY)
    rounding = math.sqrt(encoding.shape.words) / encoding.scale
    assert np.linalg.norm(total / clients - values) <= rounding + 1e-6 * clip


def test_the_scale_depends_on_public_numbers_and_not_on_the_clip():
    for clip in (0.003, 1.0, 77.0):
        assert clipped(2**20, clip, 1000, noise=6).scaled_clip == pytest.approx(65_536, rel=1e-15)
    assert clipped(2**20, 1.0, 1000).scaled_clip == (2**31 - 1001) // 1000


@pytest.mark.parametrize("bits", [16, 32])
def test_noise_has_its_headroom_and_its_variance(bits):
    dimension, clients, noise = 5000, 4, 30.0 if bits == 16 else 5000.0
    encoding = clipped(dimension, 2.0, clients, bits=bits, noise=noise, conditional=True)
    variance, stream = (noise * encoding.scaled_clip) ** 2 / clients, Stream(KEY)
    total = encoding.shape.zeros()
    for _ in range(clients):
        total.add(encoding.encode(np.zeros(dimension), [], stream, rotation=KEY, variance=variance))
    assert encoding.decode(total, rotation=KEY)[0].std() == pytest.approx(2 * noise, rel=0.04)
    assert np.abs(steps(total)).max() < 0.6 * 2 ** (bits - 1)


@pytest.mark.parametrize("dimension", [997, 7850, 100_003])
def test_rotation_pads_little_and_buys_precision(dimension):
    encoding = clipped(dimension, 1.0, 100, bits=16)
    assert dimension <= encoding.shape.words < 1.05 * dimension
    assert encoding.scaled_clip > 2.5 * 2**15 / 100 and encoding.wrap_probability == 2**-30
    vector = encoding.encode(unit(dimension), [], Stream(KEY), rotation=KEY)
    right, wrong = (encoding.decode(vector, rotation=key)[0] for key in (KEY, bytes([1] * 32)))
    assert np.linalg.norm(right - unit(dimension)) < 0.05 < np.linalg.norm(wrong - unit(dimension))


@pytest.mark.parametrize(
    ("clients", "bits", "noise"), [(5000, 16, 0), (40_000, 16, 0), (2, 32, 1e6)]
)
def test_useless_precision_is_refused(clients, bits, noise):
    with pytest.raises(PrecisionError, match="wider words"):
        clipped(10_000, 1.0, clients, bits=bits, noise=noise)


@pytest.mark.parametrize("value", [math.nan, math.inf, -1e300, 1e30])
@pytest.mark.parametrize("encoding", [unclipped(2, 3, bounds=[5]), clipped(2, 1, 3, bounds=[5])])
@pytest.mark.filterwarnings("error")
def test_nothing_is_saturated(encoding, value):
    with pytest.raises(RangeError):
        encoding.encode(np.array([0, value]), [1], Stream(KEY))
    with pytest.raises(RangeError, match="Scalar 0"):
        encoding.encode(np.zeros(2), [value], Stream(KEY))


def test_the_slack_of_a_float32_clip_is_taken_off():
    encoding = clipped(1, 1.0, 1000)
    assert steps(encoding.encode(np.array([1.00005]), [], Stream(KEY))) == [encoding.scaled_clip]


@pytest.mark.parametrize("clients", [2, 511, 512, 1023, 1024])
def test_scalars_keep_64_bits_beside_narrow_words(clients):
    bounds = [2.0**30, 1e9, 0.5, 1e6]
    encoding = clipped(1, 1.0, clients, bits=16, conditional=clients < 1000, bounds=bounds)
    sent = [2.0**30, 999_999_937, -0.5, -0.123456]
    one = encoding.encode(np.zeros(1), sent, Stream(KEY), rotation=KEY)
    _, scalars = encoding.decode(Vector(one.words, one.scalars * clients), rotation=KEY)
    assert (scalars[:3] / clients).tolist() == sent[:3]
    assert scalars[3] / clients == pytest.approx(sent[3], abs=1e-9)


def test_one_stream_key_gives_the_same_integers():
    encoding = clipped(100, 1.0, 10, noise=1, conditional=True)
    first, again, other = (
        encoding.encode(unit(100), [], Stream(key), variance=1e6).to_bytes()
        for key in (KEY, KEY, bytes([1] * 32))
    )
    assert first == again != other


@pytest.mark.parametrize("bits", [16, 32])
@pytest.mark.parametrize("quarters", range(4))
def test_a_lying_client_cannot_widen_what_an_honest_one_moves(bits, quarters):
    """It pushes the sum to an edge of the words, where noise added later would not hide a jump."""

    def moved(encoding):
        total = encoding.shape.zeros()
        total.words[:], total.scalars[:] = quarters << (bits - 2), quarters << 62
        before = encoding.decode(total, rotation=KEY)
        total.add(encoding.encode(unit(500), [-1], Stream(KEY), rotation=KEY))
        after = encoding.decode(total, rotation=KEY)
        values, scalars = (np.linalg.norm(a - b) for a, b in zip(after, before, strict=True))
        return max(values * encoding.scale / encoding.l2, scalars)

    assert moved(clipped(500, 1.0, 10, bits=bits, conditional=True, bounds=[1])) <= 1
    assert (moved(clipped(500, 1.0, 10, bits=bits, bounds=[1])) > 100) == (quarters == 2)
