"""Every derived key, commitment and signature, each bound to one session and one purpose."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from hushfed.secagg.messages import KEY_BYTES, PeerError
from hushfed.secagg.vectors import Mask


@dataclass(frozen=True)
class Identity:
    """A client's signing key, and the public keys that it learned without the coordinator."""

    key: Ed25519PrivateKey
    peers: Mapping[int, Ed25519PublicKey]


def new_identities(members: list[int]) -> dict[int, Identity]:
    """Identities for clients that live in one process."""
    keys = {member: Ed25519PrivateKey.generate() for member in members}
    peers = {member: key.public_key() for member, key in keys.items()}
    return {member: Identity(key, peers) for member, key in keys.items()}


class KeyPair:
    """One seat's X25519 key for one session."""

    def __init__(self, secret: bytes, session: bytes, seat: int) -> None:
        self._key = X25519PrivateKey.from_private_bytes(secret)
        self._session, self._seat = session, seat
        self.public = self._key.public_key().public_bytes_raw()

    def mask(self, other: int, public: bytes) -> Mask:
        """The mask that this seat adds and the other subtracts, or the other way round."""
        return Mask(self._agree("pair mask", other, public), added=self._seat < other)

    def channel(self, other: int, public: bytes) -> "Channel":
        return Channel(AESGCM(self._agree("shares", other, public)), self._seat, other)

    def exchange(self, public: bytes) -> bytes:
        try:
            return self._key.exchange(X25519PublicKey.from_public_bytes(public))
        except ValueError:
            raise PeerError("A public key has low order, and would hide nothing.") from None

    def _agree(self, purpose: str, other: int, public: bytes) -> bytes:
        return _derive(self.exchange(public), self._session, purpose, *sorted((self._seat, other)))


@dataclass(frozen=True)
class Channel:
    """One message each way between two seats. The sender's seat is the nonce."""

    cipher: AESGCM
    mine: int
    theirs: int

    def seal(self, shares: bytes) -> bytes:
        return self.cipher.encrypt(self.mine.to_bytes(12), shares, None)

    def open(self, sealed: bytes) -> bytes:
        try:
            return self.cipher.decrypt(self.theirs.to_bytes(12), sealed, None)
        except InvalidTag:
            raise PeerError(
                "A share was altered, replayed, meant for another client, "
                "or sealed for another model or plan."
            ) from None


def self_mask(seed: bytes, session: bytes, seat: int, *, added: bool) -> Mask:
    return Mask(_derive(seed, session, "self mask", seat), added)


def commitment(seed: bytes, session: bytes, seat: int) -> bytes:
    return _derive(seed, session, "commitment", seat)


def keys_statement(session: bytes, seat: int, public_keys: bytes) -> bytes:
    return _label("keys", seat) + session + public_keys


def survivors_statement(session: bytes, roster: bytes, survivors: bytes) -> bytes:
    """The roster holds the signer's fresh keys, so no earlier signature can stand in."""
    return _label("survivors") + session + hashlib.sha256(roster).digest() + survivors


def verify(
    peers: Mapping[int, Ed25519PublicKey], member: int, signature: bytes, statement: bytes
) -> None:
    try:
        peers[member].verify(signature, statement)
    except (KeyError, InvalidSignature):
        raise PeerError(f"Client {member} did not sign what was sent in its name.") from None


def _derive(secret: bytes, session: bytes, purpose: str, *seats: int) -> bytes:
    return HKDF(hashes.SHA256(), KEY_BYTES, session, _label(purpose, *seats)).derive(secret)


def _label(purpose: str, *seats: int) -> bytes:
    return f"hushfed/secagg/1/{purpose}/{'/'.join(map(str, seats))};".encode()
