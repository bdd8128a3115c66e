"""summary.json, the operator's account of a run, and published.json, which takes its place."""

from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from hushfed.errors import RunError
from hushfed.privacy.claim import SecureFigures
from hushfed.privacy.statement import Statement
from hushfed.runs.folder import FORMAT, digest, read_record, write_record

OPERATOR_ONLY = "Exact counts, timings and test quality are outside the privacy guarantee."
Stopped = Literal["rounds", "budget", "interrupted", "early"]


class Rounds(Struct, frozen=True, kw_only=True, omit_defaults=True):
    completed: int
    aborted: int
    skipped: int = 0  # Of the completed. Their sum was far too long, and was not used.


class Cost(Struct, frozen=True, kw_only=True):
    client_updates: int = 0
    train_seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0

    def after(self, updates: int, up: int, down: int) -> "Cost":
        """With one more round."""
        return Cost(
            client_updates=self.client_updates + updates,
            train_seconds=self.train_seconds,
            bytes_up=self.bytes_up + up,
            bytes_down=self.bytes_down + down,
        )


class Clients(Struct, frozen=True, kw_only=True, omit_defaults=True):
    training: int
    eligible: int | None  # A real coordinator learns neither.
    examples: int | None
    persons: int | None = None  # Where they are units inside the clients.

    @property
    def inner_units(self) -> int | None:
        return self.examples if self.persons is None else self.persons


class Summary(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    name: str
    stopped: Stopped
    engine: str
    engine_reason: str
    rounds: Rounds
    clients: Clients
    quality: dict[str, Any] | None
    client_quality: dict[str, float] | None = None  # From released scores, so within any ε.
    private_quality: dict[str, Any] | None = None  # Of the held-out units, within ε.
    privacy: Statement | None
    secure_aggregation: SecureFigures | None = None
    cost: Cost  # Of the run's own rounds.
    stage_costs: dict[str, Cost] | None = None
    population: dict[str, Any] | None = None
    remedies: dict[str, Any] | None = None
    deployment: dict[str, Any] | None = None
    notes: tuple[str, ...]
    ledger_head: str
    operator_only: str = OPERATOR_ONLY

    @property
    def aborts_belie_the_claim(self) -> bool:
        return bool(self.privacy and self.privacy.amplified and self.rounds.aborted)


def quality_hash(private_quality: dict[str, Any] | None) -> str | None:
    return digest(msgspec.json.encode(private_quality, order="sorted")) if private_quality else None


def write_summary(path: Path, summary: Summary) -> None:
    write_record(path, summary)


def read_summary(path: Path) -> Summary:
    if not path.exists():
        raise RunError(f"{path.name} is missing. If the run was killed, finish it with --resume.")
    return read_record(path, Summary)


class Published(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    rounds: int  # Aborted ones included: how many those were would tell of the cohorts.
    privacy: Statement
    private_quality: dict[str, Any] | None = None
    caveats: tuple[str, ...] | None = None  # What ε does not cover. Older copies do not say.
    ledger_head: str


def write_published(path: Path, published: Published) -> None:
    write_record(path, published)


def read_published(path: Path) -> Published:
    return read_record(path, Published)
