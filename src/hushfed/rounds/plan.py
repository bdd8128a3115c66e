"""A spec that was checked and calibrated, and the mechanism that it gives each round."""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from hushfed.privacy.adaptive_clip import Clip
from hushfed.privacy.calibration import affordable_rounds
from hushfed.privacy.claim import Claim, Inherited, Phase, claimed_min_cohort, trust_of
from hushfed.privacy.controller import Controller
from hushfed.privacy.events import StoredExampleGaussian
from hushfed.privacy.hiding import Hiding
from hushfed.privacy.mechanism import (
    CentralGaussian,
    CorrelatedGaussian,
    ExampleLevel,
    LocalNoise,
    Mechanism,
    PlainMean,
    SharedSkellam,
)
from hushfed.privacy.sampling import SAMPLERS, Sampler
from hushfed.randomness import Randomness
from hushfed.rounds.claiming import settled
from hushfed.rounds.state import Correlation, State
from hushfed.secagg.groups import policy_of
from hushfed.secagg.sizing import size_group
from hushfed.spec.facts import Facts
from hushfed.spec.rules import refuse
from hushfed.spec.schema import Spec
from hushfed.updates.bounding import Bound

SCORE_SHARE = 1 / 3  # Of the clip, which takes 5% more noise.


@dataclass(frozen=True, kw_only=True)
class Plan:
    spec: Spec
    population: int
    claim: Claim | None = None

    @property
    def mechanism(self) -> Mechanism:
        """The first round's."""
        return self._mechanism(self.sampler_at(1), self._multiplier_at(1))

    @property
    def group_size(self) -> int:
        """Of a secure sum in the first round, if all who are expected take part."""
        return self.sampler_at(1).cohort // (self.spec.aggregation.buckets or 1)

    def affordable(self, charges: int) -> int:
        """How many of so many charges the budget pays for."""
        return affordable_rounds(self.claim, charges) if self.claim else charges

    def continuing(self, claim: Claim) -> "Plan":
        """This plan with the noise of the run that it resumes, which is never calibrated twice."""
        return replace(self, claim=claim)

    def first_state(self, params: Tensor, roster: int) -> State:
        spec, mechanism, correlation = self.spec, self.mechanism, None
        if isinstance(mechanism, CorrelatedGaussian):
            key = Randomness(spec.seed).key("correlation")
            correlation = Correlation(key=key, next_allowed=np.zeros(roster, dtype=np.int32))
        adapts = spec.aggregation.clip == "adaptive"
        return State(
            params=params,
            invitations=np.zeros(roster, dtype=np.uint8),
            clip=Clip(value=spec.aggregation.initial_clip) if adapts else None,
            controller=Controller(cohort=mechanism.sampler.cohort) if spec.controller else None,
            correlation=correlation,
        )

    def mechanism_for(self, state: State) -> Mechanism:
        """Of the round after this state."""
        sampler = self.sampler_at(state.next_charge)
        if state.controller:
            sampler = replace(sampler, cohort=state.controller.cohort)
        mechanism = self._mechanism(sampler, self._multiplier_at(state.next_charge))
        if state.clip:
            mechanism = replace(mechanism, bound=replace(mechanism.bound, clip=state.clip.value))
        if state.correlation and isinstance(mechanism, CorrelatedGaussian):
            mechanism = replace(mechanism, buffers=state.correlation.buffers)
        return mechanism

    def sampler_at(self, charge: int) -> Sampler:
        training, schedule = self.spec.training, self.spec.schedule
        cohort = training.cohort if training.sampling != "all" else None
        if schedule and schedule.cohort and charge >= schedule.from_round[0]:
            cohort = schedule.cohort[sum(first <= charge for first in schedule.from_round) - 1]
        return SAMPLERS[training.sampling](self.population, cohort or self.population)

    def _multiplier_at(self, charge: int) -> float:
        return self.claim.event_at(charge).multiplier if self.claim else 1.0

    def _mechanism(self, sampler: Sampler, multiplier: float) -> Mechanism:
        options, privacy, training = self.spec.aggregation, self.spec.privacy, self.spec.training
        clip = options.initial_clip if options.clip == "adaptive" else options.clip
        bound = Bound(clip=clip, weighting=options.weighting, cap=options.cap)
        bound = replace(bound, score_share=SCORE_SHARE) if self.spec.evaluation else bound
        if privacy is None or clip is None:
            return PlainMean(sampler=sampler, bound=bound)
        if privacy.unit == "example":
            # One rate and one count of steps for all, so every client has the smallest one's cost.
            rows = training.min_examples
            batch = rows if training.batch_size == "full" else min(training.batch_size, rows)
            mechanism = ExampleLevel(
                sampler=sampler,
                bound=replace(bound, clip=None),
                multiplier=multiplier,
                clip=clip,
                batch_rate=batch / rows,
                steps=training.local_epochs * math.ceil(rows / batch),
            )
            if self.claim and isinstance(event := self.claim.event, StoredExampleGaussian):
                return replace(
                    mechanism,
                    batch_rate=event.batch_rate,
                    steps=event.steps,
                    recorded_as=type(event),
                )
            return mechanism
        if privacy.trust == "local":
            return LocalNoise(sampler=sampler, bound=bound, multiplier=multiplier)
        if privacy.trust == "distributed":
            return SharedSkellam(sampler=sampler, bound=bound, multiplier=multiplier)
        if privacy.noise == "blt":
            return CorrelatedGaussian(
                sampler=sampler,
                bound=bound,
                multiplier=multiplier,
                separation=privacy.min_separation,
            )
        return CentralGaussian(
            sampler=sampler,
            bound=bound,
            multiplier=multiplier,
            quantile=options.clip_quantile if options.clip == "adaptive" else None,
            sums_squares=self.spec.controller is not None,
            answering=1 - self.spec.population.expected_dropout,
        )

    def draft_claim(self, inherited: Inherited | None) -> Claim | None:
        """The claim at the spec's own noise, or at 1 where that is still to be calibrated."""
        spec, privacy = self.spec, self.spec.privacy
        if privacy is None:
            return None
        firsts = (1, *(spec.schedule.from_round if spec.schedule else ()))
        factors = (1.0, *((spec.schedule and spec.schedule.noise) or [1.0] * (len(firsts) - 1)))
        phases = []
        for first, factor in zip(firsts, factors, strict=True):
            multiplier = (privacy.noise_multiplier or 1.0) * factor
            event = self._mechanism(self.sampler_at(first), multiplier).event
            assert event is not None
            phases.append(Phase(first_charge=first, event=event))
        return Claim(
            event=phases[0].event,
            phases=tuple(phases[1:]),
            delta=privacy.delta,
            budget=privacy.epsilon,
            amplification=privacy.amplification,
            max_participations=spec.training.max_participations,
            min_cohort=claimed_min_cohort(spec),
            unit=privacy.unit,
            trust=trust_of(spec),
            hiding=Hiding.of(spec),
            inherited=inherited,
        )


def make_plan(spec: Spec, facts: Facts, inherited: Inherited | None = None) -> Plan:
    refuse(spec, facts)
    plan = Plan(
        spec=spec,
        population=spec.population.size or facts.clients or 0,
    )
    if spec.secure_aggregation:
        fits = size_group(plan.group_size, policy_of(spec, plan.population)) is not None
        refuse(spec, replace(facts, group_hides=fits))
    if (draft := plan.draft_claim(inherited)) is None:
        return plan
    samplers = [plan.sampler_at(first) for first in (1, *(p.first_charge for p in draft.phases))]
    return plan.continuing(settled(draft, spec, facts, samplers))
