"""The second accountant. It shares no arithmetic with the first, nor with the claim.

It counts a run's releases again, and prices them by prv-accountant and closed forms.
"""

import math
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hushfed.errors import first_line
from hushfed.privacy.blt import REFERENCE, Blt
from hushfed.privacy.claim import Claim
from hushfed.privacy.costs import (
    FILTER_ABORT_SHARE,
    Aborts,
    Cost,
    Either,
    Filtered,
    Gaussian,
    Sampled,
    Skellam,
    cases,
    filtered,
    fixed_order,
    gathered,
    skellams,
)
from hushfed.privacy.events import (
    LEAST_SKELLAM_STEPS,
    BltGaussian,
    Event,
    ExampleGaussian,
    FixedGaussian,
    PoissonGaussian,
    SkellamSum,
)


def recount_secret(claim: Claim, charges: int) -> Cost:
    """For someone who never learns the cohorts."""
    if claim.filter:
        return (Filtered(claim.filter.order, claim.filter.divergence),)
    first = [
        stage.event for stage in claim.stages if not stage.held_out for _ in range(stage.rounds)
    ]
    return tuple(
        Sampled(event, count)
        for event, count in Counter(first + _events(claim, charges)).items()
        if isinstance(event, PoissonGaussian | FixedGaussian)
    )


def recount_known(claim: Claim, charges: int, participations: int) -> Cost:
    """For someone who knows that a training client joined so many of the run's own rounds."""
    return _recount_stages(claim, charges, held_out=False) + _recount(
        claim, charges, participations
    )


def _recount_stages(claim: Claim, charges: int, held_out: bool) -> Cost:
    cost: Cost = ()
    for stage in claim.stages:
        if stage.held_out == held_out and charges >= stage.after:
            limit = stage.rounds if held_out else claim.max_participations or stage.rounds
            alone = replace(claim, event=stage.event, phases=())
            cost += _recount(alone, stage.rounds, min(limit, stage.rounds))
    return cost


def _recount(claim: Claim, charges: int, participations: int) -> Cost:
    event = claim.event
    if isinstance(event, ExampleGaussian):
        step = PoissonGaussian(rate=event.batch_rate, multiplier=event.multiplier)
        return (Sampled(step, event.steps),) * participations
    if isinstance(event, SkellamSum):
        squared = LEAST_SKELLAM_STEPS**2
        once = Skellam(event.multiplier**2 * squared, LEAST_SKELLAM_STEPS, squared, 1)
        return (replace(once, count=participations),)
    if isinstance(event, BltGaussian):
        shift = _blt_shift(claim.blt or REFERENCE, charges, event.separation, participations)
        return (Gaussian(shift / event.multiplier**2),)
    events = _events(claim, max(charges, participations))
    each = sorted(((e.sensitivity / e.multiplier) ** 2 for e in events), reverse=True)
    return (Gaussian(math.fsum(each[:participations])),)


def recount_aborts(claim: Claim, charges: int) -> Cost:
    charges += sum(stage.rounds for stage in claim.stages if not stage.held_out)
    return (Aborts(claim.abort_probability),) * charges if claim.abort_probability else ()


def _events(claim: Claim, charges: int) -> list[Event]:
    events = [claim.event] * charges
    for phase in claim.phases:
        events[phase.first_charge - 1 :] = [phase.event] * (charges - phase.first_charge + 1)
    return events


def _blt_shift(blt: Blt, rounds: int, separation: int, participations: int) -> float:
    """Runs the worst client's rounds through the buffers, as the mechanism would."""
    from scipy.signal import lfilter

    joined = np.zeros(rounds)
    joined[: separation * participations : separation] = 1
    buffers = (
        lfilter([0, w], [1, -t], joined) for w, t in zip(blt.scales, blt.decays, strict=True)
    )
    return float(np.square(joined + sum(buffers)).sum()) if rounds else 0.0


