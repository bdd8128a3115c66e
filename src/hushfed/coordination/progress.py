"""Quality and ε as a run goes, for its log, its observer and TensorBoard."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import msgspec
from torch import nn

from hushfed.algorithms.client_scores import quality_of
from hushfed.coordination.setup import LocalSetup, Setup
from hushfed.data.clients import HeldOut
from hushfed.learning.baseline import baseline_of, beside, period_before, training_targets
from hushfed.learning.frozen import past_frozen
from hushfed.learning.metrics import Quality, evaluate
from hushfed.rounds.algorithm import PARAMS
from hushfed.rounds.round import RoundState
from hushfed.runs.folder import RunFolder
from hushfed.spec.extras import require_extra
from hushfed.spec.schema import Encoding, Spec

MARKS = 20  # How often in a run quality and ε are worked out, unless run.evaluate_every says.


@dataclass(frozen=True, kw_only=True)
class Progress:
    round: int
    planned: int
    quality: Quality | None
    epsilon: float | None  # At the next mark, so never below what is spent.
    line: dict[str, object] | None = None  # The round's, as logged. None before the first.
    model: Callable[[], nn.Module] | None = None  # Makes a copy of the one after that round.


Observer = Callable[[Progress], None]


class Figures:
    def __init__(self, setup: Setup) -> None:
        spec, self._claim = setup.plan.spec, setup.plan.claim
        self._encoding, self._every = setup.model_encoding, spec.run.evaluate_every
        self._test, self._setup = setup.model_test, setup
        self._tester = setup.learner.on("cpu" if setup.is_real else spec.run.device)
        self._plan, self._learner = setup.plan, setup.learner
        # A forecast's inputs hold the levels that its errors are measured by.
        if self._test is not None and not (spec.works_on_cells or spec.data.horizon):
            self._tester, self._test = past_frozen(self._tester, self._test)
        self._latest: Quality | None = None

    def for_log(self, state: RoundState, last_round: int, is_last: bool) -> dict[str, object]:
        """Those that are due after this round."""
        at_mark = is_last or state.round == _next_mark(state.round, last_round)
        figures: dict[str, object] = {}
        if is_last or (state.round % self._every == 0 if self._every else at_mark):
            self._latest = self.quality(state, by_segment=False)
            figures |= {"quality": self._latest} if self._latest else {}
        if scored := self.client_quality(state):
            figures["client_quality"] = scored
        if at_mark and (claim := self._claim):
            charges = state.round + state.mechanism.lost
            figures |= {"epsilon": claim.epsilon(charges), "delta": claim.delta_at_budget(charges)}
        return figures

    def progress(
        self, state: RoundState, last_round: int, line: dict[str, object] | None = None
    ) -> Progress:
        # The scale stage is spent before round 1, and is priced with it.
        number = state.round or int(self._plan.spec.scaling is not None)
        charges = _next_mark(number, last_round) + state.mechanism.lost
        return Progress(
            round=state.round,
            planned=last_round,
            quality=self._latest,
            epsilon=self._claim.epsilon(charges) if self._claim else None,
            line=line,
            model=partial(self._setup.result, state.server),
        )

    def client_quality(self, state: RoundState) -> dict[str, float] | None:
        return quality_of(
            self._plan,
            self._learner,
            state.server.get("scores") if self._plan.spec.evaluation else None,
        )

    def watched_loss(self, state: RoundState) -> float:
        """For early stopping. Infinite where there is none yet."""
        stopping = self._plan.spec.early_stopping
        by_clients = stopping is not None and stopping.watch == "clients"
        quality = (
            self.client_quality(state) if by_clients else self.quality(state, by_segment=False)
        )
        loss = (quality or {}).get("loss")
        return loss if isinstance(loss, float) and math.isfinite(loss) else math.inf

    def quality(self, state: RoundState, by_segment: bool) -> Quality | None:
        if self._test is None or not (PARAMS in state.server or self._plan.spec.boosts_trees):
            return None
        model = state.params if PARAMS in state.server else self._setup.result(state.server)
        quality = evaluate(self._tester, model, self._test, self._encoding, by_segment=by_segment)
        return beside(quality, self._baseline)

    @cached_property
    def _baseline(self) -> Quality:
        assert self._setup.test
        return baseline_for(self._setup, self._setup.test)


def baseline_for(setup: Setup, test: HeldOut) -> Quality:
    """A real coordinator has no training rows, and fits the constant to its test file."""
    if (data := setup.plan.spec.data).window and data.horizon:
        return period_before(setup.learner.loss, test, data.window)
    targets = training_targets(setup.dataset.clients) if isinstance(setup, LocalSetup) else test.y
    return baseline_of(setup.learner, targets, test, data.encoding or Encoding())


def _next_mark(number: int, last_round: int) -> int:
    step = -(-last_round // MARKS) or 1
    return min(-(-number // step) * step, last_round)


OUTSIDE = "From the operator's log, which is outside the privacy guarantee. Do not publish it."


@contextmanager
def with_tensorboard(
    spec: Spec, folder: RunFolder, observe: Observer | None
) -> Iterator[Observer | None]:
    """`observe`, which under run.tensorboard also writes each round's figures."""
    if not spec.run.tensorboard:
        yield observe
        return
    require_extra("tensorboard", "run.tensorboard")
    from tensorboard.summary import Writer

    with ExitStack() as stack:

        @cache  # Opened with the first round, so that a refused run leaves no folder.
        def writer() -> Any:
            path = folder.path.absolute() / "tensorboard"
            return stack.enter_context(closing(Writer(str(path))))

        def write(now: Progress) -> None:
            for name, value in flattened(msgspec.to_builtins(now.line or {}), "/").items():
                if isinstance(value, int | float) and name != "round":
                    tag = name if "/" in name else f"round/{name}"
                    writer().add_scalar(tag, value, now.round, description=OUTSIDE)
            if now.line:
                writer().flush()
            if observe:
                observe(now)

        yield write


def flattened(figures: Mapping[str, Any], joint: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in figures.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}{joint}{key}": inner for key, inner in flattened(value, joint).items()}
        else:
            flat[name] = value
    return flat
