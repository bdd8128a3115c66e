"""A module's forward pass for many clients at once, under vmap."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.overrides import TorchFunctionMode

from hushfed.errors import DataError
from hushfed.learning.inputs import UNKNOWN_INDEX, Inputs, call
from hushfed.learning.learner import Learner


def call_each(
    learner: Learner, module: nn.Module, state: dict[str, Tensor], inputs: Inputs, own: bool = True
) -> Tensor:
    """The first axis of `inputs` is the client, and with `own` that of `state` is too."""
    with _OwnTables() if own and learner.looks_up else nullcontext():
        forward = vmap(lambda weights, rows: call(module, rows, weights), (0 if own else None, 0))
        outputs: Tensor = forward(state, inputs)
    return outputs


class LookUps(TorchFunctionMode):
    """Notes whether an embedding is used, as a layer or as a function."""

    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.seen |= func is nn.functional.embedding or func is torch.embedding
        return func(*args, **kwargs or {})


class _OwnTables(TorchFunctionMode):
    """vmap joins the clients' embeddings into one table. Then only the first client's padding row
    stays fixed, and an index past a client's own rows reads and trains its neighbour's.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.embedding:
            raise NotImplementedError("it calls torch.embedding, not nn.functional.embedding")
        return (_look_up if func is nn.functional.embedding else func)(*args, **kwargs or {})


def _look_up(indices: Tensor, table: Tensor, padding_idx: int | None = None, **options: Any) -> Any:
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise NotImplementedError("an embedding has max_norm or scale_grad_by_freq")
    try:
        rows = table.index_select(0, indices.reshape(-1).long()).view(*indices.shape, -1)
    except RuntimeError as error:
        if "out of bounds" in str(error):
            raise DataError(UNKNOWN_INDEX) from error
        raise
    if padding_idx is None:
        return rows
    return torch.where((indices == padding_idx % len(table))[..., None], rows.detach(), rows)
