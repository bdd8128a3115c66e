"""FedAvg on the clients: local training, by plain SGD or DP-SGD, and compression."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from hushfed.algorithms.own_optimizers import FlatOptimizer
from hushfed.algorithms.own_training import OwnUpdateEngine, OwnUpdates
from hushfed.algorithms.personalisation import KeepingLayers, OwnLayers, shared_layout
from hushfed.data.clients import Block, Clients, Indices
from hushfed.data.dataset import Dataset
from hushfed.data.lazy import Drawn
from hushfed.data.placement import DiskClients
from hushfed.data.tags import NUMBERS, Tags
from hushfed.data.units import Devices, Persons, largest_first, units_inside
from hushfed.learning.engine import Engine, in_round
from hushfed.learning.hooks import MakeOptimizer
from hushfed.learning.layout import Layout
from hushfed.learning.local_optimizer import LocalOptimizer
from hushfed.learning.stack.compiled import CompiledEngine, summed_block_size
from hushfed.privacy.mechanism import DpSgd
from hushfed.randomness import Stream
from hushfed.rounds.algorithm import BLOCK_VALUES, ClientWork, Request
from hushfed.rounds.memory import Memory
from hushfed.rounds.plan import Plan
from hushfed.spec.aggregation_rules import feeds_errors_back, has_personal_layers
from hushfed.spec.schema import Compression, Spec, Training
from hushfed.updates.clipping import Clipper
from hushfed.updates.codec import Codec
from hushfed.updates.updates import DenseUpdates, Updates


def engine_training(spec: Spec) -> Training:
    return ONE_GRADIENT if spec.privacy and spec.privacy.is_within_clients else spec.training


def own_starts(spec: Spec) -> bool:
    """Whether the engine is given other weights for each client."""
    apart = has_personal_layers(spec) or spec.gossip is not None
    return apart and engine_training(spec) is spec.training


def fedavg_work(
    plan: Plan,
    engine: Engine,
    dataset: Dataset,
    memory: Memory,
    optimizer: MakeOptimizer | None = None,
) -> ClientWork:
    """`engine` trains the whole model. Requests and uploads hold its shared part alone.

    A user's `optimizer` is for DP-SGD, whose engine only gives the gradients.
    """
    spec, whole = plan.spec, engine.learner
    masked = spec.secure_aggregation is not None
    work_of = partial(_by_clients, dataset.devices, dataset.tags, masked)
    work: ClientWork = work_of(engine)
    if mechanism := plan.mechanism.dp_sgd:
        work = PrivateSgd(engine, mechanism, spec.training, dataset.persons, optimizer)
    elif isinstance(engine, OwnUpdateEngine):
        work = OwnUpdates(engine, work_of, memory, dataset.tags, dataset.devices)
    if has_personal_layers(spec):
        work = KeepingLayers(work, OwnLayers.of(spec, whole, memory))
    if spec.compression:
        codec = codec_for(spec, shared_layout(spec, whole))
        work = Compressing(work, codec, memory if feeds_errors_back(spec) else None, dataset.tags)
    return work


def _by_clients(devices: Devices | None, tags: Tags, masked: bool, engine: Engine) -> ClientWork:
    if devices:
        return CombinedDevices(engine, devices, tags, engine.learner.layout.size, masked)
    return LocalTraining(engine, tags)


@dataclass(frozen=True)
class LocalTraining:
    engine: Engine
    tags: Tags = NUMBERS

    def block_size(self, longest: int) -> int:
        return summed_block_size(self.engine, longest)

    def updates(
        self, request: Request, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        engine, seeds = in_round(self.engine, request.round), self.tags.seeds(request.key, members)
        if isinstance(engine, CompiledEngine) and isinstance(clients, DiskClients):
            return engine.train_from_file(request.params, clients, members, seeds), clients.sizes[
                members
            ]
        block = clients.select(members)
        return engine.train(request.params, block, seeds), block.sizes


@dataclass(frozen=True)
class CombinedDevices:
    """Each device trains alone. A unit's update is their mean, which is clipped once.

    However many devices a unit has, it moves the sum by at most the clip. Masked updates cannot be
    combined before the clip, so there one device, drawn anew each round, trains for the unit.
    """

    engine: Engine
    devices: Devices
    tags: Tags  # Of the units.
    dimension: int
    one_a_round: bool = False

    def block_size(self, longest: int) -> int:
        return max(1, min(self.engine.block_size(longest), BLOCK_VALUES // self.dimension))

    def updates(
        self, request: Request, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        units, devices = clients.select(members), self.devices.select(members)
        block, owners = devices.within(units), devices.of_unit.owners()
        seeds = devices.tags.seeds(request.key, devices.of_unit.rows())
        sums = request.params.new_zeros(len(members), self.dimension)
        counts, training, examples = devices.of_unit.sizes, np.arange(len(owners)), units.sizes
        if self.one_a_round:
            drawn = self.tags.seeds(request.key, members) % counts.astype(np.uint64)
            training = np.cumsum(counts) - counts + drawn.astype(np.int64)
            counts, examples = np.ones_like(counts), block.sizes[training]
        waiting = training[np.argsort(-block.sizes[training], kind="stable")]
        engine = in_round(self.engine, request.round)
        while len(waiting):
            some, waiting = np.split(waiting, [self.block_size(int(block.sizes[waiting[0]]))])
            updates = engine.train(request.params, block.select(some), seeds[some])
            sums.index_add_(0, torch.from_numpy(owners[some]), updates.matrix().cpu())
        return DenseUpdates(sums.div_(torch.from_numpy(counts)[:, None])), examples


# To an engine, a unit inside a client is a client, whose one such step is minus its mean gradient.
ONE_GRADIENT = Training(batch_size="full", lr=1.0)


@dataclass(frozen=True)
class PrivateSgd:
    """DP-SGD inside each client (Abadi et al. 2016). `engine` must train by ONE_GRADIENT."""

    engine: Engine
    mechanism: DpSgd
    training: Training
    persons: Persons | None  # None where the units are single rows.
    optimizer: MakeOptimizer | None = None  # A user's. It sees the noised gradients alone.

    def block_size(self, longest: int) -> int:
        return 1

    def updates(
        self, request: Request, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        starts, rows, counts = request.params.expand(len(members), -1), [], []
        for start, member in zip(starts, members.tolist(), strict=True):
            units, _ = units_inside(clients, member, self.persons)
            rows.append(self._update(request.round, start, units, member))
            counts.append(len(units.sizes))
        return DenseUpdates(torch.stack(rows)), np.array(counts)

    def _update(self, number: int, start: Tensor, units: Block, member: int) -> Tensor:
        mechanism = self.mechanism
        stream = mechanism.randomness.stream(f"dp-sgd/{member}", number)
        params, count = start.clone(), len(units.sizes)
        step = _stepper(self.training, number, params, self.optimizer, self.engine.learner.layout)
        for _ in range(mechanism.steps):
            total = self._clipped_sum(params, units, mechanism.batch(count, stream), stream)
            gradient = mechanism.noised(total, stream).div_(-mechanism.batch_rate * count)
            step(gradient.to(params.dtype))
        return params - start

    def _clipped_sum(self, params: Tensor, units: Block, batch: Indices, stream: Stream) -> Tensor:
        clipper, total = (
            Clipper(clip=self.mechanism.clip),
            torch.zeros(len(params), dtype=torch.float64),
        )
        for some in largest_first(units, batch, self.engine.block_size):
            block = units.select(some)
            updates = self.engine.train(params, block, stream.words(len(some)))
            total += clipper.partial_sum(updates, block.sizes).total
        return total


def _stepper(
    training: Training, number: int, params: Tensor, own: MakeOptimizer | None, layout: Layout
) -> Callable[[Tensor], None]:
    """It moves `params` by a gradient."""
    if own is None:
        built_in = LocalOptimizer(training.in_round(number), [params[None]])
        return lambda gradient: built_in.step(slice(None), [gradient[None]])
    flat, start = FlatOptimizer(own, layout, params, "client"), params.clone()
    flat.own.scale_rates(replace(training, lr=1.0).in_round(number).lr)
    return lambda gradient: flat.step(gradient + training.proximal * (params - start))


def noise_alone(
    plan: Plan, request: Request, member: int, units: int, own: MakeOptimizer | None, layout: Layout
) -> Tensor:
    """The answer of a client that noises its own units, where each unit's part is zero."""
    spec, query = plan.spec, request.query
    mechanism = plan.mechanism.with_clip(query.clip).dp_sgd
    assert mechanism
    stream = mechanism.randomness.stream(f"dp-sgd/{member}", request.round)
    nothing = torch.zeros(query.length, dtype=torch.float64)
    if not spec.trains_by_fedavg:
        return (mechanism.noised(nothing, stream) / units).to(query.dtype)
    params = request.params.clone()
    step = _stepper(spec.training, request.round, params, own, layout)
    for _ in range(mechanism.steps):
        step((mechanism.noised(nothing, stream) / (-mechanism.batch_rate * units)).to(params.dtype))
    if not spec.compression:
        return params - request.params
    generator = np.random.default_rng(stream.words(1))
    return codec_for(spec, layout).compress(params - request.params, generator)[0]


