"""ATen operators in terms of simpler ones, where torch's own decompositions do not serve."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

aten = torch.ops.aten
Sizes = Sequence[int]


def _taps(
    extent: Sizes, places: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Tensor:
    """For each tap and each place of a window, the flat position it reads. Padding is the last."""
    axes = len(extent)
    grid = np.indices((*kernel, *places)).reshape(2, axes, math.prod(kernel), -1)
    apart, step, margin = (np.reshape(n, (-1, 1, 1)) for n in (dilation, stride, padding))
    read = grid[0] * apart + grid[1] * step - margin
    inside = ((read >= 0) & (read < np.reshape(extent, (-1, 1, 1)))).all(0)
    flat = np.ravel_multi_index(tuple(read), tuple(extent), mode="clip")
    return torch.from_numpy(np.where(inside, flat, math.prod(extent)))


def _windows(x: Tensor, taps: Tensor, padding: float = 0.0) -> Tensor:
    """Of a tensor with its positions on its last axis."""
    padded = torch.cat([x, torch.full((*x.shape[:-1], 1), padding)], -1)
    return aten.index(padded, [None] * (x.ndim - 1) + [taps])  # type: ignore[no-any-return]


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    if transposed:
        return NotImplemented
    shape = aten.convolution(torch.zeros(x.shape), torch.zeros(weight.shape), None, *options).shape
    taps = _taps(x.shape[2:], shape[2:], weight.shape[2:], stride, padding, dilation)
    windows = _windows(x.flatten(2), taps).reshape(len(x), groups, -1, taps.shape[1])
    result = (weight.reshape(groups, shape[1] // groups, -1) @ windows).reshape(shape)
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.ndim - 2))


def _convolution_backward(slopes: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, wanted = options
    if transposed:
        return NotImplemented
    taps = _taps(x.shape[2:], slopes.shape[2:], weight.shape[2:], stride, padding, dilation)
    (count, places), positions = taps.shape, math.prod(x.shape[2:])
    slopes, rows, each = slopes.flatten(2), len(x), len(weight) // groups
    # For each tap and position, the one place that reads it there.
    readers = torch.full((count, positions + 1), places)
    readers = readers.scatter(1, taps, torch.arange(places).expand_as(taps))[:, :-1]
    turned = weight.reshape(groups, each, -1, count).permute(0, 2, 1, 3).flatten(2)
    of_x = turned @ _windows(slopes, readers).reshape(rows, groups, -1, positions)
    windows = _windows(x.flatten(2), taps).reshape(rows, groups, -1, places)
    of_weight = (slopes.reshape(rows, groups, each, places) @ windows.transpose(2, 3)).sum(0)
    found = of_x.reshape(x.shape), of_weight.reshape(weight.shape), slopes.sum((0, 2))
    return tuple(t if needed else None for t, needed in zip(found, wanted, strict=True))


def _max_pool(
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    options = [[*sizes, *sizes][:2] for sizes in (kernel, stride or kernel, padding, dilation)]
    shape = aten.max_pool2d(torch.zeros(x.shape), *options, ceil_mode).shape
    taps = _taps(x.shape[-2:], shape[-2:], *options).t().contiguous()
    values, best = _windows(x.flatten(-2), taps, -math.inf).topk(1)
    chosen = best.squeeze(-1) + torch.arange(len(taps)) * taps.shape[1]
    return values.reshape(shape), aten.index(taps.flatten(), [chosen]).reshape(shape)


def _max_pool_backward(slopes: Tensor, x: Tensor, *options: Any) -> Tensor:
    zeros = torch.zeros(x.shape).flatten(-2)
    return zeros.scatter_add(-1, options[-1].flatten(-2), slopes.flatten(-2)).reshape(x.shape)


def _pooling_matrix(pool: Any, x: Tensor, options: Sequence[Any]) -> Tensor:
    """Average pooling is linear, so what it makes of each single position says it all."""
    found: Tensor = pool(torch.eye(math.prod(x.shape[-2:])).reshape(-1, *x.shape[-2:]), *options)
    return found


def _average_pool(pool: Any, x: Tensor, *options: Any) -> Tensor:
    matrix = _pooling_matrix(pool, x, options)
    return (x.flatten(-2) @ matrix.flatten(1)).reshape(*x.shape[:-2], *matrix.shape[1:])


def _average_pool_backward(pool: Any, slopes: Tensor, x: Tensor, *options: Any) -> Tensor:
    matrix = _pooling_matrix(pool, x, options or [slopes.shape[-2:]])
    return (slopes.flatten(-2) @ matrix.flatten(1).t()).reshape(x.shape)


def _embedding_backward(
    slopes: Tensor, index: Tensor, entries: int, padding: int, by_frequency: bool
) -> Any:
    if by_frequency:
        return NotImplemented
    index = index.reshape(-1, 1)
    lines = slopes.reshape(len(index), -1) * (index != padding)
    return torch.zeros(entries, lines.shape[1]).scatter_add(0, index.expand(lines.shape), lines)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, **options: Any) -> Any:
    if options:
        return NotImplemented
    zeros = torch.zeros(x.shape, dtype=x.dtype)
    hits = zeros.scatter_add(dim, index, torch.ones(index.shape, dtype=x.dtype))
    if isinstance(source, Tensor):
        return torch.where(hits > 0, zeros.scatter_add(dim, index, source), x)
    return x.masked_fill(hits > 0, source)


def _slice_scatter(
    x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    length = x.shape[dim]
    first, last, _ = slice(start, end, step).indices(length)
    if step == 1:
        return torch.cat([x.narrow(dim, 0, first), part, x.narrow(dim, last, length - last)], dim)
    order = np.arange(length)
    order[first:last:step] = length + np.arange(part.shape[dim])
    return torch.cat([x, part], dim).index_select(dim, torch.from_numpy(order))


def _pad(x: Tensor, margins: Sizes, value: float = 0.0) -> Tensor:
    for back, (before, after) in enumerate(zip(margins[::2], margins[1::2], strict=True)):
        dim = x.ndim - 1 - back
        edges = [
            x.new_full((*x.shape[:dim], max(margin, 0), *x.shape[dim + 1 :]), value)
            for margin in (before, after)
        ]
        kept = aten.slice(x, dim, max(-before, 0), x.shape[dim] + min(after, 0))
        x = torch.cat([edges[0], kept, edges[1]], dim)
    return x


def _transpose(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return x.permute(order)


def _flip(x: Tensor, dims: Sizes) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim]).flip(0))
    return x


def _split(x: Tensor, sizes: Sizes, dim: int = 0) -> list[Tensor]:
    return [x.narrow(dim, sum(sizes[:place]), size) for place, size in enumerate(sizes)]


def _repeat(x: Tensor, copies: Sizes) -> Tensor:
    x = x.reshape(*[1] * (len(copies) - x.ndim), *x.shape)
    for dim, count in enumerate(copies):
        x = torch.cat([x] * count, dim) if count > 1 else x
    return x


def _variance_and_mean(
    x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim, keepdim=True)
    apart, count = x - mean, x.numel() // mean.numel() - (1 if correction is None else correction)
    variance = (apart * apart).sum(dim, keepdim=keepdim) / count
    return variance, mean.reshape(variance.shape)


def _per_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = -1, *[1] * (x.ndim - 2)
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> tuple[Tensor, ...]:
    *_, groups, epsilon = sizes
    grouped = x.reshape(len(x), groups, -1)
    variance, mean = _variance_and_mean(grouped, 2, correction=0, keepdim=True)
    scale = (variance + epsilon).rsqrt()
    normal = ((grouped - mean) * scale).reshape(x.shape)
    return _per_channel(normal, weight, bias), mean.squeeze(2), scale.squeeze(2)


def _frozen_batch_norm(x: Tensor, weight: Any, bias: Any, *state: Any) -> Any:
    mean, variance, training, _, epsilon = state
    if training:
        return NotImplemented
    scale = (variance + epsilon).rsqrt()
    normal = _per_channel(x, scale, -mean * scale)
    return _per_channel(normal, weight, bias), torch.zeros(0), torch.zeros(0)


def _extreme(largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return x.amax() if largest else x.amin()
    return tuple(t if keepdim else t.squeeze(dim) for t in x.topk(1, dim, largest))


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    for bound, pick in ((low, torch.maximum), (high, torch.minimum)):
        if bound is not None:
            x = pick(x, bound if isinstance(bound, Tensor) else torch.full((), bound))
    return x


def _on_truths(combine: Callable[..., Tensor]) -> Callable[..., Any]:
    def rewritten(*given: Any) -> Any:
        truths = all(isinstance(t, Tensor) and t.dtype == torch.bool for t in given)
        return combine(*given) if truths else NotImplemented

    return rewritten


def _reshape(x: Tensor, shape: Sizes) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(shape)


def _affine(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return torch.add(product, bias, alpha=beta) if beta else product


REWRITES: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "max_pool2d_with_indices": _max_pool,
    "max_pool2d_with_indices_backward": _max_pool_backward,
    "avg_pool2d": partial(_average_pool, aten.avg_pool2d),
    "avg_pool2d_backward": partial(_average_pool_backward, aten.avg_pool2d),
    "_adaptive_avg_pool2d": partial(_average_pool, aten._adaptive_avg_pool2d),
    "_adaptive_avg_pool2d_backward": partial(_average_pool_backward, aten._adaptive_avg_pool2d),
    "embedding_dense_backward": _embedding_backward,
    **dict.fromkeys(("addmm", "baddbmm"), _affine),
    "mv": lambda a, b: (a @ b.unsqueeze(1)).squeeze(1),
    "dot": lambda a, b: (a * b).sum(),
    "scatter": _scatter,
    "slice_scatter": _slice_scatter,
    "select_scatter": lambda x, part, dim, at: _slice_scatter(
        x, part.unsqueeze(dim), dim, at, at + 1 or None
    ),
    "select": lambda x, dim, at: x.narrow(dim, at % x.shape[dim], 1).squeeze(dim),
    "split_with_sizes": _split,
    "unbind": lambda x, dim=0: [x.select(dim, at) for at in range(x.shape[dim])],
    "stack": lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    "constant_pad_nd": _pad,
    "reshape": _reshape,
    "t": lambda x: x.permute(list(range(x.ndim))[::-1]),
    "transpose": _transpose,
    "flip": _flip,
    "repeat": _repeat,
    "sort": lambda x, dim=-1, descending=False, **_: x.topk(x.shape[dim], dim, descending),
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "native_group_norm": _group_norm,
    "native_batch_norm": _frozen_batch_norm,
    "var_mean": _variance_and_mean,
    "var": lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0],
    "any": lambda x, *args: (x != 0).sum(*args) > 0,
    "all": lambda x, *args: (x == 0).sum(*args) == 0,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "relu": lambda x: _clamp(x, 0.0),
    "masked_fill": lambda x, mask, value: torch.where(mask, torch.as_tensor(value).to(x.dtype), x),
    "reciprocal": lambda x: torch.div(torch.ones(()), x),
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "rsub": lambda x, other, alpha=1: torch.sub(torch.as_tensor(other), x, alpha=alpha),
    "log1p": lambda x: (x + 1).log(),
    "expm1": lambda x: x.exp() - 1,
    "isnan": lambda x: x != x,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: (a != 0) * (b != 0),
    "logical_or": lambda a, b: (a != 0) + (b != 0),
    "bitwise_not": _on_truths(torch.logical_not),
    "bitwise_and": _on_truths(torch.logical_and),
    "bitwise_or": _on_truths(torch.logical_or),
    "prims.convert_element_type": lambda x, dtype: aten._to_copy(x, dtype=dtype),
}
