"""The open check-in round on disk, and how often each unit has answered.

An answer is here before it is acknowledged, and is erased once its round is in the checkpoint.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from hushfed.deployment.protocol.storage import open_database
from hushfed.deployment.protocol.wire import Buffer, StageKey
from hushfed.errors import RunError
from hushfed.runs.database import transaction

TABLES = (
    "round (stage TEXT, round INTEGER, place BLOB, payload BLOB)",
    "places (unit TEXT PRIMARY KEY, client TEXT, until REAL)",
    "answers (unit TEXT PRIMARY KEY, client TEXT, header BLOB, payload BLOB)",
    "turns (stage TEXT, unit TEXT, joined INT, last INT, PRIMARY KEY (stage, unit)) WITHOUT ROWID",
)
BARRED = -1.0  # In place of a deadline, for a unit whose answer was thrown out.


class Held(NamedTuple):
    unit: str
    client: str
    until: float


class Stored(NamedTuple):
    unit: str
    client: str
    header: bytes
    payload: Buffer


class RoundStore:
    """`turns` is for the event loop, which never waits for a write. The rest is for any thread."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, Lock()
        self._db = open_database(path, *TABLES)
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        self._reader = open_database(path, *TABLES)

    def close(self) -> None:
        with self._lock:
            self._reader.close()
            self._db.close()

    def turns(self, stage: StageKey, unit: str) -> tuple[int, int]:
        """How many closed rounds the unit has answered, and the last of them or 0."""
        query = "SELECT joined, last FROM turns WHERE stage = ? AND unit = ?"
        return self._reader.execute(query, (stage, unit)).fetchone() or (0, 0)

    @property
    def round(self) -> tuple[StageKey, int] | None:
        return next(iter(self._rows("SELECT stage, round FROM round")), None)

    def open(
        self, stage: StageKey, number: int, place: bytes, payload: Buffer
    ) -> tuple[bytes, bytes]:
        """Gives the query that the round first had, since its answers are to that one."""
        if self.round != (stage, number):
            self.retire()
            self._rows("INSERT INTO round VALUES (?, ?, ?, ?)", stage, number, place, payload)
        first: tuple[bytes, bytes] = self._rows("SELECT place, payload FROM round")[0]
        return first

    def require_turns(self, stage: StageKey, answers: int) -> None:
        """A file that was lost or restored would let a unit's other devices pass its limits."""
        (counted,) = self._rows("SELECT total(joined) FROM turns WHERE stage = ?", stage)[0]
        if counted < answers:
            raise RunError(
                f"{self._path} is new or older than the checkpoint, and lacks the count of each "
                "unit's rounds that ε rests on. Restore its latest copy, or choose another --out."
            )

    def places(self) -> list[Held]:
        """In the order in which they were given."""
        return [Held(*row) for row in self._rows("SELECT * FROM places ORDER BY rowid")]

    def senders(self) -> list[tuple[str, str]]:
        """The unit and the client of each answer."""
        return self._rows("SELECT unit, client FROM answers ORDER BY unit")

    def payloads(self, length: int) -> list[bytes]:
        """The first bytes of each."""
        rows = self._rows("SELECT substr(payload, 1, ?) FROM answers ORDER BY unit", length)
        return [start for (start,) in rows]

    def answers(self) -> Iterator[Stored]:
        """One at a time, in an order that arrival has no part in."""
        for unit, _ in self.senders():
            yield Stored(*self._rows("SELECT * FROM answers WHERE unit = ?", unit)[0])

    def write(self, rows: Sequence[Held | Stored]) -> None:
        try:
            with self._lock, transaction(self._db):
                for row in rows:
                    into = "places VALUES (" if isinstance(row, Held) else "answers VALUES (?,"
                    self._db.execute(f"REPLACE INTO {into} ?, ?, ?)", row)
        except sqlite3.Error as error:
            raise RunError(
                f"Cannot write to {self._path} ({error}). Free some space, and run the same "
                "command again."
            ) from None

    def bar(self, units: Sequence[str]) -> None:
        with self._lock, transaction(self._db):
            for unit in units:
                self._db.execute("DELETE FROM answers WHERE unit = ?", (unit,))
                self._db.execute("REPLACE INTO places VALUES (?, '', ?)", (unit, BARRED))

    def retire(self) -> None:
        """Counts the round's answers in `turns`, and erases them."""
        if self.round is None:
            return
        with self._lock:
            with transaction(self._db):
                self._db.execute(
                    "INSERT INTO turns SELECT stage, unit, 1, round FROM round, answers WHERE true "
                    "ON CONFLICT DO UPDATE SET joined = joined + 1, last = excluded.last"
                )
                for table in ("round", "places", "answers"):
                    self._db.execute(f"DELETE FROM {table}")
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # The log has copies of them.

    def _rows(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(statement, values).fetchall()
