"""The measures of quality: which one leads, and whether a model beats a constant guess."""

from collections.abc import Mapping
from typing import Any

Figures = Mapping[str, Any]
METRICS = {
    "perplexity": "perplexity",
    "accuracy": "accuracy",
    "auc": "AUC",
    "pr_auc": "PR-AUC",
    "log_loss": "log loss",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
    "loss": "loss",
}
HIGHER_IS_BETTER = ("accuracy", "auc", "pr_auc", "r2")
CONSTANT = "a constant guess"
SEASONAL_NAIVE = "the seasonal naive forecast"
IMBALANCE = 0.1  # By which the commonest class may pass an even share, for accuracy to lead.


def own_measures(quality: Figures) -> list[str]:
    """The user's own metrics that have a value. No other entry that METRICS lacks is a float."""
    return [n for n, value in quality.items() if isinstance(value, float) and n not in METRICS]


def title_of(measure: str) -> str:
    return METRICS.get(measure, measure)


def guess_of(baseline: Figures) -> str:
    """A forecast's baseline has the "period" that it repeats."""
    return SEASONAL_NAIVE if "period" in baseline else CONSTANT


def baseline_figures(quality: Figures) -> dict[str, Any]:
    """Without those that are not one number."""
    baseline = quality.get("baseline") or {}
    return {name: baseline[name] for name in (*METRICS, "period") if name in baseline}


def leading_measure(quality: Figures) -> str:
    """Where classes are unbalanced, always guessing the commonest is accurate too."""
    commonest = (quality.get("baseline") or {}).get("accuracy") or 0
    classes = len(quality.get("recall", ()))
    names = list(METRICS)
    if classes and commonest > 1 / classes + IMBALANCE:
        names = [name for name in ("auc", "log_loss") if quality.get(name) is not None] + names
    return next(name for name in names if name in quality)


def shortfall(quality: Figures) -> str | None:
    """A sentence, if the leading measure or a proper loss is no better than the constant's."""
    baseline = quality.get("baseline") or {}
    names = dict.fromkeys((leading_measure(quality), "log_loss", "rmse")) if baseline else {}
    judged = [name for name in names if name in quality and baseline.get(name) is not None]
    unbeaten = [name for name in judged if not is_better(name, quality[name], baseline[name])]
    if not unbeaten:
        return None
    if unbeaten == judged:
        return f"The model does not beat {guess_of(baseline)}."
    return f"By {METRICS[unbeaten[0]]}, the model does not beat {guess_of(baseline)}."


def is_better(name: str, value: float | None, other: float) -> bool:
    """By more than rounding, so that a model which is itself a constant does not win."""
    gain = 0 if value is None else value - other if name in HIGHER_IS_BETTER else other - value
    return gain > 1e-6 * abs(other)
