"""A round's cohort and noise. They need no weights, so they may be drawn in the round before."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hushfed.privacy.mechanism import CentralGaussian, CorrelatedGaussian, Mechanism
from hushfed.privacy.noise import DrawnAhead
from hushfed.privacy.sampling import Cohort
from hushfed.randomness import Randomness, Stream
from hushfed.rounds import correlation
from hushfed.rounds.fleet import Fleet, Foresight
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure import SCORES
from hushfed.rounds.state import State

MOST_DRAWN_AHEAD = 1 << 24  # Noise is held all round, at 8 bytes a value.
LONG_NOISE = 1 << 17  # Less is mostly Python's own work.


@dataclass(frozen=True)
class Invitation:
    key: bytes  # For the request.
    invited: Cohort
    counts: NDArray[np.unsignedinteger]  # The state's invitations, with this one.


Noise = Callable[[], Stream]


class Draws:
    """For rounds that follow one another. No draw is given twice, and none is stored."""

    def __init__(self, plan: Plan, fleet: Fleet, foresight: Foresight | None = None) -> None:
        self._plan, self._fleet, self._foresight = plan, fleet, foresight
        self._ahead: dict[int, tuple[Callable[[], Invitation], Noise]] = {}

    def take(self, state: State, mechanism: Mechanism) -> tuple[Invitation, Noise]:
        """For the round after this state."""
        if ahead := self._ahead.pop(state.round + 1, None):
            invitation, noise = ahead
            return invitation(), noise
        noise = self._fleet.prepare(partial(self._noise, state, mechanism, state.round + 1))
        return self._invitation(state, mechanism), noise

    def look_ahead(self, state: State, mechanism: Mechanism, invitation: Invitation) -> None:
        """Once that round is called, unless what it leaves has a say in the next one's cohort."""
        foresight, number = self._foresight, state.round + 2
        steered = state.controller or state.correlation
        if foresight is None or steered or number > self._plan.spec.training.rounds:
            return

        def invite() -> Invitation:
            then = replace(state, round=state.round + 1, invitations=invitation.counts)
            following = self._invitation(then, self._plan.mechanism_for(then))
            foresight.expect(number, following.key, following.invited)
            return following

        noise = partial(self._noise, state, mechanism, number)
        drawn = foresight.meanwhile(noise, long=len(state.params) >= LONG_NOISE)
        self._ahead = {number: (foresight.meanwhile(invite, long=False), drawn)}

    def _invitation(self, state: State, mechanism: Mechanism) -> Invitation:
        invited = self._cohort(state, mechanism)
        key = Randomness(self._plan.spec.seed).key("local", state.round + 1)
        return Invitation(key, invited, state.invitations_with(invited))

    def _cohort(self, state: State, mechanism: Mechanism) -> Cohort:
        plan = self._plan
        if isinstance(mechanism, CorrelatedGaussian):
            assert state.correlation
            return correlation.invite(plan, mechanism, state, state.correlation)
        stream = Randomness(plan.spec.seed).stream("cohort", state.round + 1)
        invited = mechanism.sampler.draw(len(state.invitations), stream)
        if limit := plan.spec.training.max_participations:
            invited = invited[state.invitations[invited] < limit - state.lost]
        return invited

    def _noise(self, state: State, mechanism: Mechanism, number: int) -> Stream:
        """Standard normal, so it depends on nothing that differs between two rounds' mechanisms."""
        key, size = Randomness(self._plan.spec.seed).key("noise", number), len(state.params)
        central = isinstance(mechanism, CentralGaussian | CorrelatedGaussian)
        if size > MOST_DRAWN_AHEAD or not central:
            return Stream(key)
        return DrawnAhead(key, size + SCORES * bool(mechanism.bound.score_share))