# prv-accountant's grid grows with ε and with the rounds; this one takes seconds and under 1 GB.
MOST_GRID_POINTS = 1_000_000


class NoAnswerError(Exception):
    """The second accountant cannot price this claim."""


@dataclass(frozen=True)
class Opinion:
    """The true ε is within `error` of `epsilon`."""

    epsilon: float
    error: float
    method: str

    def allows(self, stated: float) -> bool:
        return stated >= self.epsilon - self.error


@lru_cache(maxsize=16)
def second_opinion(claim: Claim, charges: int, stated: float, amplified: bool) -> Opinion:
    """An independent ε. The one that was `stated` only sets the δ that aborted rounds cost."""
    training = _training_opinion(claim, charges, stated, amplified)
    return _or_held_out(training, claim.before, claim, charges, stated)


def _or_held_out(
    training: Opinion, before: Cost, claim: Claim, charges: int, stated: float
) -> Opinion:
    """The worse off of a unit that trains and one that is held out."""
    if not (held := _recount_stages(claim, charges, held_out=True)):
        return training
    other = opinion_of(before + held, claim.delta, stated)
    return max(training, other, key=lambda found: found.epsilon - found.error)


def _training_opinion(claim: Claim, charges: int, stated: float, amplified: bool) -> Opinion:
    before = claim.before
    known = recount_known(claim, charges, claim.most_participations(charges))
    if not (amplified and charges):
        return opinion_of(before + known, claim.delta, stated)
    before += recount_aborts(claim, charges)
    plain = opinion_of(before + known, claim.delta, stated)
    try:
        secret = opinion_of(before + recount_secret(claim, charges), claim.delta, stated)
    except NoAnswerError:
        if plain.allows(stated):
            return plain
        raise
    return min(plain, secret, key=lambda found: found.epsilon)


@lru_cache(maxsize=16)
def cohort_known_opinion(claim: Claim, charges: int, participations: int, stated: float) -> Opinion:
    before = claim.before_cohort_known
    training = opinion_of(
        before + recount_known(claim, charges, participations), claim.delta, stated
    )
    return _or_held_out(training, before, claim, charges, stated)


def opinion_of(cost: Cost, delta: float, stated: float) -> Opinion:
    if (each := cases(cost)) and not fixed_order(cost):
        found = (opinion_of(case, delta, stated) for case in each)
        return max(found, key=lambda opinion: opinion.epsilon - opinion.error)
    counts, mu_squared, aborts = gathered(cost)
    order, bound = fixed_order(cost), filtered(cost)
    risk = aborts and aborts + math.exp(min(stated + math.log(aborts), 0))
    delta -= max(risk, FILTER_ABORT_SHARE * delta if order else 0.0)
    if delta <= 0:
        return Opinion(math.inf, 0.0, "the cost of aborted rounds")
    if order:
        spends = counts or mu_squared or bound or skellams(cost)
        epsilon = max(_renyi_epsilon(cost, order, delta), 0.0) if spends else 0.0
        epsilon = math.inf if bound and bound.order < order else epsilon
        return Opinion(epsilon, 1e-6 * min(max(epsilon, 1.0), 1e6), "the Rényi filter's own sum")
    if bound or skellams(cost):
        orders = [bound.order] if bound else [*range(2, 257), 512, 1024]
        epsilon = min(_renyi_epsilon(cost, order, delta) for order in orders)
        method = "the Rényi binomial sum" if bound else "the Skellam Rényi bound"
        return Opinion(max(epsilon, 0.0), 1e-6 * max(epsilon, 1.0), method)
    if not counts:
        epsilon = gaussian_epsilon(math.sqrt(mu_squared), delta)
        return Opinion(epsilon, 1e-6 * max(epsilon, 1.0), "the Gaussian closed form")
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            return _composed(tuple(counts.items()), mu_squared, delta)
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError) as error:
        raise NoAnswerError(first_line(error)) from None


