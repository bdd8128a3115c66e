"""How long an honest upload or sum can be. One that is far longer holds garbage.

Nobody can clip an upload that is masked or has noise in it. Each bound here follows from public
terms, so to skip a release by it is post-processing, and costs no ε.
"""

import math

import numpy as np
import torch

from hushfed.privacy.mechanism import DpSgd, Mechanism, Release
from hushfed.rounds.algorithm import Request
from hushfed.rounds.fleet import Aggregate
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure_sum import MOST_ROUNDING, encoding_of
from hushfed.secagg.sizing import most_clients, worst_noise_surplus
from hushfed.spec.aggregation_rules import feeds_errors_back
from hushfed.spec.privacy_rules import is_amplified
from hushfed.spec.schema import Spec

FAR = 2.0  # Times the bound on an honest length.
TAIL = 12  # A standard normal vector is this much longer than √d less than once in 10³¹ draws.
ADAM_STEP = 7.3  # In learning rates, for one value: (1 − β₁) / √((1 − β₂)(1 − β₁²/β₂)).


def is_garbage(
    plan: Plan, mechanism: Mechanism, request: Request, aggregate: Aggregate, release: Release
) -> bool:
    spec = plan.spec
    if spec.aggregation.robust or not (spec.secure_aggregation or mechanism.noises_uploads):
        return False
    if plan.claim is None and aggregate.total.garbled:  # Under a claim, exact counts have no say.
        return True
    if mechanism.public_divisor:
        secret = is_amplified(spec)  # Otherwise it is public who took part.
        reports = most_clients(spec, plan.population) if secret else aggregate.completing
        longest = FAR * _longest_noised_mean(spec, mechanism, release, reports)
    else:  # A weighted mean is no longer than its longest upload.
        longest = longest_upload(plan, mechanism, request) + _rounding(plan, mechanism, request)
    length = float(torch.linalg.vector_norm(release.mean, dtype=torch.float64))
    return math.isfinite(longest) and not length <= longest


def longest_upload(plan: Plan, mechanism: Mechanism, request: Request) -> float:
    """An L2 norm far above any honest upload's, before its weight. Infinite if there is none."""
    mechanism, spec = mechanism.with_clip(request.query.clip), plan.spec
    if (clip := mechanism.clip) is None:
        return math.inf
    noise = mechanism.noise_on_sum(1) * (math.sqrt(request.query.length) + TAIL)
    if (dp_sgd := mechanism.dp_sgd) is None:
        own_noise = noise * mechanism.clipper.sensitivity if mechanism.noises_uploads else 0.0
        return FAR * (clip + own_noise)
    # A client divides by its expected batch, which is at least this.
    batch = dp_sgd.batch_rate * spec.training.min_examples
    drawn = min(1 + (TAIL * math.sqrt(batch) + 60) / batch, 1 / dp_sgd.batch_rate)
    gradient = clip * (drawn + noise / batch)
    return FAR * (_trained(spec, dp_sgd, request, gradient) if spec.trains_by_fedavg else gradient)


def _longest_noised_mean(spec: Spec, mechanism: Mechanism, release: Release, reports: int) -> float:
    noise = release.deviation * (math.sqrt(len(release.mean)) + TAIL)
    if spec.privacy and spec.privacy.noise == "blt":
        noise *= math.sqrt(2)  # A fresh draw, less earlier ones whose weights add up to at most 1.
    elif mechanism.shared_multiplier and not spec.checks_in:  # Clients' shares allow for dropouts.
        noise *= MOST_ROUNDING * math.sqrt(worst_noise_surplus(spec, max(reports, 2)))
    return reports * mechanism.clipper.sensitivity / release.count + noise


def _trained(spec: Spec, dp_sgd: DpSgd, request: Request, gradient: float) -> float:
    """How far a round of DP-SGD can move the model, on gradients of at most this length."""
    training, length = spec.training.in_round(request.round), request.query.length
    stretch = math.sqrt(length) if spec.compression and spec.compression.bits else 1.0
    if feeds_errors_back(spec):  # What earlier rounds left out may all come at once.
        training, stretch = spec.training, stretch * request.round
    decay = training.weight_decay * float(request.params.norm())
    if training.optimizer in ("adam", "adamw"):
        return stretch * dp_sgd.steps * training.lr * (ADAM_STEP * math.sqrt(length) + decay)
    if training.optimizer != "sgd":
        return math.inf  # Nothing is known of a user's optimiser.
    # SGD is linear in the gradients. `moved` is the effect of one, so many steps after it.
    pull = training.weight_decay + training.proximal
    velocity, moved, reach = 1.0, 0.0, 0.0
    for _ in range(dp_sgd.steps):
        moved -= training.lr * velocity
        velocity, reach = training.momentum * velocity + pull * moved, reach + abs(moved)
    return stretch * reach * (gradient + decay) if math.isfinite(reach) else math.inf


def _rounding(plan: Plan, mechanism: Mechanism, request: Request) -> float:
    """What a secure sum's steps add to a weighted mean's length."""
    if not plan.spec.secure_aggregation:
        return 0.0
    clipper, length = mechanism.clipper, request.query.length
    lightest = float(clipper.weights(np.array([plan.spec.training.min_examples]))[0])
    return math.sqrt(length) / encoding_of(plan, clipper, length).scale / lightest
