"""audit.json: what an audit's attacks achieved. It holds scores, and none of the rows."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

from hushfed.runs.folder import FORMAT
from hushfed.runs.release_record import ReleaseAudit

OUTSIDE = "These figures come from client data, and are outside the privacy guarantee."
LEAST_GAIN = 0.01
LEAST_EFFORT, MOST_EFFORT = 0.01, 100
Attack = Literal["reconstruction", "labels", "targets", "span"]
PriorName = Literal["none", "smooth", "learnt"]
Verdict = Literal["leaks", "degraded", "untested", "inconclusive"]  # None is a guarantee.
LEVERS = {"batch": (1, 4, 16, 64), "steps": (1, 4, 16), "cohort": (1, 4, 16, 32)}


class Setting(Struct, frozen=True, kw_only=True):
    """What stands behind one thing that the coordinator sees."""

    batch: int = 1
    steps: int = 1
    cohort: int = 1
    epochs: int = 1  # The steps go this many times through a client's rows.
    noise: bool = False

    @property
    def client_rows(self) -> int:
        return self.batch * self.steps // self.epochs

    @property
    def rows(self) -> int:
        return self.cohort * self.client_rows


class Result(Setting, frozen=True, kw_only=True):
    attack: Attack
    prior: PriorName
    score: float  # The mean over `clients` trials, each on other rows.
    spread: float  # The standard deviation between them.
    prior_only: float  # The score of a guess that never saw the update.
    prior_only_spread: float
    clients: int
    levers: tuple[str, ...] = ()  # The curves that it is a point of.
    iterations: int = 0
    restarts: int = 0
    # For a reconstruction:
    batch_average: float | None = None  # The score of the true rows' average.
    recovered: float | None = None  # The share of rows that came back as themselves, less luck.
    relative_error: float | None = None
    psnr: float | None = None  # Of images, in dB.

    @property
    def setting(self) -> Setting:
        return Setting(**{name: getattr(self, name) for name in Setting.__struct_fields__})

    @property
    def beats_prior(self) -> bool:
        """By more than the spread between trials, or than three standard errors."""
        spreads = self.spread, self.prior_only_spread
        margin = min(max(spreads), 3 * math.hypot(*spreads) / math.sqrt(self.clients))
        return self.score > self.prior_only + max(margin, LEAST_GAIN)


class Audit(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    name: str
    spec_hash: str
    rounds: int | None  # That the audited run had trained.
    effort: float
    verdict: Verdict
    control: Literal["passed", "failed"]
    control_score: float | None
    own: Setting  # The spec's, for a client of median size.
    findings: tuple[str, ...]
    notes: tuple[str, ...]
    results: tuple[Result, ...]
    release: ReleaseAudit | None = None
    operator_only: str = OUTSIDE

    @property
    def refutes_claim(self) -> bool:
        return self.release is not None and self.release.refutes_claim


@dataclass(frozen=True)
class AuditFiles:
    folder: Path

    @property
    def record(self) -> Path:
        return self.folder / "audit.json"

    @property
    def page(self) -> Path:
        return self.folder / "audit.html"

    @property
    def private_page(self) -> Path:
        return self.folder / "audit-private.html"
