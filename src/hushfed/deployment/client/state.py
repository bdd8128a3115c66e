"""A client's state folder: its secrets, the plan that it pinned, and its own ledger."""

import secrets
import sqlite3
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import safetensors.numpy
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from filelock import FileLock
from msgspec import Struct
from msgspec.structs import replace

from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.invitation import Invitation
from hushfed.deployment.protocol.storage import (
    make_private_folder,
    open_database,
    write_secret,
)
from hushfed.deployment.protocol.wire import Key, Turn
from hushfed.errors import InputError, RunError
from hushfed.privacy.costs import Cost
from hushfed.privacy.events import Adjacency
from hushfed.runs.checkpoint import Arrays
from hushfed.runs.folder import FORMAT, digest, read_record, write_atomically
from hushfed.runs.receipt import Receipt
from hushfed.spec.stages import StageName

WITHDRAWN, FINISHED = "withdrawn", "finished"
SILENT = "silent"  # Since this file was made, the coordinator has not answered.
RUN_FILES = ("ledger.sqlite", "receipt.json", "*.safetensors", "answer.frame", "final", FINISHED)
TABLE = "rounds (start INTEGER, round INTEGER, charge INTEGER, head TEXT NOT NULL)"
STAGE_TABLE = "stage_rounds (start INTEGER, round INTEGER, charge INTEGER, head TEXT, stage TEXT)"


class Spent(Struct, frozen=True, kw_only=True):
    """A run that this client has left behind."""

    terms: str  # Their hash.
    name: str
    run: str  # Its id, by which a helper knows it.
    cost: Cost | None  # None where it sent something under no guarantee.
    unit: str | None = None
    adjacency: Adjacency | None = None


