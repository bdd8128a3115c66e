"""The built-in models, made of plain PyTorch layers, and the user's own."""

import inspect
import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from hushfed.data.fields import RowShape
from hushfed.errors import ModelError
from hushfed.learning.forecaster import build_forecaster
from hushfed.learning.usercode import UserCode
from hushfed.spec.schema import Model
from hushfed.spec.sections.data import Window

Shape = tuple[int, ...]
DEFAULT_HIDDEN = (64,)
CNN_CHANNELS = (16, 32)
SEQ2POINT_CHANNELS = 16
SEQ2POINT_TAPS = (9, 5)
MAX_BUILT_IN_WEIGHTS = 500_000_000


def build_model(
    options: Model,
    factory: UserCode | None,
    input_shape: RowShape,
    outputs: int,
    seed: int,
    window: Window | None = None,
) -> nn.Module:
    """`outputs` is 0 for sequences whose classes the spec does not list."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if factory is not None:
            return _from_factory(factory, input_shape, outputs)
        if isinstance(input_shape, dict):
            raise ModelError(
                f"The inputs have names ({', '.join(input_shape)}), and a built-in model takes one "
                "array. Set model.factory, or join them into one."
            )
        if not outputs:
            raise ModelError(
                "y has several labels a row, and a built-in model gives one. Set model.factory "
                "for a sequence, store one-hot rows as class numbers, or set data.task = "
                '"regression" for amounts.'
            )
        if options.kind == "forecast" and window:
            return build_forecaster(window, input_shape[0], outputs)
        hidden = DEFAULT_HIDDEN if options.hidden is None else options.hidden
        if options.kind == "cnn":
            return _cnn(input_shape, hidden, outputs)
        if options.kind == "seq2point":
            return _seq2point(input_shape, hidden, outputs)
        layers = _dense(math.prod(input_shape), hidden if options.kind == "mlp" else (), outputs)
        if len(input_shape) != 1:
            layers.insert(0, nn.Flatten() if input_shape else nn.Unflatten(0, (-1, 1)))
        return nn.Sequential(*layers)


def _dense(inputs: int, hidden: Sequence[int], outputs: int) -> list[nn.Module]:
    shapes = list(pairwise([inputs, *hidden, outputs]))
    if (weights := sum(map(math.prod, shapes))) > MAX_BUILT_IN_WEIGHTS:
        raise ModelError(
            f"This model would have {weights:,} weights, over the limit of "
            f"{MAX_BUILT_IN_WEIGHTS:,} for built-in ones. Lower model.hidden."
        )
    layers: list[nn.Module] = []
    for fan_in, fan_out in shapes:
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return layers[:-1]


def _cnn(shape: Shape, hidden: Sequence[int], outputs: int) -> nn.Module:
    """Two rounds of convolution and pooling, then dense layers."""
    channels, extent = (shape[0], shape[1:]) if len(shape) == 3 else (1, shape)
    if len(extent) not in (1, 2) or min(extent) < 4:
        raise ModelError(
            'model.kind = "cnn" takes rows of shape (length), (height, width) or (channels, '
            f'height, width), at least 4 long, not {shape}. Reshape them, or use "mlp".'
        )
    conv, pool = (nn.Conv1d, nn.MaxPool1d) if len(extent) == 1 else (nn.Conv2d, nn.MaxPool2d)
    layers: list[nn.Module] = [] if len(shape) == 3 else [nn.Unflatten(1, (1, shape[0]))]
    for fan_in, fan_out in pairwise([channels, *CNN_CHANNELS]):
        layers += [conv(fan_in, fan_out, 5, padding=2), nn.ReLU(), pool(2)]
    flat = CNN_CHANNELS[-1] * math.prod(length // 4 for length in extent)
    return nn.Sequential(*layers, nn.Flatten(), *_dense(flat, hidden, outputs))


def _seq2point(shape: Shape, hidden: Sequence[int], outputs: int) -> nn.Module:
    """Two convolutions along a window, then dense layers. No pooling: position matters."""
    lost = sum(taps - 1 for taps in SEQ2POINT_TAPS)
    if len(shape) not in (1, 2) or shape[-1] <= lost:
        raise ModelError(
            'model.kind = "seq2point" takes windows of shape (length) or (channels, length), at '
            f'least {lost + 1} long, not {shape}. Give longer windows, or use "mlp".'
        )
    layers: list[nn.Module] = [] if len(shape) == 2 else [nn.Unflatten(1, (1, shape[0]))]
    channels = math.prod(shape[:-1])
    for taps in SEQ2POINT_TAPS:
        layers += [nn.Conv1d(channels, SEQ2POINT_CHANNELS, taps), nn.ReLU()]
        channels = SEQ2POINT_CHANNELS
    head = _dense(channels * (shape[-1] - lost), hidden, outputs)
    return nn.Sequential(*layers, nn.Flatten(), *head)


def _from_factory(code: UserCode, input_shape: RowShape, outputs: int) -> nn.Module:
    factory = code.load()
    offered = {"input_shape": input_shape, "outputs": outputs}
    hint = "the arguments that it may name are input_shape and outputs"
    if not outputs:
        del offered["outputs"]
        hint = "it may name input_shape, and outputs once data.encoding.classes lists the classes"
    try:
        named = inspect.signature(factory).parameters
        module = factory(**{name: value for name, value in offered.items() if name in named})
    except (Exception, SystemExit) as error:
        raise ModelError(
            f"The factory {code.name} failed ({code.fault(error)}). Mend it; {hint}."
        ) from error
    if not isinstance(module, nn.Module):
        raise ModelError(
            f"The factory {code.name} returned {type(module).__name__}. Return a torch.nn.Module."
        )
    return module