def _renyi_epsilon(cost: Cost, order: int, delta: float) -> float:
    total = _divergence(tuple(part for part in cost if not isinstance(part, Either)), order)
    for part in cost:
        if isinstance(part, Either):
            total += max(_divergence(part.first, order), _divergence(part.second, order))
    return total + math.log(1 - 1 / order) - math.log(delta * order) / (order - 1)


def _divergence(cost: Cost, order: int) -> float:
    counts, mu_squared, _ = gathered(cost)
    total = order * mu_squared / 2 + (bound.divergence if (bound := filtered(cost)) else 0.0)
    total += sum(renyi_divergence(event, order) * count for event, count in counts.items())
    for part in skellams(cost):
        l2, l1 = part.l2**2 / part.variance, part.l1 / part.variance
        discrete = min(((order - 0.5) * l2 + 3 * l1) / part.variance, 3 * l1)
        total += part.count * (order * l2 + discrete) / 2
    return total


def renyi_divergence(event: Event, order: int) -> float:
    """log Σₖ C(α, k) (1 − q)^(α−k) q^k exp((k² − k) / 2z²) / (α − 1), for Poisson sampling."""
    from scipy.special import gammaln, logsumexp, xlog1py, xlogy

    if isinstance(event, FixedGaussian):
        return _symmetrised_divergence(event.rate, event.multiplier / event.sensitivity, order)
    k = np.arange(order + 1)
    ways = gammaln(order + 1) - gammaln(k + 1) - gammaln(order - k + 1)
    chances = xlogy(k, event.rate) + xlog1py(order - k, -event.rate)
    return float(logsumexp(ways + chances + (k * k - k) / 2 / event.multiplier**2)) / (order - 1)


def _symmetrised_divergence(rate: float, deviation: float, order: int) -> float:
    """Of `_SymmetrisedLoss`, by Gauss-Legendre quadrature over the outputs with a positive loss."""
    from scipy.special import logsumexp

    shift = 1 / deviation
    edges = np.linspace(shift / 2, order * shift + 40, 4001)
    nodes, weights = np.polynomial.legendre.leggauss(8)
    half = (edges[1] - edges[0]) / 2
    output = (edges[:-1, None] + half * (nodes + 1)).ravel()
    loss = np.logaddexp(math.log1p(-rate), math.log(rate) + shift * output - shift**2 / 2)
    # With r = e^loss, each output adds r^α + r^(1−α) − r − 1 = (r^α − 1)(1 − r^(1−α)) to 1.
    surplus = order * loss + np.log(np.expm1(-order * loss) * np.expm1((1 - order) * loss) + 1e-300)
    density = -(output**2) / 2 - math.log(2 * math.pi) / 2
    total = logsumexp(surplus + density, b=np.tile(half * weights, len(edges) - 1))
    return float(np.logaddexp(0, total)) / (order - 1)


def gaussian_epsilon(mu: float, delta: float) -> float:
    """Solve δ = Φ(μ/2 − ε/μ) − e^ε Φ(−μ/2 − ε/μ) for ε."""
    from scipy.optimize import brentq
    from scipy.special import log_ndtr

    def surplus(epsilon: float) -> float:
        first = log_ndtr(mu / 2 - epsilon / mu)
        second = epsilon + log_ndtr(-mu / 2 - epsilon / mu)
        return math.exp(first) * -math.expm1(second - first) - delta

    if mu == 0 or surplus(0.0) <= 0:
        return 0.0
    return float(brentq(surplus, 0.0, mu * mu / 2 + 15 * mu))


