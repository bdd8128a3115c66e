"""The batched engine: a block of clients runs one traced step together, each on its own weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from hushfed.data.clients import Array, Block
from hushfed.kernels import operators
from hushfed.learning.batches import Batch, batch_width, batches
from hushfed.learning.dropout import draw_masks
from hushfed.learning.learner import Learner
from hushfed.learning.local_optimizer import LocalOptimizer
from hushfed.learning.loop import LoopEngine
from hushfed.learning.stack.dense import stays_factored
from hushfed.learning.stack.stage import is_plain_sgd
from hushfed.learning.traced.blocks import BlockGraph, Gradient, Lines, Product, add_lines
from hushfed.learning.traced.graph import UntraceableError, memory_of
from hushfed.learning.traced.step import TracedStep, leaves, trace_step
from hushfed.randomness import Words
from hushfed.spec.schema import Training
from hushfed.updates.factored import FactoredUpdates, LineUpdates
from hushfed.updates.updates import DenseUpdates, JoinedUpdates, Updates

BLOCK_VALUES = 1 << 23
MOST_TRACES = 256
EXACT_WIDTHS = 64  # Wider padded batches are rounded up, to one of 16 sizes for each doubling.
_TRACING_LOCK = Lock()  # Entering a dispatch mode sets some of torch's globals.


class Traces:
    """A learner's traced steps, by the size of the batch. A copy starts empty."""

    def __init__(self) -> None:
        self._steps: dict[Any, tuple[TracedStep, BlockGraph]] = {}
        self._fixed: dict[torch.device, dict[str, Tensor]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Traces, ()

    def of(self, learner: Learner, x: Array, y: Array, pad: bool) -> tuple[TracedStep, BlockGraph]:
        key = learner.device, x.shape, y.shape, pad
        with _TRACING_LOCK:
            if (found := self._steps.pop(key, None)) is None:
                step = trace_step(learner, x, y, pad, self._fixed.setdefault(learner.device, {}))
                found = step, BlockGraph(step.graph)
            self._steps[key] = found
            if len(self._steps) > MOST_TRACES:
                del self._steps[next(iter(self._steps))]
        return found


@dataclass(frozen=True)
class BatchedEngine:
    """`pad` is sound only where no row's loss depends on the other rows of its batch."""

    name: ClassVar[str] = "batched"
    learner: Learner
    training: Training
    pad: bool
    row_values: int = 1  # What a step holds at once for each row.
    falls_back: bool = False
    traces: Traces = field(default_factory=Traces)

    def measured(self, x: Array, y: Array) -> "BatchedEngine":
        """Ready for a run, with blocks that suit the trace of these rows."""
        _, graph = self.traces.of(self.learner, x, y, self.pad)
        return replace(self, row_values=graph.peak_values // len(y) + 1, falls_back=True)

    def block_size(self, longest: int) -> int:
        activations = batch_width(self.training, longest) * self.row_values
        values = self.learner.layout.size + activations + longest
        return max(1, BLOCK_VALUES * self.learner.block_scale // values)

    def train(self, params: Tensor, block: Block, seeds: Words) -> Updates:
        try:
            with torch.no_grad():
                return self._train(torch.atleast_2d(params).to(self.learner.device), block, seeds)
        except (UntraceableError, IndexError, RuntimeError) as error:
            if not self.falls_back or isinstance(error, torch.OutOfMemoryError):
                raise
        # The loop trains a batch of a size that cannot be traced, and names a bad row's fault.
        return LoopEngine(self.learner, self.training).train(params, block, seeds)

    def _train(self, starts: Tensor, block: Block, seeds: Words) -> Updates:
        learner, layout, training = self.learner, self.learner.layout, self.training
        smallest = learner.smallest_batch
        steps = list(batches(block.sizes, seeds, training, pad=self.pad, smallest=smallest))
        plain = is_plain_sgd(training)
        if (
            plain
            and [len(s.counts) for s in steps] == [len(seeds)]
            and not learner.changing_buffers
        ):
            found = self._gradients(layout.split(starts), block, steps[0])
            shapes = ((len(seeds), *shape) for shape in layout.shapes)
            return JoinedUpdates(
                [
                    _one_step(gradient, starts.new_zeros(()).expand(shape), training.lr)
                    for gradient, shape in zip(found, shapes, strict=True)
                ]
            )
        ends = starts.expand(len(seeds), -1).clone()
        state = layout.split(ends)
        for name in set(learner.changing_buffers) - set(state):
            buffer = learner.module.get_buffer(name)
            state[name] = buffer.expand(len(seeds), *buffer.shape).clone()
        weights = [state[name] for name in layout.parameters]
        optimizer = None if plain and not training.proximal else LocalOptimizer(training, weights)
        for batch in steps:
            whole = len(batch.counts) == len(seeds)
            own = state if whole else {name: t[batch.clients] for name, t in state.items()}
            found = self._gradients(own, block, batch)
            gradients = zip((own[name] for name in layout.parameters), found, strict=False)
            if optimizer:
                optimizer.step(batch.clients, [_formed(*pair) for pair in gradients])
            else:
                _descend(list(gradients), training.lr, ends)
            for name, value in zip(learner.changing_buffers, found[len(weights) :], strict=True):
                assert isinstance(value, Tensor)
                own[name].copy_(value)
        return DenseUpdates(ends.sub_(starts))

    def _gradients(self, state: Mapping[str, Tensor], block: Block, batch: Batch) -> list[Gradient]:
        learner, positions, clients = self.learner, batch.positions, len(batch.counts)
        width = positions.shape[1]
        if self.pad and EXACT_WIDTHS < width != self.training.batch_size:
            extra = -width % (1 << (width.bit_length() - 5))
            positions, width = np.pad(positions, ((0, 0), (0, extra)), "edge"), width + extra
        x, y = block.select(batch.clients).take(positions)
        with torch.enable_grad():
            step, graph = self.traces.of(learner, x[0], y[0], self.pad)
        mask = torch.from_numpy(np.arange(width) < batch.counts[:, None])
        masks = (draw_masks(batch.seeds, number, site) for number, site in enumerate(step.sites))
        tensors = [*(state[name] for name in step.state), *leaves(learner.inputs(x))]
        tensors += [learner.targets(y), *(t.to(learner.device) for t in (mask, *masks))]
        return graph(clients, tensors)


def _descend(steps: Sequence[tuple[Tensor, Gradient]], lr: float, memory: Tensor) -> None:
    """Plain SGD, where a product accumulates straight into its weight, a view of `memory`."""
    # Where weights are multiplied together, one's gradient must be formed before the other moves.
    steps = [(w, _formed(w, g) if _reads(g, memory) else g) for w, g in steps]
    for weight, gradient in steps:
        if isinstance(gradient, Product):
            operators.add_products(weight, *gradient, -lr)
        elif isinstance(gradient, Lines):
            add_lines(weight, gradient, -lr)
        elif gradient is not None:
            weight.sub_(gradient, alpha=lr)


def _reads(gradient: Gradient, tensor: Tensor) -> bool:
    return isinstance(gradient, Product) and memory_of(tensor) in map(memory_of, gradient)


def _formed(like: Tensor, gradient: Gradient) -> Tensor | None:
    if isinstance(gradient, Product):
        return operators.products(*gradient)
    if isinstance(gradient, Lines):
        return add_lines(like.new_zeros(like.shape), gradient, 1.0)
    return gradient


def _one_step(gradient: Gradient, zeros: Tensor, lr: float) -> Updates:
    """The change that one step of plain SGD makes, unformed where that is the cheaper."""
    if isinstance(gradient, Product):
        left, right = gradient
        if stays_factored(left.shape[1], right.shape[2], right.shape[1]):
            return FactoredUpdates(left.mT * -lr, right)
        return DenseUpdates(operators.products(left, right, None, -lr).flatten(1))
    if isinstance(gradient, Lines):
        return LineUpdates(gradient.indices, gradient.values * -lr, zeros.shape[1])
    change = zeros if gradient is None else gradient * -lr
    return DenseUpdates(change.reshape(len(zeros), -1))
