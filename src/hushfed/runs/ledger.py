"""A run's ledger: a hash chain in SQLite, with one writer, that pays for each release."""

import shutil
import sqlite3
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from msgspec.structs import replace

from hushfed.errors import InputError, RunError
from hushfed.runs.chain import Chain, Entry, Sealed
from hushfed.runs.database import connect, is_busy
from hushfed.runs.folder import RunFolder, require_known_format
from hushfed.runs.hashed_rows import INSERT, SELECT, create_table


class Ledger:
    """Holds SQLite's exclusive lock from opening to closing. A killed process lets go of it."""

    def __init__(self, path: Path) -> None:
        self._path, self._writer = path, ThreadPoolExecutor(1, "hushfed-ledger")
        self._pending: list[Future[None]] = []
        self._connection = connection = _connect(path, "rwc")
        try:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            connection.execute("BEGIN EXCLUSIVE")
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                create_table(connection)
            connection.execute("COMMIT")
            self._chain = _read(connection, path)
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
            # A short log is soon written over, which syncs faster than a file that grows.
            connection.execute("PRAGMA wal_autocheckpoint = 32")
        except BaseException as error:
            connection.close()
            if isinstance(error, sqlite3.Error):
                raise _explained(path, error) from None
            raise

    @property
    def chain(self) -> Chain:
        """What is on disk, once any entry that is on its way has arrived or failed."""
        wait(self._pending)
        return self._chain

    def begin_append(self, entry: Entry) -> Callable[[], None]:
        """Writes on another thread, since a sync is slow. Gives what waits for it, or raises."""
        self._pending = [self._writer.submit(self._write, entry)]
        return self._pending[0].result

    def append(self, entry: Entry) -> None:
        """A seal is given the ε that holds, and is not entered twice in a row."""
        if isinstance(entry, Sealed):
            if claim := self.chain.claim:
                entry = replace(entry, epsilon=claim.epsilon(self.chain.priced))
            if entry == self.chain.entries[-1]:
                return
        wait(self._pending)
        self._write(entry)

    def _write(self, entry: Entry) -> None:
        row = self._chain.row_for(entry)
        try:
            self._connection.execute(INSERT, row)
        except sqlite3.Error as error:
            raise RunError(
                f"Cannot write to {self._path} ({error}). Free some space, then use --resume."
            ) from None
        self._chain.add(entry, row)

    def close(self) -> None:
        self._writer.shutdown()
        # Every entry is durable already, so a full disk here loses nothing.
        with closing(self._connection), suppress(sqlite3.Error):
            # Folds the write-ahead log in, which leaves one file that opens on read-only media.
            self._connection.execute("PRAGMA journal_mode = DELETE")


def read_chain(path: Path) -> Chain:
    if not path.is_file():
        raise RunError(f"The ledger {path.name} is missing.")
    try:
        with closing(_connect(path, "ro")) as connection:
            return _read(connection, path)
    except sqlite3.Error as error:
        if is_busy(error):
            raise _explained(path, error) from None
    # A killed writer's log can be replayed only where SQLite may write, and this may be read-only.
    with TemporaryDirectory(prefix="hushfed-") as scratch:
        for file in path.parent.glob(f"{path.name}*"):
            shutil.copyfile(file, Path(scratch, file.name))
        try:
            with closing(_connect(Path(scratch, path.name), "rw")) as connection:
                return _read(connection, path)
        except sqlite3.Error as error:
            raise _explained(path, error) from None


def began_in_format_1(folder: RunFolder | None) -> bool:
    """Whether the folder holds such a run. It goes on as it began, and `publish` judges it."""
    if folder is None or not folder.ledger.exists() or not folder.ledger.stat().st_size:
        return False
    chain = read_chain(folder.ledger)
    return bool(chain.entries) and chain.opened.format == 1


def write_chain(path: Path, chain: Chain) -> None:
    """Row by row into a new file: a copy of the bytes would bring free pages and counters."""
    try:
        with closing(_connect(path, "rwc")) as connection:
            connection.execute("BEGIN")
            create_table(connection)
            connection.executemany(INSERT, chain.rows)
            connection.execute("COMMIT")
    except sqlite3.Error as error:
        raise RunError(f"Cannot write {path.name} ({error}). Free some space.") from None


def _connect(path: Path, mode: Literal["ro", "rw", "rwc"]) -> sqlite3.Connection:
    try:
        return connect(path, mode)
    except sqlite3.Error as error:
        raise InputError(f"Cannot open {path} ({error}). Check the folder's permissions.") from None


def _read(connection: sqlite3.Connection, path: Path) -> Chain:
    require_known_format(path, connection.execute("PRAGMA user_version").fetchone()[0])
    return Chain.checked(connection.execute(SELECT))


def _explained(path: Path, error: sqlite3.Error) -> Exception:
    if is_busy(error):
        return InputError(f"Another process is running in {path.parent}. Wait for it to end.")
    return RunError(f"The ledger {path.name} cannot be read ({error}). Restore it from a copy.")
