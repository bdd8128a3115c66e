"""The one way in which SQLite is opened."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal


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
