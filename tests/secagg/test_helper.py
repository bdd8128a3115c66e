"""Secure aggregation with a helper: its sums, its refusals and its noise."""

import hashlib
import os
import struct

import msgspec
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand
from msgspec.structs import replace
from scipy import linalg, stats

from hushfed.randomness import Stream
from hushfed.secagg.encoding import PrecisionError, helper_bound, within_bound
from hushfed.secagg.helper import (
    SUITE,
    BadSeeds,
    Batch,
    Helper,
    HelperRound,
    HelperTerms,
    Progress,
    StageTerms,
    batch_of,
    helper_noise,
    masked_upload,
    unmasked_sum,
)
from hushfed.secagg.messages import PeerError
from hushfed.secagg.vectors import Vector

HELPER = Helper(X25519PrivateKey.from_private_bytes(bytes(range(32))))
KEY = HELPER.key.public_key().public_bytes_raw()
NOISED = {"bound": 1000, "multiplier": 2.0}
BLT = NOISED | {"decays": (0.99, 0.5), "scales": (0.1, 0.4)}


def round_of(words=50, **stage):
    stages = (StageTerms(**{"rounds": 3, "batch": 4} | stage), StageTerms(rounds=3, batch=4))
    terms = HelperTerms(run=b"r" * 32, stages=stages)
    return HelperRound(terms=terms, stage=0, number=1, words=words, context=b"q" * 32)


def zeros(round_, count=4):
    return [masked_upload(round_, round_.shape.zeros(), KEY) for _ in range(count)]


def ask(round_, uploads, progress=None, pinned=None):
    return HELPER.answer(batch_of(round_, uploads), pinned, progress or Progress())


@pytest.mark.parametrize(("bits", "scalars"), [(32, 0), (32, 4), (64, 4), (16, 1)])
def test_the_sum_is_the_plain_one(bits, scalars):
    round_, rng = round_of(70_001, bits=bits, scalars=scalars), np.random.default_rng(0)
    vectors = [round_.shape.read(rng.bytes(round_.shape.size)) for _ in range(5)]
    uploads = [masked_upload(round_, vector, KEY) for vector in vectors]
    total = unmasked_sum(round_, uploads, ask(round_, uploads)[0])
    for found, parts in zip(total, zip(*vectors, strict=True), strict=True):
        assert np.array_equal(found, np.sum(parts, axis=0, dtype=found.dtype))
    assert len(uploads[0]) == round_.upload_size <= 70_001 * bits // 8 + 200


def test_the_coordinators_view_of_an_upload_is_uniform_and_fresh():
    first, second = zeros(round_of(100_000, scalars=2), 2)
    counts = np.bincount(np.frombuffer(first[80:], np.uint8), minlength=256)
    assert stats.chisquare(counts).pvalue > 1e-9
    assert first[:80] != second[:80]
    assert first[-16:] != second[-16:]


def test_an_upload_opens_by_rfc_9180_and_the_documented_layout():
    def extract(suite, salt, label, secret):
        return HKDF.extract(SHA256(), salt, b"HPKE-v1" + suite + label + secret)

    def expand(suite, key, label, info, size):
        labelled = size.to_bytes(2) + b"HPKE-v1" + suite + label + info
        return HKDFExpand(SHA256(), size, labelled).derive(key)

    round_ = replace(round_of(3, **BLT), number=2)
    upload = masked_upload(
        round_, Vector(np.array([7, 0, 2**32 - 1], "<u4"), np.zeros(0, "<u8")), KEY
    )
    terms = b"r" * 32 + b"\x02"
    terms += struct.pack("<IIIBBBB5d", 3, 4, 1000, 32, 0, 2, 0, 2.0, 0.99, 0.5, 0.1, 0.4)
    terms += struct.pack("<IIIBBBBd", 3, 4, 0, 32, 0, 0, 0, 0.0)
    info = b"hushfed/helper/1" + hashlib.sha256(terms).digest()
    info += struct.pack("<III", 0, 2, 3) + b"q" * 32

    kem, suite = b"KEM\x00\x20", b"HPKE\x00\x20\x00\x01\x00\x01"
    agreed = HELPER.key.exchange(X25519PublicKey.from_public_bytes(upload[:32]))
    shared = extract(kem, b"", b"eae_prk", agreed)
    shared = expand(kem, shared, b"shared_secret", upload[:32] + KEY, 32)
    context = b"\x00" + extract(suite, b"", b"psk_id_hash", b"")
    context += extract(suite, b"", b"info_hash", info)
    secret = extract(suite, shared, b"secret", b"")
    cipher = AESGCM(expand(suite, secret, b"key", context, 16))
    seed = cipher.decrypt(expand(suite, secret, b"base_nonce", context, 12), upload[32:80], b"")
    mask = Cipher(algorithms.AES256(seed), modes.CTR(bytes(16))).encryptor().update(bytes(12))
    words = np.frombuffer(upload[80:], "<u4") + np.frombuffer(mask, "<u4")
    assert words.tolist() == [7, 0, 2**32 - 1]


def test_bad_and_doubled_seeds_are_named_and_the_round_stays_open():
    round_ = round_of()
    good = zeros(round_)
    seed = SUITE.decrypt(good[1][:80], HELPER.key, round_.info)
    sealed_again = SUITE.encrypt(seed, HELPER.key.public_key(), round_.info)
    reply, progress = ask(round_, [os.urandom(80), *good, good[0], sealed_again, bytes(80)])
    assert (reply, progress) == (BadSeeds(places=(0, 5, 6, 7)), Progress())
    assert not unmasked_sum(round_, good, ask(round_, good, progress)[0]).words.any()


