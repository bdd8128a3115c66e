"""Writes ATen operators as the few ONNX ones that a client admits.

Every value is a float32: a truth value is 0 or 1, and a whole number is exact up to 2^24.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hushfed.learning.exported.program import BOOL, FLOAT, INT64, Node, Program, Symbol
from hushfed.learning.exported.rewrites import REWRITES


class UnknownOperatorError(Exception):
    """Its message is the name of the outermost operator that has no ONNX form here."""


class Lowering(TorchDispatchMode):
    """Within it, all that is done with the inputs is added to the program. The rest is constant."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.program = Program()
        self._symbols: dict[int, tuple[Symbol, Tensor]] = {}  # The tensor keeps its id taken.
        self._within: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator would import it, which takes a second.

    def input(self, name: str, shape: Sequence[int]) -> Tensor:
        tensor, symbol = torch.zeros(*shape), Symbol(name, tuple(shape))
        self.program.inputs.append(symbol)
        self._symbols[id(tensor)] = symbol, tensor
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        varies = any(id(leaf) in self._symbols for leaf in tree_leaves((args, kwargs)))
        if not varies or name in _IGNORE_VALUES:
            return func(*args, **kwargs)
        if func.namespace == "aten" and name in _RULES:
            found = func(*args, **kwargs)
            tensors = [found] if isinstance(found, Tensor) else found
            if tensors[0].numel():
                made = _RULES[name](self, tuple(tensors[0].shape), *args, **kwargs)
                symbols = [made] if isinstance(made, Symbol) else made
                self._symbols |= {id(t): (s, t) for s, t in zip(symbols, tensors, strict=True)}
            return found
        self._within.append(func)
        try:
            if func._schema.is_mutable or self._within.count(func) > 1:
                raise self.unknown()
            with self:
                found = _simpler(func, name)(*args, **kwargs)
            if found is NotImplemented:
                raise self.unknown()
            return found
        finally:
            self._within.pop()

    def unknown(self, name: str = "") -> UnknownOperatorError:
        return UnknownOperatorError(
            self._within[0].overloadpacket.__name__ if self._within else name
        )

    def of(self, value: Tensor | Symbol | float) -> Symbol:
        if isinstance(value, Symbol):
            return value
        if id(value) in self._symbols:
            return self._symbols[id(value)][0]
        values = torch.as_tensor(value).detach().float().numpy()
        if values.size > 1 and (values == values.flat[0]).all():
            return self.expanded(self.of(float(values.flat[0])), values.shape)
        return self.program.constant(values)

    def add(self, operator: str, inputs: Sequence[Any], shape: Any, **attributes: Any) -> Symbol:
        return self.program.add(operator, list(map(self.of, inputs)), shape, **attributes)

    def each(self, operator: str, *inputs: Any, **attributes: Any) -> Symbol:
        """An operator on single values."""
        symbols = list(map(self.of, inputs))
        shape = np.broadcast_shapes(*(symbol.shape for symbol in symbols))
        return self.add(operator, symbols, shape, **attributes)

    def test(self, operator: str, *inputs: Any) -> Symbol:
        return self.each("Cast", self.each(operator, *inputs), to=FLOAT)

    def indices(self, index: Tensor) -> Symbol:
        if id(index) in self._symbols:
            return self.each("Cast", index, to=INT64)
        return self.program.integers(index.numpy())

    def reshaped(self, value: Any, shape: tuple[int, ...]) -> Symbol:
        if (symbol := self.of(value)).shape == shape:
            return symbol
        return self.add("Reshape", [symbol, self.program.integers(shape)], shape)

    def expanded(self, value: Any, shape: tuple[int, ...]) -> Symbol:
        if (symbol := self.of(value)).shape == shape:
            return symbol
        return self.add("Expand", [symbol, self.program.integers(shape)], shape)


def _simpler(func: Any, name: str) -> Any:
    if func.namespace == "prims":
        return REWRITES.get(f"prims.{name}", func.impl_aten)
    # Torch's own forms of these write in place, or go by how a tensor lies in memory.
    is_unsuited = name in ("reshape", "native_batch_norm") or name.endswith("_backward")
    if func._can_decompose() and not is_unsuited:
        return func.decompose
    return REWRITES.get(name) or decomposition_table.get(func, func.decompose)


Shape = tuple[int, ...]


def _sum(operator: str, to: Lowering, shape: Shape, a: Any, b: Any, alpha: Any = 1) -> Symbol:
    result = to.each(operator, a, b if alpha == 1 else to.each("Mul", b, alpha))
    truths = all(isinstance(t, Tensor) and t.dtype == torch.bool for t in (a, b))
    return to.each("Sign", result) if truths else result


def _truncated(to: Lowering, x: Any) -> Symbol:
    return to.each("Mul", to.each("Sign", x), to.each("Floor", to.each("Abs", x)))


def _divide(to: Lowering, shape: Shape, a: Any, b: Any, rounding_mode: Any = None) -> Symbol:
    ratio = to.each("Div", a, b)
    if rounding_mode is None:
        return ratio
    return to.each("Floor", ratio) if rounding_mode == "floor" else _truncated(to, ratio)


def _converted(to: Lowering, shape: Shape, x: Tensor, dtype: Any = None, **_: Any) -> Symbol:
    if dtype == torch.bool and x.dtype != torch.bool:
        return to.each("Sub", 1, to.test("Equal", x, 0))
    if dtype and x.is_floating_point() and not dtype.is_floating_point:
        return _truncated(to, x)
    if dtype in (torch.float16, torch.bfloat16):
        raise to.unknown("half precision")
    return to.of(x)


