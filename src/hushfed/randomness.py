"""All randomness of a run: AES-CTR streams, keyed by the OS or, in a rehearsal, by the seed."""

import os
from dataclasses import dataclass
from threading import RLock

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

KEY_BYTES = 32
Words = NDArray[np.uint64]
# Held by whoever seeds the generators of torch, NumPy and Python for a user's code.
GLOBAL_GENERATORS = RLock()


@dataclass(frozen=True)
class Randomness:
    """Hands out keys. It holds no state, so a fork or a restart cannot repeat an unseeded draw."""

    seed: int | None

    def key(self, purpose: str, round_number: int = 0) -> bytes:
        if self.seed is None:
            return os.urandom(KEY_BYTES)
        context = f"hushfed/{purpose}/{round_number}".encode()
        return HKDF(hashes.SHA256(), KEY_BYTES, None, context).derive(str(self.seed).encode())

    def derived_seed(self, purpose: str, number: int = 0) -> int:
        """For a part of a rehearsal that must not repeat the rest's draws."""
        return int.from_bytes(self.key(purpose, number)[:8]) >> 1

    def stream(self, purpose: str, round_number: int = 0) -> "Stream":
        return Stream(self.key(purpose, round_number))

    def generator(self, purpose: str) -> np.random.Generator:
        """A NumPy generator, for draws that no guarantee rests on."""
        return np.random.default_rng(int.from_bytes(self.key(purpose)))


class Stream:
    """A cryptographic stream of uniform bits."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> Words:
        return np.frombuffer(self._cipher.update(bytes(8 * count)), dtype="<u8")

    def uniform(self, count: int) -> NDArray[np.float64]:
        return unit_interval(self.words(count))


def client_words(key: bytes, clients: NDArray[np.int64]) -> Words:
    """A word for each client that depends on the key and that client alone."""
    counters = np.zeros((len(clients), 2), dtype="<u8")
    counters[:, 0] = clients
    # Counter mode at chosen counters: each block is distinct, so ECB hides nothing less.
    blocks = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters.tobytes())
    return np.frombuffer(blocks, dtype="<u8")[::2].copy()


def unit_interval(words: Words) -> NDArray[np.float64]:
    """Uniform on (0, 1], with all 64 bits in use near zero, where the tails come from."""
    return (words.astype(np.float64) + 0.5) * 2.0**-64