@lru_cache(maxsize=16)
def _composed(sampled: tuple[tuple[Event, int], ...], mu_squared: float, delta: float) -> Opinion:
    """What PRVAccountant does, step by step, so that each loss's mean can be `_mean`."""
    from prv_accountant import composers, discretisers, privacy_random_variables
    from prv_accountant.accountant import compute_safe_domain_size
    from prv_accountant.domain import Domain

    losses, counts = [_loss(event) for event, _ in sampled], [count for _, count in sampled]
    steps = [math.log1p(-event.rate) for event, _ in sampled]
    if mu_squared:
        losses.append(privacy_random_variables.GaussianMechanism(mu_squared**-0.5))
        counts, steps = [*counts, 1], [*steps, 0.0]
    delta_error = delta / 1000
    reach = compute_safe_domain_size(losses, counts, 0.01, delta_error)
    steps_in_error = math.sqrt(sum(counts) / 2 * math.log(12 / delta_error))
    error = max(0.01, reach / 2000, 2 * reach * steps_in_error / MOST_GRID_POINTS)
    if not error <= 0.02 * reach:
        raise ValueError("the grid would be too coarse to tell")
    domain = Domain.create_aligned(-reach, reach, error / steps_in_error)
    rounds = []
    for loss, step in zip(losses, steps, strict=True):
        ends = domain.t_min(), domain.t_max()
        truncated = privacy_random_variables.PrivacyRandomVariableTruncated(loss, *ends)
        truncated.mean = partial(_mean, truncated, least_poisson_loss=step)
        rounds.append(discretisers.CellCentred().discretise(truncated, domain))
    composed = composers.Heterogeneous(rounds).compute_composition(counts)
    lower, estimate, upper = composed.compute_epsilon(delta, delta_error, error)
    if not math.isfinite(upper - lower):
        raise ValueError("the answer is not finite")
    return Opinion(max(estimate, 0.0), estimate - lower, "prv-accountant")


def _loss(event: Event) -> Any:
    from prv_accountant import PoissonSubsampledGaussianMechanism

    deviation = event.multiplier / event.sensitivity
    loss = PoissonSubsampledGaussianMechanism(event.rate, deviation)
    return (
        _SymmetrisedLoss(loss, event.rate, deviation) if isinstance(event, FixedGaussian) else loss
    )


def _mean(loss: Any, least_poisson_loss: float) -> float:
    """The library's integration misses the step in the distribution at low noise, and gives up."""
    low, high = float(loss.t_min), float(loss.t_max)
    near = np.geomspace(1e-12, high, 200)
    cuts = [np.linspace(low, high, 1000), least_poisson_loss + near, -near, near]
    edges = np.unique(np.concatenate([*cuts, [0, least_poisson_loss]]).clip(low, high))
    nodes, weights = np.polynomial.legendre.leggauss(16)
    halves = np.diff(edges)[:, None] / 2
    points, weights = (edges[:-1, None] + halves * (nodes + 1)).ravel(), (halves * weights).ravel()
    return float(weights @ ((points > 0) - loss.prv.cdf(points)))


@dataclass(frozen=True)
class _SymmetrisedLoss:
    """The privacy loss of a Gaussian on a cohort drawn without replacement.

    Under replace-one either data set may hold the telling client, so the loss is the Poisson
    one above zero, its mirror image below, and zero otherwise (Dong, Roth and Su's C_p operator).
    """

    poisson: Any
    rate: float
    deviation: float
    pm_inf: float = 0.0

    def cdf(self, loss: NDArray[np.floating]) -> Any:
        from scipy.special import ndtr

        size = np.abs(np.asarray(loss, dtype=np.float64))
        # The standardised output at which the Poisson loss reaches `size`.
        log_ratio = size + np.log1p((self.rate - 1) * np.exp(-size)) - math.log(self.rate)
        output = self.deviation * log_ratio + 0.5 / self.deviation
        absent, present = ndtr(-output), ndtr(1 / self.deviation - output)
        return np.where(loss < 0, absent, 1 - (1 - self.rate) * absent - self.rate * present)

    def probability(self, low: NDArray[np.floating], high: NDArray[np.floating]) -> Any:
        return self.cdf(high) - self.cdf(low)

    def rdp(self, order: float) -> float:
        """A bound that only sizes the grid: the symmetrised loss is at most doubled."""
        return 2 * float(self.poisson.rdp(order))
