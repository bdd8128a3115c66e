"""SQLite: the one way in which it is opened, and the hash-chained table of both ledgers."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from hushfed.errors import RunError
from hushfed.runs.folder import FORMAT, digest


def connect(path: Path, mode: Literal["ro", "rw", "rwc"], wait: float = 0.5) -> sqlite3.Connection:
    """Each statement commits by itself. Only "rwc" creates the file.

    `wait` is how many seconds another process's lock is waited for. Any thread may use the
    connection, one at a time.
    """
    address = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(
        address, uri=True, timeout=wait, isolation_level=None, check_same_thread=False
    )


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def is_busy(error: Exception) -> bool:
    """Whether another process holds the lock."""
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


Row = tuple[int, str, str]  # Number, JSON body, hash.
Decoded = TypeVar("Decoded")

INSERT = "INSERT INTO entries VALUES (?, ?, ?)"
SELECT = "SELECT number, body, hash FROM entries ORDER BY 1"


def create_table(connection: sqlite3.Connection) -> None:
    connection.execute(
        "CREATE TABLE entries (number INTEGER PRIMARY KEY, body TEXT NOT NULL, hash TEXT NOT NULL)"
    )
    connection.execute(f"PRAGMA user_version = {FORMAT}")


def next_row(last: Row | None, body: str) -> Row:
    number, head = (last[0] + 1, last[2]) if last else (1, "")
    return number, body, digest(f"{number}\n{head}\n{body}".encode())


def decoded(
    rows: Iterable[Row], decoder: msgspec.json.Decoder[Decoded]
) -> Iterator[tuple[Decoded, Row]]:
    last = None
    for number, row in enumerate(rows, start=1):
        if row[0] != number:
            raise RunError(f"The ledger's hash chain is broken: row {number} is missing.")
        if row != next_row(last, str(row[1])):
            raise RunError(f"The ledger's hash chain is broken: row {number} was changed.")
        try:
            entry = decoder.decode(row[1])
        except msgspec.DecodeError as error:
            raise RunError(
                f"Row {number} of the ledger is not one that this hushfed knows ({error}). "
                "Upgrade hushfed, or restore the ledger."
            ) from None
        yield entry, (last := row)
