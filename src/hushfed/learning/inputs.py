"""How rows reach a module, and which part of its answer counts."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_leaves, tree_map

from hushfed.data.clients import Array
from hushfed.data.fields import fields, row_values
from hushfed.errors import DataError

CPU = torch.device("cpu")
FORWARD_VALUES = 1 << 18
MOST_ROWS = 4096
# Without the index itself, which is a client's data.
UNKNOWN_INDEX = (
    "Some row has an index that the model's embedding has no entry for. Number the entries from 0, "
    "pad inputs with one of them, or give the embedding more."
)

Inputs = Any  # A tensor, or a dictionary of them where the inputs have names.


def float_type(module: nn.Module) -> torch.dtype:
    floats = (p.dtype for p in module.parameters() if p.is_floating_point())
    return next(floats, torch.float32)


def as_inputs(x: Array, dtype: torch.dtype, integers: bool, device: torch.device = CPU) -> Inputs:
    """Among named inputs, whole numbers and truth values always stay what they are."""
    if x.dtype.names:
        return {name: _named_input(part.copy(), dtype, device) for name, part in fields(x).items()}
    if x.dtype == np.uint8:
        return as_tensor(x).to(device).to(dtype).div_(255)
    return as_tensor(x).to(device, torch.int64 if integers else dtype)


def as_tensor(array: Array) -> Tensor:
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ("C", "W")))


def call(module: nn.Module, inputs: Inputs, state: dict[str, Tensor] | None = None) -> Tensor:
    """The module's output, with `state` in place of its own tensors of those names."""
    return logits_of(call_whole(module, inputs, state))


def call_whole(module: nn.Module, inputs: Inputs, state: dict[str, Tensor] | None = None) -> Any:
    try:
        return answer(module, inputs, state)
    except IndexError as error:
        if "index out of range in self" in str(error):
            raise DataError(UNKNOWN_INDEX) from error
        raise


def answer(module: nn.Module, inputs: Inputs, state: dict[str, Tensor] | None = None) -> Any:
    arguments, named = ((), inputs) if takes_by_name(module, inputs) else ((inputs,), {})
    if state is None:
        return module(*arguments, **named)
    return functional_call(module, state, arguments, named)


def logits_of(output: Any) -> Tensor:
    """Or else the output's first tensor. Inspection has refused a module that gives none."""
    logits = named_logits(output)
    return tensors_in(output)[0] if logits is None else logits


def named_logits(output: Any) -> Tensor | None:
    """The output itself if it is a tensor, or else what it calls its logits."""
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    logits = getattr(output, "logits", output)
    return logits if isinstance(logits, Tensor) else None


def tensors_in(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(_as_tree(output)) if isinstance(leaf, Tensor)]


def rows_of(output: Any, rows: Array | slice, count: int) -> Any:
    """Some of the `count` rows of an output. What has no line for each row stays whole."""
    return _mapped(lambda t: t[rows] if t.shape[:1] == (count,) else t, output)


def _as_tree(output: Any) -> Any:
    """A dataclass or another plain object is read by its attributes."""
    is_leaf = [*map(id, tree_leaves(output))] == [id(output)] and not isinstance(output, Tensor)
    return vars(output) if is_leaf and hasattr(output, "__dict__") else output


def _mapped(change: Callable[..., Tensor], output: Any, *others: Any) -> Any:
    """`output` in its own type, with each tensor changed. `others` give further arguments."""
    tree = _as_tree(output)
    changed = tree_map(
        lambda *leaves: change(*leaves) if isinstance(leaves[0], Tensor) else leaves[0],
        tree,
        *map(_as_tree, others),
    )
    if tree is output:
        return changed
    vars(same_kind := copy.copy(output)).update(changed)
    return same_kind


def takes_by_name(module: nn.Module, inputs: Inputs) -> bool:
    """Named inputs are keyword arguments, unless `forward` wants one argument of another name."""
    if not isinstance(inputs, dict):
        return False
    parameters = inspect.signature(module.forward).parameters.values()
    names = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    return not names or not names.isdisjoint(inputs)


def forward_all(module: nn.Module, x: Array, integers: bool) -> Tensor:
    """The module's outputs in evaluation mode, one line a row."""
    return torch.cat(list(forward_batches(module, x, integers)))


def forward_whole(module: nn.Module, x: Array, integers: bool) -> Any:
    """As `forward_all`, for all of a tuple or a dictionary. A batch's scalars are averaged."""

    def joined(*parts: Tensor) -> Tensor:
        if sum(len(part) for part in parts if part.ndim) == max(len(x), 2):
            return torch.cat(parts)[: len(x)]
        return torch.stack(parts).mean(0) if parts[0].is_floating_point() else parts[0]

    outputs = _outputs(module, x, integers, MOST_ROWS)
    return _mapped(joined, *(_mapped(lambda t: t.detach().cpu(), output) for output in outputs))


def forward_batches(
    module: nn.Module, x: Array, integers: bool, most_rows: int = MOST_ROWS
) -> Iterator[Tensor]:
    for output in _outputs(module, x, integers, most_rows):
        yield logits_of(output).detach().cpu()[: len(x)]


def _outputs(module: nn.Module, x: Array, integers: bool, most_rows: int) -> Iterator[Any]:
    module.eval()
    rows = max(2, min(most_rows, FORWARD_VALUES // row_values(x)))
    dtype, device = float_type(module), next(module.parameters()).device
    # No batch has a single row, whose output a module may squeeze into another shape.
    every = np.arange(len(x)) if len(x) != 1 else np.zeros(2, np.int64)
    for batch in np.array_split(every, max(1, len(x) // rows)):
        with torch.no_grad():
            # A copy, since a module may change its input in place.
            output = call_whole(module, as_inputs(x[batch], dtype, integers, device))
        yield output


def _named_input(x: Array, dtype: torch.dtype, device: torch.device) -> Inputs:
    return as_inputs(x, torch.bool if x.dtype.kind == "b" else dtype, x.dtype.kind in "iu", device)
