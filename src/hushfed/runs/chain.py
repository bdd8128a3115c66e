"""The ledger's entries, and the hash chain over them. They hold public parameters only."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Literal

import msgspec
from msgspec import Struct

from hushfed.errors import RunError
from hushfed.privacy.claim import Claim
from hushfed.privacy.events import Event
from hushfed.runs.hashed_rows import Row, decoded, next_row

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


class Aborted(_Entry, frozen=True, kw_only=True, tag="aborted"):
    """A round aborted under an amplified claim. From here on, the claim is unamplified."""


class Sealed(_Entry, frozen=True, kw_only=True, tag="sealed"):
    """Ties a saved model to all the charges before it."""

    rounds: int
    model_hash: str
    # As the writer priced it, so that a later release with a tighter accountant still agrees.
    epsilon: float | None = None


Entry = Opened | Reserving | Planned | Charged | Aborted | Sealed
_DECODER: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry)


@dataclass
class Chain:
    entries: list[Entry] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    charges: int = 0
    plans: list[Planned] = field(default_factory=list)  # Since the first charge's.
    aborted: bool = False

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
        earlier = dropwhile(lambda entry: not isinstance(entry, Charged), reversed(self.entries))
        return next((entry.token for entry in earlier if isinstance(entry, Reserving)), None)

    @property
    def events(self) -> list[Event]:
        return [entry.event for entry in self.entries if isinstance(entry, Charged)]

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
        return self.charges and max(self.charges, *(plan.charges for plan in self.plans), 0)

    @property
    def changed_length(self) -> bool:
        return len({plan.rounds for plan in self.plans}) > 1

    @property
    def sealed(self) -> Sealed | None:
        return next((entry for entry in reversed(self.entries) if isinstance(entry, Sealed)), None)

    def row_for(self, entry: Entry) -> Row:
        return next_row(self.rows[-1] if self.rows else None, msgspec.json.encode(entry).decode())

    def add(self, entry: Entry, row: Row) -> None:
        self.entries.append(entry)
        self.rows.append(row)
        self.charges += isinstance(entry, Charged)
        self.aborted |= isinstance(entry, Aborted)
        if isinstance(entry, Planned):
            self.plans = [*(self.plans if self.charges else ()), entry]
