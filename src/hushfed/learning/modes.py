"""Which layers of a module stay in evaluation mode while it trains."""

from collections.abc import Iterator

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase


def start_training(module: nn.Module) -> None:
    """As `module.train()`, but what the user has frozen in evaluation mode stays so."""
    kept = [inner for layer in _frozen(module) for inner in layer.modules() if not inner.training]
    module.train()
    for layer in kept:
        layer.training = False


def mixes_rows(module: nn.Module) -> bool:
    norms = (layer for layer in module.modules() if isinstance(layer, _BatchNorm))
    return any(norm.training or norm.running_mean is None for norm in norms)


def _frozen(parent: nn.Module) -> Iterator[nn.Module]:
    for layer in parent.children():
        trains = [weight.requires_grad for weight in layer.parameters()]
        # A whole model may just have been tested. One layer's own mode was set on purpose.
        singled_out = parent.training and (not trains or isinstance(layer, _NormBase))
        if not layer.training and (singled_out or (trains and not any(trains))):
            yield layer
        else:
            yield from _frozen(layer)
