"""A population's ledger: its cap, and what each run on those people has taken of it."""

import math
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from hushfed.errors import InputError, RunError, SpecError, suggestion
from hushfed.privacy.accounting import epsilon_of, filter_aborts, renyi_conversion
from hushfed.privacy.calibration import order_for_cap
from hushfed.privacy.costs import (
    FILTER_ABORT_SHARE,
    Cost,
    FixedOrder,
    filtered,
    gathered,
    is_gaussian,
)
from hushfed.privacy.events import Adjacency
from hushfed.runs.database import INSERT, SELECT, Row, connect, create_table, decoded, next_row
from hushfed.runs.folder import require_known_format
from hushfed.spec.sections.privacy import WITHIN_CLIENTS, Unit

APPLICATION_ID = int.from_bytes(b"hfpl")  # Tells the file from a run's ledger.
LOCK_WAIT_SECONDS = 60
FILTERS = ("renyi", "gaussian")


class BudgetSpentError(SpecError):
    """What is left of a population's budget does not pay for one round."""


class _Entry(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Created(_Entry, frozen=True, kw_only=True, tag="created"):
    """Format 1 had no filter. It gets the order that its cap and δ would get today."""

    format: Literal[1, 2] = 2
    epsilon: Annotated[float, Meta(gt=0)]
    delta: Annotated[float, Meta(gt=0, lt=1)]
    unit: Unit
    order: Annotated[int, Meta(ge=2)] | None = None  # None admits Gaussian runs alone.


class Spend(_Entry, frozen=True, kw_only=True, tag="spend"):
    """All that one run has taken so far. It stands in for the run's earlier rows."""

    run: str
    token: str  # Of the start or resume that wrote it; the run's own ledger holds it too.
    settled: bool  # If not, `charges` is what was reserved, and the run may have used fewer.
    charges: Annotated[int, Meta(ge=0)]
    cost: Cost
    cost_cohort_known: Cost
    adjacency: Adjacency
    trust: str
    sampling: str
    name: str
    purpose: str | None
    folder: str
    time: str
    ledger_head: str


_DECODER: msgspec.json.Decoder[Created | Spend] = msgspec.json.Decoder(Created | Spend)


@dataclass(frozen=True, kw_only=True)
class Population:
    """The ledger as it stood when it was read."""

    path: Path
    cap: float
    stated_cap: float  # In format 1, runs that can abort may have lowered `cap` from this.
    delta: float
    unit: Unit
    order: int | None  # Of its Rényi filter. Without one, the filter is Gaussian DP.
    format: int
    history: tuple[Spend, ...]
    last_row: Row

    @property
    def spends(self) -> dict[str, Spend]:
        return {spend.run: spend for spend in self.history}

    @property
    def cost(self) -> Cost:
        return tuple(part for spend in self.spends.values() for part in spend.cost)

    @property
    def adjacency(self) -> Adjacency | None:
        """Set by the first run that spends. Beside zero-out, add-remove holds only as zero-out."""
        found = [spend.adjacency for spend in self.spends.values() if spend.charges]
        zeroed = "zero-out" in found or (found and self.unit in WITHIN_CLIENTS)
        return "zero-out" if zeroed else next(iter(found), None)

    @property
    def room(self) -> float:
        """The divergence that the whole cap admits at the filter's order."""
        kept = self.delta * (1 - FILTER_ABORT_SHARE)
        return self.cap - renyi_conversion(self.order, kept) if self.order else math.inf

    @property
    def tolerable_aborts(self) -> float:
        """What aborts cost grows with ε, and the claim is the cap."""
        return filter_aborts(self.cap, self.delta)

    def with_filter(self, cost: Cost) -> Cost:
        return (FixedOrder(self.order), *cost) if self.order else cost

    def epsilon(self, extra: Cost = ()) -> float:
        """What is spent or reserved, with `extra` composed in. It fits if this is within `cap`."""
        return self._priced(self.cost + extra)

    def epsilon_with(self, run: str, cost: Cost) -> float:
        """The total if that run's cost were this one."""
        costs = {name: spend.cost for name, spend in self.spends.items()} | {run: cost}
        return self._priced(tuple(part for cost in costs.values() for part in cost))

    def require_kind(self, cost: Cost) -> None:
        if self.order is None and not is_gaussian(cost):
            raise SpecError(
                f"{self.path} admits only Gaussian noise without amplification. Set "
                "privacy.amplification = false under central or local trust, or give a ledger "
                "that was made with --filter renyi."
            )

    def _priced(self, cost: Cost) -> float:
        if gathered(cost)[2] > self.tolerable_aborts:
            return math.inf
        return float(epsilon_of(self.with_filter(cost), self.delta))

    def append(self, spend: Spend) -> bool:
        """Durably. False if another row came first: then read again, and decide again.

        A row's number is its key, so of two writers who read the same ledger only one succeeds,
        and nobody holds a lock while the accountant works.
        """
        number, body, row_hash = next_row(self.last_row, msgspec.json.encode(spend).decode())
        with _connected(self.path) as connection:
            return bool(
                connection.execute(
                    "INSERT OR IGNORE INTO entries SELECT ?, ?, ? FROM entries WHERE hash = ?",
                    (number, body, row_hash, self.last_row[2]),
                ).rowcount
            )


def create_population(
    path: Path, epsilon: float, delta: float, unit: str, kind: str = "renyi"
) -> Population:
    if not 0 < epsilon < math.inf:
        raise InputError(f"--epsilon cannot be {epsilon}. It takes a number above 0.")
    if not 1e-30 <= delta < 1:
        raise InputError(f"--delta cannot be {delta}. It takes a number from 1e-30 up to 1.")
    if unit not in get_args(Unit):
        raise InputError(f"--unit cannot be {unit!r}. {suggestion(unit, get_args(Unit), 'units')}")
    if kind not in FILTERS:
        raise InputError(f"--filter cannot be {kind!r}. {suggestion(kind, FILTERS, 'filters')}")
    order = order_for_cap(epsilon, delta) if kind == "renyi" else None
    terms = {"epsilon": epsilon, "delta": delta, "unit": unit, "order": order}
    created = msgspec.convert(terms, Created)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
    except OSError as error:
        if os.path.lexists(path):
            raise InputError(
                f"{path} exists, and a ledger is never overwritten: its cap is fixed. "
                "See it with `hushfed budget show`, or choose another name."
            ) from None
        raise InputError(f"Cannot make {path}: {error.strerror}. Choose another path.") from None
    try:
        with _connected(path) as connection:
            connection.execute("BEGIN")
            create_table(connection)
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(INSERT, next_row(None, msgspec.json.encode(created).decode()))
            connection.execute("COMMIT")
    except RunError:
        path.unlink()
        raise
    return read_population(path)


def read_population(file: str | os.PathLike[str]) -> Population:
    path = Path(file)
    if not path.is_file():
        raise InputError(
            f"There is no population's ledger at {path}. "
            "Check the path, or make one with `hushfed budget create`."
        )
    with _connected(path) as connection:
        if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise _not_a_ledger(path)
        require_known_format(path, connection.execute("PRAGMA user_version").fetchone()[0])
        rows = connection.execute(SELECT).fetchall()
    try:
        entries = [entry for entry, _ in decoded(rows, _DECODER)]
    except RunError as error:
        raise RunError(f"{path}: {error} Nothing can be charged until it is restored.") from None
    history = tuple(entry for entry in entries if isinstance(entry, Spend))
    if len(entries) - len(history) != 1 or not isinstance(terms := entries[0], Created):
        raise RunError(f"{path} does not begin with its one cap. Restore it from a copy.")
    order, cap = terms.order, terms.epsilon
    if terms.format == 1:  # A controller's bound holds at its own order and below.
        bounds = (bound.order for spend in history if (bound := filtered(spend.cost)))
        order = min((order_for_cap(terms.epsilon, terms.delta), *bounds))
        cap = min(cap, _highest_cap(history, terms.delta))
    return Population(
        order=order,
        format=terms.format,
        path=path,
        cap=cap,
        stated_cap=terms.epsilon,
        delta=terms.delta,
        unit=terms.unit,
        history=history,
        last_row=rows[-1],
    )


def _highest_cap(history: tuple[Spend, ...], delta: float) -> float:
    """The most ε, in hundredths, at which δ pays for all the aborts that were ever admitted.

    Format 1 judged them at the ε spent. Later runs must fit under this, so they never move it.
    """
    chances: dict[str, float] = {}
    most = 0.0
    for spend in history:
        chances[spend.run] = gathered(spend.cost)[2]
        most = max(most, sum(chances.values()))
    if not most:
        return math.inf
    return math.floor(100 * math.log(max(FILTER_ABORT_SHARE * delta / most - 1, 1))) / 100


@contextmanager
def _connected(path: Path) -> Iterator[sqlite3.Connection]:
    # "rw" never creates the file, rolls back a killed writer, and still reads a protected file.
    try:
        with closing(connect(path, "rw", LOCK_WAIT_SECONDS)) as connection:
            connection.execute("PRAGMA synchronous = EXTRA")
            yield connection
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "") == "SQLITE_NOTADB":
            raise _not_a_ledger(path) from None
        raise RunError(
            f"The population's ledger {path} cannot be used ({error}). "
            "Check its permissions and the disk, or restore it from a copy."
        ) from None


def _not_a_ledger(path: Path) -> InputError:
    return InputError(
        f"{path} is not a population's ledger. Give a file that `hushfed budget create` made."
    )


def composes(first: Adjacency, second: Adjacency) -> bool:
    """Add-remove also holds as zero-out. Replace-one is another claim than either."""
    return (first == "replace-one") == (second == "replace-one")


def way_to(adjacency: Adjacency) -> str:
    """How a spec comes to compose with runs of this adjacency."""
    if adjacency == "replace-one":
        return (
            'Replace-one takes training.sampling = "fixed" with no training.min_cohort, '
            "or local trust."
        )
    return 'Set training.sampling = "poisson" or "all", under central trust.'
