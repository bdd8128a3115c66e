"""One round, for every algorithm, mechanism and fleet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from hushfed.privacy.events import Budget
from hushfed.privacy.mechanism import Mechanism, Release
from hushfed.privacy.sampling import Cohort
from hushfed.privacy.steering import exact_disagreement
from hushfed.rounds.algorithm import PARAMS, Algorithm, Request, State
from hushfed.rounds.fleet import Aggregate, Fleet
from hushfed.rounds.lengths import is_garbage
from hushfed.rounds.memory import checked_state
from hushfed.rounds.plan import Plan


@dataclass(frozen=True, kw_only=True)
class RoundState:
    """All that one round hands to the next."""

    server: State  # The algorithm's.
    mechanism: Mechanism
    steps: int = 0  # Rounds that updated `server`.
    aborted: int = 0
    skipped: int = 0  # Rounds whose sum was far too long, and was not used.
    rejected: int = 0  # Answers that were not finite.

    @property
    def round(self) -> int:
        """The last one that is over."""
        return self.mechanism.round - 1

    @property
    def params(self) -> Tensor:
        return self.server[PARAMS]


def run_round(
    algorithm: Algorithm,
    state: RoundState,
    fleet: Fleet,
    budget: Budget,
    plan: Plan | None,
    on_noised: Callable[[RoundState], None] = lambda _: None,
) -> tuple[RoundState, "RoundCounts"]:
    """Without the `plan` no sum is skipped, which is for an audit that must see every release.

    `on_noised` gets the round as over and of no effect, before the algorithm sees its result.
    """
    query, mechanism = algorithm.query(state.server), state.mechanism
    if not mechanism.adaptive_clip:
        mechanism = mechanism.with_clip(query.clip)
    key = mechanism.randomness.key("local", mechanism.round)
    request = Request(mechanism.round, replace(query, clip=mechanism.clip), key)

    receipt = budget.charge(mechanism.round, mechanism.event)
    try:
        invited, mechanism = mechanism.sample()
        aggregate = fleet.sum(request, invited, receipt)
    finally:  # Not even an error gets out before the charge is on disk.
        receipt.wait()

    aborted = mechanism.aborts(aggregate.completing, aggregate.total, aggregate.failed)
    release, following = (
        (None, mechanism.skip()) if aborted else mechanism.release(aggregate.total, receipt)
    )
    skipped = bool(plan and release and is_garbage(plan, mechanism, request, aggregate, release))
    if skipped:  # The counts beside it are garbage too.
        following = replace(following, adaptive_clip=mechanism.adaptive_clip)
        following = following.with_clip(mechanism.clip)
    elif release and not release.swamped:
        on_noised(replace(state, mechanism=following))
        server = checked_state(algorithm.update(state.server, release), "An algorithm's state")
        state = replace(state, server=server, steps=state.steps + 1)

    counts = RoundCounts.of(mechanism, invited, aggregate, release, aborted, skipped)
    return counts.entered_in(state, following), counts


@dataclass(frozen=True, kw_only=True)
class RoundCounts:
    """Exact figures, for the operator alone: they void the amplified ε."""

    round: int
    invited: int
    participating: int
    completing: int
    included: int
    rejected: int
    clipped: int
    denominator: float
    aborted: bool
    skipped: bool = False
    cohort: int
    clip: float | None
    v_c: float | None  # The variance between clients, as a mean over the coordinates.
    u_c: float | None  # The squared mean update, likewise.
    v_c_noised: float | None  # The private estimates that a controller follows.
    u_c_noised: float | None
    bytes_up: int
    bytes_down: int
    details: Mapping[str, object]  # The fleet's own.

    @staticmethod
    def of(
        mechanism: Mechanism,
        invited: Cohort,
        aggregate: Aggregate,
        release: Release | None,
        aborted: bool,
        skipped: bool = False,
    ) -> "RoundCounts":
        total = aggregate.total
        v_c, u_c = exact_disagreement(total) or (None, None)
        v_c_noised, u_c_noised = (release and release.disagreement) or (None, None)
        return RoundCounts(
            round=mechanism.round,
            invited=max(len(invited), aggregate.participating),
            participating=aggregate.participating,
            completing=aggregate.completing,
            included=total.included,
            rejected=0 if skipped else aggregate.summed - total.included,
            clipped=total.clipped,
            denominator=mechanism.denominator(total),
            aborted=aborted,
            skipped=skipped,
            cohort=mechanism.sampler.cohort,
            clip=mechanism.clipper.clip,
            v_c=v_c,
            u_c=u_c,
            v_c_noised=v_c_noised,
            u_c_noised=u_c_noised,
            bytes_up=aggregate.bytes_up,
            bytes_down=aggregate.bytes_down,
            details=aggregate.details,
        )

    def entered_in(self, state: RoundState, following: Mechanism) -> RoundState:
        aborted, rejected = state.aborted + self.aborted, state.rejected + self.rejected
        state = replace(state, skipped=state.skipped + self.skipped)
        return replace(state, mechanism=following, aborted=aborted, rejected=rejected)

    def line(self) -> dict[str, object]:
        fields = dict(vars(self))
        return fields | dict(fields.pop("details"))

    def line_without_statistics(self) -> dict[str, object]:
        """Nothing exact that follows from clients' rows. A failed answer counts as a zero."""
        withheld = dict.fromkeys(("rejected", "clipped", "v_c", "u_c"))
        return self.line() | withheld | {"included": self.included + self.rejected}
