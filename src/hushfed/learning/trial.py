"""Tries an engine against the loop on a few rows, before it is trusted with a run."""

import warnings
from contextlib import nullcontext
from dataclasses import replace as replace_field

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from hushfed.data.clients import Array, Block, Groups
from hushfed.errors import ModelError, first_line
from hushfed.learning.dropout import KeyedDropout
from hushfed.learning.engine import Engine
from hushfed.learning.generators import forked_generators, generator_states
from hushfed.learning.inputs import CPU, call
from hushfed.learning.learner import Learner
from hushfed.learning.loop import Draws, LoopEngine
from hushfed.learning.module_state import StateChangedError
from hushfed.learning.stack.engine import StackEngine
from hushfed.learning.traced.engine import BatchedEngine
from hushfed.learning.traced.graph import UntraceableError
from hushfed.spec.schema import Training

SIZES = np.array([7, 3, 2])
BATCH = 4
TOLERANCE = 1e-3
MOST_ROWS = 256


class Trial:
    """Three small, ragged clients, and what the loop makes of them."""

    def __init__(self, learner: Learner, training: Training, x: Array, y: Array) -> None:
        self._training = replace(
            training,
            local_epochs=1,
            batch_size=BATCH,
            optimizer="sgd",
            momentum=0.0,
            lr=0.01,
            weight_decay=0.0,
        )
        self._block = Block(x, y, Groups.consecutive(SIZES))
        self._params = learner.layout.read(learner.module)
        try:
            self._expected = self._updates(LoopEngine(learner, self._training))
        except torch.OutOfMemoryError:
            raise
        except StateChangedError as error:
            raise ModelError(str(error)) from None
        except Exception as error:
            on_gpu = ", and make its tensors and the loss's on the input's device"
            raise ModelError(
                f"The model fails in training ({first_line(error)}). "
                f"Make it take batches of any size{on_gpu * (learner.device != CPU)}."
            ) from error

    def obstacle(self, engine: BatchedEngine | StackEngine) -> str | None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found = self._updates(replace_field(engine, training=self._training))
        except UntraceableError as error:
            return str(error)
        except Exception as error:
            return first_line(error)
        rounding = 16 * torch.finfo(self._params.dtype).eps * self._params.abs()
        allowed = TOLERANCE * self._expected.abs().amax(1, keepdim=True) + rounding
        agrees = ((found - self._expected).abs() <= allowed).all()
        return None if agrees else "a trial step differs from the loop's"

    def _updates(self, engine: Engine) -> Tensor:
        updates = engine.train(self._params, self._block, np.arange(len(SIZES), dtype=np.uint64))
        finite = updates.norms().isfinite()
        picks = torch.eye(len(SIZES), dtype=updates.dtype, device=finite.device)
        return torch.stack([updates.weighted_sum(pick, finite) for pick in picks])


def keeps_rows_apart(learner: Learner, x: Array, width: int) -> bool:
    """Whether a batch as wide as the run's widest, and no trial's, leaves its first rows alone."""
    if width <= BATCH:
        return True
    rows = np.arange(min(width, MOST_ROWS)) % len(x)
    with forked_generators(learner.device):
        few, many = (_keyed_pass(learner, x[some])[:2] for some in (rows[:2], rows))
    return few.shape == many.shape and bool((few - many).norm() <= TOLERANCE * few.norm())


def what_it_draws(learner: Learner, x: Array, y: Array) -> Draws:
    """The least that the loop must do for training to leave the global generators alone."""
    hooked = learner.needs_loop or learner.gradient_hooks
    if hooked or learner.draws_in_python or not learner.draws_random:
        return "anything"
    found: Draws = "anything"
    for draws in ("dropout", "in layers"):
        module, dropout = learner.fresh_module(), KeyedDropout(0)
        if draws == "in layers":
            dropout.take_over_layers(module)
        with forked_generators(learner.device):
            before = generator_states(learner.device)
            with dropout if draws == "dropout" else nullcontext():
                output = learner.forward(module, x.copy())
            learner.loss.mean(output, learner.targets(y))
            if not before.equal(generator_states(learner.device)):
                break
        found = draws
    return found


def _keyed_pass(learner: Learner, x: Array) -> Tensor:
    with KeyedDropout(0), torch.no_grad():
        return call(learner.fresh_module(), learner.inputs(x))
