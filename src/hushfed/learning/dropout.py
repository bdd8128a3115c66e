"""Dropout whose masks follow from a client's seed alone, on any engine, device and thread."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hushfed.data.clients import Array
from hushfed.kernels import operators
from hushfed.randomness import Words

_DRAWING_LAYERS = {nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.MultiheadAttention}
_DRAWING_LAYERS |= {nn.LSTM, nn.GRU, nn.RNN}


class Site(NamedTuple):
    """One mask of a training step. Its values are `scale` with the chance `kept`, and else 0."""

    shape: tuple[int, ...]
    kept: float
    scale: float
    dtype: torch.dtype


def draw_masks(seeds: Words, number: int, site: Site) -> Tensor:
    """A mask for each seed, at a step's site of that number. As in kernels/operators.h.

    A value is a hash of its coordinates, so padding an axis changes no other value.
    """
    lines, width = _line_offsets(site.shape[:-1]), math.prod(site.shape[-1:])
    threshold = min(round(site.kept * 2**32), 2**32 - 1)
    masks = torch.empty(len(seeds), *site.shape, dtype=site.dtype)
    if operators.takes(masks):
        keys = torch.from_numpy(seeds.copy()), torch.from_numpy(lines)
        sizes = len(seeds), len(lines), width
        operators.operate("dropout_masks", masks, *keys, *sizes, number, threshold, site.scale)
        return masks
    words: Array = _mixed(_mixed(_mixed(seeds) + np.uint64(number))[:, None] + lines)[..., None]
    bits: Array = words.astype(np.uint32) + np.arange(width, dtype=np.uint32)
    bits = (bits ^ bits >> 16) * 0x7FEB352D ^ (words >> 32).astype(np.uint32)
    bits = (bits ^ bits >> 15) * 0x846CA68B
    bits = (bits ^ bits >> 16) * 0x7FEB352D
    return masks.copy_(torch.from_numpy(bits < threshold).view_as(masks)).mul_(site.scale)


def _mixed(words: Array) -> Array:
    """SplitMix64's finaliser."""
    words = (words ^ words >> 30) * 0xBF58476D1CE4E5B9
    words = (words ^ words >> 27) * 0x94D049BB133111EB
    return np.asarray(words ^ words >> 31)


@lru_cache(maxsize=64)
def _line_offsets(shape: tuple[int, ...]) -> Words:
    offsets = np.zeros(1, np.uint64)
    for stride, length in zip(
        _mixed(np.arange(len(shape), dtype=np.uint64) + 1), shape, strict=True
    ):
        offsets = (offsets[:, None] + np.arange(length, dtype=np.uint64) * (stride | 1)).ravel()
    return offsets


