"""Traces one client's forward pass, loss and backward pass, for batches of one size."""

import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from hushfed.data.clients import Array
from hushfed.data.sequences import PADDING
from hushfed.learning.dropout import KeyedDropout, Site
from hushfed.learning.inputs import Inputs, answer, logits_of
from hushfed.learning.learner import Learner
from hushfed.learning.losses import SEQUENCE_LOSSES
from hushfed.learning.traced import recurrent
from hushfed.learning.traced.graph import READS_VALUES, Graph, Recorder, UntraceableError, record

# These reach a tensor's values without an operator.
_READS = {"numpy", "tolist", "data_ptr", "__array__", "__dlpack__", "__repr__", "__format__"}
_READS |= {"untyped_storage", "storage", "__reduce_ex__", "apply_", "__set__"}
_BUILDS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_UNROLLED = {
    recurrent.RECUR: recurrent.unrolled,
    recurrent.RECUR_BACKWARDS: recurrent.unrolled_backwards,
}


@dataclass(frozen=True)
class TracedStep:
    """Its graph takes the `state`, the inputs, the targets, the mask and the dropout masks."""

    graph: Graph
    state: tuple[str, ...]  # The trained parameters, then the buffers that a pass changes.
    sites: tuple[Site, ...]

    def __call__(
        self,
        weights: Mapping[str, Tensor],
        x: Inputs,
        y: Tensor,
        mask: Tensor,
        dropout_masks: Sequence[Tensor] = (),
    ) -> dict[str, Tensor | None]:
        """The gradient of each parameter that has one, and each changing buffer's new value.

        It calls nothing but ATen operators, so that it can be exported. `mask` is true for a real
        row. Padding repeats a real row, and counts unless the step was traced as `padded`.
        """
        graph = self.graph.with_operators(lambda operator: _UNROLLED.get(operator, operator))
        found = graph(*(weights[name] for name in self.state), *leaves(x), y, mask, *dropout_masks)
        return dict(zip(self.state, found, strict=True))


def leaves(x: Inputs) -> list[Tensor]:
    return [x[name] for name in sorted(x)] if isinstance(x, dict) else [x]


def may_pad(learner: Learner) -> bool:
    """Whether the loss can leave rows out. The model may still let them reach other rows."""
    masks = learner.loss.by_row or learner.loss in SEQUENCE_LOSSES
    return masks and learner.smallest_batch == 1 and not learner.changing_buffers


def trace_step(
    learner: Learner, x: Array, y: Array, padded: bool, fixed: dict[str, Tensor] | None = None
) -> TracedStep:
    """For batches like `x` and `y`. It is traced on zeros, so no client's value can stay in it.

    Traces that are given the same `fixed` keep one copy of the frozen tensors in it.
    """
    with learner.working_copy() as module:
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if not (fixed is None or tensor.requires_grad or name in learner.changing_buffers):
                tensor.data = (
                    fixed[name] if name in fixed else fixed.setdefault(name, tensor.clone())
                )
        step, results = _traced(learner, module, np.zeros_like(x), np.zeros_like(y), padded)
        buffers = {id(module.get_buffer(name)) for name in learner.changing_buffers}

        def kept() -> bool:
            return any(t is not None and id(t) not in buffers for t in (r() for r in results))

        if kept() and (gc.collect(), kept())[1]:
            raise UntraceableError("it keeps a tensor from its forward pass")
    return step


def trace_forward(learner: Learner, x: Array) -> Graph:
    """In evaluation mode, and of ATen operators alone. It takes the parameters, then the inputs."""
    with learner.working_copy() as module:
        weights = [module.get_parameter(name) for name in learner.layout.parameters]
        inputs, sites = learner.inputs(np.zeros_like(x)), list[Site]()

        def outputs(recorder: Recorder) -> list[Tensor]:
            with _Tracing(recorder, sites):
                return [logits_of(answer(module.eval(), inputs))]

        graph = record(outputs, [*weights, *leaves(inputs)], weights)
    if sites:
        raise UntraceableError("it has dropout in evaluation mode")
    return graph.with_operators(lambda operator: _UNROLLED.get(operator, operator))


def _traced(
    learner: Learner, module: nn.Module, x: Array, y: Array, padded: bool
) -> tuple[TracedStep, list[weakref.ref[Tensor]]]:
    weights = [module.get_parameter(name) for name in learner.layout.parameters]
    buffers = [module.get_buffer(name) for name in learner.changing_buffers]
    inputs, targets = learner.inputs(x), learner.targets(y)
    mask = torch.ones(len(y), dtype=torch.bool, device=learner.device)
    sites, results = list[Site](), list[weakref.ref[Tensor]]()

    def gradients(recorder: Recorder) -> list[Tensor | None]:
        recorder.writes = bool(buffers)
        # Or the gradient of a write to a view would go by how it lies in memory.
        with torch.autograd.grad_mode._force_original_view_tracking(True):
            with _Tracing(recorder, sites):
                loss = _loss(learner, answer(module, inputs), targets, mask if padded else None)
            found: Sequence[Tensor | None] = [None] * len(weights)
            if loss.requires_grad:
                found = torch.autograd.grad(loss, weights, allow_unused=True)
        results.extend(map(weakref.ref, recorder.varying_results()))
        return [*found, *map(module.get_buffer, learner.changing_buffers)]

    graph = record(gradients, [*weights, *buffers, *leaves(inputs), targets, mask], weights)
    state = learner.layout.parameters + learner.changing_buffers
    return TracedStep(graph, state, tuple(sites)), results


def _loss(learner: Learner, output: Any, targets: Tensor, mask: Tensor | None) -> Tensor:
    loss = learner.loss
    if mask is None:
        return loss.of_output(output, targets)
    if loss.by_row:
        rows = loss.rows(logits_of(output), targets)
        return (rows * mask).sum() / mask.sum()
    return loss.of_output(output, targets.where(mask.view(-1, *[1] * (targets.ndim - 1)), PADDING))


class _Tracing(KeyedDropout):
    """Makes each dropout mask an input, and refuses what reads values behind the recorder."""

    def __init__(self, recorder: Recorder, sites: list[Site]) -> None:
        super().__init__(0)
        self._recorder, self._sites = recorder, sites

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, varies = kwargs or {}, self._recorder.varies
        if getattr(func, "__name__", "") in _READS and varies(args):
            raise UntraceableError(READS_VALUES)
        if func in _BUILDS and varies([a for a in args if isinstance(a, list | tuple)]):
            raise UntraceableError(READS_VALUES)
        if func is functional.embedding:
            kwargs = kwargs | {"sparse": False}
        return super().__torch_function__(func, types, args, kwargs)

    def mask(self, site: Site, device: torch.device) -> Tensor:
        with _disable_current_modes():
            mask = torch.ones(site.shape, dtype=site.dtype, device=device)
        self._sites.append(site)
        self._recorder.add_input(mask)
        return mask

    def attend(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return self.attention(*args, **kwargs)

    def recur(self, func: Callable[..., Any], *args: Any) -> Any:
        return recurrent.recurrent_layers(func, *args)
