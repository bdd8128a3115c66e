"""Gradient matching: rows are changed until the update that they would give is the one seen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from hushfed.leakage.ablations import Search
from hushfed.leakage.knowledge import PIXELS, Attacker, Observed
from hushfed.leakage.priors import Prior, spread_of
from hushfed.leakage.unrolled_training import Change, Named, UnrolledTraining, staging, step_shares

# Adam's steps: for rows in spreads of their values, and for the unknowns at the output.
PIXEL_RATE, VALUE_RATE, ERROR_RATE = 1.0, 0.3, 0.15
SETTLING = 0.1  # With no last layer to read, the rows wait so long for the output's unknowns.
BETAS = (0.8, 0.95)
LEAST_MISFIT = 1e-4  # Below it a cosine is mostly rounding.


def match(
    unrolled: UnrolledTraining,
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
    attacker, setting, trials = unrolled.attacker, observed.setting, search.trials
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
    target = Target.of(unrolled, observed.updates[:trials], setting.rows)
    rates = (
        float(spread_of(attacker.x)) * (PIXEL_RATE if attacker.box == PIXELS else VALUE_RATE),
        ERROR_RATE,
    )
    optimizer = torch.optim.Adam([{"params": [t]} for t in unknowns], betas=BETAS, eps=1e-12)
    best, lowest = x.detach().clone(), x.new_full(shape[:3], math.inf)
    for iteration in range(search.iterations):
        if attacker.box:
            x.data.clamp_(*attacker.box)
        change = unrolled.train(x.view(*axes, *x.shape[4:]), errors, shares)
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


MOST_DAMPED = 16


@dataclass(frozen=True)
class Target:
    """A line for each trial. Together the parts have length 1.

    What all rows share would drown what tells them apart, so a dense layer's strongest input
    directions are damped, in the update and in each guess alike.
    """

    blocks: Named
    damping: dict[str, tuple[Tensor, Tensor]]
    others: Tensor

    @staticmethod
    def of(unrolled: UnrolledTraining, updates: Tensor, rows: int) -> "Target":
        named = unrolled.attacker.learner.layout.split(updates)
        blocks, damping = {layer.weight: layer.block(named) for layer in unrolled.dense}, {}
        for name, block in blocks.items():
            _, strengths, directions = torch.svd_lowrank(
                block, min(rows, MOST_DAMPED, *block.shape[1:])
            )
            kept = (
                ((strengths[:, -1:] + 1e-3 * strengths[:, :1]) / strengths.clamp_min(1e-30))
                .clamp_max(1)
                .sqrt()
            )
            damping[name] = directions, directions.mT * (1 - kept)[..., None]
            blocks[name] = _damped(block, *damping[name])
        flat = [named[name].reshape(len(updates), -1) for name in unrolled.others]
        others = torch.cat([updates[:, :0], *flat], 1)[:, :, None]
        lengths = torch.stack([t.norm(dim=(1, 2)) for t in (others, *blocks.values())]).norm(dim=0)
        scale = 1 / lengths.clamp_min(1e-30)[:, None, None]
        return Target({name: b * scale for name, b in blocks.items()}, damping, others * scale)

    def cosines(self, change: Change, guesses: int) -> Tensor:
        """For each trial and guess. A guess's change is summed over its cohort."""
        products, squares, trials = [], [], len(self.others)
        for name, block in self.blocks.items():
            a, g = (t.reshape(trials, -1, t.shape[-1]) for t in change.factors[name])
            a = _damped(a, *self.damping[name])
            products.append((a @ block.mT * g).view(trials, guesses, -1).sum(2))
            squares.append(_squared_norms(*(t.unflatten(1, (guesses, -1)) for t in (a, g))))
        if change.others:
            flat = torch.cat([t.reshape(len(t), -1) for t in change.others.values()], 1)
            flat = flat.view(trials, guesses, -1, flat.shape[1]).sum(2)
            products.append((flat @ self.others)[..., 0])
            squares.append(flat.square().sum(2))
        return torch.stack(products).sum(0) / torch.stack(squares).sum(0).clamp_min(1e-30).sqrt()


def _damped(lines: Tensor, directions: Tensor, taken: Tensor) -> Tensor:
    return lines - lines @ directions @ taken


def _squared_norms(a: Tensor, g: Tensor) -> Tensor:
    """Of GᵀA, by whichever product is smaller."""
    rows, inputs, outputs = a.shape[-2], a.shape[-1], g.shape[-1]
    if rows * (inputs + outputs) > inputs * outputs:
        return (g.mT @ a).square().sum((-2, -1))
    return (a @ a.mT * (g @ g.mT)).sum((-2, -1))
