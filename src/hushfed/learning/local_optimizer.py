"""SGD, Adam and AdamW for a block of clients. The state starts at zero and ends with the block."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hushfed.spec.schema import Training

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8


class LocalOptimizer:
    """Steps tensors whose first axis is the client, as torch.optim would step each client.

    FedProx pulls each tensor towards the values that it has when the optimiser is made.
    """

    def __init__(self, training: Training, tensors: Sequence[Tensor]) -> None:
        self._training, self._tensors = training, tensors
        adam = training.optimizer in ("adam", "adamw")
        self._first = [torch.zeros_like(t) for t in tensors if adam or training.momentum]
        self._second = [torch.zeros_like(t) for t in tensors if adam]
        self._steps = [t.new_zeros(len(t), dtype=torch.float64) for t in tensors if adam]
        self._anchors = [t.clone() for t in tensors if training.proximal]

    def step(self, clients: slice, gradients: Sequence[Tensor | None]) -> None:
        for i, gradient in enumerate(gradients):
            if self._anchors:
                drift = self._tensors[i][clients] - self._anchors[i][clients]
                pull = drift.mul_(self._training.proximal)
                gradient = pull if gradient is None else pull.add_(gradient)
            if gradient is None:
                continue
            if decay := self._training.weight_decay:
                if self._training.optimizer == "adamw":
                    self._tensors[i][clients].mul_(1 - self._training.lr * decay)
                else:
                    gradient = gradient.add(self._tensors[i][clients], alpha=decay)
            if self._second:
                gradient = self._adam_direction(i, clients, gradient)
            elif self._training.momentum:
                gradient = self._first[i][clients].mul_(self._training.momentum).add_(gradient)
            self._tensors[i][clients].sub_(gradient, alpha=self._training.lr)

    def _adam_direction(self, i: int, clients: slice, gradient: Tensor) -> Tensor:
        beta1, beta2 = ADAM_BETAS
        steps = self._steps[i][clients].add_(1).view(-1, *[1] * (gradient.ndim - 1))
        first = self._first[i][clients].lerp_(gradient, 1 - beta1)
        second = self._second[i][clients].lerp_(gradient.square(), 1 - beta2)
        spread = (second / (1 - beta2**steps).to(second.dtype)).sqrt_().add_(ADAM_EPSILON)
        return first / (1 - beta1**steps).to(first.dtype) / spread
