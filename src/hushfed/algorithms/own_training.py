"""Local training by a user's optimiser, or by a user's whole update. The clip comes after both."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
from msgspec.structs import replace as replace_key
from torch import Tensor, nn

from hushfed.algorithms.own_optimizers import FlatOptimizer, OwnOptimizer, blaming
from hushfed.data.clients import Block, Clients, Groups, Indices
from hushfed.data.dataset import SAMPLE_ROWS
from hushfed.data.standard_form import StandardClients, scale_from_ranges
from hushfed.data.tags import Tags
from hushfed.data.units import Devices
from hushfed.errors import ModelError
from hushfed.learning.batches import batches, step_seed
from hushfed.learning.engine import Engine
from hushfed.learning.generators import seeded_for
from hushfed.learning.hooks import Hooks, MakeOptimizer, Update
from hushfed.learning.inputs import Inputs
from hushfed.learning.learner import Learner
from hushfed.learning.loop import LoopEngine
from hushfed.learning.module_state import StateChangedError
from hushfed.randomness import Words
from hushfed.rounds.algorithm import ClientWork, Request, State
from hushfed.rounds.memory import Memory
from hushfed.spec.schema import Spec, Training
from hushfed.updates.updates import DenseUpdates, Updates


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a client's update is told, besides its model and its batches."""

    round: int
    generator: torch.Generator  # It repeats under a seed.
    state: State  # The client's own, kept from round to round. Change it in place.
    loss: Callable[[Any, Tensor], Tensor]  # The spec's, of the model's output and the target.


class Batches:
    """Each iteration is one pass over a client's rows, in the order of the built-in training."""

    def __init__(self, learner: Learner, training: Training, client: Block, seed: Words) -> None:
        steps = partial(batches, client.sizes, seed, pad=False, smallest=learner.smallest_batch)
        self._count = sum(1 for _ in steps(replace_key(training, local_epochs=1)))
        self._steps = steps(replace_key(training, local_epochs=2**31))
        self._learner, self._client = learner, client

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[tuple[Inputs, Tensor]]:
        for batch in list(islice(self._steps, self._count)):
            x, y = self._client.take(batch.positions)
            yield self._learner.inputs(x[0]), self._learner.targets(y[0])


@dataclass(frozen=True)
class _OneAtATime:
    """As the loop engine, each client gets a copy of the model that no other has touched."""

    name: ClassVar[str] = "loop"
    learner: Learner
    training: Training

    def block_size(self, longest: int) -> int:
        return LoopEngine(self.learner, self.training).block_size(longest)

    def train(self, params: Tensor, block: Block, seeds: Words) -> DenseUpdates:
        rows = [
            self._change(start, block.select(slice(i, i + 1)), seeds[i : i + 1])
            for i, start in enumerate(params.expand(len(seeds), -1))
        ]
        return DenseUpdates(torch.stack(rows))

    def _change(self, params: Tensor, client: Block, seed: Words) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class OwnOptimizerEngine(_OneAtATime):
    """`training.lr` scales the optimiser's own rates, so it is 1 but for a schedule."""

    make: MakeOptimizer

    def _change(self, params: Tensor, client: Block, seed: Words) -> Tensor:
        learner, layout, training = self.learner, self.learner.layout, self.training
        with learner.working_copy(params) as module:
            start, weights = layout.read(module), _with_hooks(learner, module)
            anchors = [weight.detach().clone() for weight in weights if training.proximal]
            optimizer = OwnOptimizer(self.make, weights, "client")
            optimizer.scale_rates(training.lr)

            def set_gradients(x: Any, y: Any) -> Tensor:
                module.zero_grad()
                loss = learner.loss.mean(learner.forward(module, x.copy()), learner.targets(y))
                for weight, anchor in zip(weights, anchors, strict=False):
                    loss = loss + (weight - anchor).square().sum() * training.proximal / 2
                if loss.requires_grad:
                    loss.backward()
                return loss

            steps = batches(
                client.sizes, seed, training, pad=False, smallest=learner.smallest_batch
            )
            for step, batch in enumerate(steps):
                x, y = client.take(batch.positions)
                with _drawing(learner, module, step_seed(seed[0], step)):
                    optimizer.step(partial(set_gradients, x[0], y[0]))
            return layout.read(module) - start


