"""A run's ledger: a hash chain of public terms and charges in SQLite, with one writer."""

import shutil
import sqlite3
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hushfed.errors import InputError, RunError
from hushfed.privacy.claim import Claim
from hushfed.privacy.events import Event, Receipt
from hushfed.runs.database import (
    INSERT,
    SELECT,
    Row,
    connect,
    create_table,
    decoded,
    is_busy,
    next_row,
)
from hushfed.runs.folder import RunFolder, require_known_format
from hushfed.spec.stages import StageName

# Of how a run is made. In format 1 the holdout went by position, DP-SGD's rate followed the
# smallest client, and a run that was cut short was charged only for the rounds that it ran.
RunFormat = Literal[1, 2]


class _Entry(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Later releases may add kinds, and fields with defaults. Hashes are over the stored text."""


class Parent(_Entry, frozen=True, kw_only=True):
    """The run whose model this one starts from. What that cost is in the claim."""

    ledger_head: str
    model_hash: str
    generation: int  # The number of ancestors.
    counted_population: bool  # Whether any of them took its size from the data.
    caveats: tuple[str, ...] = ()  # What their ε did not cover.


class Opened(_Entry, frozen=True, kw_only=True, tag="opened"):
    """Starts a run, and starts it again whenever it is resumed with a changed spec."""

    format: RunFormat = 2
    spec_hash: str
    code_hashes: dict[str, str]
    claim: Claim | None
    rehearsal: bool
    parent: Parent | None = None


class Reserving(_Entry, frozen=True, kw_only=True, tag="reserving"):
    """Names the reservation, in the population's ledger, that pays for the charges after it."""

    token: str


class Planned(_Entry, frozen=True, kw_only=True, tag="planned"):
    """How long the run sets out to be. Once a round is charged, ε is for at least this."""

    rounds: int  # As the spec asks.
    charges: int  # As the budgets allow.


class Charged(_Entry, frozen=True, kw_only=True, tag="charged"):
    round: int
    event: Event


class StageCharged(_Entry, frozen=True, kw_only=True, tag="stage-charged"):
    """A round before or after the run's own."""

    stage: StageName
    round: int
    event: Event


class Aborted(_Entry, frozen=True, kw_only=True, tag="aborted"):
    """A round aborted under an amplified claim. From here on, the claim is unamplified."""


class Rewound(_Entry, frozen=True, kw_only=True, tag="rewound"):
    """The run goes on from the model that it had after an earlier round. No charge is undone."""

    to: int


class Sealed(_Entry, frozen=True, kw_only=True, tag="sealed"):
    """Ties a saved model to all the charges before it."""

    rounds: int
    model_hash: str
    # As the writer priced it, so that a later release with a tighter accountant still agrees.
    epsilon: float | None = None
    quality_hash: str | None = None  # Of the private quality.
    statistics_hash: str | None = None


Entry = Opened | Reserving | Planned | Charged | StageCharged | Aborted | Rewound | Sealed
_DECODER: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry)


