"""The part of audit.json on what sums and the released model tell of who took part."""

from collections.abc import Iterator

from msgspec import Struct

from hushfed.privacy.statement import rounded_up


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
            f"Over {self.rounds:,} rounds, {self.canaries:,} canaries give an estimated ε of "
            f"{estimate} and a lower bound of {self.lower_bound:.2f}, beside the claimed "
            f"{rounded_up(self.claimed)}."
        )
        if self.lower_bound > self.claimed:
            yield "The lower bound is above the claim: do not rely on this run's ε."
        elif self.ceiling <= self.claimed:
            yield f"So few trials can show no ε above {self.ceiling:.1f}: the claim is untested."
        else:
            yield "That does not refute the claim. A low result never shows privacy."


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
            f"By their loss under {model} for {self.rounds:,} rounds, {self.members:,} members are "
            f"told from {self.outsiders:,} other clients with an AUC of {self.auc:.2f} "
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

    @property
    def refutes_claim(self) -> bool:
        return self.canaries is not None and self.canaries.lower_bound > self.canaries.claimed

    def findings(self) -> Iterator[str]:
        for found in self.differencing:
            yield (
                f"{'With' if found.noise else 'Without'} noise, the difference of two secure sums, "
                f"of {found.cohort:,} clients and of all but one, has a cosine of "
                f"{found.score:.2f} ± {found.spread:.2f} with that one's update. The others' sum "
                f"alone has {found.prior_only:.2f}."
            )
        if self.membership:
            yield self.membership.finding()
        if self.canaries:
            yield from self.canaries.findings()
        yield from self.notes