@dataclass(frozen=True)
class OwnUpdateEngine(_OneAtATime):
    """Outside `OwnUpdates` it is in round 1, and no client has a state."""

    update: Update
    round: int = 1
    memory: Memory = field(default_factory=Memory)
    members: Mapping[int, int] = field(default_factory=dict)  # By their seeds in this round.

    def _change(self, params: Tensor, client: Block, seed: Words) -> Tensor:
        learner, layout, word = self.learner, self.learner.layout, int(seed[0])
        member = self.members.get(word)
        context = Context(
            round=self.round,
            generator=torch.Generator().manual_seed(word >> 1),
            state={} if member is None else self.memory.state_of(member),
            loss=learner.loss.of_output,
        )
        with learner.working_copy(params) as module:
            start, own = layout.read(module), Batches(learner, self.training, client, seed)
            _with_hooks(learner, module)
            with _drawing(learner, module, step_seed(word, 0)), blaming("The client's update"):
                returned = copy.deepcopy(self.update)(module, own, context)
            change = _read_back(learner, module).to(start.device) - start
        if not change.any() and _holds_weights(returned):
            raise ModelError(
                "The client's update returns weights, which are not read. Make it change the "
                "model that it is given, in place."
            )
        if change.isfinite().all():  # Or else the client keeps what it had, and so can recover.
            (Memory() if member is None else self.memory).keep_state(member or 0, context.state)
        return change


@dataclass(frozen=True)
class OwnUpdates:
    """Gives each client, or each of a person's devices, its own state and no other's."""

    engine: OwnUpdateEngine
    work_of: Callable[[Engine], ClientWork]
    memory: Memory
    tags: Tags
    devices: Devices | None

    def block_size(self, longest: int) -> int:
        return self.work_of(self.engine).block_size(longest)

    def updates(
        self, request: Request, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        tags, trainers = self.tags, members
        if self.devices:
            tags, trainers = self.devices.tags, self.devices.select(members).of_unit.rows()
        numbers = dict(
            zip(tags.seeds(request.key, trainers).tolist(), trainers.tolist(), strict=True)
        )
        engine = replace(self.engine, round=request.round, memory=self.memory, members=numbers)
        return self.work_of(engine).updates(request, clients, members)


def own_engine(hooks: Hooks, learner: Learner, spec: Spec, clients: Clients) -> Engine | None:
    """It is tried on a few of one client's rows, so that a fault shows before any charge."""
    engine: _OneAtATime
    training = spec.training
    if spec.privacy and spec.privacy.is_within_clients:  # DP-SGD steps the optimiser itself.
        if make := hooks.client_optimizer:
            first = learner.layout.read(learner.module).cpu()
            FlatOptimizer(make, learner.layout, first, "client").step(torch.zeros_like(first))
        return None
    if hooks.client_update:
        engine = OwnUpdateEngine(learner, training, hooks.client_update)
    elif hooks.client_optimizer:
        engine = OwnOptimizerEngine(learner, replace_key(training, lr=1.0), hooks.client_optimizer)
    else:
        return None
    if spec.reads_cells and (encoding := spec.data.encoding):  # The private scale comes later.
        clients = StandardClients(clients, encoding, scale_from_ranges(encoding))
    largest = clients.select(np.array([clients.sizes.argmax()]))
    rows = largest.groups.rows_at(np.arange(min(SAMPLE_ROWS, largest.sizes[0]))[None])[0]
    few = Block(largest.x, largest.y, Groups.consecutive(np.array([len(rows)]), rows))
    once = replace(engine, training=replace_key(engine.training, local_epochs=1))
    try:
        once.train(learner.layout.read(learner.module), few, np.zeros(1, np.uint64))
    except StateChangedError as error:
        mode = " The model comes in training mode, and model.train() would thaw its frozen layers."
        raise ModelError(str(error) + mode * bool(hooks.client_update)) from None
    return engine


def _drawing(learner: Learner, module: nn.Module, seed: int) -> Any:
    return seeded_for(learner.device, seed, learner.generators_of(module))


def _with_hooks(learner: Learner, module: nn.Module) -> list[nn.Parameter]:
    """The trained weights, with the gradient hooks that a copy of the module has lost."""
    weights = {name: module.get_parameter(name) for name in learner.layout.parameters}
    for name, hooks in learner.gradient_hooks.items():
        for hook in hooks.on_gradient:
            weights[name].register_hook(hook)
        for after in hooks.on_weight:
            weights[name].register_post_accumulate_grad_hook(after)
    return list(weights.values())


def _read_back(learner: Learner, module: nn.Module) -> Tensor:
    layout = learner.layout
    tensors = dict(module.named_parameters(remove_duplicate=False))
    tensors |= module.named_buffers(remove_duplicate=False)  # type: ignore[arg-type]
    for name, shape in zip(layout.names, layout.shapes, strict=True):
        if name not in tensors or tensors[name].shape != shape or tensors[name].is_complex():
            raise ModelError(
                f"The client's update left the model without real numbers of shape {shape} as "
                f"{name!r}. Make it change the weights' values, and keep their shapes."
            )
    return layout.read(module)


def _holds_weights(returned: object) -> bool:
    parts = returned.values() if isinstance(returned, Mapping) else returned
    if isinstance(returned, Mapping | list | tuple):
        return any(map(_holds_weights, parts))  # type: ignore[call-overload]
    return isinstance(returned, Tensor | np.ndarray) and returned.ndim > 0
