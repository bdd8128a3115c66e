"""Files that only their owner can read."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from hushfed.errors import InputError, RunError
from hushfed.runs.database import connect, transaction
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
    # Only if it is new: closing any descriptor of a file drops this process's locks on it.
    if not path.exists():
        path.touch(mode=0o600)
    connection = connect(path, "rw", wait=30)
    try:
        connection.execute("PRAGMA secure_delete = ON")
        with transaction(connection):
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                for table in tables:
                    connection.execute(f"CREATE TABLE {table}")
                connection.execute(f"PRAGMA user_version = {FORMAT}")
    except sqlite3.Error as error:
        connection.close()
        if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            raise RunError(
                f"Cannot write to {path} ({error}). Free some space, or check the disk, and run "
                "the same command again."
            ) from None
        raise RunError(f"{path} cannot be read ({error}). Restore it from a copy.") from None
    require_known_format(path, connection.execute("PRAGMA user_version").fetchone()[0])
    return connection


@contextmanager
def alone_in(folder: Path, who: str) -> Iterator[None]:
    """A lock that a killed process lets go of."""
    try:
        held = FileLock(folder / "lock", mode=0o600).acquire(timeout=0.5)
    except Timeout:
        raise InputError(f"Another {who} is running in {folder}. End it first.") from None
    with held:
        yield
