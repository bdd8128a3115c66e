"""The built-in forecaster: a seasonal median with a learnt linear correction.

Noise costs in proportion to the number of weights, so it has about twenty, which all steps of the
horizon share. They start at zero, where the forecast is already a sound one.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hushfed.data.clients import HeldOut
from hushfed.data.forecast import CALENDAR, OWN_CHANNELS, READINGS, levels, unscaled
from hushfed.spec.sections.data import Encoding, Window

MOST_PERIODS = 14
DECAY = 0.75  # A period's weight in the median, against the next one's.
NEIGHBOUR = 0.2  # The weight of the readings just before and after the same time.
FLOOR = 0.05  # Of the level. It keeps ratios of readings near zero tame.
WEEKEND = 2 * math.pi * 5.5 / 7  # Between Saturday and Sunday.


def build_forecaster(window: Window, channels: int, outputs: int) -> nn.Module:
    """`outputs` is the horizon, times the number of quantiles where the loss has several."""
    summary = SeasonalSummary(window)
    width = summary(torch.zeros(1, channels, window.span)).shape[-1]
    return nn.Sequential(summary, Correction(width - 1, outputs // (window.horizon or 1)))


def in_own_units(outputs: Any, test: HeldOut, encoding: Encoding) -> tuple[Any, HeldOut]:
    """A forecast's outputs and targets, times each window's level. Any others, as they are."""
    if encoding.scale != "level" or not isinstance(outputs, Tensor):
        return outputs, test
    level = levels(test.x)
    own = torch.from_numpy(unscaled(outputs.double().numpy(), level)).to(outputs.dtype)
    return own, replace(test, y=unscaled(test.y, level))


class SeasonalSummary(nn.Module):
    """For each step of the horizon: a first forecast, and then the terms that may correct it.

    It has no weights, so training runs it once for each window.
    """

    def __init__(self, window: Window) -> None:
        super().__init__()
        self.length, self.period = window.length, window.seasonal_period
        self.periods = min(self.length // self.period, MOST_PERIODS)

    def forward(self, x: Tensor) -> Tensor:
        past = self._by_period(x[:, READINGS])  # (windows, periods, period), the latest last.
        steps = torch.arange(x.shape[2] - self.length, device=x.device)
        same_time, lead = steps % self.period, steps * (24 / max(self.period, 24))
        ordered = past.sort(1).values
        median, latest, first = _middle(ordered), past[:, -1], _recent_median(past)
        surprise, quartile = latest - median, (self.periods - 1) // 4
        # Above zero where the latest period was more like the one before than like the median.
        errors = [(latest - guess).abs().mean(1, True) for guess in (median, past[:, -2:][:, 0])]
        persistence = (errors[0] - errors[1]) / (errors[0] + errors[1] + FLOOR / 2)
        rivals = (
            median,
            latest,
            past[:, -7:][:, 0],
            ordered[:, quartile],
            _middle(past[:, -3:].sort(1).values),
            _like_the_latest(past),
            (first.roll(1, 1) + first.roll(-1, 1)) / 2,
        )
        seasonal = (
            *(rival - first for rival in rivals),
            2 * persistence * (latest - first),
            persistence.expand_as(first),
            3 * _middle(surprise.sort(1).values)[:, None].expand_as(first),
            median * _log_ratio(latest, median, self.period),
            median * _log_ratio(latest, median, math.ceil(self.period / 4)),
            ordered[:, -1 - quartile] - ordered[:, quartile],
            0.3 * first,
        )
        first, last_hours = first[:, same_time], math.ceil(self.period / 6)
        hour_sine, hour_cosine, day_sine, day_cosine = x[:, CALENDAR].unbind(1)
        weekend = (day_sine * math.sin(WEEKEND) + day_cosine * math.cos(WEEKEND) > 0.6).to(x.dtype)
        alike = self._by_period(weekend)[..., same_time] == weekend[:, None, self.length :]
        apart = alike * (past[..., same_time] - first[:, None])
        # A series that read zero throughout has no level for a constant term to be a share of.
        is_live = x[:, READINGS].abs().amax(1, True).sign()
        terms = (
            *(term[:, same_time] for term in seasonal),
            3 * surprise[:, -1:] * torch.exp(-lead / 1.5),
            3 * surprise[:, -last_hours:].mean(1, True) * torch.exp(-lead / 8),
            apart.sum(1) / alike.sum(1).clamp(min=1),
            *(is_live * c[:, self.length :] / 2 for c in (hour_sine, hour_cosine, weekend)),
            *(
                is_live * self._by_period(f)[:, -1, same_time]
                for f in x[:, OWN_CHANNELS:].unbind(1)
            ),
        )
        return torch.stack([first, *terms], dim=2)

    def _by_period(self, series: Tensor) -> Tensor:
        used = series[:, self.length - self.periods * self.period : self.length]
        return used.reshape(-1, self.periods, self.period)


class Correction(nn.Module):
    def __init__(self, terms: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(terms, outputs))

    def forward(self, summary: Tensor) -> Tensor:
        return (summary[..., :1] + summary[..., 1:] @ self.weight).flatten(1)


def _middle(ordered: Tensor) -> Tensor:
    count = ordered.shape[1]
    return (ordered[:, (count - 1) // 2] + ordered[:, count // 2]) / 2


def _recent_median(past: Tensor) -> Tensor:
    """The median at each time of the period, in which recent periods weigh more."""
    weights = DECAY ** torch.arange(past.shape[1], device=past.device).flip(0)
    weights = torch.cat([weights, NEIGHBOUR * weights, NEIGHBOUR * weights])
    values, order = torch.cat([past, past.roll(1, 2), past.roll(-1, 2)], 1).sort(1)
    below = (weights[order].cumsum(1) < weights.sum() / 2).sum(1, keepdim=True)
    return values.gather(1, below)[:, 0]


def _like_the_latest(past: Tensor) -> Tensor:
    """The periods' mean, in which those that resemble the latest weigh more."""
    if past.shape[1] == 1:
        return past[:, 0]
    distances = (past[:, :-1] - past[:, -1:]).abs().mean(2)
    distances = torch.cat([distances, distances.amin(1, True)], 1)
    weights = torch.softmax(-4 * distances / (distances.mean(1, True) + FLOOR / 2), 1)
    return (weights[..., None] * past).sum(1)


def _log_ratio(latest: Tensor, usual: Tensor, readings: int) -> Tensor:
    now, before = (series[:, -readings:].abs().mean(1, True) + FLOOR for series in (latest, usual))
    return (now / before).clamp(0.2, 5).log()
