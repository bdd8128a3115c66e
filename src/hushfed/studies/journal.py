"""Which trials were begun and what they scored. One writer, and each entry on disk at once."""

import secrets
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from hushfed.errors import InputError, RunError, first_line
from hushfed.runs.database import connect, is_busy
from hushfed.runs.folder import FORMAT, require_known_format
from hushfed.studies.trials import Score, Trial

TABLES = (
    "CREATE TABLE search (part TEXT PRIMARY KEY, hash TEXT NOT NULL)",
    "CREATE TABLE trials (point INTEGER, fold INTEGER, attempts INTEGER NOT NULL, score TEXT, "
    "PRIMARY KEY (point, fold))",
    "CREATE TABLE tokens (token TEXT NOT NULL)",
    f"PRAGMA user_version = {FORMAT}",
)
FOLDS = "who is in which fold"  # A part of the identity that format 1 lacked.
Key = tuple[int, int]


class Journal:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.tokens = {token for (token,) in connection.execute("SELECT token FROM tokens")}
        rows = connection.execute("SELECT point, fold, attempts, score FROM trials").fetchall()
        self._attempts: dict[Key, int] = {(point, fold): n for point, fold, n, _ in rows}
        self._scores: dict[Key, Score] = {
            (point, fold): msgspec.json.decode(score, type=Score)
            for point, fold, _, score in rows
            if score is not None
        }

    def attempts(self, trial: Trial) -> int:
        return self._attempts.get((trial.point, trial.fold), 0)

    def score(self, trial: Trial) -> Score | None:
        return self._scores.get((trial.point, trial.fold))

    def begin(self, trial: Trial) -> None:
        """Before it trains, so that an attempt which is killed still counts."""
        self._write(trial, self.attempts(trial) + 1, None)
        self._attempts[trial.point, trial.fold] = self.attempts(trial) + 1

    def finish(self, trial: Trial, score: Score) -> None:
        self._write(trial, self.attempts(trial), msgspec.json.encode(score).decode())
        self._scores[trial.point, trial.fold] = score

    def new_token(self) -> str:
        """Marks an entry in the population's ledger as this folder's."""
        token = secrets.token_hex(16)
        self._connection.execute("INSERT INTO tokens VALUES (?)", (token,))
        self.tokens.add(token)
        return token

    def _write(self, trial: Trial, attempts: int, score: str | None) -> None:
        row = (trial.point, trial.fold, attempts, score)
        self._connection.execute("INSERT OR REPLACE INTO trials VALUES (?, ?, ?, ?)", row)


def began_in_format_1(path: Path) -> bool:
    """Such a search goes on with the folds that it had. `open_journal` reports any damage."""
    if not path.exists():
        return False
    try:
        with closing(sqlite3.connect(path, timeout=0.5)) as connection:
            return (FOLDS,) not in connection.execute("SELECT part FROM search").fetchall()
    except sqlite3.Error:
        return False


@contextmanager
def open_journal(path: Path, identity: Mapping[str, str]) -> Iterator[Journal]:
    """Locked until it closes. `identity` has a hash of each thing that a resume may not change."""
    try:
        with closing(connect(path, "rwc")) as connection:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            connection.execute("BEGIN EXCLUSIVE")
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                for statement in TABLES:
                    connection.execute(statement)
                connection.executemany("INSERT INTO search VALUES (?, ?)", identity.items())
            connection.execute("COMMIT")
            require_known_format(path, connection.execute("PRAGMA user_version").fetchone()[0])
            begun = dict(connection.execute("SELECT part, hash FROM search"))
            if changed := next((p for p in identity if begun.get(p) != identity[p]), None):
                raise InputError(
                    f"This is not the search in {path.parent}: {changed} has changed. Only [run] "
                    "may change on --resume. Undo the rest, or choose another --out."
                )
            yield Journal(connection)
    except (sqlite3.Error, msgspec.DecodeError) as error:
        if is_busy(error):
            raise InputError(f"Another search is running in {path.parent}. Wait for it.") from None
        raise RunError(
            f"Cannot use {path} ({first_line(error)}). Check the disk, or restore the file."
        ) from None
