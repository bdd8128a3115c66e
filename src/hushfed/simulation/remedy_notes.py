"""What the remedies cost, and what a user should know of them before the run."""

from collections.abc import Iterator

import numpy as np

from hushfed.algorithms.local_training import codec_for
from hushfed.coordination.setup import LocalSetup
from hushfed.rounds.algorithm import Request
from hushfed.simulation.gossip import link_count, links_of
from hushfed.spec.aggregation_rules import escapes_the_clip, feeds_errors_back, has_personal_layers

GIB = 1 << 30


def client_traffic(setup: LocalSetup) -> tuple[int, int]:
    """The bytes that the mean client sends and receives in a round, where nothing is masked."""
    spec, layout = setup.plan.spec, setup.learner.layout
    whole = layout.size * layout.dtype.itemsize
    if not spec.trains_by_fedavg:
        query = setup.algorithm.query(setup.first_state().server)
        return query.length * query.dtype.itemsize, Request(1, query, b"").nbytes
    if not spec.gossip:
        return codec_for(spec, layout).nbytes, whole
    nodes = setup.clients.eligible or 1
    size = round(whole * link_count(links_of(spec, np.arange(nodes)), nodes) / nodes)
    return size, size


def remedy_notes(setup: LocalSetup) -> Iterator[str]:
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
