"""The hooks on a module's weights, which copying the module drops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class GradientHooks:
    on_gradient: tuple[Callable[[Tensor], Tensor | None], ...]
    on_weight: tuple[Callable[[Tensor], Any], ...]  # They find the gradient in its `grad`.

    def applied(self, weight: Tensor, gradient: Tensor) -> Tensor | None:
        """In the order of `backward()`."""
        for hook in self.on_gradient:
            gradient = gradient if (changed := hook(gradient)) is None else changed
        weight.grad = gradient.clone()
        for after in self.on_weight:
            after(weight)
        result, weight.grad = weight.grad, None
        return result


def gradient_hooks(module: nn.Module) -> dict[str, GradientHooks]:
    found = {}
    for name, weight in module.named_parameters():
        tables: Any = weight._backward_hooks, weight._post_accumulate_grad_hooks
        if weight.requires_grad and any(tables):
            found[name] = GradientHooks(*(tuple((table or {}).values()) for table in tables))
    return found