class KeyedDropout(TorchFunctionMode):
    """Within it, one step's dropout draws from `seed`, also inside attention and recurrent layers.

    Any other draw is left to torch's generator.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.start_step(seed)

    def start_step(self, seed: int) -> None:
        self._seed, self._drawn = np.array([seed], np.uint64), 0

    def take_over_layers(self, module: nn.Module) -> None:
        """Torch's layers then draw from it even outside it, where the other calls are faster."""
        for layer in module.modules():
            if type(layer) in _DRAWING_LAYERS and "forward" not in vars(layer):
                vars(layer)["forward"] = self._forward_of(weakref.ref(layer))

    def _forward_of(self, reference: Callable[[], Any]) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            layer = reference()
            if type(layer) is nn.Dropout and not (layer.inplace or kwargs):
                return self.dropped(args[0], layer.p * layer.training)
            with self:
                return type(layer).forward(layer, *args, **kwargs)

        return forward

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (own := _OWN_VERSIONS.get(func)) is None or _is_recomputed():
            return func(*args, **kwargs or {})
        return own(self, func, *args, **kwargs or {})

    def mask(self, site: Site, device: torch.device) -> Tensor:
        self._drawn += 1
        return draw_masks(self._seed, self._drawn - 1, site)[0].to(device)

    def attend(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Attention that has no dropout."""
        return func(*args, **kwargs)

    def recur(self, func: Callable[..., Any], *args: Any) -> Any:
        """Recurrent layers with no dropout between them."""
        return func(*args)

    def dropped(self, x: Tensor, share: float, axes: int | None = None) -> Tensor:
        """With `axes`, one draw covers all the later axes."""
        if not share:
            return x
        shape, kept = tuple(x.shape[:axes]), 1.0 - share
        mask = self.mask(Site(shape, kept, 1 / kept if kept else 0.0, x.dtype), x.device)
        return x * (mask if axes is None else mask.view(*shape, *[1] * (x.ndim - axes)))

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """As `scaled_dot_product_attention` defines it, under its names."""
        if enable_gqa:
            copies = query.shape[-3] // key.shape[-3]
            key, value = key.repeat_interleave(copies, -3), value.repeat_interleave(copies, -3)
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        if is_causal:
            seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
            scores = scores.where(seen, -math.inf)
        if attn_mask is None:
            return self.dropped(scores.softmax(-1), dropout_p) @ value
        if attn_mask.dtype == torch.bool:
            scores = scores.where(attn_mask, -math.inf)
        else:
            scores = scores + attn_mask
        # A position that may attend to none gets zeros.
        return self.dropped(torch._safe_softmax(scores, -1), dropout_p) @ value


def _is_recomputed() -> bool:
    """Activation checkpointing runs a pass again, and can rewind only torch's generator."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _dropout(
    mode: KeyedDropout,
    func: Callable[..., Tensor],
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,
) -> Tensor:
    if not 0 <= p <= 1:
        return func(input, p, training)
    # Channel dropout also takes a single row, without its axis.
    single = (func, input.ndim) in ((functional.dropout1d, 2), (functional.dropout3d, 4))
    axes = None if func in (functional.dropout, torch.dropout) else 2 - single
    result = mode.dropped(input, p * (training and train), axes)
    return input.copy_(result) if inplace and result is not input else result


def _bernoulli(
    mode: KeyedDropout, func: Callable[..., Tensor], x: Tensor, p: Any = 0.5, **options: Any
) -> Tensor:
    """Stochastic depth is written with this."""
    if options or isinstance(p, Tensor) or not 0 <= p <= 1:
        return func(x, p, **options)
    return x.copy_(mode.mask(Site(tuple(x.shape), p, 1.0, x.dtype), x.device))


def _attention(
    mode: KeyedDropout, func: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    if args[4] if len(args) > 4 else kwargs.get("dropout_p"):
        return mode.attention(*args, **kwargs)
    return mode.attend(func, *args, **kwargs)


def _multi_head(mode: KeyedDropout, func: FunctionType, *args: Any, **kwargs: Any) -> Any:
    """A mode does not see the calls inside this function, so its code gets ours by name."""
    names = func.__globals__ | {
        "has_torch_function": lambda _: False,
        "dropout": lambda x, p: mode.dropped(x, p),
        "scaled_dot_product_attention": lambda *given, **named: _attention(
            mode, functional.scaled_dot_product_attention, *given, **named
        ),
    }
    return FunctionType(func.__code__, names, argdefs=func.__defaults__)(*args, **kwargs)


def _recurrent(mode: KeyedDropout, func: Callable[..., Any], *args: Any) -> Any:
    if isinstance(args[3], Sequence):  # A packed sequence.
        return func(*args)
    x, states, weights, biased, layers, share, training, *layout = args
    if layers == 1 or not (share and training):
        return mode.recur(func, *args)
    ends, each = [], len(weights) // layers
    for layer in range(layers):
        firsts = [s.chunk(layers)[layer] for s in (states if func is torch.lstm else [states])]
        own = firsts if func is torch.lstm else firsts[0], weights[layer * each :][:each]
        x = mode.dropped(x, share) if layer else x
        x, *lasts = mode.recur(func, x, *own, biased, 1, 0.0, training, *layout)
        ends.append(lasts)
    return x, *map(torch.cat, zip(*ends, strict=True))


_OWN_VERSIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((functional.dropout, torch.dropout), _dropout),
    **dict.fromkeys((functional.dropout1d, functional.dropout2d, functional.dropout3d), _dropout),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _recurrent),
    Tensor.bernoulli_: _bernoulli,
    functional.scaled_dot_product_attention: _attention,
    functional.multi_head_attention_forward: _multi_head,
}
