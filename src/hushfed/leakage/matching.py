"""Gradient matching: rows are changed until the update that they would give is the one seen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from hushfed.leakage.cosine import Target
from hushfed.leakage.imitation import Imitation, staging, step_shares
from hushfed.leakage.knowledge import PIXELS, Attacker, Observed
from hushfed.leakage.levers import Search
from hushfed.leakage.priors import Prior, spread_of

# Adam's steps: for rows in spreads of their values, and for the unknowns at the output.
PIXEL_RATE, VALUE_RATE, ERROR_RATE = 1.0, 0.3, 0.15
SETTLING = 0.1  # With no last layer to read, the rows wait so long for the output's unknowns.
BETAS = (0.8, 0.95)
LEAST_MISFIT = 1e-4  # Below it a cosine is mostly rounding.


def match(
    imitation: Imitation,
    observed: Observed,
    labels: Tensor | None,
    priors: Sequence[Prior],
    search: Search,
    start: Tensor | None = None,
) -> Tensor:
    """Each prior's best guess, on axes (trials, priors, rows, ...). All are sought at once.

    The cost is the logarithm of the misfit plus the prior's penalty, so a prior counts for less
    the better the update is explained. `start` has a row for each trial, for the first restart.
    """
    attacker, setting, trials = imitation.attacker, observed.setting, search.trials
    shape = (trials, len(priors), search.restarts, setting.rows)
    named = torch.zeros(shape, dtype=torch.int64)
    if labels is not None:  # Each restart tries them in another order.
        named = labels[:trials, None, None].expand(shape).gather(3, torch.rand(shape).argsort(3))
    x = torch.stack([prior.start(named[:, i]) for i, prior in enumerate(priors)], 1)
    if start is not None and not setting.noise:
        x[:, :, 0, 0] = start[:trials, None].nan_to_num()
    groups, stages = staging(setting, search.stages)
    shares = step_shares(attacker.training, setting.steps, stages)
    # Rows that take one step together are one batch, whoever holds them.
    merged = stages == 1 and attacker.learner.smallest_batch == 1
    axes = (-1, groups, setting.rows if merged else setting.client_rows // groups)
    if labels is None:
        errors: _Labelled | _Free = _Free.near(attacker, observed, shape, shares[-1].sum(), axes)
    else:
        errors = _Labelled(x.new_zeros(shape).view(*axes, 1), named.view(axes))
    unknowns = [x.requires_grad_(), errors.unknown.requires_grad_()]
    target = Target.of(imitation, observed.updates[:trials], setting.rows)
    rates = (
        float(spread_of(attacker.x)) * (PIXEL_RATE if attacker.box == PIXELS else VALUE_RATE),
        ERROR_RATE,
    )
    optimizer = torch.optim.Adam([{"params": [t]} for t in unknowns], betas=BETAS, eps=1e-12)
    best, lowest = x.detach().clone(), x.new_full(shape[:3], math.inf)
    for iteration in range(search.iterations):
        if attacker.box:
            x.data.clamp_(*attacker.box)
        change = imitation.train(x.view(*axes, *x.shape[4:]), errors, shares)
        misfit = 1 - target.cosines(change, len(priors) * search.restarts).view(shape[:3])
        penalty = torch.stack([p.penalty(x[:, i], named[:, i]) for i, p in enumerate(priors)], 1)
        cost = (misfit.clamp_min(0) + LEAST_MISFIT).log() + penalty.mean(3)
        better = cost < lowest
        best[better], lowest[better] = x.detach()[better], cost.detach()[better]
        slopes = torch.autograd.grad(cost.sum(), unknowns, materialize_grads=True)
        decay = min(1, 2 * (1 - iteration / search.iterations)) ** 2
        if attacker.last is None and iteration < search.iterations * SETTLING:
            slopes[0].zero_()
        for group, rate, slope in zip(optimizer.param_groups, rates, slopes, strict=True):
            group["lr"], group["params"][0].grad = rate * decay, slope.nan_to_num(0, 0, 0)
        optimizer.step()
    return best[torch.arange(trials)[:, None], torch.arange(len(priors)), lowest.argmin(2)]


@dataclass(frozen=True)
class _Labelled:
    """Cross-entropy's gradient, times an unknown for each row, since a clip may have shrunk it."""

    unknown: Tensor
    labels: Tensor

    def __call__(self, outputs: Tensor, step: int) -> Tensor:
        errors = outputs.softmax(-1) - one_hot(self.labels[:, step], outputs.shape[-1])
        return errors * self.unknown[:, step].exp()


@dataclass(frozen=True)
class _Free:
    """Each row's gradient at the model's output is unknown, as for any target under any loss."""

    unknown: Tensor
    unit: Tensor

    @staticmethod
    def near(
        attacker: Attacker,
        observed: Observed,
        shape: tuple[int, ...],
        reach: Tensor,
        axes: tuple[int, ...],
    ) -> "_Free":
        """Like the known rows', around the mean that the last bias shows."""
        residuals = attacker.residuals()
        unit = residuals.square().mean().sqrt().clamp_min(1e-12)
        drawn = residuals[torch.randint(len(residuals), shape)]
        if attacker.last and attacker.last.bias and reach:
            mean = attacker.block(attacker.last, observed)[: shape[0], None, None, None, :, -1]
            drawn += mean / reach - drawn.mean(3, keepdim=True)
        return _Free((drawn / unit).view(*axes, drawn.shape[-1]), unit)

    def __call__(self, outputs: Tensor, step: int) -> Tensor:
        return (self.unit * self.unknown[:, step]).view_as(outputs)
