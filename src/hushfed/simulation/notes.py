"""What a user should know about a plan's data that is not wrong enough to refuse."""

from collections.abc import Iterator

import numpy as np

from hushfed.algorithms.local_training import codec_for
from hushfed.algorithms.scaled_rows import packed_scale
from hushfed.coordination.notes import plan_notes
from hushfed.coordination.setup import LocalSetup
from hushfed.rounds.algorithm import Request
from hushfed.simulation.gossip import link_count, links_of
from hushfed.spec.aggregation_rules import escapes_the_clip, feeds_errors_back, has_personal_layers


def setup_notes(setup: LocalSetup) -> Iterator[str]:
    spec, clients = setup.plan.spec, setup.clients
    yield from setup.dataset.notes
    if skipped := clients.training - (clients.eligible or 0):
        yield (
            f"{skipped:,} of the {clients.training:,} clients are empty or below "
            f"training.min_examples = {spec.training.min_examples}, and never train."
        )
    rounded = float(f"{clients.training:.2g}")  # As `init` states it.
    if spec.population.size not in (None, clients.training, rounded):
        yield (
            f"population.size is {spec.population.size:,}, and the data has {clients.training:,} "
            "clients after the holdout. The sampling rate and any fixed divisor follow the former."
        )
    if setup.choice.fell_back:
        yield f"Training runs on the {setup.choice.engine.name} engine: {setup.choice.reason}."
    if spec.privacy is not None:
        yield from _outside_the_guarantee(setup)
    yield from extension_notes(setup)
    yield from plan_notes(setup.plan, clients.inner_units)


def _outside_the_guarantee(setup: LocalSetup) -> Iterator[str]:
    spec, encoding = setup.plan.spec, setup.dataset.encoding
    if encoding.is_derived:
        yield (
            "[data.encoding] came from the data, so any ranges, categories and classes in it are "
            'outside the guarantee. Review it, then set data.encoding.source = "public".'
        )
    if spec.population.size is None and spec.privacy and not spec.privacy.is_within_clients:
        yield (
            "The population's size was counted in the data, and is outside the guarantee. "
            "State it as population.size."
        )
    if spec.data.partition is not None:
        repeats = ", and a row may be in several" if spec.data.partition.repeat else ""
        yield f"The clients are made up{repeats}. The guarantee is for a client, not for a person."


GIB = 1 << 30


def client_traffic(setup: LocalSetup) -> tuple[int, int]:
    """The bytes that the mean client sends and receives in a round, where nothing is masked."""
    spec, layout = setup.plan.spec, setup.learner.layout
    whole = layout.size * layout.dtype.itemsize
    if not spec.trains_by_fedavg:
        query = setup.algorithm.query(setup.first_state().server)
        return query.length * query.dtype.itemsize, Request(1, query, b"").nbytes
    if not spec.gossip:
        return codec_for(spec, layout).nbytes, whole + packed_scale(setup.interface.scale).nbytes
    nodes = setup.clients.eligible or 1
    size = round(whole * link_count(links_of(spec, np.arange(nodes)), nodes) / nodes)
    return size, size


def extension_notes(setup: LocalSetup) -> Iterator[str]:
    spec = setup.plan.spec
    if escapes_the_clip(spec):
        yield "Hostile clients do not clip themselves here, so ε covers only the honest ones."
    if has_personal_layers(spec):
        yield (
            "The model file has the personal layers as they were before training, and the shared "
            "model's quality is measured with those. A run without them is the fair comparison."
        )
    if spec.gossip:
        yield (
            "The model is the mean of all the clients' own, which none of them could work out. "
            "Each client's neighbours see its model after every round."
        )
    if (size := _rows_held(setup) / GIB) >= 1:
        yield f"Single clients' weights take {size:,.1f} GiB of memory, and more at times."


def _rows_held(setup: LocalSetup) -> int:
    spec, shared, clients = setup.plan.spec, setup.learner.layout, setup.clients.eligible or 0
    rows = clients if feeds_errors_back(spec) or spec.gossip else 0
    if spec.aggregation.robust:
        rows += spec.aggregation.buckets or setup.plan.mechanism.sampler.cohort
    personal = setup.choice.engine.learner.layout.size - shared.size
    return (rows * shared.size + clients * personal) * shared.dtype.itemsize
