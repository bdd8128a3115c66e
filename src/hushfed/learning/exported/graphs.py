"""The two graphs that docs/protocol.md describes, or what stands in their way."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hushfed.data.clients import Array
from hushfed.errors import ModelError, first_line
from hushfed.learning.exported.lowering import Lowering, UnknownOperatorError
from hushfed.learning.exported.program import Program
from hushfed.learning.inputs import answer
from hushfed.learning.learner import Learner
from hushfed.learning.outputs import class_scores
from hushfed.learning.traced.engine import BatchedEngine
from hushfed.learning.traced.graph import UntraceableError
from hushfed.learning.traced.step import trace_forward, trace_step
from hushfed.learning.trial import Trial, keeps_rows_apart
from hushfed.spec.schema import Training

STEP, FORWARD = "step.onnx", "forward.onnx"
FORMAT = "1"
MOST_ROWS = 64  # A client takes a larger batch in parts, unless it has dropout's masks.
FORWARD_ROWS = 16
# A client's limits for one graph, as in clients/js/src/graph/limits.ts.
LIMITS = {"bytes": 2**24, "nodes": 50_000, "values": 2**27, "multiplications": 2**32}


class UnexportableError(Exception):
    """Its message names the layer or the setting that is in the way."""


def export(learner: Learner, training: Training, x: Array, y: Array) -> dict[str, Program]:
    """By the names of their files. `x` and `y` are made-up rows, and no value of theirs is kept."""
    try:
        if obstacle := _obstacle(learner, training, x, y):
            raise UnexportableError(obstacle)
        programs = {STEP: _step(learner, training, x, y), FORWARD: _forward(learner, x)}
    except UntraceableError as error:
        raise UnexportableError(f"the model cannot be traced, as {error}") from None
    except UnknownOperatorError as error:
        caller = _caller(learner, x, str(error))
        raise UnexportableError(f"{caller} uses {error}, which is not exported") from None
    except (ModelError, RuntimeError, IndexError, TypeError, ValueError) as error:
        raise UnexportableError(f"the model's export fails ({first_line(error)})") from error
    for program in programs.values():
        sizes = program.most_bytes, len(program.nodes), program.values, program.multiplications
        for (unit, limit), size in zip(LIMITS.items(), sizes, strict=True):
            if size > limit:
                raise UnexportableError(
                    f"the model's graph has {size:,} {unit}, over the limit of {limit:,}"
                )
    return programs


def _obstacle(learner: Learner, training: Training, x: Array, y: Array) -> str | None:
    if x.dtype.names:
        return "the model's inputs have names"
    if any(weight.dtype != torch.float32 for weight in learner.module.parameters()):
        return "the model has weights that are not float32"
    if learner.changing_buffers:
        return f"training changes the buffer {learner.changing_buffers[0]!r}"
    if learner.gradient_hooks:
        return f"{next(iter(learner.gradient_hooks))!r} has a gradient hook"
    if learner.needs_loop:
        return f"the model cannot be traced, as {learner.needs_loop}"
    if not learner.loss.by_row:
        return "model.loss is no built-in loss with one target a row"
    if learner.smallest_batch > 1 or not keeps_rows_apart(learner, x, MOST_ROWS):
        return "the model lets the rows of a batch affect each other"
    cause = Trial(learner, training, x, y).obstacle(BatchedEngine(learner, training, pad=True))
    return cause and f"the model cannot be traced, as {cause}"


def _step(learner: Learner, training: Training, x: Array, y: Array) -> Program:
    size = training.batch_size
    rows = MOST_ROWS if size == "full" else min(size, MOST_ROWS)
    step = trace_step(learner, x[[0] * rows], y[[0] * rows], padded=True)
    if step.sites and rows != size:
        if size == "full":
            raise UnexportableError('the model has dropout, and training.batch_size is "full"')
        rows = size
        step = trace_step(learner, x[[0] * rows], y[[0] * rows], padded=True)
    to = Lowering()
    params, inputs = _common_inputs(to, learner, x, rows)
    targets, mask = to.input("y", (rows, y[0].size)), to.input("mask", (rows,))
    masks = [to.input(f"dropout{n}", site.shape) for n, site in enumerate(step.sites)]
    with to, torch.no_grad():
        weights = learner.layout.split(params)
        targets = targets.view(rows, *y.shape[1:])
        targets = targets.long() if learner.classifies else targets
        found = step(weights, inputs(), targets, mask.bool(), masks)
        if training.weight_decay and (unused := [n for n, g in found.items() if g is None]):
            raise UnexportableError(f"{unused[0]!r} is unused, and training.weight_decay is set")
        parts = (torch.zeros_like(weights[n]) if g is None else g for n, g in found.items())
        gradient = torch.cat([part.reshape(-1) for part in parts])
    thresholds = [[min(round(s.kept * 2**32), 2**32 - 1), s.scale] for s in step.sites]
    to.program.metadata = {"format": FORMAT, "dropout": json.dumps(thresholds)}
    to.program.finish({"gradient": to.of(gradient)})
    return to.program


def _forward(learner: Learner, x: Array) -> Program:
    graph, to = trace_forward(learner, x[np.zeros(FORWARD_ROWS, np.int64)]), Lowering()
    params, inputs = _common_inputs(to, learner, x, FORWARD_ROWS)
    with to, torch.no_grad():
        (outputs,) = graph(*learner.layout.split(params).values(), inputs())
        if learner.classifies:
            predictions = class_scores(outputs, learner.output_kind)
        else:
            predictions = learner.loss.prediction(outputs)
        outputs, predictions = (t.reshape(FORWARD_ROWS, -1) for t in (outputs, predictions))
    to.program.metadata = {"format": FORMAT}
    to.program.finish({"outputs": to.of(outputs), "predictions": to.of(predictions)})
    return to.program


def _common_inputs(
    to: Lowering, learner: Learner, x: Array, rows: int
) -> tuple[Tensor, Callable[[], Tensor]]:
    """The flat parameters, and what gives flat rows the shape and type that the model takes."""
    params = to.input("params", (learner.layout.size,))
    flat = to.input("x", (rows, math.prod(x.shape[1:])))

    def inputs() -> Tensor:
        shaped = flat.view(rows, *x.shape[1:])
        return shaped.long() if learner.integer_inputs else shaped

    return params, inputs


def _caller(learner: Learner, x: Array, operator: str) -> str:
    """The first layer that calls the operator, or the one whose backward pass that is."""
    module, within, callers = learner.fresh_module(), list[str](), list[str]()

    class Watching(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
        ) -> Any:
            if func.overloadpacket.__name__ == operator.partition("_backward")[0]:
                callers.extend(within[-1:])
            return func(*args, **kwargs or {})

    def leave(*_: Any) -> None:
        within.pop()

    for name, layer in list(module.named_modules())[1:]:
        described = f"the layer {name!r} ({type(layer).__name__})"
        layer.register_forward_pre_hook(lambda *_, entered=described: within.append(entered))
        layer.register_forward_hook(leave)
    with torch.random.fork_rng(devices=[]), Watching():  # type: ignore[no-untyped-call]
        answer(module, learner.inputs(x.copy()))
    return callers[0] if callers else "the model"
