"""published.json: a copy's figures, in the summary's place. All follow from the ledger."""

from pathlib import Path

from msgspec import Struct

from hushfed.privacy.statement import Statement
from hushfed.runs.folder import FORMAT
from hushfed.runs.records import read_record, write_record


class Published(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    rounds: int  # Aborted ones included: how many those were would tell of the cohorts.
    privacy: Statement
    caveats: tuple[str, ...] | None = None  # What ε does not cover. Older copies do not say.
    ledger_head: str


def write_published(path: Path, published: Published) -> None:
    write_record(path, published)


def read_published(path: Path) -> Published:
    return read_record(path, Published)