@dataclass(frozen=True)
class DrawingAfresh:
    """A data set's random transforms follow from the round's key, and so repeat under a seed."""

    work: ClientWork

    def block_size(self, longest: int) -> int:
        return self.work.block_size(longest)

    def updates(
        self, request: Request, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        return self.work.updates(request, Drawn(clients, request.key), members)


LEFT_OUT = "left-out"


def codec_for(spec: Spec, layout: Layout) -> Codec:
    """For an update that is not masked. `layout` is of the shared part of the model."""
    options = spec.compression or Compression()
    return Codec(
        dimension=layout.size,
        dtype=layout.dtype,
        exact=layout.size - layout.trainable_size,
        top_k=options.top_k,
        bits=options.bits,
    )


@dataclass(frozen=True)
class Compressing:
    """The clip comes after this, so it bounds what is really sent, error feedback included."""

    work: ClientWork
    codec: Codec
    memory: Memory | None  # For error feedback.
    tags: Tags

    def block_size(self, longest: int) -> int:
        return self.work.block_size(longest)

    def updates(
        self, request: Request, clients: Clients, members: Indices
    ) -> tuple[Updates, Indices]:
        updates, examples = self.work.updates(request, clients, members)
        rows = updates.matrix().cpu()
        if self.memory:
            rows = self.memory.read(LEFT_OUT, members, torch.zeros_like(rows[0])).add_(rows)
        generators = map(np.random.default_rng, self.tags.seeds(request.key, members).tolist())
        parts = zip(*map(self.codec.compress, rows, generators), strict=True)
        sent, left_out = map(torch.stack, parts)
        if self.memory:
            self.memory.write(LEFT_OUT, members, left_out, sent)
        return DenseUpdates(sent), examples
