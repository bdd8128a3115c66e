"""A round's answers as words of a secure sum, and what that sum withstands and costs."""

import hashlib
import math
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from hushfed.errors import ModelError
from hushfed.privacy.claim import Hiding, SecureFigures
from hushfed.privacy.events import LEAST_SKELLAM_STEPS
from hushfed.rounds.algorithm import Request
from hushfed.rounds.plan import Plan
from hushfed.secagg.encoding import (
    Encoding,
    PrecisionError,
    RangeError,
    clipped,
    helper_bound,
    unclipped,
    within_bound,
)
from hushfed.secagg.group import SumConfig
from hushfed.secagg.helper import MOST_WORDS, SEALED_SEED_BYTES
from hushfed.secagg.local import client_traffic
from hushfed.secagg.messages import KEY_BYTES, Invite, PeerError
from hushfed.secagg.outcome import Summed
from hushfed.secagg.sizing import Sizing, most_clients, policy_of, size_group, worst_noise_surplus
from hushfed.secagg.vectors import Vector
from hushfed.spec.facts import Facts
from hushfed.spec.rules import refuse
from hushfed.updates.clipping import SCORES, Clipper, PartialSum, Uploads

MOST_EXAMPLES = 2.0**32
MOST_ROUNDING = 1.16  # How much longer than the clip any encoding's rounded vector can be.


@dataclass(frozen=True, kw_only=True)
class EncodedSum:
    """What both protocols do before the masks go on, and after they come off."""

    plan: Plan
    clipper: Clipper
    round: int
    encoding: Encoding
    rotation: bytes

    @property
    def noise_share(self) -> float:
        """The variance that each client adds."""
        return 0.0

    def zeros(self) -> Vector:
        return self.encoding.shape.zeros()

    def _encoded(self, uploads: Uploads, place: int) -> Vector | None:
        """None for an answer that failed, unless noise is still to come."""
        may_drop_out = not self.plan.mechanism.public_divisor
        if may_drop_out and not uploads.counted[place]:
            return None
        member, weight = int(uploads.members[place]), float(uploads.weights[place])
        stream = self.plan.mechanism.randomness.stream(f"rounding/{member}", self.round)
        values = uploads.rows[place].numpy()
        if weight != 1:
            values = values * np.float64(weight)
        if uploads.scores is not None:
            values = np.r_[values, uploads.scores[place].numpy() * self.clipper.score_scale]
        # A simulated hostile client does not clip, and nobody can tell: its words simply wrap.
        times = _clips_in(values, self.encoding.clip) if self.plan.spec.hostile else 1
        try:
            vector = self.encoding.encode(
                values if times == 1 else values / np.float64(times),
                self._scalars(uploads, place),
                stream,
                rotation=self.rotation,
                variance=self.noise_share / times**2,
            )
        except RangeError:
            if math.isfinite(self.encoding.clip):
                raise
            return None if may_drop_out else self.zeros()
        if times > 1:
            vector.words[:] *= vector.words.dtype.type(times % 2**self.encoding.shape.bits)
        return vector

    def _scalars(self, uploads: Uploads, place: int) -> list[float]:
        if not self.encoding.bounds:
            return []
        weight, clip = float(uploads.weights[place]), self.clipper.clip
        share = min(float(uploads.rows[place].norm()) / clip, 1.0) ** 2 if clip else 0.0
        if self.plan.mechanism.public_divisor:
            weight = float(uploads.counted[place])
        return [weight, uploads.counted[place], uploads.clipped[place], weight * share]

    def _decoded(self, summed: Vector, count: int) -> PartialSum:
        values, scalars = self.encoding.decode(summed, rotation=self.rotation)
        if self.encoding.conditional:
            # Rounding lengthens an update. Shrinking the sum by as much keeps the clip its bound.
            values *= self.encoding.scaled_clip / self.encoding.l2
        total, scores = torch.from_numpy(values), None
        if self.clipper.score_share:
            total, scores = total[:-SCORES], total[-SCORES:] / self.clipper.score_scale
        weight, included, over, shares = scalars if len(scalars) else (count, count, 0, math.nan)
        if self.encoding.conditional and self.clipper.weighting != "equal":
            shares = math.nan  # They are not weighted as the updates are.
        return PartialSum(
            total=total,
            weight=float(weight),
            included=round(included),
            clipped=round(over),
            garbled=round(included) != float(included),
            squares=float(shares) * (self.clipper.clip or math.nan) ** 2,
            scores=scores,
        )


@dataclass(frozen=True, kw_only=True)
class SecureSum(EncodedSum):
    """One group's sum under SecAgg+. The coordinator and each client build their own."""

    config: SumConfig
    invite: Invite

    @property
    def noise_share(self) -> float:
        """The variance that each client adds, so that the fewest honest survivors add it all."""
        if not (multiplier := self.plan.mechanism.shared_multiplier):
            return 0.0
        sizing = size_group(len(self.invite.members), self.config.policy)
        assert sizing
        # Any client may see the models, and it knows its own share.
        return (multiplier * self.encoding.l2) ** 2 / (sizing.floor - max(sizing.corrupt, 1))

    def vector(self, uploads: Uploads, place: int) -> Vector | None:
        """One client's input to the protocol, with its share of any distributed noise.

        None tells it to drop out, since zeros would count towards the floor and hide nobody.
        Where noise is still to come, taking part must not depend on the update.
        """
        return self._encoded(uploads, place)

    def decoded(self, summed: Summed) -> PartialSum:
        return self._decoded(summed.total, len(summed.included))


