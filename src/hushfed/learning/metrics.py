"""A model's quality on the test rows, overall and by segment, in the target's own units."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hushfed.data.clients import Array, Groups, HeldOut, Indices
from hushfed.data.scaling import centre_and_radius
from hushfed.learning.forecaster import in_own_units
from hushfed.learning.generators import forked_generators
from hushfed.learning.inputs import logits_of, rows_of
from hushfed.learning.learner import Learner
from hushfed.learning.losses import SEQUENCE_LOSSES
from hushfed.learning.outputs import class_scores
from hushfed.learning.own_metrics import own_measure
from hushfed.learning.sequences import sequence_sums
from hushfed.spec.schema import Encoding, Label

Quality = dict[str, Any]
Measure = Callable[[Array | slice], Quality]  # Of some of the test rows.
MOST_RANKED = 100  # Classes, each of whose areas takes a sort of the test rows.
LOSS_DEGREES = {"mse": 2, "mae": 1, "huber": 2, "pinball": 1}


def evaluate(
    learner: Learner,
    params: Tensor | nn.Module,
    test: HeldOut,
    encoding: Encoding,
    *,
    by_segment: bool,
) -> Quality:
    with forked_generators(learner.device):
        if learner.sequences and isinstance(params, Tensor):
            measure = _by_position(learner, params, test)
        else:
            measure = _by_row(learner, params, test, encoding)
        own = own_measure(learner, params, test, encoding)

    def quality(rows: Array | slice) -> Quality:
        clients = None if test.client is None else len(np.unique(test.client[rows]))
        return measure(rows) | own(rows) | {"examples": len(test.y[rows]), "clients": clients}

    result = quality(slice(None))
    if by_segment:
        result["segments"] = {name: quality(rows) for name, rows in segment_rows(test)}
    return result


def segment_rows(test: HeldOut) -> Iterator[tuple[str, Indices]]:
    if test.segment is not None:
        groups = Groups.by_code(test.segment.codes, len(test.segment.names))
        for i in np.flatnonzero(groups.sizes):
            yield label_text(test.segment.names[i]), groups.select(slice(i, i + 1)).rows()


def label_text(label: Label | bytes) -> str:
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    return str(label).lower() if isinstance(label, bool) else str(label)


def area_under_curve(scores: Array, positive: Array) -> float | None:
    """The chance that a positive row outranks a negative one, with ties counted as half."""
    hits, misses = int(positive.sum()), int((~positive).sum())
    if not hits or not misses or np.isnan(scores).any():
        return None
    _, tie, tied = np.unique(scores, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(tied) - (tied - 1) / 2)[tie]
    return float((ranks[positive].sum() - hits * (hits + 1) / 2) / (hits * misses))


def average_precision(scores: Array, positive: Array) -> float | None:
    """PR-AUC: the mean precision at which the positive rows are found. Ties are found together."""
    if positive.all() or not positive.any() or np.isnan(scores).any():
        return None
    _, tie, tied = np.unique(-scores, return_inverse=True, return_counts=True)
    hits = np.bincount(tie, positive)
    return float(hits @ (hits.cumsum() / tied.cumsum()) / hits.sum())


def _by_row(
    learner: Learner, params: Tensor | nn.Module, test: HeldOut, encoding: Encoding
) -> Measure:
    outputs, test = in_own_units(learner.outputs_of(params, test.x), test, encoding)

    def measure(rows: Array | slice) -> Quality:
        y, whole = test.y[rows], rows_of(outputs, rows, len(test.y))
        with torch.no_grad():
            loss: Quality = {"loss": _finite(_loss(learner, whole, y, encoding))}
        output = logits_of(whole)
        if levels := learner.loss.quantiles:
            below = y.reshape(-1, 1) <= output.reshape(-1, len(levels)).numpy()
            loss["coverage"] = dict(zip(map(str, levels), below.mean(0).tolist(), strict=True))
        if learner.predicts != "target":
            return loss | (
                label_measures(output.numpy(), y) if learner.predicts == "labels" else {}
            )
        if encoding.classes:
            scores = class_scores(output, learner.output_kind)
            return loss | classification_measures(scores, y, encoding.classes)
        return loss | regression_measures(
            learner.loss.prediction(output.double()).numpy(), y, encoding
        )

    return measure


def _by_position(learner: Learner, params: Tensor, test: HeldOut) -> Measure:
    sums = sequence_sums(learner, params, test.x, test.y)

    def measure(rows: Array | slice) -> Quality:
        totals = sums[rows].sum(0)
        with np.errstate(all="ignore"):
            loss, accuracy = totals[:2] / totals[2]
            figures = {"loss": loss, "accuracy": accuracy}
            figures |= {"perplexity": np.exp(loss)} if learner.loss in SEQUENCE_LOSSES else {}
        return {name: _finite(value) for name, value in figures.items()}

    return measure


def _loss(learner: Learner, outputs: Any, y: Array, encoding: Encoding) -> float:
    if not learner.loss.by_row:
        return float(learner.loss.mean(outputs, learner.targets(y).cpu()))
    targets = torch.from_numpy(y.astype(np.int64 if learner.classifies else np.float64))
    _, radius = centre_and_radius(encoding.target_range)
    scale = radius ** LOSS_DEGREES.get(learner.loss.name, 0)
    return float(learner.loss.mean(outputs.double(), targets)) * scale


def classification_measures(scores: Tensor, y: Array, classes: tuple[Label, ...]) -> Quality:
    y = y.astype(np.int64)
    # argmax takes NaN for the largest, which would make a broken model right on the first class.
    right = (scores.argmax(1).numpy() == y) & ~scores.isnan().any(1).numpy()
    seen = np.bincount(y, minlength=len(classes))
    found = np.bincount(y[right], minlength=len(classes))
    figures: Quality = {
        "accuracy": float(right.mean()),
        "recall": {
            label_text(label): float(found[i] / seen[i]) if seen[i] else None
            for i, label in enumerate(classes)
        },
    }
    logs = scores.log_softmax(1).numpy()
    figures["log_loss"] = _finite(-logs[np.arange(len(y)), y].mean())
    if len(classes) > MOST_RANKED:
        return figures
    if len(classes) == 2:
        ranked = {1: (scores[:, 1] - scores[:, 0]).numpy()}
    else:  # Each class against the rest, weighted by its rows.
        ranked = {label: logs[:, label] for label in np.flatnonzero(seen).tolist()}
    for name, area in (("auc", area_under_curve), ("pr_auc", average_precision)):
        areas = np.array([area(own, y == label) for label, own in ranked.items()], float)
        figures[name] = _finite(np.average(areas, weights=seen[list(ranked)].clip(1)))
    return figures


def label_measures(logits: Array, y: Array) -> Quality:
    """Means over the labels. One that all rows or none have has no AUC."""
    logits, present = logits.reshape(len(y), -1), y.reshape(len(y), -1) > 0.5
    areas = [a for a in map(area_under_curve, logits.T, present.T) if a is not None]
    right = np.where(present, logits > 0, logits <= 0)
    return {"accuracy": float(right.mean()), "auc": float(np.mean(areas)) if areas else None}


def regression_measures(outputs: Array, y: Array, encoding: Encoding) -> Quality:
    _, radius = centre_and_radius(encoding.target_range)
    with np.errstate(all="ignore"):
        errors = (outputs.reshape(y.shape) - y) * radius
        mae, mse = np.abs(errors).mean(), np.square(errors).mean()
        r2 = 1 - mse / (y.var(0, np.float64).mean() * radius**2)
    return {"mae": _finite(mae), "rmse": _finite(math.sqrt(mse)), "r2": _finite(r2)}


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
