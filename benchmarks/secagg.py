"""One round of secure aggregation, in CPU time.

    python -m benchmarks.secagg flower    100 clients × 100,000 values, beside Flower's SecAgg+
    python -m benchmarks.secagg helper    100 clients × 100,000 values, with a helper and without
    python -m benchmarks.secagg large     1,000 clients × 1,000,000 values, a tenth dropping out

All clients and the coordinator run in one process, with no transport. A round starts from float32
updates and ends with their weighted mean, which is checked.
"""

import argparse
import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from unittest import mock

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from numpy.typing import NDArray

from benchmarks import isolation, machine
from benchmarks.environments import FLOWER
from benchmarks.processes import Watched
from hushfed.privacy.blt import REFERENCE
from hushfed.randomness import Stream
from hushfed.secagg import client, coordinator, helper, vectors
from hushfed.secagg.encoding import clipped, helper_bound, within_bound
from hushfed.secagg.group import SumConfig
from hushfed.secagg.local import aggregate_locally
from hushfed.secagg.messages import Invite, Phase
from hushfed.secagg.outcome import Summed
from hushfed.secagg.sizing import Policy, size_group
from hushfed.secagg.vectors import Vector

POLICY = Policy(max_dropout=0.1, max_corrupt=0.05)
PASSES = 3


def _updates(values: int) -> NDArray[np.float32]:
    pool = np.random.default_rng(0).standard_normal((8, values), np.float32)
    pool /= np.linalg.norm(pool, axis=1, keepdims=True)
    return pool


def run_round(clients: int, values: int, dropouts: int) -> float:
    """The dropouts leave after sharing their keys, which costs the coordinator most."""
    pool = _updates(values)
    started = time.process_time()
    encoding = clipped(values, 1.0, clients, bounds=[1.0])
    config = SumConfig(policy=POLICY, shape=encoding.shape, run="benchmark", round=1, context=b"")

    def inputs(members: list[int]) -> Iterator[tuple[int, Vector]]:
        for member in members:
            yield member, encoding.encode(pool[member % 8], [1.0], Stream(os.urandom(32)))

    invite = Invite(0, tuple(range(clients)), os.urandom(32))
    outcome = aggregate_locally(
        config, invite, inputs, dict.fromkeys(range(dropouts), Phase.UPLOAD)
    )
    assert isinstance(outcome, Summed), outcome
    total, (weight,) = encoding.decode(outcome.total)
    seconds = time.process_time() - started

    counts = np.bincount(np.arange(dropouts, clients) % 8, minlength=8)
    expected = counts @ pool / (clients - dropouts)
    np.testing.assert_allclose(total / weight, expected, atol=1 / encoding.scale, rtol=0)
    return seconds


def run_helper_round(clients: int, values: int) -> tuple[float, int]:
    """The most that a helper does: with correlated noise. Also an upload's size."""
    pool, second = _updates(values), helper.Helper(X25519PrivateKey.generate())
    key = second.key.public_key().public_bytes_raw()

    started = time.process_time()
    bound = helper_bound(clients, multiplier=0.01)
    encoding = within_bound(values, 1.0, clients, bound)
    stage = helper.StageTerms(
        rounds=2,
        batch=clients,
        bound=bound,
        multiplier=0.01,
        decays=REFERENCE.decays,
        scales=REFERENCE.scales,
    )
    terms = helper.HelperTerms(run=bytes(32), stages=(stage,))
    round_ = helper.HelperRound(terms=terms, stage=0, number=1, words=values, context=bytes(32))
    inputs = (encoding.encode(pool[i % 8], (), Stream(os.urandom(32))) for i in range(clients))
    uploads = [helper.masked_upload(round_, vector, key) for vector in inputs]
    masks, _ = second.answer(helper.batch_of(round_, uploads), None, helper.Progress())
    assert isinstance(masks, helper.Masks), masks
    total, _ = encoding.decode(helper.unmasked_sum(round_, uploads, masks))
    seconds = time.process_time() - started

    noise = total - np.bincount(np.arange(clients) % 8, minlength=8) @ pool
    np.testing.assert_allclose(noise.std(), 0.01, rtol=0.02)
    return seconds, len(uploads[0])


def with_helper(clients: int = 100, values: int = 100_000) -> dict[str, object]:
    passes = [(*run_helper_round(clients, values), run_round(clients, values, 0)) for _ in range(5)]
    helped, sizes, ring = zip(*passes, strict=True)
    return {
        "helper_seconds": helped,
        "secagg_plus_seconds": ring,
        "ratio": statistics.median(helped) / statistics.median(ring),
        "upload_bytes_beyond_words": sizes[0] - 4 * values,
    }


def beside_flower(clients: int = 100, values: int = 100_000) -> dict[str, object]:
    if reason := isolation.why_no_isolation():
        raise SystemExit(f"Flower runs only in a network namespace, and {reason}.")
    FLOWER.ensure()
    sizing = size_group(clients, POLICY)
    assert sizing
    sizes = map(str, (clients, values, sizing.neighbours, sizing.threshold))
    command = isolation.on_loopback_only([FLOWER.python, "-m", "benchmarks.secagg_flower", *sizes])
    ours, theirs = [], []
    with (
        isolation.quiet_variables() as variables,
        closing(Watched(command, cores=1, variables=variables)) as flower,
    ):
        for _ in range(PASSES):
            theirs.append(float(flower.take_turn().stdout))
            ours.append(run_round(clients, values, dropouts=0))
    return {
        "neighbours": sizing.neighbours,
        "threshold": sizing.threshold,
        "hushfed_seconds": ours,
        "flower_seconds": theirs,
        "ratio": statistics.median(ours) / statistics.median(theirs),
    }


def large(clients: int = 1_000, values: int = 1_000_000) -> dict[str, object]:
    spent = []

    def timed(function: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            started = time.process_time()
            function(*arguments)
            spent.append(time.process_time() - started)

        return call

    with ExitStack() as stack:
        for side in (client, coordinator):
            stack.enter_context(mock.patch.object(side, "apply_masks", timed(vectors.apply_masks)))
        stack.enter_context(mock.patch.object(Vector, "add", timed(Vector.add)))
        seconds = run_round(clients, values, dropouts=clients // 10)
    sizing = size_group(clients, POLICY)
    assert sizing
    return {
        "neighbours": sizing.neighbours,
        "threshold": sizing.threshold,
        "seconds": seconds,
        "share_in_masks_and_additions": sum(spent) / seconds,
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


if __name__ == "__main__":
    cases = {"flower": beside_flower, "helper": with_helper, "large": large}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=cases)
    figures = cases[parser.parse_args().case]()
    json.dump({"cpu": machine.cpu_model(), **figures}, sys.stdout, indent=2)
    print()