def secure_sum(plan: Plan, request: Request, invite: Invite) -> SecureSum:
    """From what this side knows itself. Sides that differ in any of it share no key."""
    query = request.query
    clipper = plan.mechanism.with_clip(query.clip).clipper
    encoding = encoding_of(plan, clipper, query.length, len(invite.members))
    if len(invite.members) > encoding.clients:
        raise PeerError(f"a group of {len(invite.members)} is more than the words have room for")
    shapes = {name: list(tensor.shape) for name, tensor in query.broadcast.items()}
    digest = hashlib.sha256(
        msgspec.json.encode([plan.claim, query.clip, clipper, encoding.scale, request.key, shapes])
    )
    for tensor in query.broadcast.values():
        digest.update(tensor.detach().contiguous().numpy().reshape(-1).data)
    config = SumConfig(
        policy=policy_of(plan.spec, plan.population),
        shape=encoding.shape,
        run="",  # A deployment names it.
        round=request.round,
        context=digest.digest(),
    )
    return SecureSum(
        plan=plan,
        clipper=clipper,
        round=request.round,
        config=config,
        invite=invite,
        encoding=encoding,
        rotation=rotation_of(request),
    )


def rotation_of(request: Request) -> bytes:
    return hashlib.sha256(b"rotation" + request.key).digest()


def encoding_of(plan: Plan, clipper: Clipper, parameters: int, group: int = 0) -> Encoding:
    """Sampled rounds share one, since a scale that followed the group's size would reveal it."""
    spec, mechanism = plan.spec, plan.mechanism
    assert spec.secure_aggregation
    clients = most_clients(spec, plan.population)
    if spec.training.sampling == "all":
        clients = max(clients, group)
    dimension = parameters + SCORES * bool(clipper.score_share)
    if spec.uses_helper and dimension > MOST_WORDS:
        raise ModelError(
            f"An answer has {dimension:,} values, and a helper sums at most {MOST_WORDS:,}. "
            "Freeze some of the model's layers."
        )
    if spec.helper_adds_noise:
        bound = helper_bound(clients, mechanism.shared_multiplier)
        return within_bound(dimension, clipper.sensitivity, clients, bound)
    heaviest = MOST_EXAMPLES if clipper.weighting == "examples" else 1.0
    # Where the coordinator is not trusted, nothing may travel without noise.
    bounds = (heaviest, 1.0, 1.0, heaviest) if mechanism.sends_counts else ()
    if not spec.has_bounded_uploads:
        return unclipped(dimension, clients, bounds=bounds)
    noise = (
        mechanism.shared_multiplier * MOST_ROUNDING * math.sqrt(worst_noise_surplus(spec, clients))
    )
    encoding = clipped(
        dimension,
        clipper.sensitivity,
        clients,
        bits=spec.secure_aggregation.bits or 32,
        noise=noise,
        conditional=mechanism.public_divisor,
        bounds=bounds,
    )
    if noise and encoding.l2 < LEAST_SKELLAM_STEPS:
        raise PrecisionError("the words leave too few steps for the noise's accounting")
    return encoding


def _clips_in(values: NDArray[np.floating], clip: float) -> int:
    return max(math.ceil(float(np.linalg.norm(values.astype(np.float64))) / clip - 1e-5), 1)


def secure_figures(
    plan: Plan, parameters: int | None, rounds_down: bool = False
) -> SecureFigures | None:
    """Refuses words that are too narrow. Without `parameters`, their figures are left out.

    `rounds_down` is for a run that began in format 1, whose first rounds withstood less.
    """
    if (hiding := Hiding.of(plan.spec, rounds_down)) is None:
        return None
    clients, policy = plan.group_size, policy_of(plan.spec, plan.population)
    policy = replace(policy, rounds_down=rounds_down)
    alone = Sizing(clients=clients, neighbours=0, threshold=clients, corrupt=0, floor=clients)
    sizing = alone if plan.spec.uses_helper else size_group(clients, policy)
    assert sizing
    bits = step = sent = received = None
    if parameters is not None:
        try:
            encoding = encoding_of(plan, plan.mechanism.clipper, parameters)
        except PrecisionError:
            refuse(plan.spec, Facts(words_fit=False, given_data=True, clients=plan.population))
            raise
        bits, step = encoding.shape.bits, 1 / encoding.scale
        sent, received = SEALED_SEED_BYTES + encoding.shape.size, 0
        if not plan.spec.uses_helper:
            config = SumConfig(policy=policy, shape=encoding.shape, run="", round=1, context=b"")
            invite = Invite(0, tuple(range(clients)), bytes(KEY_BYTES))
            phases = client_traffic(config, invite).values()
            sent, received = sum(p.up for p in phases), sum(p.down for p in phases)
    return SecureFigures(
        **msgspec.structs.asdict(hiding),
        clients=clients,
        neighbours=sizing.neighbours,
        threshold=sizing.threshold,
        corrupt=sizing.corrupt,
        dropouts=sizing.dropouts,
        bits=bits,
        step=step,
        client_bytes_up=sent,
        client_bytes_down=received,
    )
