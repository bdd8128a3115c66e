"""Layers that stay on the client, and fine-tuning after the last round."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from msgspec.structs import replace as replace_key
from torch import Tensor, nn

from hushfed.data.clients import Clients, Indices
from hushfed.data.dataset import Dataset
from hushfed.data.lazy import is_lazy
from hushfed.errors import ModelError, suggestion
from hushfed.learning.choice import choose_engine
from hushfed.learning.engine import Engine
from hushfed.learning.layout import Layout
from hushfed.learning.learner import Learner
from hushfed.randomness import Randomness, client_words
from hushfed.rounds.algorithm import ClientWork, Request
from hushfed.rounds.memory import Memory
from hushfed.spec.schema import Spec
from hushfed.updates.updates import DenseUpdates, Updates

PERSONAL = "personal"


def shared_part(spec: Spec, whole: Learner) -> Learner:
    """The learner that the coordinator has. To it, personal layers stay as they were at first."""
    layout = shared_layout(spec, whole)
    return whole if layout is whole.layout else replace(whole, layout=layout)


def shared_layout(spec: Spec, whole: Learner) -> Layout:
    layout = whole.layout
    if not (spec.personalisation and spec.personalisation.layers):
        return layout
    own = {name for layer in spec.personalisation.layers for name in _names(layer, whole)}
    if own >= set(layout.parameters):
        raise ModelError(
            "personalisation.layers names every layer that trains, so nothing is left to share. "
            "Name fewer, or remove it and only fine-tune."
        )
    shapes = dict(zip(layout.names, layout.shapes, strict=True))
    return Layout(
        tuple(name for name in layout.parameters if name not in own),
        tuple(name for name in layout.statistics if name not in own),
        tuple(shape for name, shape in shapes.items() if name not in own),
        layout.dtype,
    )


def _names(layer: str | int, whole: Learner) -> set[str]:
    """The layout's names for what a layer holds. A tied weight goes by one of its names there."""
    module, layout = whole.module, whole.layout
    tensors = dict(module.named_parameters(remove_duplicate=False))
    tensors |= module.named_buffers(remove_duplicate=False)  # type: ignore[arg-type]
    travelling = {id(tensors[name]): name for name in layout.names}
    layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in layout.parameters))
    wanted = layers[layer] if isinstance(layer, int) and -layer <= len(layers) else str(layer)
    held = (id(tensor) for name, tensor in tensors.items() if f"{name}.".startswith(f"{wanted}."))
    if names := {travelling[tensor] for tensor in held if tensor in travelling}:
        return names
    raise ModelError(
        f"personalisation.layers has {layer!r}, and the model trains no such layer. "
        + suggestion(wanted, layers, "layers")
    )


@dataclass(frozen=True)
class OwnLayers:
    """Where the shared and the personal values lie in a whole model, and each client's own."""

    shared: Tensor
    personal: Tensor
    first: Tensor  # The whole model before any training.
    memory: Memory

    @staticmethod
    def of(spec: Spec, whole: Learner, memory: Memory) -> "OwnLayers":
        layout, names = whole.layout, shared_layout(spec, whole).names
        shared = np.repeat([name in names for name in layout.names], layout.sizes)
        places = (torch.from_numpy(np.flatnonzero(flags)) for flags in (shared, ~shared))
        return OwnLayers(next(places), next(places), layout.read(whole.module).cpu(), memory)

    def whole(self, params: Tensor) -> Tensor:
        """The model of a client that has not trained yet."""
        return self.first.index_copy(0, self.shared, params)

    def starts(self, params: Tensor, members: Indices) -> Tensor:
        """Each member's whole model, with these shared values."""
        starts = self.whole(params).repeat(len(members), 1)
        own = self.memory.read(PERSONAL, members, self.first[self.personal])
        return starts.index_copy_(1, self.personal, own)


@dataclass(frozen=True)
class KeepingLayers:
    """Clients train the whole model, keep their personal layers, and report on the rest."""

    work: ClientWork
    layers: OwnLayers

    def block_size(self, longest: int) -> int:
        return self.work.block_size(longest)

    def updates(
        self, request: Request, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        layers, starts = self.layers, self.layers.starts(request.params, members)
        updates, examples = self.work.updates(request.starting_from(starts), clients, members)
        rows = updates.matrix().cpu()
        own = starts[:, layers.personal] + rows[:, layers.personal]
        layers.memory.write(PERSONAL, members, own, rows)
        return DenseUpdates(rows.index_select(1, layers.shared)), examples


@dataclass(frozen=True)
class Tuner:
    """Trains clients outside the rounds. Nothing leaves them, so nothing is clipped or noised."""

    engine: Engine
    clients: Clients
    key: bytes
    epochs: int

    @staticmethod
    def of(spec: Spec, whole: Learner, dataset: Dataset, epochs: int, lr: float | None) -> "Tuner":
        training = replace_key(
            spec.training,
            local_epochs=max(epochs, 1),
            lr=spec.training.lr if lr is None else lr,
            proximal=0.0,
        )
        learner, sizes = whole.on(spec.run.device), dataset.clients.sizes
        choice = choose_engine(
            learner,
            training,
            "loop" if is_lazy(dataset.clients) else spec.run.engine,
            *dataset.sample(),
            sizes[sizes > 0],
            own_starts=True,
        )
        key = Randomness(spec.setup_seed).key("fine-tuning")
        return Tuner(choice.engine, choice.feeding(dataset.clients), key, epochs)

    def blocks(self, members: Indices) -> Iterator[Indices]:
        waiting = members[np.argsort(-self.clients.sizes[members], kind="stable")]
        while len(waiting):
            size = self.engine.block_size(int(self.clients.sizes[waiting[0]]))
            block, waiting = np.split(waiting, [size])
            yield block

    def tuned(self, starts: Tensor, members: Indices) -> Tensor:
        """A whole model for each of one of `blocks`. A client that diverges keeps its start."""
        if not self.epochs:
            return starts
        block, seeds = self.clients.select(members), client_words(self.key, members)
        ends = starts + self.engine.train(starts, block, seeds).matrix().cpu()
        return ends.where(ends.isfinite().all(1, keepdim=True), starts)


def personal_model(
    spec: Spec, whole: Learner, dataset: Dataset, memory: Memory, params: Tensor, member: int
) -> nn.Module:
    """One client's own model, from the run's last shared values. It must stay on that client."""
    assert spec.personalisation
    options, members = spec.personalisation, np.array([member])
    starts = OwnLayers.of(spec, whole, memory).starts(params, members)
    tuner = Tuner.of(spec, whole, dataset, options.epochs, options.lr)
    return whole.fresh_module(tuner.tuned(starts, members)[0]).eval()
