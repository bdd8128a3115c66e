"""Released figures and their intervals as words, the same on the command line and in the report."""

import math
from collections.abc import Mapping
from typing import Any

from hushfed.runs.measures import CONSTANT, METRICS

Estimate = Mapping[str, float]  # A value, and the low and high end of a 95% interval for the noise.
Figures = Mapping[str, Any]
MEASURES = ("auc", "pr_auc", "log_loss", "accuracy", "r2", "rmse", "mae")  # The first leads.
GAINS = ("log_loss_gain", "r2")  # Each is above zero where the model beats the constant.
OPEN = "The noise leaves it open whether the model beats a constant guess."


def parts_of(estimate: Estimate, percent: bool = False) -> tuple[str, str]:
    """The value and its interval, with as many digits as the interval leaves meaningful."""
    scale, unit = (100, "%") if percent else (1, "")
    value, low, high = numbers = [scale * estimate[key] for key in ("value", "low", "high")]
    largest = max(map(abs, numbers)) or 1.0
    step = max(high - low, 1e-6 * largest) if high > low else min(largest / 10, 10)
    places = min(1 - math.floor(math.log10(step)), 1 if percent else 20)
    if not percent and all(float(number).is_integer() for number in numbers):
        places = 0

    def written(number: float) -> str:
        if not 1e-6 < largest < 1e15:
            return f"{number:z.4g}{unit}"
        grouping = "," if largest >= 10_000 else ""  # A year has none.
        return f"{round(number, places):z{grouping}.{max(places, 0)}f}{unit}"

    return written(value), f"{written(low)} to {written(high)}" if high > low else ""


def in_words(estimate: Estimate, percent: bool = False) -> str:
    value, interval = parts_of(estimate, percent)
    return f"{value} ({interval})" if interval else value


def measures_in(figures: Figures) -> list[str]:
    return [name for name in MEASURES if name in figures]


def listed(figures: Figures) -> str:
    return ", ".join(
        f"{METRICS[name]} {in_words(figures[name], name == 'accuracy')}"
        for name in measures_in(figures)
    )


def described(columns: Mapping[str, Figures]) -> str:
    drowned = sum(not figures.keys() - {"missing"} for figures in columns.values())
    if drowned:
        return f"The noise drowns {drowned:,} of them. That takes more units, or a higher ε."
    return "Each figure has a 95% interval for the noise."


def column_in_words(figures: Figures) -> str:
    if shares := figures.get("shares"):
        commonest = sorted(shares, key=lambda label: -shares[label]["value"])[:3]
        return ", ".join(f"{label} {in_words(shares[label], True)}" for label in commonest)
    found = {name: figures.get(name) for name in ("mean", "deviation")}
    found["median"] = figures.get("quantiles", {}).get("0.5")
    words = [f"{name} {in_words(estimate)}" for name, estimate in found.items() if estimate]
    return ", ".join(words) or "the noise drowns it"


def doubt(quality: Figures) -> str | None:
    """A sentence, unless the model beats the constant by more than the noise could feign."""
    gain = next((quality[name] for name in GAINS if name in quality), None)
    if gain is None or gain["low"] > 0:
        return None
    ranks = "auc" in quality and quality["auc"]["low"] > 0.5
    if ranks and gain["high"] > 0:  # The noise on a log loss is the larger by far.
        return f"The model beats {CONSTANT} by AUC. By log loss, the noise leaves that open."
    if gain["value"] > 0:
        return OPEN
    return f"{'By log loss, the' if ranks else 'The'} model does not beat {CONSTANT}."
