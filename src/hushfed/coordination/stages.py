"""Runs the few rounds before and after training: the private scale, and the private evaluation."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Any

from hushfed.algorithms.tables.method import GIVEN, split
from hushfed.coordination.checkpoints import Checkpoints, Saved
from hushfed.coordination.loop import ResumableFleet, lost_rounds, unless_interrupted
from hushfed.coordination.setup import Setup, Stage
from hushfed.errors import RunError
from hushfed.rounds.algorithm import State
from hushfed.rounds.round import RoundCounts, RoundState, run_round
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import Ledger, LedgerBudget
from hushfed.runs.reservation import Reservation
from hushfed.runs.summary import Cost


@dataclass
class Stages:
    folder: RunFolder
    ledger: Ledger
    reservation: Reservation
    open_fleet: Callable[[Stage], AbstractContextManager[ResumableFleet]]
    interrupted: Event
    costs: dict[str, Cost] = field(default_factory=dict)
    unfinished: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def scaled(self, setup: Setup) -> Setup:
        """With its private scale. An interruption ends the process, as there is no model yet."""
        state = self._run(setup, setup.stage("scale"))
        if state is None:
            raise KeyboardInterrupt
        if not state.steps:
            raise RunError(
                "Every round that scales the columns was aborted or lost, and their ε is spent. "
                "Check training.min_cohort and population.dropout, and choose another --out."
            )
        return setup.with_scale(split(state.server)[0])

    def private_quality(self, setup: Setup, server: State) -> dict[str, Any] | None:
        """Of the final model. The held-out units pay for one evaluation, and never a second."""
        chain = self.ledger.chain
        if not (chain.claim and chain.claim.pays_for("evaluate", chain.priced)):
            self.notes.append("The budget did not reach the private evaluation.")
            return None
        stage = setup.stage("evaluate", server)
        model = {name: t for name, t in stage.algorithm.start().items() if name.startswith(GIVEN)}

        def is_this_model(state: State) -> bool:
            return all(name in state and state[name].equal(t) for name, t in model.items())

        if (state := self._run(setup, stage, is_this_model)) is None:
            return None
        if not is_this_model(state.server):
            self.notes.append(
                "The held-out units scored this model before it was trained further, and cannot "
                "score it again within ε, so it has no private quality."
            )
            return None
        if (quality := setup.methods.private_quality(state.server)) is None:
            self.notes.append(
                "Too few held-out units answered for any private measure to stand out from the "
                "noise. Raise data.holdout or privacy.epsilon."
            )
        return quality

    def _run(
        self, setup: Setup, stage: Stage, goes_on: Callable[[State], bool] = lambda _: True
    ) -> RoundState | None:
        """From its checkpoint to its last charge. None if it was interrupted."""
        rounds = stage.plan.spec.training.rounds
        with closing(Checkpoints(self.folder, setup, stage.name)) as checkpoints:
            saved = self._resumed(stage, checkpoints)
            state, cost = saved.state, saved.cost
            left = rounds - state.mechanism.lost - state.round if goes_on(state.server) else 0
            budget = LedgerBudget(self.ledger, rounds, stage.name)
            with self.open_fleet(stage) as fleet:
                fleet.begin(saved.kept, lambda: self.ledger.chain)

                def one_round() -> tuple[RoundState, RoundCounts]:
                    grown = replace(state, mechanism=state.mechanism.with_roster(fleet.roster))
                    return run_round(stage.algorithm, grown, fleet, budget, stage.plan)

                for _ in range(left):
                    if (done := unless_interrupted(fleet, self.interrupted, one_round)) is None:
                        self.unfinished.add(stage.name)
                        return None
                    state, counts = replace(done[0], rejected=0), done[1]
                    cost = cost.after(counts.completing, counts.bytes_up, counts.bytes_down)
                    affordable = (
                        not counts.aborted or stage.held_out or self.reservation.enter_abort()
                    )
                    checkpoints.save(Saved(state, cost, fleet.kept()), self.ledger.chain)
                    checkpoints.wait()
                    if not affordable:
                        raise RunError(
                            "A round that scales the columns aborted, and the budget cannot "
                            "pay for the run without amplification. Lower "
                            "training.min_cohort, and choose another --out."
                        )
        self.costs[stage.name] = cost
        if state.skipped:
            self.notes.append(
                f"{state.skipped:,} sums of the {stage.name} stage were far longer than the clip "
                "and the noise allow, and were skipped. Some client sends garbage."
            )
        return state

    def _resumed(self, stage: Stage, checkpoints: Checkpoints) -> Saved:
        """Its checkpoint or its start, after any rounds that were charged and then lost."""
        first = RoundState(server=stage.algorithm.start(), mechanism=stage.plan.mechanism)
        saved = checkpoints.load(first.mechanism) or Saved(first, Cost(), {})
        chain, state = self.ledger.chain, saved.state
        used = chain.sealed and chain.sealed.quality_hash if stage.held_out else chain.charges
        lost = lost_rounds(
            stage.plan, len(chain.stage_events(stage.name)) - state.round, bool(used)
        )
        state = replace(state, mechanism=state.mechanism.after_lost_rounds(lost))
        return replace(saved, state=state)
