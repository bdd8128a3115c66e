"""Windows for a forecast: a series' own past, scaled by its level, and the calendar.

A window has shape (channels, length + horizon). Its channels are:

- `READINGS`: the past readings over the level. Over the horizon, the seasonal naive forecast,
  which repeats the last period.
- `LOG_LEVEL`: the logarithm of the level, which is the past readings' mean absolute value, or 1
  where they are all zero.
- `CALENDAR`: the sine and cosine of the time of day, and of the weekday.
- From `OWN_CHANNELS` on, the encoded features. They are zero over the horizon, which is not known.

Its targets are the next `horizon` readings over the level.
"""

import numpy as np

from hushfed.data.clients import Array
from hushfed.spec.sections.data import DAY, Window

READINGS, LOG_LEVEL, CALENDAR, OWN_CHANNELS = 0, 1, slice(2, 6), 6
EPOCH_WEEKDAY = 3  # 1 January 1970 was a Thursday, and Monday is 0.


def forecast_inputs(past: Array, seconds: Array, features: Array, window: Window) -> Array:
    """`past` is (windows, length), `seconds` goes on over the horizon, and `features` is
    (windows, length, inputs).
    """
    length, period = window.length, window.seasonal_period
    x = np.zeros((len(past), OWN_CHANNELS + features.shape[2], window.span), np.float32)
    x[:, LOG_LEVEL] = log_levels(past)[:, None]
    x[:, READINGS, :length] = past / levels(x)
    x[:, READINGS, length:] = x[
        :, READINGS, length - period + np.arange(window.span - length) % period
    ]
    days, within_day = np.divmod(seconds, DAY)
    turns = within_day / DAY, (days + EPOCH_WEEKDAY) % 7 / 7
    angles = [(2 * np.pi * turn).astype(np.float32) for turn in turns]
    x[:, CALENDAR] = np.stack([wave(a) for a in angles for wave in (np.sin, np.cos)], axis=1)
    x[:, OWN_CHANNELS:, :length] = features.swapaxes(1, 2)
    return x


def log_levels(past: Array) -> Array:
    """As the inputs hold them, so that scaling and its inverse use the very same number."""
    level = np.abs(past).mean(axis=1)
    return np.log(np.where(level > 0, level, 1)).astype(np.float32)


def levels(x: Array) -> Array:
    """A column of factors that bring each window's targets and outputs back to their own units."""
    return np.exp(x[:, LOG_LEVEL, :1].astype(np.float64))


def unscaled(values: Array, level: Array) -> Array:
    """Targets or outputs, a row for each window, in the target's own units."""
    return np.asarray(values * level.reshape(-1, *[1] * (values.ndim - 1)))


def seasonal_naive(x: Array, horizon: int) -> Array:
    """The same time in the period before, on the scale of the targets."""
    return x[:, READINGS, -horizon:].astype(np.float64)


def with_gaps_filled(past: Array, period: int) -> Array:
    """A missing reading takes the mean at the same time in other periods, or else of all."""
    padded = np.pad(past, ((0, 0), (-past.shape[1] % period, 0)), constant_values=np.nan)
    periods = np.ma.masked_invalid(padded.reshape(len(past), -1, period))
    overall = np.nanmean(past, axis=1)[:, None]
    usual = np.where(periods.count(axis=1), periods.mean(axis=1).filled(0), overall)
    return np.where(np.isnan(past), np.tile(usual, periods.shape[1])[:, -past.shape[1] :], past)
