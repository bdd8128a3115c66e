"""The guess to beat: one constant, fitted to the training targets and scored on the test rows."""

import math

import numpy as np
import torch

from hushfed.data.clients import Array, Block, Clients, HeldOut
from hushfed.data.forecast import levels, seasonal_naive, unscaled
from hushfed.data.placement import DiskClients
from hushfed.data.sequences import PADDING
from hushfed.learning.learner import Learner
from hushfed.learning.losses import Loss
from hushfed.learning.metrics import (
    Measure,
    Quality,
    classification_measures,
    label_measures,
    regression_measures,
    segment_rows,
)
from hushfed.spec.schema import Encoding
from hushfed.spec.sections.data import Window

MOST_TARGETS = 1 << 22
MOST_LOADED = 200  # Clients whose rows are not at hand, and must be loaded.
PRIOR = 0.5  # Rows that each class is given, so that one which no training row has is possible.


def training_targets(clients: Clients) -> Array:
    """Those of all clients, or of some that are evenly spread among very many."""
    filled = np.flatnonzero(clients.sizes)
    if isinstance(clients, Block | DiskClients):
        step = math.ceil(clients.sizes.sum() * math.prod(clients.y.shape[1:]) / MOST_TARGETS)
        return clients.y[clients.groups.select(filled[::step]).rows()]
    blocks = map(clients.select, filled[:: math.ceil(len(filled) / MOST_LOADED), None])
    return np.concatenate([block.y[block.groups.rows()] for block in blocks])


def baseline_of(learner: Learner, fitted_to: Array, test: HeldOut, encoding: Encoding) -> Quality:
    """With each segment's under "segments". Empty where only its own loss can read an output."""
    if learner.predicts == "other":
        return {}
    if learner.sequences:
        measure = _commonest_token(fitted_to, test.y)
    else:
        measure = _constant(learner, fitted_to, test.y, encoding)
    return _by_segment(measure, test)


def period_before(loss: Loss, test: HeldOut, window: Window) -> Quality:
    """A forecast's baseline, in the form of `baseline_of`: each window's last period again."""
    level = levels(test.x)
    y = unscaled(test.y.reshape(len(level), -1), level)
    guesses = unscaled(seasonal_naive(test.x, y.shape[1]), level)

    def measure(rows: Array | slice) -> Quality:
        found = regression_measures(guesses[rows], y[rows], Encoding())
        return _with_loss(found, loss) | {"period": window.seasonal_period}

    return _by_segment(measure, test)


def beside(quality: Quality, baseline: Quality) -> Quality:
    """The model's figures, with the constant's beside them and beside each segment's."""
    if not baseline:
        return quality
    whole = quality | {"baseline": {k: v for k, v in baseline.items() if k != "segments"}}
    if segments := quality.get("segments"):
        of_segments = baseline["segments"]
        whole["segments"] = {n: own | {"baseline": of_segments[n]} for n, own in segments.items()}
    return whole


def _by_segment(measure: Measure, test: HeldOut) -> Quality:
    segments = {name: measure(rows) for name, rows in segment_rows(test)}
    return measure(slice(None)) | {"segments": segments}


def _constant(learner: Learner, fitted_to: Array, y: Array, encoding: Encoding) -> Measure:
    """The classes' shares or the mean; or the median, for a model that is trained towards that."""
    loss, classes = learner.loss, encoding.classes
    if classes:
        guess = _log_shares(fitted_to, len(classes))
    elif learner.predicts == "labels":
        guess = fitted_to.mean(0, np.float64) - 0.5
    elif loss.name in ("mae", "pinball"):
        guess = np.median(fitted_to, axis=0)
    else:
        guess = fitted_to.mean(0, np.float64)

    def measure(rows: Array | slice) -> Quality:
        own = y[rows]
        guesses = np.repeat(np.asarray(guess, np.float64)[None], len(own), axis=0)
        if classes:
            found = classification_measures(torch.from_numpy(guesses), own, classes)
        elif learner.predicts == "labels":
            return label_measures(guesses, own)
        else:
            found = regression_measures(guesses, own, encoding)
        return _with_loss(found, loss)

    return measure


def _with_loss(found: Quality, loss: Loss) -> Quality:
    """Where the model's loss is one of the measures."""
    rmse = found.get("rmse")
    losses = {
        "cross_entropy": found.get("log_loss"),
        "mae": found.get("mae"),
        "mse": rmse and rmse**2,
    }
    return found | ({"loss": losses[loss.name]} if loss.by_row and loss.name in losses else {})


def _commonest_token(fitted_to: Array, y: Array) -> Measure:
    logs = _log_shares(fitted_to[fitted_to != PADDING], int(max(fitted_to.max(), y.max())) + 1)

    def measure(rows: Array | slice) -> Quality:
        if not len(tokens := y[rows][y[rows] != PADDING].astype(np.int64)):
            return {}
        accuracy, loss = np.mean(tokens == logs.argmax()), -logs[tokens].mean()
        return {"accuracy": float(accuracy), "perplexity": math.exp(loss)}

    return measure


def _log_shares(labels: Array, classes: int) -> Array:
    counts = np.bincount(labels.astype(np.int64).ravel(), minlength=classes).clip(PRIOR)
    return np.asarray(np.log(counts / counts.sum()))
