"""Files that only their owner can read."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from hushfed.errors import InputError, RunError
from hushfed.runs.folder import FORMAT, require_known_format, write_atomically


def make_private_folder(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {path}: {error.strerror}. Choose another folder.") from None


def write_secret(path: Path, record: msgspec.Struct) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n", secret=True)


def open_database(path: Path, *tables: str) -> sqlite3.Connection:
    """Each write is on disk when it returns, and what is deleted is overwritten."""
    connection = _connect(path, timeout=30)
    try:
        connection.execute("PRAGMA secure_delete = ON")
        with transaction(connection):
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                for table in tables:
                    connection.execute(f"CREATE TABLE {table}")
                connection.execute(f"PRAGMA user_version = {FORMAT}")
    except sqlite3.Error as error:
        connection.close()
        raise RunError(f"{path} cannot be read ({error}). Restore it from a copy.") from None
    require_known_format(path, connection.execute("PRAGMA user_version").fetchone()[0])
    return connection


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


@contextmanager
def alone_in(folder: Path, who: str) -> Iterator[None]:
    """A lock that a killed process lets go of."""
    with closing(_connect(folder / "lock", timeout=0.5)) as connection:
        try:
            connection.execute("PRAGMA journal_mode = OFF")
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError:
            raise InputError(f"Another {who} is running in {folder}. End it first.") from None
        yield


def _connect(path: Path, timeout: float) -> sqlite3.Connection:
    # Only if it is new: closing any descriptor of a file drops this process's locks on it.
    if not path.exists():
        os.close(os.open(path, os.O_CREAT, 0o600))
    return sqlite3.connect(path, timeout=timeout, isolation_level=None)
