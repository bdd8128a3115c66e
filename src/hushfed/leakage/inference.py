"""What an update tells without any search: labels, target values, and whether a row was used."""

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from hushfed.leakage.closed_form import layer_input
from hushfed.leakage.knowledge import SOME_ROWS, Attacker, Observed
from hushfed.leakage.layers import inputs_of, outside, span_of
from hushfed.leakage.unrolled_training import step_shares
from hushfed.learning.inputs import call

NOISE_MARGIN = 5.0  # Deviations by which a value must pass the noise.
FEW_ROWS = 32
ROUNDING = 1e-4  # Of the largest value in a layer's update.


class Labels:
    """From the last layer, whose line for a class grows only by rows of that class."""

    def __init__(self, attacker: Attacker) -> None:
        assert attacker.last
        self._attacker, self._layer = attacker, attacker.last
        x, y = attacker.x[: 2 * SOME_ROWS], attacker.y[: 2 * SOME_ROWS]
        inputs = self._layer.extended(inputs_of(attacker.module, self._layer, x))
        self._never_negative = bool(inputs.min() >= 0)
        # What one row of each class would send is the outer product of these two.
        self._inputs = class_means(inputs, y, attacker.classes).double()
        chances = class_means(call(attacker.module, x.clone()).softmax(1), y, attacker.classes)
        self._errors = torch.eye(attacker.classes) - chances.double()
        gram = self._errors @ self._errors.T * (self._inputs @ self._inputs.T)
        self._gram = gram + (1e-6 * gram.trace() + 1e-30) * torch.eye(len(gram))

    def __call__(self, observed: Observed) -> Tensor:
        """Each trial's labels, one for each row."""
        blocks = self._attacker.block(self._layer, observed).double()
        counts = [self._counts(block, observed) for block in blocks]
        return torch.stack([torch.repeat_interleave(count) for count in counts])

    def _counts(self, block: Tensor, observed: Observed) -> Tensor:
        rows, counts = observed.setting.rows, torch.zeros(len(block), dtype=torch.int64)
        if rows == 1 and self._layer.bias and not observed.deviation:
            return counts.index_fill(0, block[:, -1].argmax(), 1)
        floor = NOISE_MARGIN * observed.deviation + ROUNDING * block.abs().max()
        grown = block.amax(1) > floor
        # With inputs that are never negative, a line that grew anywhere proves its class.
        proven = self._never_negative and 0 < grown.sum() <= rows
        classes = grown.nonzero()[:, 0] if proven else torch.arange(len(block))
        counts[classes] = int(proven)
        root = torch.linalg.cholesky(self._gram[classes][:, classes])
        fit = (self._errors @ block * self._inputs).sum(1)[classes, None]
        wanted = torch.linalg.solve_triangular(root, fit / (fit.norm() + 1e-300), upper=False)
        shares = torch.from_numpy(nnls(root.T.numpy(), wanted[:, 0].numpy())[0]) + 1e-12
        wishes = (rows * shares / shares.sum() - counts[classes]).clamp_min(1e-12)
        edges = ((rows - counts.sum()) * wishes.cumsum(0) / wishes.sum()).round().long()
        counts[classes] += edges.diff(prepend=edges.new_zeros(1))
        return counts


def class_means(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    """One imagined row at the overall mean gives an unseen class a mean too."""
    sums = values.mean(0).repeat(classes, 1).index_add_(0, labels, values)
    return sums / (1 + labels.bincount(minlength=classes))[:, None]


def mean_targets(attacker: Attacker, observed: Observed) -> Tensor:
    """Under squared error, each step moves the last bias by the mean of target minus prediction."""
    assert attacker.last
    layer, module, setting = attacker.last, attacker.module, observed.setting
    block, known = attacker.block(layer, observed), attacker.x[:SOME_ROWS]
    reach = -step_shares(attacker.training, setting.steps, 1)[0, 0]
    gaps = block[..., -1] * block.shape[1] / (2 * reach)  # As a mean over the steps.
    if setting.rows == setting.steps == 1 and not setting.noise:  # The update holds the row too.
        weights = layer.block(dict(module.named_parameters()))
        return gaps + layer.extended(layer_input(block)) @ weights.T

    def predicted(update: Tensor) -> Tensor:
        changes = attacker.learner.layout.split(update)
        names = attacker.learner.layout.parameters
        weights = {name: module.get_parameter(name) + changes[name] for name in names}
        return call(module, known[:FEW_ROWS].clone(), weights).reshape(-1, block.shape[1]).mean(0)

    before = call(module, known.clone()).reshape(len(known), -1).mean(0)
    if setting.steps == 1:
        return before + gaps
    # Each step closes the same share of the gap, which shows in how far the predictions moved.
    moved = torch.stack([*map(predicted, observed.updates)]) - predicted(0 * observed.updates[0])
    closed = (moved / gaps / setting.steps).nan_to_num().clamp(1e-4, 1)
    return before + gaps * setting.steps * closed / (1 - (1 - closed) ** setting.steps)


def nearness_to_span(attacker: Attacker, observed: Observed, trial: int, x: Tensor) -> np.ndarray:
    """The first dense layer's update is spanned by the rows behind it. Nearer is likelier."""
    assert attacker.first
    layer = attacker.first
    span = span_of(attacker.block(layer, observed)[trial], observed.setting.rows)
    inputs = layer.extended(inputs_of(attacker.module, layer, x)).double()
    return -outside(inputs, span).numpy().round(14)  # A span that fills the space tells nothing.
