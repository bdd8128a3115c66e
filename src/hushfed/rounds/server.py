"""The server half of a round, the same whatever fleet carries it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from hushfed.errors import DivergedError
from hushfed.privacy.disagreement import exact
from hushfed.privacy.mechanism import (
    CentralGaussian,
    CorrelatedGaussian,
    Mechanism,
    Release,
)
from hushfed.privacy.receipt import Budget, Receipt
from hushfed.privacy.sampling import Cohort
from hushfed.randomness import Stream
from hushfed.rounds import correlation
from hushfed.rounds.collecting import collect
from hushfed.rounds.draws import Draws
from hushfed.rounds.fleet import Fleet, Train
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure import SCORES
from hushfed.rounds.server_optimizer import ServerOptimizer
from hushfed.rounds.state import State
from hushfed.updates.bounding import Tally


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
    cohort: int
    clip: float | None
    v_c: float | None  # The variance between clients, as a mean over the coordinates.
    u_c: float | None  # The squared mean update, likewise.
    v_c_noised: float | None  # The private estimates that a controller follows.
    u_c_noised: float | None
    bytes_up: int
    bytes_down: int
    details: Mapping[str, object]  # The fleet's own.

    def line(self) -> dict[str, object]:
        fields = dict(vars(self))
        return fields | dict(fields.pop("details"))

    def line_without_statistics(self) -> dict[str, object]:
        """Nothing exact that follows from clients' rows. A failed update counts as a zero."""
        withheld = dict.fromkeys(("rejected", "clipped", "v_c", "u_c"))
        return self.line() | withheld | {"included": self.included + self.rejected}


def run_round(
    plan: Plan, optimizer: ServerOptimizer, state: State, fleet: Fleet, budget: Budget, draws: Draws
) -> tuple[State, RoundCounts]:
    number, mechanism = state.round + 1, plan.mechanism_for(state)
    charged = fleet.prepare(lambda: budget.charge(number, e) if (e := mechanism.event) else None)
    try:
        invitation, noise = draws.take(state, mechanism)
        request = Train(number, state.params, invitation.key, mechanism.bound.clip)
        call = fleet.call(request, invited := invitation.invited)
        draws.look_ahead(state, mechanism, invitation)
        heard = collect(plan, request, call)
    finally:  # Not even an error gets out before the charge is durable.
        receipt = charged()
    tally, replies = heard.tally, call.close()

    # Under a claim, whether a round aborts must not depend on what the updates held.
    aborted = (replies.completing if plan.claim else tally.included) < plan.spec.training.min_cohort
    # Later rounds cancel correlated noise, so there a sum that failed is released as an empty one.
    aborted |= heard.failed and not isinstance(mechanism, CorrelatedGaussian)
    release = Release(update=None) if aborted else _released(mechanism, tally, receipt, noise())
    rejected = (replies.completing if heard.arrived is None else heard.arrived) - tally.included
    state = replace(
        state,
        round=number,
        aborted=state.aborted + aborted,
        rejected=state.rejected + rejected,
        invitations=invitation.counts,
    )
    state = _steered(plan, mechanism, _stepped(plan, optimizer, state, release), release, invited)
    v_c, u_c = exact(tally) or (None, None)
    v_c_noised, u_c_noised = release.disagreement or (None, None)
    return state, RoundCounts(
        round=number,
        invited=len(invited),
        participating=len(call.participating),
        completing=replies.completing,
        included=tally.included,
        rejected=rejected,
        clipped=tally.clipped,
        denominator=mechanism.denominator(tally),
        aborted=aborted,
        cohort=mechanism.sampler.cohort,
        clip=mechanism.bound.clip,
        v_c=v_c,
        u_c=u_c,
        v_c_noised=v_c_noised,
        u_c_noised=u_c_noised,
        bytes_up=replies.bytes_up,
        bytes_down=replies.bytes_down,
        details={**replies.details, **heard.details},
    )


def _released(
    mechanism: Mechanism, tally: Tally, receipt: Receipt | None, noise: Stream
) -> Release:
    """Scores and update are one vector to the mechanism."""
    if not mechanism.bound.score_share:
        return mechanism.release(tally, receipt, noise)
    scores, scale = tally.scores, mechanism.bound.score_scale
    scores = tally.total.new_zeros(SCORES) if scores is None else scores * scale
    release = mechanism.release(
        replace(tally, total=torch.cat([tally.total, scores])), receipt, noise
    )
    if release.update is None:
        return release
    scores = release.update[-SCORES:] * mechanism.denominator(tally) / scale
    return replace(release, update=release.update[:-SCORES], scores=tuple(scores.tolist()))


def _stepped(plan: Plan, optimizer: ServerOptimizer, state: State, release: Release) -> State:
    quantile, clip = plan.spec.aggregation.clip_quantile, state.clip
    swamped = plan.claim and clip and clip.is_far_too_high(release.unclipped or 0.0, quantile)
    if release.update is None or swamped:
        return state
    state = optimizer.apply(state, release.update)
    if not all(map(math.isfinite, state.params.aminmax())):
        raise DivergedError(
            f"The model diverged in round {state.round}: a weight is no longer finite. "
            "Lower training.lr or server.lr, or set aggregation.clip."
        )
    return state


def _steered(
    plan: Plan, mechanism: Mechanism, state: State, release: Release, invited: Cohort
) -> State:
    """The next round's clip, cohort and noise. Only the release has a say in them."""
    spec = plan.spec
    if spec.evaluation and release.scores:
        state = replace(state, scores=(*state.scores, release.scores)[-spec.evaluation.window :])
    if state.clip and release.unclipped is not None:
        state = replace(
            state, clip=state.clip.after(release.unclipped, spec.aggregation.clip_quantile)
        )
    if state.correlation and isinstance(mechanism, CorrelatedGaussian):
        now = correlation.advanced(
            state.correlation, invited, mechanism.separation, release.buffers
        )
        state = replace(state, correlation=now)
    if isinstance(mechanism, CentralGaussian) and state.controller and spec.controller:
        assert release.disagreement and plan.claim and plan.claim.filter
        size, limit = len(state.params), spec.controller.max_cohort
        variance, signal = (size * x / mechanism.bound.sensitivity**2 for x in release.disagreement)
        noise = size * mechanism.update_multiplier**2
        state = replace(
            state,
            controller=state.controller.after(variance, signal, noise, limit),
            spent=state.spent + plan.claim.filter.share(mechanism.event),
        )
    return state
