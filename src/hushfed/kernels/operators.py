"""Compiled operators for a block of clients.

A tensor's first axis has an entry for each client, or one entry that all share.
"""

import math
import struct
from typing import Any

import torch
from torch import Tensor

from hushfed import kernels

PACKED_VALUES = 1 << 16  # Of a right-hand matrix that is copied out whole, and stays in the cache.
NARROW = 4  # With so few columns, vector registers are better filled along the lines.


def takes(*tensors: Tensor) -> bool:
    for tensor in tensors:
        if not (tensor.dtype is torch.float32 and tensor.is_cpu and tensor.numel()):
            return False
    return kernels.operator_library() is not None


def operate(name: str, *fields: Any) -> None:
    """Each field is a whole number or a tensor's address, in eight bytes. The last may be real."""
    codes = "q" * (len(fields) - 1) + ("d" if type(fields[-1]) is float else "q")
    values = [f if type(f) in (int, float, bool) else f.data_ptr() for f in fields]
    if not getattr(kernels.operator_library(), name)(struct.pack(codes, *values)):
        raise MemoryError


def matrices(values: Tensor) -> tuple[Any, ...]:
    """The fields of operators.h's `Matrices`."""
    between, down, across = values.stride()
    return values, down, across, between * (values.shape[0] > 1)


def lines_of(values: Tensor) -> tuple[Any, ...]:
    """The same for a contiguous line of values, which stands for every line of a matrix."""
    values = values if values.stride(1) == 1 else values.contiguous()
    return values, 0, 1, values.stride(0) * (values.shape[0] > 1)


def products(left: Tensor, right: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """`bias + scale * left @ right`, where a bias is a line for each client."""
    (count, lines, depth), (rights, _, columns) = left.shape, right.shape
    clients = max(count, rights, 1 if bias is None else bias.shape[0])
    if count > 1 == rights and (bias is None or bias.shape[0] == 1):
        joined = left.reshape(1, count * lines, depth)
        return products(joined, right, bias, scale).view(count, lines, columns)
    if not (takes(left, right) and depth * columns <= PACKED_VALUES):
        if count == rights == 1:
            result = kernels.product(left[0], right[0])[None]
        else:
            result = torch.matmul(left, right)
        result = result if scale == 1 else result.mul_(scale)
        return result if bias is None else result + bias[:, None]
    if bias is None and _is_better_transposed(left, right):
        return _multiplied(None, right.mT, left.mT, None, clients, scale).mT
    return _multiplied(None, left, right, bias, clients, scale)


def head_products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` on axes (clients, heads, ...), which attention leaves in any layout."""
    (_, heads, lines, depth), columns = left.shape, right.shape[3]
    if not (takes(left, right) and depth * columns <= PACKED_VALUES):
        return torch.matmul(left, right)
    clients = max(left.shape[0], right.shape[0])
    result = left.new_empty(clients * heads, lines, columns)
    fields = *matrices(result), *matrices(left[:, 0]), *matrices(right[:, 0]), 0, 0, 0, 0
    sizes = clients, lines, columns, depth
    operate("multiply_each", *fields, *sizes, False, heads, left.stride(1), right.stride(1), 1.0)
    return result.view(clients, heads, lines, columns)


def add_products(total: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    """`total += scale * left @ right`."""
    fits = right.shape[1] * right.shape[2] <= PACKED_VALUES and total.stride(2) == 1
    if fits and takes(total, left, right) and not _is_better_transposed(left, right):
        _multiplied(total, left, right, None, total.shape[0], scale)
    else:
        total.add_(products(left, right), alpha=scale)


def _is_better_transposed(left: Tensor, right: Tensor) -> bool:
    return right.shape[2] <= NARROW < left.shape[1] and left.stride(1) == 1


def _multiplied(
    total: Tensor | None,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    clients: int,
    scale: float,
) -> Tensor:
    _, lines, depth = left.shape
    sizes = clients, lines, right.shape[2]
    result = left.new_empty(sizes) if total is None else total
    start = (0, 0, 0, 0) if bias is None else lines_of(bias)
    fields = *matrices(result), *matrices(left), *matrices(right), *start
    operate("multiply_each", *fields, *sizes, depth, total is not None, 1, 0, 0, float(scale))
    return result


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> list[Tensor]:
    """As `native_layer_norm` over the last axis. `x` has an entry for each client."""
    x = x.contiguous()
    results = [torch.empty_like(x), *(x.new_empty(*x.shape[:-1], 1) for _ in range(2))]
    fields = *lines_of(weight), *lines_of(bias), x, *results, 0, 0, 0
    operate("normalize", *fields, *_normalized_sizes(x), float(epsilon))
    return results


def layer_norm_backward(
    slopes: Tensor, x: Tensor, means: Tensor, spreads: Tensor, weight: Tensor
) -> list[Tensor]:
    """The slopes of `x`, the weight and the bias. Only the weight may be shared."""
    given = [tensor.contiguous() for tensor in (x, slopes, means, spreads)]
    results = [torch.empty_like(given[0]), *x.new_zeros(2, x.shape[0], x.shape[-1])]
    fields = *lines_of(weight), 0, 0, 0, 0, *given, *results
    operate("normalize_backwards", *fields, *_normalized_sizes(x), 0.0)
    return results


def _normalized_sizes(x: Tensor) -> tuple[int, int, int]:
    return x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]
