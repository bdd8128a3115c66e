"""All that an attack is given. The rows under attack are in neither type."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hushfed.data.clients import Array
from hushfed.leakage.layers import Dense, dense_layers
from hushfed.learning.inputs import call
from hushfed.learning.learner import Learner
from hushfed.runs.audit_record import Setting
from hushfed.spec.schema import Training

TRIAL_ROWS = 7
SOME_ROWS = 256
PIXELS, ENCODED = (0.0, 1.0), (-1.0, 1.0)


@dataclass(frozen=True, kw_only=True)
class Observed:
    """What reached the coordinator, a line for each trial."""

    setting: Setting
    updates: Tensor  # The cohort's mean.
    deviation: float  # Of the noise on each value, which the plan makes public.
    dropout_seed: int  # Of a client's first step. The coordinator's own request sets it.


@dataclass(frozen=True, kw_only=True)
class Attacker:
    """A coordinator knows the model and the spec. This one also holds some other clients' rows."""

    learner: Learner
    training: Training
    module: nn.Module  # Its own copy, which draws nothing at random and keeps no statistics.
    dense: tuple[Dense, ...]
    x: Tensor
    y: Tensor
    box: tuple[float, float] | None  # What the encoding keeps every input within.

    @staticmethod
    def of(
        learner: Learner, training: Training, x: Tensor, y: Tensor, box: tuple[float, float] | None
    ) -> "Attacker":
        module = copy.deepcopy(learner.module).to(learner.layout.dtype).eval()
        for layer in module.modules():
            if isinstance(layer, _BatchNorm):  # Without them it uses the batch's, as in training.
                layer.running_mean = layer.running_var = layer.num_batches_tracked = None
        for name, weight in module.named_parameters():
            weight.requires_grad_(name in learner.layout.parameters)
        x, y = (t.to(learner.layout.dtype) if t.is_floating_point() else t for t in (x, y))
        dense = dense_layers(module, x[torch.arange(TRIAL_ROWS) % len(x)])
        module.requires_grad_(False)
        return Attacker(
            learner=learner, training=training, module=module, dense=dense, x=x, y=y, box=box
        )

    @property
    def first(self) -> Dense | None:
        return self.dense[0] if self.dense else None

    @property
    def last(self) -> Dense | None:
        return self.dense[-1] if self.dense and self.dense[-1].gives_output else None

    @property
    def narrows(self) -> bool:
        """Whether fewer values than a row has reach the first dense layer, if there is one."""
        width = self.module.get_parameter(self.first.weight).shape[1] if self.first else 0
        return width < self.x[0].numel()

    @property
    def names_labels(self) -> bool:
        """Whether a row has one class, and the last layer a line for each."""
        return self.learner.loss.name == "cross_entropy" and self.y.ndim == 1 and bool(self.last)

    @property
    def names_targets(self) -> bool:
        return self.learner.loss.name == "mse" and bool(self.last and self.last.bias)

    @property
    def classes(self) -> int:
        return len(self.module.get_parameter(self.dense[-1].weight))

    def inputs(self, x: Array) -> Tensor:
        rows: Tensor = self.learner.inputs(x.copy()).to(self.x.dtype)
        return rows

    def residuals(self) -> Tensor:
        """The loss's gradient at the model's output, for some of the known rows."""
        outputs = call(self.module, self.x[:SOME_ROWS].clone()).detach().requires_grad_()
        loss = self.learner.loss.mean(outputs, self.y[:SOME_ROWS]) * len(outputs)
        return torch.autograd.grad(loss, outputs)[0].reshape(len(outputs), -1)

    def block(self, layer: Dense, observed: Observed) -> Tensor:
        return layer.block(self.learner.layout.split(observed.updates))
