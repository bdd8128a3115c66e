"""How well a model does on each client's own rows, for a block of clients at once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushfed.data.clients import Array, Block, Indices
from hushfed.data.fields import row_values
from hushfed.data.forecast import levels
from hushfed.data.scaling import centre_and_radius
from hushfed.learning.inputs import FORWARD_VALUES, MOST_ROWS, logits_of
from hushfed.learning.learner import Learner
from hushfed.learning.mapping import call_each
from hushfed.learning.metrics import LOSS_DEGREES
from hushfed.learning.outputs import class_scores
from hushfed.learning.sequences import sequence_sums
from hushfed.spec.schema import Encoding


@dataclass(frozen=True)
class Scores:
    """Sums over each client's rows, in float64. Those of the other task are zero."""

    rows: Array
    loss: Array
    hits: Array
    absolute: Array
    squared: Array

    def of(self, measure: str) -> Array:
        """The sums behind a learner's headline."""
        return {"accuracy": self.hits, "mae": self.absolute, "loss": self.loss}[measure]


def score_clients(
    learner: Learner,
    params: Tensor,
    block: Block,
    *,
    ceiling: float | None = None,
    encoding: Encoding | None = None,
) -> Scores:
    """`params` is one vector or a row for each client. Clients may be empty, and in any order.

    No client's sums depend on another's rows. A row adds at most one hit; with a `ceiling`, it
    adds between 0 and that to each other sum, and the ceiling where its value is not a number.
    The errors are in the target's own units if `encoding` is given, and else in the model's.
    A sequence is one row, whose values are the means over its positions.
    """
    _, radius = centre_and_radius((encoding or Encoding()).target_range)
    degrees = torch.tensor([LOSS_DEGREES.get(learner.loss.name, 0), 0, 1, 2], dtype=torch.float64)
    by_level = encoding is not None and encoding.scale == "level"
    sums = np.zeros((len(block.sizes), 4))
    with torch.no_grad():
        for clients in _similar(block):
            own, sizes = params if params.ndim == 1 else params[clients], block.sizes[clients]
            real = np.arange(sizes[0]) < sizes[:, None]
            x, y = block.select(clients).take(np.arange(sizes[0]) * real)
            if learner.sequences:
                values = _sequence_values(learner, own, x, y, sizes)
            else:
                outputs, targets = _outputs(learner, own, x, real), learner.targets(y[real]).cpu()
                unit = torch.from_numpy(levels(x[real])) if by_level else radius
                values = _row_values(learner, outputs, targets, sizes) * unit**degrees
            if ceiling is not None:
                limits = values.new_tensor([ceiling, 1, ceiling, ceiling])
                values = values.nan_to_num(math.inf).clamp(min=0).minimum(limits)
            sums[clients] = np.add.reduceat(values.numpy(), np.cumsum(sizes) - sizes)
    return Scores(block.sizes, *sums.T)


def row_outputs(learner: Learner, params: Tensor, block: Block) -> Array:
    """A line of logits or amounts for each row, client after client. None sees another's rows."""
    parts: dict[int, Tensor] = {}
    with torch.no_grad():
        for clients in _similar(block):
            real = np.arange(block.sizes[clients[0]]) < block.sizes[clients, None]
            x, _ = block.select(clients).take(np.arange(real.shape[1]) * real)
            parts.update(zip(clients.tolist(), _outputs(learner, params, x, real), strict=True))
    outputs = torch.cat([logits_of(parts[client]) for client in sorted(parts)]).double()
    if learner.classifies:
        return class_scores(outputs, learner.output_kind).numpy()
    return learner.loss.prediction(outputs).reshape(len(outputs), -1).numpy()


def _similar(block: Block) -> Iterator[Indices]:
    """Groups that fit in a cache, largest client first, where padding at most doubles the work."""
    order = np.argsort(-block.sizes, kind="stable")[: np.count_nonzero(block.sizes)]
    while len(order):
        longest = block.sizes[order[0]]
        group = order[: max(1, min(MOST_ROWS, FORWARD_VALUES // row_values(block.x)) // longest)]
        group = group[2 * block.sizes[group] >= longest]
        yield group
        order = order[len(group) :]


def _outputs(learner: Learner, params: Tensor, x: Array, real: Array) -> list[Any]:
    """Each client's, for its real rows. `x` has axes (clients, rows, ...)."""
    if len(x) > 1 and x.shape[1] > 1 and not learner.needs_loop:
        # A copy, since a module may write to its weights.
        state = learner.layout.split(params.to(learner.device, copy=True))
        try:
            with learner.working_copy() as module:
                inputs = learner.inputs(x.copy())
                outputs = call_each(learner, module.eval(), state, inputs, own=params.ndim == 2)
            return list(outputs.cpu()[torch.from_numpy(real)].split(real.sum(1).tolist()))
        except Exception:  # What vmap cannot take goes one client at a time.
            pass
    parts = []
    for own, rows, kept in zip(params.expand(len(x), -1), x, real, strict=True):
        with learner.working_copy(own) as module:
            parts.append(learner.outputs(module, rows[kept]))
    return parts


def _sequence_values(
    learner: Learner, params: Tensor, x: Array, y: Array, sizes: Indices
) -> Tensor:
    clients = zip(params.expand(len(x), -1), x, y, sizes, strict=True)
    sums = np.concatenate([sequence_sums(learner, own, a[:n], b[:n]) for own, a, b, n in clients])
    return torch.from_numpy(np.pad(sums[:, :2] / sums[:, 2:].clip(1), ((0, 0), (0, 2))))


def _row_values(learner: Learner, wholes: list[Any], targets: Tensor, sizes: Indices) -> Tensor:
    """A line a row: loss, hit, absolute error, squared error."""
    values = torch.zeros(len(targets), 4, dtype=torch.float64)
    if learner.loss.by_row:
        outputs = torch.cat(wholes)
        values[:, 0] = learner.loss.rows(outputs.double(), targets)
    else:  # Only a whole batch has a loss, so each row is given its client's.
        parts = (tensor.split(sizes.tolist()) for tensor in (values, targets))
        for own, target, whole in zip(*parts, wholes, strict=True):
            own[:, 0] = learner.loss.mean(whole, target)
        if learner.predicts == "target":
            outputs = torch.cat(list(map(logits_of, wholes)))
    if learner.predicts == "other":
        return values
    if learner.predicts == "labels":
        logits, present = outputs.reshape(len(targets), -1), targets.reshape(len(targets), -1) > 0.5
        values[:, 1] = torch.where(present, logits > 0, logits <= 0).double().mean(1)
    elif learner.classifies:
        scores = class_scores(outputs, learner.output_kind)
        values[:, 1] = (scores.argmax(1) == targets) & ~scores.isnan().any(1)
    else:
        amounts = learner.loss.prediction(outputs.double())
        errors = amounts.reshape(len(targets), -1) - targets.reshape(len(targets), -1)
        values[:, 2], values[:, 3] = errors.abs().mean(1), errors.square().mean(1)
    return values
