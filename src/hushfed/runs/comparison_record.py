"""compare.json: each row's figures over the seeds."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from hushfed.runs.folder import FORMAT

SPEC, NON_PRIVATE, IID, CENTRALIZED, ALONE = "spec", "non-private", "iid", "centralized", "alone"
OUTSIDE = (
    "All of this is outside the privacy guarantee. The runs were seeded rehearsals, their figures "
    "are exact, and no ledger was charged. An ε is what one real run of that row would cost."
)


class Spread(Struct, frozen=True, kw_only=True):
    mean: float
    deviation: float | None  # Between the seeds.
    values: tuple[float, ...]


class Row(Struct, frozen=True, kw_only=True):
    name: str
    settings: dict[str, Any]
    failure: str | None
    epsilon: float | None
    figures: dict[str, Spread]
    segments: dict[str, dict[str, Spread]]


class Comparison(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    name: str
    seeds: tuple[int, ...]
    metric: str  # That of the worst tenth, the segments and the privacy cost.
    rows: tuple[Row, ...]
    privacy_cost: dict[str, Spread]  # What the "unusual" tenth and the "others" lose.
    baseline: dict[str, Spread] = {}  # A constant guess's figures.
    notes: tuple[str, ...]
    spec_hash: str | None = None  # Of the run in whose folder it lies.
    operator_only: str = OUTSIDE


def comparison_file(folder: Path) -> Path:
    return folder / "compare.json"
