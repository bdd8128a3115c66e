"""Runs one client's graph for a block of clients: under vmap, but for a few operators of our own.

Those take tensors whose first axis has an entry for each client, or one entry that all share.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import (  # type: ignore[attr-defined]
    _add_batch_dim,
    _set_vmap_fallback_warning_enabled,
    _unwrap_batched,
    current_level,
)
from torch._functorch.vmap import lazy_load_decompositions, vmap_increment_nesting  # type: ignore[attr-defined]

from hushfed.kernels import operators
from hushfed.learning.traced import recurrent
from hushfed.learning.traced.graph import Graph, Node, aten


class Product(NamedTuple):
    """A dense layer's gradient, `left @ right`, not yet formed."""

    left: Tensor
    right: Tensor


class Lines(NamedTuple):
    """An embedding's gradient, as the values that are added to the lines of those indices."""

    indices: Tensor  # (clients, look-ups)
    values: Tensor  # (clients, look-ups, width)


Gradient = Tensor | Product | Lines | None


class BlockGraph:
    def __init__(self, graph: Graph) -> None:
        lazy_load_decompositions()  # Some of vmap's rules.
        # It would print, for each step, that an operator has no rule and goes client by client.
        _set_vmap_fallback_warning_enabled(False)
        makers = {value: node for node in graph.nodes for value in node.results}
        self._forms, parts = zip(*(_unformed(o, makers) for o in graph.outputs), strict=True)
        graph = graph.returning(parts)
        self.peak_values = graph.peak_values
        self._graph = graph.with_operators(_for_block)

    def __call__(self, clients: int, tensors: Sequence[Tensor]) -> list[Gradient]:
        """Each result has an entry for each client."""
        with vmap_increment_nesting(clients, "error") as level:
            found = self._graph(*(_wrapped(tensor, level) for tensor in tensors))
            found = [[_unwrapped(part, level) for part in parts] for parts in found]
        return [
            form(*_each(*parts, clients=clients))
            for form, parts in zip(self._forms, found, strict=True)
        ]


def _unformed(output: Any, makers: dict[Any, Node]) -> tuple[Callable[..., Gradient], list[Any]]:
    """How a gradient is made from which of the graph's values."""
    if output is None:
        return lambda: None, []
    node, transposed = makers.get(output), False
    while node and node.operator is aten.t.default:
        node, transposed = makers.get(node.args[0]), not transposed
    if node and node.operator is aten.mm.default:
        form = (lambda left, right: Product(right.mT, left.mT)) if transposed else Product
        return form, list(node.args)
    if node and node.operator is aten.embedding_dense_backward.default and not transposed:
        options = node.args[2:]
        return lambda slopes, indices: _lines(slopes, indices, *options), list(node.args[:2])
    return lambda formed: formed, [output]


def _wrapped(tensor: Any, level: int) -> Any:
    if tensor is None:
        return None
    return tensor[0] if tensor.shape[0] == 1 else _add_batch_dim(tensor, 0, level)


def _unwrapped(given: Any, level: int) -> Any:
    if not isinstance(given, Tensor):
        return given
    tensor, axis = _unwrap_batched(given, level)
    return tensor[None] if axis is None else tensor.movedim(axis, 0) if axis else tensor


def _for_block(original: Any) -> Callable[..., Any]:
    """A function of our own may give None, to leave a case to vmap."""
    if (function := _OWN.get(original)) is None:
        return getattr(original, "_op", original)  # type: ignore[no-any-return]

    def operator(*args: Any, **kwargs: Any) -> Any:
        level = current_level()
        found = function(*[_unwrapped(given, level) for given in args], **kwargs)
        if found is None:
            return original(*args, **kwargs)
        if isinstance(found, Tensor):
            return _wrapped(found, level)
        return [_wrapped(tensor, level) for tensor in found]

    return operator


