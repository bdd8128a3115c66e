"""Withdrawal and identities: what a client does without training, and so without torch.

Clients pass the identities of the signed mode to each other without the coordinator.
"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from hushfed.deployment.client.link import Link
from hushfed.deployment.client.state import FINISHED, WITHDRAWN, ClientState
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.invitation import Invitation, read_invitation
from hushfed.deployment.protocol.wire import CheatError
from hushfed.errors import InputError, RunError
from hushfed.secagg.keys import Identity

File = str | os.PathLike[str]
PATIENCE = 180.0
AFTER_WITHDRAWAL = (
    "This client sends nothing more. That does not undo what it has sent: its updates stay in the "
    "model and in every model trained from it, and their ε stays spent. The coordinator keeps its "
    "name, unit and number, so that its past rounds still count if it is invited again."
)
MARK = "hushfed-identity-1:"


def withdraw(invitation: File, *, state: File | None = None, patience: float = PATIENCE) -> str:
    """End a client's part in a run, also while it runs. Says what that does and does not undo."""
    invite, client_state = opened(invitation, state)
    with closing(Link(invite, client_state.credential, patience, lambda _: None)) as link:
        if (pinned := client_state.pinned) is None:
            raise InputError(
                f"No run was joined from {client_state.folder}. Give the client's --state."
            )
        client_state.mark(WITHDRAWN)  # First, so that it holds whatever the coordinator does.
        try:
            if not client_state.has(FINISHED) or is_lasting(pinned):
                link.send(wire.Withdraw())
        except RunError as error:
            return f"{AFTER_WITHDRAWAL} It has not confirmed this. {error}"
    return AFTER_WITHDRAWAL


def is_lasting(terms: bytes) -> bool:
    """Whether the roster outlives the run. Reading the whole terms would import torch."""
    with suppress(ValueError, LookupError, TypeError):
        return json.loads(terms)["run"]["lasting"] is True
    return False


def identity(invitation: File, state: File | None) -> str:
    invite, client_state = opened(invitation, state)
    return identity_line(client_state.identity, invite.client)


def opened(invitation: File, state: File | None) -> tuple[Invitation, ClientState]:
    invite = read_invitation(Path(invitation))
    return invite, ClientState(Path(state or f"{os.fspath(invitation)}.state"), invite)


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