@pytest.mark.parametrize(
    "change",
    [
        {"number": 2},
        {"stage": 1},
        {"words": 49},
        {"context": b"Q" * 32},
        {"terms": replace(round_of(**BLT).terms, run=b"R" * 32)},
        *(
            {"terms": round_of(**BLT | other).terms}
            for other in (
                {"rounds": 4},
                {"batch": 2},
                {"bound": 999},
                {"multiplier": 1.9},
                {"decays": (0.99, 0.6)},
                {"scales": (0.1, 0.3)},
                {"rehearsal_key": bytes(32)},
            )
        ),
    ],
)
def test_a_seed_opens_only_where_it_was_sealed_for(change):
    round_ = round_of(**BLT)
    assert ask(round_, zeros(round_, 3) + zeros(replace(round_, **change), 1))[0].places == (3,)


def test_a_round_is_answered_once_and_in_turn():
    round_ = round_of(**BLT)
    pinned, uploads = round_.terms.to_bytes(), zeros(round_, 5)
    masks, progress = ask(round_, uploads)
    assert ask(round_, uploads[::-1], progress, pinned) == (masks, progress)
    second, third = replace(round_, number=2), replace(round_, number=3)
    longer, other = replace(round_, words=51), replace(second, terms=round_of(**NOISED).terms)
    for asked, batch, cause in [
        (round_, uploads[:4], "no second batch"),
        (round_, uploads + zeros(round_, 1), "no second batch"),
        (longer, uploads, "no second batch"),
        (third, zeros(third), "Round 2 comes before"),
        (second, zeros(second, 3), "3 is below 4"),
        (other, zeros(other), "not the terms"),
    ]:
        with pytest.raises(PeerError, match=cause):
            ask(asked, batch, progress, pinned)
    assert ask(second, uploads, progress, pinned)[0].places == (0, 1, 2, 3, 4)
    with pytest.raises(PeerError, match="no second batch"):
        ask(round_, uploads, ask(second, zeros(second), progress, pinned)[1], pinned)
    with pytest.raises(PeerError, match="not one of the 3 agreed"):
        ask(msgspec.convert(msgspec.to_builtins(round_) | {"number": 4}, HelperRound), uploads)


@pytest.mark.parametrize(
    "stage",
    [
        {"batch": 1},
        {"multiplier": 1.0},
        NOISED | {"multiplier": float("nan")},
        NOISED | {"scalars": 1},
        BLT | {"decays": (0.5,)},
        BLT | {"decays": (1.5, 0.5)},
    ],
)
def test_terms_out_of_range_are_refused(stage):
    with pytest.raises(PeerError, match="out of range"):
        round_of(**stage)


def test_a_cut_batch_or_upload_is_refused():
    round_ = round_of()
    with pytest.raises(PeerError, match="whole sealed seeds"):
        Batch(round=round_, seeds=bytes(81))
    uploads = zeros(round_)
    with pytest.raises(PeerError, match="bytes"):
        unmasked_sum(round_, [uploads[0][:-1]], ask(round_, uploads)[0])


def test_with_all_other_clients_invented_the_target_has_the_planned_noise():
    size, clip, multiplier = 200_000, 0.5, 1.7
    bound = helper_bound(4, multiplier)
    encoding = within_bound(size, clip, 4, bound)
    round_ = round_of(size, bound=bound, multiplier=multiplier)
    target = np.full(size, clip / size**0.5)
    uploads = [masked_upload(round_, encoding.encode(target, (), Stream(bytes(32))), KEY)]
    uploads += zeros(round_, 3)
    first, second = (
        encoding.decode(unmasked_sum(round_, uploads, ask(round_, uploads)[0]))[0] - target
        for _ in range(2)
    )
    assert first.std() == pytest.approx(multiplier * clip, rel=0.01)
    assert stats.kstest(first / (multiplier * clip), "norm").pvalue > 1e-9
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.015


def test_correlated_noise_is_the_inverse_of_its_matrix_also_where_lengths_vary():
    stage, buffers, rows = StageTerms(rounds=6, batch=2, **BLT), b"", []
    for number, words in enumerate([60_000, 90_000, 70_000, 60_000, 90_000, 80_000], 1):
        noise, buffers = helper_noise(stage, number, words, buffers)
        rows.append(noise.words.view("<i4")[:60_000] / 2000)
    column = [1, *(0.1 * 0.99**i + 0.4 * 0.5**i for i in range(5))]
    whitened = np.tril(linalg.toeplitz(column)) @ np.array(rows)
    assert np.cov(whitened) == pytest.approx(np.eye(6), abs=0.035)


@pytest.mark.parametrize("dimension", [1, 2, 1000, 100_000])
@pytest.mark.parametrize(("clients", "multiplier"), [(2, 0.001), (100, 3.0), (100_000, 300.0)])
def test_no_rounded_vector_passes_the_bound(dimension, clients, multiplier):
    bound, rng = helper_bound(clients, multiplier), np.random.default_rng(dimension)
    encoding = within_bound(dimension, 0.3, clients, bound)
    assert 0.999 * bound < encoding.l2 <= bound
    assert bound * (clients + 8 * multiplier) < 2**30
    for _ in range(5):
        values = rng.normal(size=dimension)
        vector = encoding.encode(0.3 * values / np.linalg.norm(values), (), Stream(rng.bytes(32)))
        assert np.square(vector.words.view("<i4").astype(np.int64)).sum() <= bound**2


def test_words_that_rounding_would_drown_are_refused():
    with pytest.raises(PrecisionError, match="too narrow"):
        within_bound(10**7, 1.0, 10**6, helper_bound(10**6, 1.0))
