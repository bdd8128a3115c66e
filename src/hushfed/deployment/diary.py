"""A client's state folder: its secrets, the plan that it pinned, and its own ledger."""

import secrets
from pathlib import Path
from typing import NamedTuple

import safetensors.numpy
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import Struct

from hushfed.deployment.invitation import Invitation
from hushfed.deployment.storing import (
    make_private_folder,
    open_database,
    transaction,
    write_secret,
)
from hushfed.deployment.wire import Key, Turn
from hushfed.errors import InputError
from hushfed.runs.checkpoint import Arrays
from hushfed.runs.folder import FORMAT, digest, write_atomically
from hushfed.runs.receipt import Receipt
from hushfed.runs.records import read_record

WITHDRAWN, FINISHED = "withdrawn", "finished"
TABLE = "rounds (start INTEGER, round INTEGER, charge INTEGER, head TEXT NOT NULL)"


class Secrets(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    invitation: str  # The hash of its secret.
    credential: Key
    identity: Key


class Entry(NamedTuple):
    start: int
    round: int
    charge: int  # Which of the run's charges paid for it, or 0.
    head: str


class Diary:
    def __init__(self, folder: Path, invitation: Invitation) -> None:
        make_private_folder(folder)
        self.folder, self.receipt = folder, folder / "receipt.json"
        self.model = folder / "personal-model.safetensors"
        self._db, file = open_database(folder / "ledger.sqlite", TABLE), folder / "secrets.json"
        mark, fresh = digest(invitation.secret), secrets.token_bytes
        with transaction(self._db):
            if not file.exists():
                write_secret(
                    file, Secrets(invitation=mark, credential=fresh(32), identity=fresh(32))
                )
        kept = read_record(file, Secrets)
        if kept.invitation != mark:
            self.close()
            raise InputError(f"{folder} belongs to another invitation. Choose another --state.")
        self.credential = kept.credential
        self.identity = Ed25519PrivateKey.from_private_bytes(kept.identity)

    def close(self) -> None:
        self._db.close()

    def entries(self) -> list[Entry]:
        return [Entry(*row) for row in self._db.execute("SELECT * FROM rounds ORDER BY rowid")]

    def charge(self, turn: Turn, charge: int, head: str) -> None:
        """On disk before anything of the round leaves."""
        row = (turn.start, turn.round, charge, head)
        self._db.execute("INSERT INTO rounds VALUES (?, ?, ?, ?)", row)

    def write_receipt(self, name: str, *more: str) -> None:
        heads = dict.fromkeys([*(entry.head for entry in self.entries()), *more])
        write_secret(self.receipt, Receipt(name=name, heads=tuple(heads)))

    def remember(self, number: int, memory: Arrays, keep_earlier: bool) -> None:
        """A rehearsal may go back to any round, so it keeps what it remembered after each."""
        stale = [file for n, file in self._memories() if n > number or not keep_earlier]
        if memory:
            file = self.folder / f"memory-{number}.safetensors"
            content = safetensors.numpy.save(memory, {"format": str(FORMAT)})
            write_atomically(file, content, secret=True)
            for other in set(stale) - {file}:
                other.unlink()

    def recall(self, number: int) -> Arrays:
        """The personal layers and the error feedback from before this round."""
        earlier = [file for n, file in self._memories() if n < number]
        return safetensors.numpy.load(earlier[-1].read_bytes()) if earlier else {}

    def _memories(self) -> list[tuple[int, Path]]:
        files = self.folder.glob("memory-*.safetensors")
        return sorted((int(file.stem.partition("-")[2]), file) for file in files)

    @property
    def pinned(self) -> bytes | None:
        file = self.folder / "terms.json"
        return file.read_bytes() if file.exists() else None

    def pin(self, terms: bytes) -> None:
        write_atomically(self.folder / "terms.json", terms, secret=True)

    def mark(self, event: str) -> None:
        write_atomically(self.folder / event, b"", secret=True)

    def has(self, event: str) -> bool:
        return (self.folder / event).exists()
