"""The user's own metrics, over all test rows or those of a segment."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hushfed.data.clients import Array, HeldOut
from hushfed.data.scaling import centre_and_radius
from hushfed.errors import ModelError, first_line
from hushfed.learning.forecaster import in_own_units
from hushfed.learning.inputs import as_tensor, rows_of
from hushfed.learning.learner import Learner
from hushfed.spec.schema import Encoding

Figures = dict[str, float | None]
# Entries of a run's quality that something else reads, and that a metric must not replace.
RESERVED = ("loss", "examples", "clients", "segments", "recall", "coverage", "baseline")


def own_measure(
    learner: Learner, params: Tensor | nn.Module, test: HeldOut, encoding: Encoding
) -> Callable[[Array | slice], Figures]:
    """A metric that fails on some rows, as an AUC does on one class, has no value for them."""
    if not learner.metrics:
        return lambda _: {}
    outputs, test = in_own_units(learner.outputs_of(params, test.x), test, encoding)

    def measure(rows: Array | slice) -> Figures:
        figures: Figures = dict.fromkeys(learner.metrics)
        for name in figures:
            output = rows_of(outputs, rows, len(test.y))
            try:
                value = _value(learner, name, output, test.y[rows], encoding)
            except ValueError:
                continue
            except Exception as error:
                raise _failure(name, error) from error
            figures[name] = value if math.isfinite(value) else None
        return figures

    return measure


def check_metrics(learner: Learner, x: Array, y: Array, encoding: Encoding) -> None:
    """Before anything is charged. So few rows may hold one class, so a ValueError is let pass."""
    if taken := [name for name in learner.metrics if name in RESERVED]:
        raise ModelError(f"A metric cannot be called {taken[0]!r}. Give it another name.")
    own_measure(learner, learner.layout.read(learner.module), HeldOut(x, y), encoding)(slice(None))


def _value(learner: Learner, name: str, output: Any, y: Array, encoding: Encoding) -> float:
    target = as_tensor(y).to(learner.targets(y[:0]).dtype, copy=True)
    if isinstance(output, Tensor):
        output = learner.loss.shaped(output.clone(), target)
        if not learner.loss.quantiles:
            output = learner.loss.prediction(output)
        if encoding.target_range:
            centre, radius = centre_and_radius(encoding.target_range)
            output, target = output * radius + centre, target * radius + centre
    with torch.no_grad():
        value = learner.metrics[name](output, target)
    if math.prod(getattr(value, "shape", ())) != 1 or isinstance(value, str):
        raise TypeError("it does not return one number")
    return float(value)


def _failure(name: str, error: Exception) -> ModelError:
    return ModelError(
        f"The metric {name!r} fails ({first_line(error)}). "
        "It must take (output, target) and return one number."
    )