class Secrets(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    invitation: str  # The hash of its secret.
    credential: Key
    identity: Key
    # Here they are out of the ledger's file, and cannot be lost without the credential.
    charges: int = 0
    last_head: str | None = None  # Of the finished run. It is in the receipt, and pays for nothing.
    terms: str | None = None  # The hash of terms.json.
    earlier: tuple[Spent, ...] = ()


class Entry(NamedTuple):
    start: int
    round: int
    charge: int  # Which of the run's charges paid for it, or 0.
    head: str
    stage: StageName | None = None


class ClientState:
    def __init__(self, folder: Path, invitation: Invitation) -> None:
        make_private_folder(folder)
        self.folder, self.receipt = folder, folder / "receipt.json"
        self.model = folder / "personal-model.safetensors"
        self.final, self._answer = folder / "final", folder / "answer.frame"
        self._secrets_file, mark = folder / "secrets.json", digest(invitation.secret)
        with FileLock(folder / "secrets.lock", mode=0o600):
            if not self._secrets_file.exists():
                fresh = secrets.token_bytes
                made = Secrets(invitation=mark, credential=fresh(32), identity=fresh(32))
                write_secret(self._secrets_file, made)
        if (kept := self.secrets).invitation != mark:
            raise InputError(f"{folder} belongs to another invitation. Choose another --state.")
        self.credential = kept.credential
        self.identity = Ed25519PrivateKey.from_private_bytes(kept.identity)

    @property
    def secrets(self) -> Secrets:
        try:
            return read_record(self._secrets_file, Secrets)
        except RunError as error:
            raise RunError(f"In {self.folder}, {error} Restore it from a copy.") from None

    def witness(self, charges: int, last_head: str | None = None) -> None:
        changed = replace(self.secrets, charges=charges, last_head=last_head)
        write_secret(self._secrets_file, changed)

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
        try:
            return safetensors.numpy.load(earlier[-1].read_bytes()) if earlier else {}
        except safetensors.SafetensorError:
            raise RunError(f"{earlier[-1]} is damaged. Restore it, or remove it.") from None

    def _memories(self) -> list[tuple[int, Path]]:
        files = self.folder.glob("memory-*.safetensors")
        return sorted((int(file.stem.partition("-")[2]), file) for file in files)

    @property
    def pinned(self) -> bytes | None:
        file = self.folder / "terms.json"
        return file.read_bytes() if file.exists() else None

    def pin(self, terms: bytes) -> None:
        write_secret(self._secrets_file, replace(self.secrets, terms=None))
        write_atomically(self.folder / "terms.json", terms, secret=True)
        write_secret(self._secrets_file, replace(self.secrets, terms=digest(terms)))

    def require_whole_terms(self) -> None:
        if (pinned := self.pinned) is None:
            return
        try:
            msgspec.json.decode(pinned, type=dict)
            if self.secrets.terms in (None, digest(pinned)):
                return
        except (ValueError, msgspec.DecodeError):
            pass
        raise RunError(
            f"{self.folder / 'terms.json'} is damaged, so nothing was sent. The coordinator is "
            "not at fault. Restore the file from a copy, or leave the run with --withdraw."
        )

    def leave_behind(self, spent: Spent | None = None) -> None:
        """Makes room for the next run. Without `spent`, it ends a move that a crash cut short."""
        if spent:
            kept = self.secrets
            write_secret(self._secrets_file, replace(kept, earlier=(*kept.earlier, spent)))
        kept, pinned = self.secrets, self.pinned
        if pinned is None or not kept.earlier or kept.earlier[-1].terms != digest(pinned):
            return
        make_private_folder(self.folder / "earlier")
        make_private_folder(shelf := self.folder / "earlier" / str(len(kept.earlier)))
        for pattern in RUN_FILES:
            for file in self.folder.glob(pattern):
                file.rename(shelf / file.name)
        write_secret(self._secrets_file, replace(kept, charges=0, last_head=None, terms=None))
        (self.folder / "terms.json").rename(shelf / "terms.json")

    def keep_answer(self, answer: wire.Answer, payload: wire.Buffer) -> None:
        """A round gets one answer, so a retry must send the same bytes."""
        write_atomically(self._answer, wire.head_of(answer, len(payload)) + payload, secret=True)

    def kept_answer(self) -> tuple[wire.Answer, bytes] | None:
        """None for a damaged one too: its round is charged, and goes without it."""
        with suppress(FileNotFoundError, wire.WireError):
            frame = self._answer.read_bytes()
            header, size = wire.lengths(frame[: wire.PREFIX.size])
            answer = wire.decode(frame[wire.PREFIX.size :][:header], wire.UP)
            payload = frame[wire.PREFIX.size + header :]
            if isinstance(answer, wire.Answer) and len(payload) == size:
                return answer, payload
        return None

    def drop_answer(self) -> None:
        self._answer.unlink(missing_ok=True)

    def silent_for(self) -> float:
        """Seconds since the first of the calls that the coordinator has left unanswered."""
        if not self.has(SILENT):
            self.mark(SILENT)
        return time.time() - (self.folder / SILENT).stat().st_mtime

    def mark(self, event: str) -> None:
        write_atomically(self.folder / event, b"", secret=True)

    def has(self, event: str) -> bool:
        return (self.folder / event).exists()


class ClientLedger:
    """The rounds that this client answered. It opens only if it has all that the folder attests.

    A ledger that lost entries would let the same ε be spent again. The secrets count the entries,
    and the receipt lists their heads, so either shows the loss.
    """

    def __init__(self, state: ClientState) -> None:
        self._state, self._file = state, state.folder / "ledger.sqlite"
        state.leave_behind()
        state.require_whole_terms()
        self._open()

    def _open(self) -> None:
        state = self._state
        if state.pinned is not None and not (self._file.exists() and self._file.stat().st_size):
            raise self._damaged("is missing or empty, and this client has joined a run")
        self._db = open_database(self._file, TABLE)
        try:
            self.entries = self._read()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    def begin_next_run(self, spent: Spent) -> None:
        self.close()
        self._state.leave_behind(spent)
        self._open()

    def charge(self, turn: Turn, charge: int, head: str, stage: StageName | None = None) -> None:
        """On disk before anything of the round leaves."""
        entry = Entry(turn.start, turn.round, charge, head, stage)
        try:
            if stage:
                self._db.execute("INSERT INTO stage_rounds VALUES (?, ?, ?, ?, ?)", entry)
            else:
                self._db.execute("INSERT INTO rounds VALUES (?, ?, ?, ?)", entry[:-1])
        except sqlite3.Error as error:
            raise self._damaged(f"cannot be written ({error})") from None
        self.entries.append(entry)
        self._state.witness(len(self.entries))

    def write_receipt(self, name: str, *more: str) -> None:
        heads = dict.fromkeys([*(entry.head for entry in self.entries), *more])
        write_secret(self._state.receipt, Receipt(name=name, heads=tuple(heads)))

    def conclude(self, name: str, last_head: str) -> None:
        self._state.witness(len(self.entries), last_head)
        self.write_receipt(name, last_head)

    def _read(self) -> list[Entry]:
        try:
            self._db.execute(f"CREATE TABLE IF NOT EXISTS {STAGE_TABLE}")
            rows = self._db.execute(
                "SELECT *, NULL FROM rounds UNION ALL SELECT * FROM stage_rounds ORDER BY 1, 2"
            )
            entries = [Entry(*row) for row in rows]
        except sqlite3.Error as error:
            raise self._damaged(f"cannot be read ({error})") from None
        kept, receipt = self._state.secrets, self._state.receipt
        shown = set(read_record(receipt, Receipt).heads if receipt.exists() else ())
        unlisted = shown - {kept.last_head, *(entry.head for entry in entries)}
        if lost := max(kept.charges - len(entries), len(unlisted)):
            raise self._damaged(f"lacks {lost:,} of the rounds that this client has answered")
        if entries and self._state.pinned is None:
            raise self._damaged("has rounds, and the terms.json that they were for is missing")
        return entries

    def _damaged(self, how: str) -> RunError:
        return RunError(
            f"{self._file} {how}. Going on could spend the same ε again, so nothing was sent. "
            "Restore the latest copy of the file, or leave the run with --withdraw."
        )
