"""audit.json: what an audit's attacks achieved. It holds scores, and none of the rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

from hushfed.privacy.statement import rounded_up
from hushfed.runs.folder import FORMAT


class Canaries(Struct, frozen=True, kw_only=True):
    claimed: float  # For `rounds`.
    rounds: int
    estimate: float | None  # None where the releases had no noise at all.
    lower_bound: float  # It holds with 95% confidence.
    ceiling: float  # The highest lower bound that so many trials could give.
    canaries: int
    controls: int

    def findings(self) -> Iterator[str]:
        estimate = "unbounded" if self.estimate is None else f"{self.estimate:.2f}"
        yield (
            f"Over {self.rounds:,} round{'s' * (self.rounds != 1)}, {self.canaries:,} canaries "
            f"give an estimated ε of {estimate} and a lower bound of {self.lower_bound:.2f}, "
            f"beside the claimed {rounded_up(self.claimed)}."
        )
        if self.lower_bound > self.claimed:
            yield "The lower bound is above the claim: do not rely on this run's ε."
        elif self.ceiling <= self.claimed:
            yield f"So few trials can show no ε above {self.ceiling:.1f}: the claim is untested."
        else:
            yield "That does not refute the claim, though an audit can never prove one."


class Membership(Struct, frozen=True, kw_only=True):
    auc: float
    low: float  # The ends of a 95% interval.
    high: float
    limit: float | None  # The most that the model's ε allows any attack.
    members: int
    outsiders: int
    rounds: int
    retrained: bool  # The audit trained this model itself.

    def finding(self) -> str:
        model = "a model that the audit trained" if self.retrained else "the run's model"
        limit = f"ε allows at most {self.limit:.2f}" if self.limit else "no ε limits that"
        return (
            f"By their loss under {model} after {self.rounds:,} rounds, {self.members:,} members "
            f"are told from {self.outsiders:,} other clients with an AUC of {self.auc:.2f} "
            f"({self.low:.2f} to {self.high:.2f}). Chance is 0.5, and {limit}."
        )


class Difference(Struct, frozen=True, kw_only=True):
    noise: bool
    cohort: int
    score: float  # The mean cosine between the difference and the missing client's update.
    spread: float
    prior_only: float  # That of the other clients' sum, which needs no second sum.
    clients: int


class ReleaseAudit(Struct, frozen=True, kw_only=True):
    canaries: Canaries | None
    membership: Membership | None
    differencing: tuple[Difference, ...]
    notes: tuple[str, ...]
    held_out_canaries: Canaries | None = None  # In the private evaluation.

    @property
    def refutes_claim(self) -> bool:
        sides = self.canaries, self.held_out_canaries
        return any(side and side.lower_bound > side.claimed for side in sides)

    def findings(self) -> Iterator[str]:
        if self.membership:
            yield self.membership.finding()
        if self.canaries:
            yield " ".join(self.canaries.findings())
        if self.held_out_canaries:
            held_out = " ".join(self.held_out_canaries.findings())
            yield f"The private evaluation was tested too. {held_out}"
        for found in self.differencing:
            yield (
                f"{'With' if found.noise else 'Without'} noise, the difference of two secure sums, "
                f"of {found.cohort:,} clients and of all but one, has a cosine of "
                f"{found.score:.2f} ± {found.spread:.2f} with that one's update. The others' sum "
                f"alone has {found.prior_only:.2f}."
            )
        yield from self.notes  # The first says whether the coordinator faces that noise.


OUTSIDE = "These figures come from client data, and are outside the privacy guarantee."
LEAST_GAIN = 0.01
LEAST_EFFORT, MOST_EFFORT = 0.01, 100
Attack = Literal["reconstruction", "labels", "targets", "span"]
PriorName = Literal["none", "smooth", "learnt"]
Verdict = Literal["leaks", "degraded", "untested", "inconclusive"]  # None is a guarantee.
ABLATIONS = {"batch": (1, 4, 16, 64), "steps": (1, 4, 16), "cohort": (1, 4, 16, 32)}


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
