"""All that the coordinator stores about its clients. `serve` and `enrol` share it."""

import json
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from hushfed.data.labels import folded
from hushfed.deployment.protocol.storage import make_private_folder, open_database
from hushfed.deployment.protocol.wire import DeniedError, Join
from hushfed.errors import InputError, suggestion
from hushfed.runs.database import transaction
from hushfed.runs.folder import RunFolder, digest

Status = Literal["invited", "joined", "withdrawn", "revoked"]
FILE = "clients.sqlite"
HELD_OUT = -1
MOST_EVENTS = 100_000
TABLES = (
    "settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "clients (client TEXT PRIMARY KEY, unit TEXT, segment TEXT, status TEXT NOT NULL, "
    "invitation TEXT, credential TEXT UNIQUE, identity BLOB)",
    "units (unit TEXT PRIMARY KEY, number INTEGER NOT NULL)",
    "log (time INTEGER NOT NULL, client TEXT NOT NULL, event TEXT NOT NULL)",
)
# Derived from the clients, so that no request reads the roster. An older registry gains them.
COUNT = (
    "INSERT INTO counts VALUES (coalesce({0}.segment, ''), {0}.status, {1}) "
    "ON CONFLICT DO UPDATE SET clients = clients + {1};"
)
ADD, TAKE = COUNT.format("new", 1), COUNT.format("old", -1)
DERIVED = (
    "CREATE TABLE counts (segment TEXT, status TEXT, clients INT, PRIMARY KEY (segment, status))",
    "INSERT INTO counts SELECT coalesce(segment, ''), status, count(*) FROM clients GROUP BY 1, 2",
    f"CREATE TRIGGER added AFTER INSERT ON clients BEGIN {ADD} END",
    f"CREATE TRIGGER changed AFTER UPDATE ON clients BEGIN {TAKE} {ADD} END",
    f"CREATE TRIGGER taken AFTER DELETE ON clients BEGIN {TAKE} END",
    "CREATE TABLE spellings (spelling TEXT PRIMARY KEY, unit TEXT NOT NULL)",
    "INSERT OR IGNORE INTO spellings SELECT spelling(unit), unit FROM clients WHERE unit NOTNULL",
    "CREATE INDEX by_unit ON clients (coalesce(unit, client))",
    "CREATE INDEX by_number ON units (number)",
)
RUN_SETTINGS = ("terms", "finished", "federation", "roster")  # All others belong to the roster.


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
    """For one thread. Secrets are random 256-bit values, so a plain hash hides them.

    The roster is the run's own, or a `federation`'s. The units' numbers are always the run's.
    """

    def __init__(self, run: Path, federation: Path | None = None) -> None:
        self.folders = run, federation
        self.run_home, self.home = home_of(run), home_of(federation or run)
        self._db, self._run = _opened(federation or run), "main"
        if federation:
            _opened(run).close()
            self._db.execute("ATTACH ? AS run", (str(self.run_home / FILE),))
            self._run = "run"
        self._members = (
            "SELECT client, clients.unit, segment, status, number, identity FROM main.clients "
            f"LEFT JOIN {self._run}.units ON units.unit = coalesce(clients.unit, client)"
        )
        self.forget_old_events()

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def together(self) -> Iterator[None]:
        with transaction(self._db):
            yield

    def setting(self, name: str) -> str | None:
        query = f"SELECT value FROM {self._settings(name)} WHERE name = ?"
        return row[0] if (row := self._db.execute(query, (name,)).fetchone()) else None

    def set(self, name: str, value: object) -> None:
        self._db.execute(f"REPLACE INTO {self._settings(name)} VALUES (?, ?)", (name, str(value)))

    def members(self) -> list[Member]:
        return [Member(*row) for row in self._db.execute(f"{self._members} ORDER BY clients.rowid")]

    def numbered(self, numbers: list[int]) -> list[Member]:
        """The joined devices of these units."""
        rows = self._db.execute(
            "SELECT client, clients.unit, segment, status, number, identity "
            f"FROM {self._run}.units CROSS JOIN main.clients "
            "ON coalesce(clients.unit, client) = +units.unit "
            "WHERE number IN (SELECT value FROM json_each(?)) AND status = 'joined'",
            (json.dumps(numbers),),
        )
        return [Member(*row) for row in rows]

    def still_joined(self, members: Iterable[Member]) -> list[Member]:
        found = (self._find("client", member.client) for member in members)
        return [member for member in found if member and member.status == "joined"]

    def counts(self) -> dict[str, Counter[str]]:
        """The clients of each segment, by status."""
        found: dict[str, Counter[str]] = {}
        for segment, status, clients in self._db.execute("SELECT * FROM main.counts WHERE clients"):
            found.setdefault(segment, Counter())[status] = clients
        return found

    def invite(self, new: Member, secret: bytes) -> None:
        """A client that comes back keeps its unit, so that its earlier rounds still count."""
        old = self._find("client", new.client)
        if old and old.is_active:
            raise InputError(
                f"{new.client!r} is enrolled already ({old.status}), and cannot join twice. "
                "To replace its invitation, use --revoke first."
            )
        # A check-in round gives no numbers, and a federation's are in its runs.
        if (
            old
            and (old.number is not None or self._has_joined(old.client))
            and new.unit not in (None, old.unit_name)
        ):
            raise InputError(
                f"{new.client!r} took part as the unit {old.unit_name!r}, which cannot change. "
                "Leave the unit out."
            )
        # No credential has this hash. It records that the client has joined before.
        mark = f"earlier/{new.client}" if self._has_joined(new.client) else None
        row = (new.client, new.unit or (old and old.unit), new.segment, digest(secret), mark)
        if new.unit:
            self._require_one_spelling(new.unit)
        self._db.execute("DELETE FROM clients WHERE client = ?", (new.client,))
        self._db.execute("INSERT INTO clients VALUES (?, ?, ?, 'invited', ?, ?, NULL)", row)
        self.set("invitations", int(self.setting("invitations") or 0) + 1)
        self.log(new.client, "enrolled")

    def redeem(self, join: Join, credential: bytes, needs_unit: str | None) -> Member:
        hashed = digest(credential)
        with self.together():
            member = self._find("client = ? AND invitation", join.client, digest(join.secret))
            if member is None:
                raise DeniedError("This invitation is not valid here. Ask the operator for one.")
            require_unit(member, needs_unit)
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
        query = f"SELECT coalesce(max(number), -1) + 1 FROM {self._run}.units"
        return int(self._db.execute(query).fetchone()[0])

    def number(self, training: Iterable[str], held_out: Iterable[str] = ()) -> None:
        """A number is never changed or given again."""
        with self.together():
            rows = [(unit, n) for n, unit in enumerate(training, start=self.count_numbers())]
            rows += [(unit, HELD_OUT) for unit in held_out]
            self._db.executemany(f"INSERT INTO {self._run}.units VALUES (?, ?)", rows)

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
        row = self._db.execute(f"{self._members} WHERE {column} = ?", values).fetchone()
        return Member(*row) if row else None

    def _has_joined(self, client: str) -> bool:
        query = "SELECT 1 FROM clients WHERE client = ? AND credential NOTNULL"
        return bool(self._db.execute(query, (client,)).fetchone())

    def _settings(self, name: str) -> str:
        return f"{self._run if name in RUN_SETTINGS else 'main'}.settings"

    def _require_one_spelling(self, unit: str) -> None:
        """Under two spellings, one person would have two places in a round."""
        (first,) = self._db.execute(
            "INSERT INTO spellings VALUES (spelling(:unit), :unit) "
            "ON CONFLICT DO UPDATE SET unit = unit RETURNING unit",
            {"unit": unit},
        ).fetchall()[0]
        if first != unit:
            raise InputError(
                f"The units {first!r} and {unit!r} differ only in spelling. "
                "Spell one person alike, and give two people clearly different ids."
            )


def _opened(folder: Path) -> sqlite3.Connection:
    if RunFolder(folder).ledger.exists() and not home_of(folder).exists():
        raise InputError(f"{folder} already holds a simulated run. Choose another folder.")
    make_private_folder(home_of(folder))
    db = open_database(home_of(folder) / FILE, *TABLES)
    db.create_function("spelling", 1, lambda unit: folded(unit).rstrip("."))
    with transaction(db):
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'counts'").fetchone():
            for statement in DERIVED:
                db.execute(statement)
    return db


def require_unit(member: Member, needed: str | None) -> None:
    if needed and member.unit is None:
        raise DeniedError(
            f"This run protects each {needed}, and the invitation names none. "
            "The operator must enrol this client again, with --unit."
        )


def _require_active(member: Member) -> None:
    if member.status == "revoked":
        raise DeniedError(
            "The operator has revoked this client. Ask for a new invitation.", "revoked"
        )
    if member.status == "withdrawn":
        raise DeniedError(
            "This client has withdrawn. To come back, ask for a new invitation.", "withdrawn"
        )
