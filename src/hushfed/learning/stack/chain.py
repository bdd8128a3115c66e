"""Turns a module's calls into stages, if each is known to keep clients and rows apart."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from hushfed.kernels.training import Layer as PlainLayer
from hushfed.learning.layout import Layout
from hushfed.learning.stack import simple
from hushfed.learning.stack.convolution import Geometry, GroupedConvolution, SlidingConvolution
from hushfed.learning.stack.dense import dense_stage
from hushfed.learning.stack.stage import Layer
from hushfed.learning.stack.tracing import RESHAPES, Call, NotAChainError, Shape, trace_calls

ELEMENTWISE = {
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus"),
    *("tanh", "sigmoid", "hardtanh", "hardswish", "hardsigmoid", "log_sigmoid"),
    *("abs", "neg", "exp", "log1p", "sin", "cos", "square", "clamp"),
    *("add", "sub", "mul", "div", "truediv", "pow"),
}
POOLS = {f"{a}{b}_pool{n}d" for a in ("", "adaptive_") for b in ("max", "avg") for n in (1, 2)}
PRODUCTS = {"linear", "matmul", "conv1d", "conv2d"}
PARAMETERS = {
    "linear": ("weight", "bias"),
    "matmul": ("weight",),
    **dict.fromkeys(
        ("conv1d", "conv2d"), ("weight", "bias", "stride", "padding", "dilation", "groups")
    ),
    "dropout": ("p", "training"),
    **dict.fromkeys(("softmax", "log_softmax"), ("dim",)),
}


@dataclass
class Chain:
    layers: list[Layer] = field(default_factory=list)
    first_trained: int = 0
    row_values: int = 0  # Inputs and activations for one row.
    dense: list[tuple[int, int, int]] = field(default_factory=list)  # Inputs, outputs, positions.
    dropouts: int = 0
    plain: list[PlainLayer] | None = field(default_factory=list)  # If the kernel has them all.


def read_chain(module: nn.Module, layout: Layout, x: Tensor) -> Chain:
    calls = trace_calls(module, x)
    trainable = {id(p): name for name, p in module.named_parameters() if p.requires_grad}
    builder = _Builder(trainable, layout, pools=any(call.name in POOLS for call in calls))
    builder.chain.row_values = x[0].numel()
    for call in calls:
        builder.add(call)
    if builder.untrained:
        raise NotAChainError(f"it never uses {next(iter(builder.untrained.values()))!r}")
    return builder.chain


class _Builder:
    def __init__(self, trainable: dict[int, str], layout: Layout, pools: bool) -> None:
        self.chain, self.untrained = Chain(), dict(trainable)
        self._trainable, self._pools = trainable, pools
        self._places = dict(zip(layout.names, accumulate(layout.sizes, initial=0), strict=False))
        self._after_product = False

    def add(self, call: Call) -> None:
        tensors = [a for a in (*call.arguments, *call.options.values()) if isinstance(a, Tensor)]
        for tensor in tensors:
            tensor.data_ptr()  # Copies a lazy clone now, which threads must not race to do.
        trained = [tensor for tensor in tensors if id(tensor) in self._trainable]
        after_product, self._after_product = self._after_product, False
        if call.name in PRODUCTS and id(_named(call).get("weight")) in self._trainable:
            self._add_product(call)
        elif call.name == "add" and trained and after_product and not call.options:
            self.chain.plain = None
            self._add_bias(trained[0], tuple(trained[0].shape), call)
        elif trained:
            raise NotAChainError(
                f"it trains {self._trainable[id(trained[0])]!r} through {call.name}"
            )
        elif call.name == "relu" and after_product:
            self.chain.layers.append(simple.Relu)
            if self.chain.plain:
                self.chain.plain[-1] = self.chain.plain[-1]._replace(relu=True)
        elif call.name in RESHAPES:
            self.chain.layers.append(partial(simple.Reshape, call.after))
        elif call.name == "dropout":
            self._add_dropout(_named(call))
        else:
            self.chain.layers.append(partial(simple.Fixed, _fixed_function(call, tensors)))
            self.chain.row_values += math.prod(call.after)
            self.chain.plain = None

    def _add_product(self, call: Call) -> None:
        chain, named = self.chain, _named(call)
        weight, bias = named["weight"], named.get("bias")
        if len(self.untrained) == len(self._trainable):
            chain.first_trained = len(chain.layers)
        name = self._claim(weight)
        places = self._places[name], self._places.get(self._trainable.get(id(bias), ""), -1)
        if call.name in ("linear", "matmul") and weight.ndim == 2 and call.before:
            positions = math.prod(call.before[:-1])
            layers: list[Layer] = [partial(dense_stage, name, call.name == "matmul", positions)]
            if len(call.before) > 1:
                layers = [
                    partial(simple.Reshape, call.before[-1:]),
                    *layers,
                    partial(simple.Reshape, call.after),
                ]
            chain.layers += layers
            chain.dense.append((call.before[-1], call.after[-1], positions))
            bias_shape = call.after[-1:]
            is_plain = call.name == "linear" and positions == 1
            plain = PlainLayer(*places, call.before[-1], call.after[-1])
        elif call.name.startswith("conv") and len(call.before) == weight.ndim - 1:
            geometry = _geometry(named, weight)
            # Pooling is fast with the channels last, and changing layouts costs more than it wins.
            kind = SlidingConvolution if geometry.slides and not self._pools else GroupedConvolution
            chain.layers.append(partial(kind, name, geometry))
            bias_shape = (call.after[0], *[1] * (weight.ndim - 2))
            is_plain, (outputs, inputs, taps, *_) = geometry.is_plain, weight.shape
            plain = PlainLayer(
                *places, inputs, outputs, taps, geometry.dilation[0], call.before[-1]
            )
        else:
            raise NotAChainError(f"it uses {call.name} on an unusual shape")
        chain.row_values += math.prod(call.after)
        chain.plain = [*chain.plain, plain] if is_plain and chain.plain is not None else None
        self._after_product = True
        if bias is not None:
            self._add_bias(bias, bias_shape, call)

    def _add_bias(self, bias: Tensor, shape: Shape, call: Call) -> None:
        if len(shape) > len(call.after) or bias.numel() != math.prod(shape):
            raise NotAChainError("a bias has an unusual shape")
        if id(bias) in self._trainable:
            shape = (1,) * (len(call.after) - len(shape)) + shape
            self.chain.layers.append(partial(simple.Bias, self._claim(bias), shape))
            self._after_product = True
        else:
            self.chain.layers.append(
                partial(simple.Fixed, partial(torch.add, other=bias.view(shape)))
            )
            self._after_product, self.chain.plain = False, None

    def _add_dropout(self, named: dict[str, Any]) -> None:
        share = named.get("p", 0.5)
        if not share < 1:
            raise NotAChainError("its dropout drops everything")
        if share and named.get("training", True):
            self.chain.layers.append(partial(simple.Dropout, share, self.chain.dropouts))
            self.chain.dropouts, self.chain.plain = self.chain.dropouts + 1, None

    def _claim(self, parameter: Tensor) -> str:
        if id(parameter) not in self.untrained:
            raise NotAChainError(f"it uses {self._trainable[id(parameter)]!r} twice")
        return self.untrained.pop(id(parameter))


def _fixed_function(call: Call, constants: list[Tensor]) -> Callable[[Tensor], Tensor]:
    """The call on (clients, rows, ...), if it is one that is known to treat each row alone."""
    axes = len(call.before) + 1
    if call.name in ELEMENTWISE and all(t.ndim < axes or len(t) == 1 for t in constants):
        return call
    if call.name in POOLS and axes == int(call.name[-2]) + 2:
        return partial(simple.on_channels, call)
    if call.name in ("softmax", "log_softmax") and (_named(call).get("dim") or 0) % axes:
        return partial(simple.on_rows, call)
    weight = _named(call).get("weight") if call.name in PRODUCTS else None
    if weight is not None and (axes == weight.ndim or (call.name == "linear" and axes > 1)):
        return partial(simple.on_rows, call)
    raise NotAChainError(f"it uses {call.name}")


def _geometry(named: dict[str, Any], weight: Tensor) -> Geometry:
    def each_axis(value: Any) -> tuple[int, ...]:
        values = (value,) if isinstance(value, int) else tuple(value)
        return values * ((weight.ndim - 2) // len(values))

    dilation, padding = each_axis(named.get("dilation", 1)), named.get("padding", 0)
    if padding == "same":
        spans = [gap * (taps - 1) for gap, taps in zip(dilation, weight.shape[2:], strict=True)]
        if any(span % 2 for span in spans):
            raise NotAChainError("a convolution pads its two sides unequally")
        padding = [span // 2 for span in spans]
    return Geometry(
        stride=each_axis(named.get("stride", 1)),
        padding=each_axis(0 if padding == "valid" else padding),
        dilation=dilation,
        groups=named.get("groups", 1),
    )


def _named(call: Call) -> dict[str, Any]:
    return dict(zip(PARAMETERS[call.name], call.arguments, strict=False)) | call.options