def _each(*tensors: Tensor, clients: int = 0) -> list[Tensor]:
    clients = clients or max(tensor.shape[0] for tensor in tensors)
    return [t if t.shape[0] == clients else t.expand(clients, *t.shape[1:]) for t in tensors]


def _addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if bias.shape[1:] == right.shape[2:] and beta == 1:
        return operators.products(left, right, bias, alpha)
    result = operators.products(left, right, None, alpha)
    return result.add(bias.view(len(bias), *[1] * (3 - bias.ndim), *bias.shape[1:]), alpha=beta)


def _embedding(table: Tensor, indices: Tensor, *options: Any) -> Tensor:
    """vmap would join the clients' tables, where an index past one's own reads its neighbour's."""
    if len(table) == 1:
        return torch.embedding(table[0], indices)
    table, indices = _each(table, indices)
    places = indices.reshape(len(table), -1, 1).long().expand(-1, -1, table.shape[2])
    return table.gather(1, places).view(*indices.shape, -1)


def _lines(slopes: Tensor, indices: Tensor, size: int, padding: int, by_frequency: bool) -> Lines:
    slopes, indices = _each(slopes, indices)
    indices = indices.reshape(len(indices), -1).long()
    values = slopes.reshape(*indices.shape, -1)
    if by_frequency:
        counts = values.new_zeros(len(indices), size)
        counts.scatter_add_(1, indices, values.new_ones(indices.shape))
        values = values / counts.gather(1, indices)[..., None]
    return Lines(indices, values if padding < 0 else values.where(indices[..., None] != padding, 0))


def add_lines(tables: Tensor, lines: Lines, scale: float) -> Tensor:
    places = lines.indices[..., None].expand_as(lines.values)
    return tables.scatter_add_(1, places, lines.values * scale)


def _embedding_backward(slopes: Tensor, indices: Tensor, size: int, *options: Any) -> Tensor:
    lines = _lines(slopes, indices, size, *options)
    return add_lines(slopes.new_zeros(len(lines.values), size, slopes.shape[-1]), lines, 1.0)


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, epsilon: float) -> Any:
    if len(shape) > 1 or weight is None or bias is None or not operators.takes(x, weight, bias):
        return None
    return operators.layer_norm(_each(x, weight, bias)[0], weight, bias, epsilon)


def _layer_norm_backward(slopes: Tensor, x: Tensor, shape: list[int], *rest: Any) -> Any:
    means, spreads, weight, *_ = rest
    if len(shape) > 1 or weight is None or not operators.takes(slopes, x, weight):
        return None
    slopes, x, means, spreads, _ = _each(slopes, x, means, spreads, weight)
    return operators.layer_norm_backward(slopes, x, means, spreads, weight)


def _nll_loss(logs: Tensor, targets: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    """For a loss of each row. vmap's rule is written in Python, and takes far longer."""
    if weight is not None or reduction or logs.ndim != 3:
        return None
    logs, targets = _each(logs, targets)
    counted = targets != ignored
    chosen = logs.gather(2, (targets * counted)[..., None])[..., 0]
    return chosen.neg_().where(counted, 0), logs.new_zeros(1)


def _nll_loss_backward(slopes: Tensor, logs: Tensor, targets: Tensor, *options: Any) -> Any:
    weight, reduction, ignored, _ = options
    if weight is not None or reduction or logs.ndim != 3:
        return None
    slopes, logs, targets = _each(slopes, logs, targets)
    counted = targets != ignored
    values = slopes.where(counted, 0).neg_()[..., None]
    return logs.new_zeros(logs.shape).scatter_(2, (targets * counted)[..., None], values)


_OWN: dict[Any, Callable[..., Any]] = {
    aten.mm.default: operators.products,
    aten.addmm.default: _addmm,
    aten.bmm.default: operators.head_products,
    aten.embedding.default: _embedding,
    aten.embedding_dense_backward.default: _embedding_backward,
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss_backward,
    recurrent.RECUR: recurrent.for_block,
    recurrent.RECUR_BACKWARDS: recurrent.for_block_backwards,
}
