"""The identities of the signed mode, which clients pass to each other without the coordinator."""

import re
from collections.abc import Sequence
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from hushfed.deployment.wire import CheatError
from hushfed.errors import InputError
from hushfed.secagg.keys import Identity

MARK = "hushfed-identity-1:"


def identity_line(key: Ed25519PrivateKey, client: str) -> str:
    return f"{MARK}{key.public_key().public_bytes_raw().hex()} {client}"


def read_peers(path: Path) -> frozenset[bytes]:
    """Whatever else the file holds is a comment."""
    try:
        found = re.findall(f"{MARK}([0-9a-f]*)".encode(), path.read_bytes().lower())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --peers.") from None
    if not found or any(len(key) != 64 for key in found):
        raise InputError(
            f"{path} has {'a damaged' if found else 'no'} identity. "
            "Put the line in it that each client's `join --identity` prints."
        )
    return frozenset(bytes.fromhex(key.decode()) for key in found)


def identity_among(
    key: Ed25519PrivateKey, peers: frozenset[bytes], members: Sequence[int], listed: Sequence[bytes]
) -> Identity:
    """The coordinator may say which peer has which number, and no more."""
    if len(listed) != len(members) or len(set(listed)) != len(members):
        raise CheatError("does not give each member of the group an identity of its own")
    if not peers.issuperset(listed):
        raise CheatError("puts a client in the group that is not among the --peers")
    public = map(Ed25519PublicKey.from_public_bytes, listed)
    return Identity(key, dict(zip(members, public, strict=True)))
