"""All that the coordinator stores about its clients. `serve` and `enrol` share it."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from hushfed.deployment.protocol.storage import make_private_folder, open_database
from hushfed.deployment.protocol.wire import Join
from hushfed.errors import InputError, RunError, suggestion
from hushfed.runs.database import transaction
from hushfed.runs.folder import RunFolder, digest

Status = Literal["invited", "joined", "withdrawn", "revoked"]
HELD_OUT = -1
MOST_EVENTS = 100_000
TABLES = (
    "settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "clients (client TEXT PRIMARY KEY, unit TEXT, segment TEXT, status TEXT NOT NULL, "
    "invitation TEXT, credential TEXT UNIQUE, identity BLOB)",
    "units (unit TEXT PRIMARY KEY, number INTEGER NOT NULL)",
    "log (time INTEGER NOT NULL, client TEXT NOT NULL, event TEXT NOT NULL)",
)
MEMBERS = (
    "SELECT client, clients.unit, segment, status, number, identity FROM clients "
    "LEFT JOIN units ON units.unit = coalesce(clients.unit, client)"
)


class DeniedError(RunError):
    """The sender is not, or no longer, one of the run's clients."""


class Member(NamedTuple):
    client: str
    unit: str | None = None
    segment: str | None = None
    status: Status = "invited"
    number: int | None = None  # Its unit's. All of one person's devices share it.
    identity: bytes | None = None

    @property
    def unit_name(self) -> str:
        return self.unit or self.client

    @property
    def is_active(self) -> bool:
        return self.status in ("invited", "joined")


def home_of(run: Path) -> Path:
    return run / "coordinator"


class Registry:
    """For one thread. Secrets are random 256-bit values, so a plain hash hides them."""

    def __init__(self, run: Path) -> None:
        self.home = home_of(run)
        if RunFolder(run).ledger.exists() and not self.home.exists():
            raise InputError(f"{run} already holds a simulated run. Choose another folder.")
        make_private_folder(self.home)
        self._db = open_database(self.home / "clients.sqlite", *TABLES)
        self.forget_old_events()

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def together(self) -> Iterator[None]:
        with transaction(self._db):
            yield

    def setting(self, name: str) -> str | None:
        row = self._db.execute("SELECT value FROM settings WHERE name = ?", (name,)).fetchone()
        return row[0] if row else None

    def set(self, name: str, value: object) -> None:
        self._db.execute("REPLACE INTO settings VALUES (?, ?)", (name, str(value)))

    def members(self) -> list[Member]:
        return [Member(*row) for row in self._db.execute(f"{MEMBERS} ORDER BY clients.rowid")]

    def invite(self, new: Member, secret: bytes) -> None:
        """A client that comes back keeps its unit, so that its earlier rounds still count."""
        old = self._find("client", new.client)
        if old and old.is_active:
            raise InputError(
                f"{new.client!r} is enrolled already ({old.status}), and cannot join twice. "
                "To replace its invitation, use --revoke first."
            )
        if old and old.number is not None and new.unit not in (None, old.unit_name):
            raise InputError(
                f"{new.client!r} took part as the unit {old.unit_name!r}, which cannot change. "
                "Leave the unit out."
            )
        row = (new.client, new.unit or (old and old.unit), new.segment, digest(secret))
        self._db.execute("REPLACE INTO clients VALUES (?, ?, ?, 'invited', ?, NULL, NULL)", row)
        self.log(new.client, "enrolled")

    def redeem(self, join: Join, credential: bytes, needs_unit: str | None) -> Member:
        hashed = digest(credential)
        with self.together():
            member = self._find("client = ? AND invitation", join.client, digest(join.secret))
            if member is None:
                raise DeniedError("This invitation is not valid here. Ask the operator for one.")
            if needs_unit and member.unit is None:
                raise DeniedError(
                    f"This run protects each {needs_unit}, and the invitation names none. "
                    "The operator must enrol this client again, with --unit."
                )
            holder = self._find("credential", hashed)
            if holder and holder.client != member.client:
                raise DeniedError("This credential is another client's. Use a new --state.")
            if member.status == "joined" and not holder:
                raise DeniedError(
                    "This invitation has been used. Give the --state that it was first used "
                    "with, or ask the operator for a new one."
                )
            _require_active(member)
            if member.status == "invited":
                self._db.execute(
                    "UPDATE clients SET status = 'joined', credential = ?, identity = ? "
                    "WHERE client = ?",
                    (hashed, join.identity, member.client),
                )
                self.log(member.client, "joined")
        return member

    def holder_of(self, credential: bytes) -> Member:
        if (member := self._find("credential", digest(credential))) is None:
            raise DeniedError("This credential is not known here. Join with an invitation.")
        _require_active(member)
        return member

    def remove(self, client: str, status: Status) -> None:
        if self._find("client", client) is None:
            known = (member.client for member in self.members())
            raise InputError(f"{client!r} is not enrolled. {suggestion(client, known, 'clients')}")
        change = "UPDATE clients SET status = ?, segment = NULL, identity = NULL WHERE client = ?"
        self._db.execute(change, (status, client))
        self.log(client, status)

    def count_numbers(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM units WHERE number >= 0").fetchone()[0])

    def number(self, training: Iterable[str], held_out: Iterable[str] = ()) -> None:
        """A number is never changed or given again."""
        with self.together():
            rows = [(unit, n) for n, unit in enumerate(training, start=self.count_numbers())]
            rows += [(unit, HELD_OUT) for unit in held_out]
            self._db.executemany("INSERT INTO units VALUES (?, ?)", rows)

    def log(self, client: str, event: str) -> None:
        self._db.execute("INSERT INTO log VALUES (?, ?, ?)", (int(time.time()), client, event))

    def events(self, most: int) -> list[tuple[int, str, str]]:
        return self._db.execute("SELECT * FROM log ORDER BY rowid DESC LIMIT ?", (most,)).fetchall()

    def forget_old_events(self) -> None:
        oldest = time.time() - float(self.setting("log_days") or 30) * 86400
        self._db.execute(
            "DELETE FROM log WHERE time <= ? OR rowid <= (SELECT max(rowid) FROM log) - ?",
            (oldest, MOST_EVENTS),
        )

    def _find(self, column: str, *values: str) -> Member | None:
        row = self._db.execute(f"{MEMBERS} WHERE {column} = ?", values).fetchone()
        return Member(*row) if row else None


def _require_active(member: Member) -> None:
    if member.status == "revoked":
        raise DeniedError("The operator has revoked this client. Ask for a new invitation.")
    if member.status == "withdrawn":
        raise DeniedError("This client has withdrawn. To come back, ask for a new invitation.")