def _permuted(to: Lowering, shape: Shape, x: Tensor, order: Sequence[int]) -> Symbol:
    if x.ndim < 2:
        return to.of(x)
    return to.add("Transpose", [x], shape, perm=[axis % x.ndim for axis in order])


def _slice(
    to: Lowering,
    shape: Shape,
    x: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Symbol:
    if shape == tuple(x.shape):
        return to.of(x)
    first, last, _ = slice(start, end, step).indices(x.shape[dim])
    bounds = (to.program.integers([n]) for n in (first, last, dim % x.ndim, step))
    return to.add("Slice", [x, *bounds], shape)


def _gather(to: Lowering, shape: Shape, x: Tensor, dim: int, index: Tensor) -> Symbol:
    indices = to.indices(index)
    axis = dim % x.ndim
    found = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    return to.reshaped(to.add("Gather", [x, indices], found, axis=axis), shape)


def _index(to: Lowering, shape: Shape, x: Tensor, indices: Sequence[Tensor | None]) -> Symbol:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype == torch.bool:
        raise to.unknown("index")
    return _gather(to, shape, x, *given[0])


def _scatter_add(
    to: Lowering, shape: Shape, x: Tensor, dim: int, index: Tensor, source: Tensor
) -> Symbol:
    if index.shape != source.shape:
        raise to.unknown("scatter_add")
    inputs = [x, to.indices(index), source]
    return to.add("ScatterElements", inputs, shape, axis=dim % x.ndim, reduction="add")


def _reduce(
    operator: str,
    to: Lowering,
    shape: Shape,
    x: Tensor,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Symbol:
    if not x.ndim:
        return to.of(x)
    axes = to.program.integers(sorted(axis % x.ndim for axis in dim or range(x.ndim)))
    return to.add(operator, [x, axes], shape, keepdims=int(keepdim))


def _top(
    to: Lowering, shape: Shape, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any
) -> list[Symbol]:
    inputs = [to.of(x), to.program.integers([k])]
    values, places = (Symbol(f"{kind}{len(to.program.nodes)}", shape) for kind in "vi")
    attributes = {"axis": dim % x.ndim, "largest": int(largest)}
    to.program.nodes.append(Node("TopK", inputs, [values, places], attributes))
    return [values, to.each("Cast", places, to=FLOAT)]


def _along(operator: str, to: Lowering, shape: Shape, x: Tensor, dim: int, _: bool) -> Symbol:
    return to.add(operator, [x], shape, axis=dim % x.ndim)


def _as(operator: str) -> Callable[..., Symbol]:
    return lambda to, shape, *inputs: to.each(operator, *inputs)


_IGNORE_VALUES = {f"{kind}_like" for kind in ("zeros", "ones", "full", "empty")}
_IGNORE_VALUES |= {f"new_{kind}" for kind in ("zeros", "ones", "full", "empty")}
_SAME_NAME = "Abs Neg Exp Log Sqrt Tanh Sigmoid Erf Sin Cos Sign Floor Mul Pow"
# Each takes the lowering, the result's shape, and then the operator's own arguments.
_RULES: dict[str, Callable[..., Any]] = {
    **{name.lower(): _as(name) for name in _SAME_NAME.split()},
    **dict.fromkeys(
        ("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "clone"),
        lambda to, shape, x, *_, **__: to.reshaped(x, shape),
    ),
    "sgn": _as("Sign"),
    "maximum": _as("Max"),
    "minimum": _as("Min"),
    "add": partial(_sum, "Add"),
    "sub": partial(_sum, "Sub"),
    "div": _divide,
    "lt": lambda to, _, a, b: to.test("Less", a, b),
    "gt": lambda to, _, a, b: to.test("Less", b, a),
    "le": lambda to, _, a, b: to.test("LessOrEqual", a, b),
    "ge": lambda to, _, a, b: to.test("LessOrEqual", b, a),
    "eq": lambda to, _, a, b: to.test("Equal", a, b),
    "ne": lambda to, _, a, b: to.each("Sub", 1, to.test("Equal", a, b)),
    "where": lambda to, _, test, a, b: to.each("Where", to.each("Cast", test, to=BOOL), a, b),
    "_to_copy": _converted,
    "expand": lambda to, shape, x, *_, **__: to.expanded(x, shape),
    "permute": _permuted,
    "slice": _slice,
    "cat": lambda to, shape, parts, dim=0: to.add(
        "Concat", [part for part in parts if part.numel()], shape, axis=dim % len(shape)
    ),
    "index_select": _gather,
    "index": _index,
    "embedding": lambda to, shape, table, index, *_: _gather(to, shape, table, 0, index),
    "gather": lambda to, shape, x, dim, index, **_: to.add(
        "GatherElements", [x, to.indices(index)], shape, axis=dim % x.ndim
    ),
    "scatter_add": _scatter_add,
    **dict.fromkeys(("mm", "bmm"), lambda to, shape, a, b: to.add("MatMul", [a, b], shape)),
    "sum": partial(_reduce, "ReduceSum"),
    "mean": partial(_reduce, "ReduceMean"),
    "amax": partial(_reduce, "ReduceMax"),
    "amin": partial(_reduce, "ReduceMin"),
    "cumsum": lambda to, shape, x, dim, **_: to.add(
        "CumSum", [x, to.program.integers(dim % x.ndim)], shape
    ),
    "topk": _top,
    "_softmax": partial(_along, "Softmax"),
    "_log_softmax": partial(_along, "LogSoftmax"),
}
