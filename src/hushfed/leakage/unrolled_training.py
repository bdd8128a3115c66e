"""Local training as a differentiable function of the rows, for many guesses at once.

A dense layer never gets weights of its own, nor a gradient of their size. Its change is GᵀA, so a
later step adds (x Aᵀ) G to its output, and the cosine with an update needs only Gram products.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from msgspec.structs import replace as replace_key
from torch import Tensor
from torch.func import vmap

from hushfed.leakage.knowledge import Attacker
from hushfed.leakage.layers import Dense, Tap
from hushfed.learning.inputs import call
from hushfed.learning.local_optimizer import LocalOptimizer
from hushfed.runs.audit_record import Setting
from hushfed.spec.schema import Training

# Where dense layers hold all but this share of the weights, the rest are taken as fixed.
IGNORED_SHARE = 0.25
Named = dict[str, Tensor]
Factors = dict[str, tuple[Tensor, Tensor]]
# The loss's gradient at the outputs (clients, rows, ...) of this step.
Slopes = Callable[[Tensor, int], Tensor]


class Change(NamedTuple):
    """What local training did to each client."""

    factors: Factors
    others: Named


@dataclass(frozen=True)
class UnrolledTraining:
    attacker: Attacker
    dense: tuple[Dense, ...]
    others: tuple[str, ...]  # The other parameters that are followed and compared.
    vectorised: bool = True

    @staticmethod
    def of(attacker: Attacker) -> "UnrolledTraining":
        """Raises whatever the model does, if it cannot be differentiated twice."""
        layout = attacker.learner.layout
        factored = {name for layer in attacker.dense for name in (layer.weight, layer.bias)}
        sizes = zip(layout.parameters, layout.sizes, strict=False)
        others = {name: size for name, size in sizes if name not in factored}
        few = sum(others.values()) <= IGNORED_SHARE * layout.trainable_size
        unrolled = UnrolledTraining(
            attacker, attacker.dense, () if few and not attacker.narrows else tuple(others)
        )
        try:
            return unrolled._tried()
        except Exception:  # vmap refuses recurrent layers, and branches on a value.
            return replace(unrolled, vectorised=False)._tried()

    def _tried(self) -> "UnrolledTraining":
        x = self.attacker.x[torch.arange(8).view(2, 2, 2) % len(self.attacker.x)].requires_grad_()
        change = self.train(x, lambda outputs, _: outputs + 1, torch.ones(2, 2))
        parts = [*change.others.values(), *(t for pair in change.factors.values() for t in pair)]
        torch.autograd.grad([part.square().sum() for part in parts], x)
        return self

    def train(self, x: Tensor, slopes: Slopes, shares: Tensor) -> Change:
        """From `x` on axes (clients, steps, batch, ...). More `shares` than steps repeat them."""
        module, (clients, steps, batch) = self.attacker.module, x.shape[:3]
        start = {name: module.get_parameter(name) for name in self.others}
        others = {n: x.new_zeros(clients, *t.shape).requires_grad_() for n, t in start.items()}
        widths = {layer.weight: len(module.get_parameter(layer.weight)) for layer in self.dense}
        inputs: dict[str, list[Tensor]] = defaultdict(list)
        gradients: dict[str, list[Tensor]] = defaultdict(list)
        factors: Factors = {}
        for step, line in enumerate(shares.to(x.dtype) / batch):
            # Zeros on each dense layer's output, whose gradient is the layer's G.
            probes = {n: x.new_zeros(clients, batch, w).requires_grad_() for n, w in widths.items()}
            weights = {name: start[name] + change for name, change in others.items()}
            result, seen = self._each(x[:, step % steps], weights, factors, probes)
            wanted, share = probes | weights, line[: step + 1]
            found = torch.autograd.grad(
                result,
                list(wanted.values()),
                slopes(result, step % steps),
                create_graph=True,
                materialize_grads=True,
            )
            for name, gradient in zip(wanted, found, strict=True):
                gradients[name].append(gradient)
                if name in probes:
                    inputs[name].append(seen[name])
                    g = torch.stack(gradients[name], 1) * share[:, None, None]
                    factors[name] = torch.cat(inputs[name], 1), g.flatten(1, 2)
                else:
                    others[name] = torch.stack(gradients[name], -1) @ share
        return Change(factors, others)

    def _each(
        self, x: Tensor, weights: Named, factors: Factors, probes: Named
    ) -> tuple[Tensor, Named]:
        if self.vectorised:
            together: tuple[Tensor, Named] = vmap(self._forward)(x, weights, factors, probes)
            return together
        results = [
            self._forward(
                x[i],
                {name: weight[i] for name, weight in weights.items()},
                {name: (a[i], g[i]) for name, (a, g) in factors.items()},
                {name: probe[i] for name, probe in probes.items()},
            )
            for i in range(len(x))
        ]
        seen = {name: torch.stack([one[name] for _, one in results]) for name in probes}
        return torch.stack([result for result, _ in results]), seen

    def _forward(
        self, x: Tensor, weights: Named, factors: Factors, probes: Named
    ) -> tuple[Tensor, Named]:
        module, layers, seen = self.attacker.module, {d.weight: d for d in self.dense}, {}

        def changed(name: str, inputs: Tensor, output: Tensor) -> Tensor:
            seen[name] = layers[name].extended(inputs)
            if name in factors:
                output = output + seen[name] @ factors[name][0].T @ factors[name][1]
            return output + probes[name]

        with Tap({name: module.get_parameter(name) for name in layers}, changed):
            return call(module, x.clone(), weights or None), seen


def step_shares(training: Training, steps: int, stages: int = 1) -> Tensor:
    """Line t has each stage's share in the change after stage t, with momentum and FedProx.

    A stage is so many steps in a row, taken as if at once.
    """
    change, lines = torch.zeros(1, stages), []
    optimizer = LocalOptimizer(replace_key(training, optimizer="sgd", weight_decay=0.0), [change])
    for gradient in torch.eye(stages):
        for _ in range(steps // stages):
            optimizer.step(slice(None), [gradient[None]])
        lines.append(change[0].clone())
    return torch.stack(lines)


def staging(setting: Setting, most: int) -> tuple[int, int]:
    """The groups that a client's rows are divided into, and the stages that go through them."""
    divisible = setting.steps if setting.epochs == 1 else setting.epochs
    stages = max(count for count in range(1, most + 1) if divisible % count == 0)
    return stages if setting.epochs == 1 else 1, stages