@dataclass
class Chain:
    entries: list[Entry] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    charges: int = 0  # For the run's own rounds.
    all_charges: int = 0  # With those of its stages.
    plans: list[Planned] = field(default_factory=list)  # Since the first charge's.
    aborted: bool = False
    rewinds: list[int] = field(default_factory=list)  # The round that each went back to.

    @staticmethod
    def checked(rows: Iterable[Row]) -> "Chain":
        chain = Chain()
        for entry, row in decoded(rows, _DECODER):
            chain.add(entry, row)
        if chain.entries and not isinstance(chain.entries[0], Opened):
            raise RunError("The ledger's first row does not open a run.")
        return chain

    @property
    def head(self) -> str:
        return self.rows[-1][2] if self.rows else ""

    @property
    def hashes(self) -> list[str]:
        return [row[2] for row in self.rows]

    @property
    def tokens(self) -> list[str]:
        return [entry.token for entry in self.entries if isinstance(entry, Reserving)]

    @property
    def last_charged_token(self) -> str | None:
        """The reservation that the last charge was made under."""
        earlier = dropwhile(
            lambda entry: not isinstance(entry, Charged | StageCharged), reversed(self.entries)
        )
        return next((entry.token for entry in earlier if isinstance(entry, Reserving)), None)

    @property
    def events(self) -> list[Event]:
        return [entry.event for entry in self.entries if isinstance(entry, Charged)]

    def stage_events(self, name: StageName) -> list[Event]:
        return [e.event for e in self.entries if isinstance(e, StageCharged) and e.stage == name]

    @property
    def opened(self) -> Opened:
        return next(entry for entry in reversed(self.entries) if isinstance(entry, Opened))

    @property
    def claim(self) -> Claim | None:
        """The one that holds now."""
        claim = self.opened.claim
        return claim.unamplified() if claim and self.aborted else claim

    @property
    def priced(self) -> int:
        """The charges that ε is for. The choice to stop early could rest on anything."""
        return (
            max(self.charges, *(plan.charges for plan in self.plans), 1) if self.all_charges else 0
        )

    @property
    def sealed(self) -> Sealed | None:
        return next((entry for entry in reversed(self.entries) if isinstance(entry, Sealed)), None)

    def row_for(self, entry: Entry) -> Row:
        return next_row(self.rows[-1] if self.rows else None, msgspec.json.encode(entry).decode())

    def add(self, entry: Entry, row: Row) -> None:
        self.entries.append(entry)
        self.rows.append(row)
        self.charges += isinstance(entry, Charged)
        self.all_charges += isinstance(entry, Charged | StageCharged)
        self.aborted |= isinstance(entry, Aborted)
        if isinstance(entry, Rewound):
            self.rewinds.append(entry.to)
        if isinstance(entry, Planned):
            self.plans = [*(self.plans if self.all_charges else ()), entry]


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
                f"Cannot write to {self._path} ({error}). Free some space, then continue the run."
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


class LedgerBudget:
    """`allowed` is the most charges that the budget pays for; a filter may stop them sooner."""

    def __init__(self, ledger: Ledger, allowed: int, stage: StageName | None = None) -> None:
        self._ledger, self._allowed, self._stage = ledger, allowed, stage
        self._claim, self._rehearsal = ledger.chain.opened.claim, ledger.chain.opened.rehearsal
        self._events = ledger.chain.stage_events(stage) if stage else ledger.chain.events
        if stage and self._claim:
            terms = self._claim.stage(stage)
            self._claim = self._claim.of_stage(terms) if terms else None
            self._allowed = min(allowed, terms.rounds if terms else 0)
        self._spent = sum(map(self._share, self._events))

    def covers(self, round_number: int, event: Event) -> bool:
        if self._replays(round_number):
            return True
        return len(self._events) < self._allowed and self._spent + self._share(event) <= 1

    def charge(self, round_number: int, event: Event | None) -> Receipt:
        """The entry is written while the round trains."""
        if event is None:
            return Receipt(None)
        if replays := self._replays(round_number):
            on_terms = event == self._events[round_number - 1]
        else:
            on_terms = bool(self._claim and self._claim.admits(len(self._events) + 1, event))
        if not on_terms:
            raise RunError(f"Round {round_number} is not on the run's terms, and was not released.")
        if not self.covers(round_number, event):
            raise RunError(f"Round {round_number} would pass the budget, and was not released.")
        if replays:
            return Receipt(event)
        self._events.append(event)
        self._spent += self._share(event)
        entry: Entry = Charged(round=round_number, event=event)
        if self._stage:
            entry = StageCharged(stage=self._stage, round=round_number, event=event)
        return Receipt(event, self._ledger.begin_append(entry))

    def _share(self, event: Event) -> float:
        return self._claim.filter.share(event) if self._claim and self._claim.filter else 0.0

    def _replays(self, round_number: int) -> bool:
        """A seeded round repeats its release exactly, so its charge stands for the repeat.

        So does that of a check-in round that was left open, of which nothing was released.
        """
        if (
            self._claim
            and self._claim.event.sampling == "check-in"
            and round_number == len(self._events)
        ):
            return True
        return self._rehearsal and round_number <= len(self._events)
