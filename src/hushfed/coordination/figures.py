"""Quality and ε on the way. Both are slow, so they are worked out at a few marks only."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from hushfed.coordination.subject import Subject
from hushfed.learning.frozen import past_frozen
from hushfed.learning.metrics import Quality, evaluate
from hushfed.rounds.scoring import quality_of
from hushfed.rounds.state import State
from hushfed.spec.schema import Encoding

MARKS = 20  # How often in a run quality and ε are worked out, unless run.evaluate_every says.


@dataclass(frozen=True, kw_only=True)
class Progress:
    round: int
    planned: int
    quality: Quality | None
    epsilon: float | None  # At the next mark, so never below what is spent.
    line: dict[str, object] | None = None  # The round's, as logged. None before the first.


Observer = Callable[[Progress], None]


class Figures:
    def __init__(self, subject: Subject) -> None:
        spec, self._test, self._claim = subject.plan.spec, subject.test, subject.plan.claim
        self._encoding, self._every = spec.data.encoding or Encoding(), spec.run.evaluate_every
        self._tester = subject.learner.on("cpu" if subject.real else spec.run.device)
        self._plan, self._learner = subject.plan, subject.learner
        if self._test is not None:
            self._tester, self._test = past_frozen(self._tester, self._test)
        self._latest: Quality | None = None

    def for_log(self, state: State, last_round: int, is_last: bool) -> dict[str, object]:
        """Those that are due after this round."""
        at_mark = is_last or state.round == _next_mark(state.round, last_round)
        figures: dict[str, object] = {}
        if is_last or (state.round % self._every == 0 if self._every else at_mark):
            self._latest = self.quality(state, by_segment=False)
            figures |= {"quality": self._latest} if self._latest else {}
        if scored := self.client_quality(state):
            figures["client_quality"] = scored
        if at_mark and (claim := self._claim):
            charges = state.round + state.lost
            figures |= {"epsilon": claim.epsilon(charges), "delta": claim.delta_at_budget(charges)}
        return figures

    def progress(
        self, state: State, last_round: int, line: dict[str, object] | None = None
    ) -> Progress:
        charges = _next_mark(state.round, last_round) + state.lost
        return Progress(
            round=state.round,
            planned=last_round,
            quality=self._latest,
            epsilon=self._claim.epsilon(charges) if self._claim else None,
            line=line,
        )

    def client_quality(self, state: State) -> dict[str, float] | None:
        return quality_of(self._plan, self._learner, state.scores)

    def watched_loss(self, state: State) -> float:
        """For early stopping. Infinite where there is none yet."""
        stopping = self._plan.spec.early_stopping
        by_clients = stopping is not None and stopping.watch == "clients"
        quality = (
            self.client_quality(state) if by_clients else self.quality(state, by_segment=False)
        )
        loss = (quality or {}).get("loss")
        return loss if isinstance(loss, float) and math.isfinite(loss) else math.inf

    def quality(self, state: State, by_segment: bool) -> Quality | None:
        if self._test is None:
            return None
        return evaluate(
            self._tester, state.params, self._test, self._encoding, by_segment=by_segment
        )


def _next_mark(number: int, last_round: int) -> int:
    step = -(-last_round // MARKS) or 1
    return min(-(-number // step) * step, last_round)
