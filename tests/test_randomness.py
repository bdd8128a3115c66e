import os

import numpy as np
import pytest
from scipy import stats

from hushfed.randomness import Randomness, Stream, client_words, unit_interval


def test_a_stream_is_aes_256_in_counter_mode():
    # The published encryptions of the blocks 0 and 1 under the all-zero key.
    blocks = "dc95c078a2408989ad48a21492842087530f8afbc74536b9a963b4f1c4cb738b"
    stream = Stream(bytes(32))
    assert (stream.words(1).tobytes() + stream.words(3).tobytes()).hex() == blocks


def test_a_seeded_key_depends_on_all_of_seed_purpose_and_round():
    terms = [(s, p, n) for s in (0, 1, 2**32, 2**64) for p in ("noise", "cohort") for n in (1, 11)]
    keys = [Randomness(seed).key(purpose, number) for seed, purpose, number in terms]
    assert len(set(keys)) == len(terms)
    assert keys[0] == Randomness(0).key("noise", 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_unseeded_keys_never_repeat_even_across_a_fork(system_keys):
    randomness, (reading, writing) = Randomness(None), os.pipe()
    before = randomness.key("noise", 1)
    if not (child := os.fork()):
        try:
            os.write(writing, randomness.key("noise", 1))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        keys = {before, pipe.read(), randomness.key("noise", 1)}
    assert [len(key) for key in keys] == [32] * 3


def test_a_clients_word_does_not_depend_on_its_company():
    key = Randomness(1).key("local")
    words = client_words(key, np.arange(5000))
    assert client_words(key, np.array([4321, 7])).tolist() == words[[4321, 7]].tolist()
    assert stats.kstest(unit_interval(words), "uniform").pvalue > 1e-3


def test_the_unit_interval_has_a_finite_logarithm():
    assert unit_interval(np.array([0, 2**64 - 1], dtype=np.uint64)).tolist() == [2.0**-65, 1.0]
