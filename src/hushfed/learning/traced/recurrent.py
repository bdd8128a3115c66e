"""A GRU or an LSTM layer as one product for the inputs of all steps, and one operator for the rest.

A weight's gradient is then one product too. Tensors have axes (rows, steps, values), after any for
the clients. An LSTM's state is its hidden state and then its cells.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from hushfed.kernels import operators

GRU = 3  # Gates. An LSTM has four.

_LIBRARY = torch.library.Library("hushfed", "FRAGMENT")
_LIBRARY.define("recur(Tensor inputs, Tensor first, Tensor weight, Tensor bias) -> Tensor[]")
_LIBRARY.define(
    "recur_backwards(Tensor outputs, Tensor last, Tensor before, Tensor saved, Tensor weight)"
    " -> Tensor[]"
)
RECUR, RECUR_BACKWARDS = torch.ops.hushfed.recur.default, torch.ops.hushfed.recur_backwards.default


def recurrent_layers(func: Callable[..., Any], *args: Any) -> Any:
    """Stands in for a call of `torch.gru` or `torch.lstm` without dropout."""
    x, states, weights, biased, layers, _, _, both_ways, batch_first = args
    directions, each = 1 + both_ways, 2 + 2 * biased
    if func not in (torch.gru, torch.lstm) or len(weights) != layers * directions * each:
        return func(*args)  # Torch unrolls the plain and the projected ones.
    firsts = torch.cat(list(states), 2) if func is torch.lstm else states
    x, lasts = x if batch_first else x.transpose(0, 1), list[Tensor]()
    for _ in range(layers):
        halves = []
        for backwards in range(directions):
            own = weights[len(lasts) * each :][:each]
            outputs, last = _layer(x.flip(1) if backwards else x, firsts[len(lasts)], own)
            halves.append(outputs.flip(1) if backwards else outputs)
            lasts.append(last)
        x = torch.cat(halves, 2) if both_ways else halves[0]
    ends = torch.stack(lasts).chunk(1 + (func is torch.lstm), 2)
    return x if batch_first else x.transpose(0, 1), *ends


def _layer(x: Tensor, first: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    of_inputs, of_state, *biases = weights
    bias, of_hidden = biases or (None, of_state.new_zeros(len(of_state)))
    inputs = linear(x.flatten(0, 1), of_inputs, bias).view(*x.shape[:2], -1)
    outputs, last = _Recurrence.apply(inputs, first, of_state, of_hidden)  # type: ignore[no-untyped-call]
    return outputs, last


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, first: Tensor, weight: Tensor, bias: Tensor) -> Any:
        outputs, last, before, saved = RECUR(inputs, first, weight, bias)
        context.save_for_backward(before, saved, weight)
        return outputs, last

    @staticmethod
    def backward(context: Any, outputs: Tensor, last: Tensor) -> Any:
        before, saved, weight = context.saved_tensors
        first, *slopes = RECUR_BACKWARDS(outputs, last, before, saved, weight)
        hidden = slopes[-1].flatten(0, 1)
        return slopes[0], first, hidden.t().mm(before.flatten(0, 1)), hidden.sum(0)


def unrolled(inputs: Tensor, first: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """The outputs, the last state, and for each step the hidden state before it and its gates."""
    width, gates = weight.shape[-1], inputs.shape[-1] // weight.shape[-1]
    state, *cells = first.split(width, -1)
    steps = []
    for x in inputs.unbind(-2):
        before, hidden = state, state @ weight.mT + bias[..., None, :]
        summed = (x + hidden).split(width, -1)
        if gates == GRU:
            reset, update, new = summed[0].sigmoid(), summed[1].sigmoid(), hidden[..., -width:]
            candidate = (x[..., -width:] + reset * new).tanh()
            state, kept = candidate + update * (state - candidate), [reset, update, candidate, new]
        else:
            admit, keep, show = (summed[gate].sigmoid() for gate in (0, 1, 3))
            kept = [admit, keep, candidate := summed[2].tanh(), show, cells[0]]
            cells = [keep * cells[0] + admit * candidate]
            state = show * cells[0].tanh()
        steps.append((state, before, torch.cat(kept, -1)))
    outputs, befores, saved = (torch.stack(parts, -2) for parts in zip(*steps, strict=True))
    return [outputs, torch.cat([state, *cells], -1), befores, saved]


def unrolled_backwards(
    outputs: Tensor, last: Tensor, before: Tensor, saved: Tensor, weight: Tensor
) -> list[Tensor]:
    """From the results' slopes, those of the first state, the inputs and a GRU's hidden product."""
    width = weight.shape[-1]
    state, *cells = last.split(width, -1)
    steps = []
    for step in reversed(range(outputs.shape[-2])):
        state, kept = state + outputs[..., step, :], saved[..., step, :].split(width, -1)
        if cells:
            admit, keep, candidate, show, earlier = kept
            shown = (keep * earlier + admit * candidate).tanh()
            cell = cells[0] + state * show * (1 - shown * shown)
            gates = [
                cell * candidate * admit * (1 - admit),
                cell * earlier * keep * (1 - keep),
                cell * admit * (1 - candidate * candidate),
                state * shown * show * (1 - show),
            ]
            steps.append([torch.cat(gates, -1)])
            state, cells = steps[-1][0] @ weight, [cell * keep]
        else:
            reset, update, candidate, new = kept
            inner = state * (1 - update) * (1 - candidate * candidate)
            gates = [
                inner * new * reset * (1 - reset),
                state * (before[..., step, :] - candidate) * update * (1 - update),
            ]
            steps.append([torch.cat([*gates, third], -1) for third in (inner, inner * reset)])
            state = state * update + steps[-1][1] @ weight
    slopes = (torch.stack(parts, -2) for parts in zip(*steps[::-1], strict=True))
    return [torch.cat([state, *cells], -1), *slopes]


def for_block(inputs: Tensor, first: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    inputs, first = _for_each_client([inputs, first], weight, bias)
    if not operators.takes(inputs, first, weight, bias):
        return unrolled(inputs, first, weight, bias)
    *axes, values = inputs.shape
    width = weight.shape[2]
    outputs, before, saved = (inputs.new_empty(*axes, n) for n in (width, width, values + width))
    results = [outputs, torch.empty_like(first), before, saved]
    _in_kernel("recur", weight, bias[:, None], inputs, first, *results, inputs)
    return results


def for_block_backwards(
    outputs: Tensor, last: Tensor, before: Tensor, saved: Tensor, weight: Tensor
) -> list[Tensor]:
    given = _for_each_client([outputs, last, before, saved], weight)
    if not operators.takes(*given, weight):
        return unrolled_backwards(*given, weight)  # type: ignore[call-arg]
    _, values, width = weight.shape
    first, shape = torch.empty_like(given[1]), (*given[0].shape[:3], values)
    slopes = [saved.new_empty(shape) for _ in range(1 + (values == GRU * width))]
    _in_kernel("recur_backwards", weight, weight, slopes[0], first, *given, slopes[-1])
    return [first, *slopes]


def _for_each_client(tensors: Sequence[Tensor], *others: Tensor) -> list[Tensor]:
    clients = max(len(tensor) for tensor in (*tensors, *others))
    return [tensor.expand(clients, *tensor.shape[1:]).contiguous() for tensor in tensors]


def _in_kernel(name: str, weight: Tensor, bias: Tensor, *arrays: Tensor) -> None:
    (clients, rows, steps, values), width = arrays[0].shape, weight.shape[2]
    if len(weight) == len(bias) == 1:  # Then all rows go through as one client's.
        clients, rows = 1, clients * rows
    fields = *operators.matrices(weight), *operators.matrices(bias), *arrays
    operators.operate(name, *fields, clients, rows, steps, width, values // width)


def _for_one(function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    return lambda *tensors: [result[0] for result in function(*(t[None] for t in tensors))]


_LIBRARY.impl("recur", _for_one(for_block), "CompositeExplicitAutograd")
_LIBRARY.impl("recur_backwards", _for_one(for_block_backwards), "CompositeExplicitAutograd")
