"""A plan as the terms that a helper pins, and a round's answers as the words of its sum."""

import hashlib
from dataclasses import dataclass

from hushfed.privacy.blt import REFERENCE
from hushfed.rounds.algorithm import Request
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure_sum import EncodedSum, encoding_of, rotation_of
from hushfed.secagg.encoding import helper_bound
from hushfed.secagg.helper import HelperRound, HelperTerms, StageTerms
from hushfed.secagg.vectors import Vector
from hushfed.spec.stages import StageName, stage_rounds
from hushfed.updates.clipping import PartialSum, Uploads


@dataclass(frozen=True, kw_only=True)
class HelperSum(EncodedSum):
    """One round's sum. The coordinator and each client build their own."""

    def round_in(
        self, terms: HelperTerms, stage: StageName | None, number: int, context: bytes
    ) -> HelperRound:
        """`context` is a hash of the query, as it was sent."""
        place = {None: 0, "scale": 1, "evaluate": len(terms.stages) - 1}[stage]
        words = self.encoding.shape.words
        return HelperRound(terms=terms, stage=place, number=number, words=words, context=context)

    def vector(self, uploads: Uploads, place: int) -> Vector:
        """A client has its place in the round already, so an answer that failed is zeros."""
        return self._encoded(uploads, place) or self.zeros()

    def decoded(self, total: Vector, count: int) -> PartialSum:
        return self._decoded(total, count)


def helper_sum(plan: Plan, request: Request) -> HelperSum:
    """`plan` is that of the round's stage."""
    clipper = plan.mechanism.with_clip(request.query.clip).clipper
    return HelperSum(
        plan=plan,
        clipper=clipper,
        round=request.round,
        encoding=encoding_of(plan, clipper, request.query.length),
        rotation=rotation_of(request),
    )


def helper_terms(plan: Plan, run: str) -> HelperTerms:
    """The run's own rounds come first, then its stages. No two runs may share the name.

    They end with the budget: correlated noise tells more of a client with each later round.
    """
    plans = (plan, *map(plan.of_stage, stage_rounds(plan.spec)))
    stages = tuple(stage_terms(p, p.affordable(p.spec.training.rounds)) for p in plans)
    return HelperTerms(run=hashlib.sha256(run.encode()).digest(), stages=stages)


def stage_terms(plan: Plan, rounds: int) -> StageTerms:
    spec, mechanism = plan.spec, plan.mechanism
    batch = mechanism.sampler.cohort
    if not (multiplier := mechanism.shared_multiplier):
        shape = encoding_of(plan, mechanism.clipper, 1).shape
        return StageTerms(rounds=rounds, batch=batch, bits=shape.bits, scalars=shape.scalars)
    assert spec.privacy and plan.claim
    blt = (plan.claim.blt or REFERENCE) if spec.privacy.noise == "blt" else None
    return StageTerms(
        rounds=rounds,
        batch=batch,
        bound=helper_bound(batch, multiplier),
        multiplier=multiplier,
        decays=blt.decays if blt else (),
        scales=blt.scales if blt else (),
        rehearsal_key=b"" if spec.seed is None else mechanism.randomness.key("helper"),
    )
