"""Measure the parts of a round on Ray, and work out its cost on 100 nodes from them."""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import ray

import hushfed
from benchmarks.isolation import on_loopback_only, require_loopback_only, why_no_isolation
from benchmarks.workloads import BY_CLIENT, WORKLOADS, Workload
from hushfed.data.clients import Clients, Indices
from hushfed.learning.torch_settings import own_torch_settings
from hushfed.rounds.algorithm import Request
from hushfed.rounds.client import ClientSide
from hushfed.simulation import runner
from hushfed.simulation.cluster.crew import WORKER_THREADS
from hushfed.simulation.cluster.driver import ray_workers
from hushfed.simulation.cluster.messages import pack, unpack
from hushfed.simulation.cluster.session import session
from hushfed.simulation.cluster.tree import FAN_OUT, Children
from hushfed.simulation.threads import thread_workers
from hushfed.spec.schema import Run
from hushfed.updates.clipping import PartialSum

NODES = 100
CORES = 16  # of a node
LINK_BYTES_A_SECOND = 10e9 / 8
LINK_SECONDS = 0.2e-3  # a round trip
REPEATS = 15
BURST = 200


@dataclass(frozen=True, kw_only=True)
class Parts:
    """Seconds, but for the sizes."""

    parameter_bytes: int
    sum_bytes: int
    client: float
    call: float
    submit: float
    put: float
    deal: float
    add: float
    driver: float
    local_round: float
    ray_round: float


class Probe:
    """Trains on one thread in a run's place, and keeps what it was given."""

    in_process = True

    def __init__(self) -> None:
        self.rounds: list[tuple[float, int]] = []

    @contextmanager
    def open(self, _: object, side: ClientSide, clients: Clients) -> Iterator["Probe"]:
        self.side, self.clients = side, clients
        with thread_workers(side, clients, 1) as self._workers:
            yield self

    def sum(self, request: Request, blocks: list[Indices]) -> PartialSum:
        started = time.perf_counter()
        self.request, self.blocks = request, blocks
        self.summed = self._workers.sum(request, blocks)
        self.rounds.append((time.perf_counter() - started, sum(map(len, blocks))))
        return self.summed


def timed(work: Callable[[], object], repeats: int = REPEATS) -> float:
    passes = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        passes.append(time.perf_counter() - started)
    return statistics.median(passes[1:])


def measure(workload: Workload, folder: Path) -> Parts:
    probe, spec, data = Probe(), folder / "spec.toml", folder / "data.npz"
    workload.write_data(data)
    workload.write_spec(spec, data)
    with patch.object(runner, "open_workers", probe.open):
        seconds = hushfed.simulate(spec).summary["cost"]["train_seconds"]
    side, clients, request, blocks = probe.side, probe.clients, probe.request, probe.blocks
    with (
        own_torch_settings(),
        thread_workers(side, clients, 1) as local,
        ray_workers(side, clients, Run(backend="ray", threads=1)) as workers,
    ):
        (actor,) = workers.crew.actors.values()
        packed, members = pack(request), np.concatenate(blocks)
        total = probe.summed.total.clone()

        def pass_sum() -> None:
            arrived = PartialSum(**unpack(ray.get(ray.put(pack(probe.summed)))))
            total.add_(arrived.total)

        call = timed(lambda: ray.get(actor.ping.remote()), BURST)
        started = time.perf_counter()
        burst = [actor.lead.remote(Children([])) for _ in range(BURST)]
        submit = (time.perf_counter() - started) / BURST
        ray.get(burst)
        cohort, owners = np.tile(members, NODES), np.arange(len(clients.sizes), dtype=np.int32)
        with patch.object(workers.crew, "_owners", owners % (NODES * CORES // WORKER_THREADS)):
            deal = timed(lambda: workers.crew.shares(cohort))
        return Parts(
            parameter_bytes=request.params.nbytes,
            sum_bytes=probe.summed.total.nbytes,
            client=statistics.median(taken / count for taken, count in probe.rounds),
            call=call,
            submit=submit,
            put=timed(lambda: unpack(ray.get(ray.put(packed)))),
            deal=deal,
            add=timed(pass_sum),
            driver=(seconds - sum(taken for taken, _ in probe.rounds)) / len(probe.rounds),
            local_round=timed(lambda: local.sum(request, blocks), 3),
            ray_round=timed(lambda: workers.sum(request, blocks), 3),
        )


def measured(parts: Parts) -> dict[str, str]:
    return {
        "parameters, MB": f"{parts.parameter_bytes / 1e6:.3f}",
        "training a client on one core, ms": _ms(parts.client),
        "a call's round trip, ms": _ms(parts.call),
        "submitting a call, ms": _ms(parts.submit),
        "storing and reading the parameters, ms": _ms(parts.put),
        "the same, ms a MB": _ms(parts.put / parts.parameter_bytes * 1e6),
        "storing, reading and adding a worker's sum, ms": _ms(parts.add),
        "the driver's sampling, noise, ledger and checkpoint, ms": _ms(parts.driver),
        "a cohort on one local thread, ms": _ms(parts.local_round),
        "the same cohort on one Ray worker, ms": _ms(parts.ray_round),
    }


def projected(workload: Workload, parts: Parts) -> dict[str, str]:
    per_node, cohort = CORES // WORKER_THREADS, NODES * workload.cohort
    levels = math.ceil(math.log(NODES * (FAN_OUT - 1) / FAN_OUT + 1, FAN_OUT))
    children = FAN_OUT + per_node - 1
    # A worker's share of a Poisson cohort is Poisson, and the round waits for the largest.
    mean = cohort / (NODES * per_node)
    busiest = mean + math.sqrt(2 * mean * math.log(NODES * per_node))
    hop_out = parts.put + children * parts.submit + parts.call + LINK_SECONDS
    hop_out += FAN_OUT * parts.parameter_bytes / LINK_BYTES_A_SECOND
    hop_in = children * parts.add + LINK_SECONDS + FAN_OUT * parts.sum_bytes / LINK_BYTES_A_SECOND
    steps = {
        "sorting the cohort by worker": parts.deal,
        f"parameters out, {levels} levels and within a node": (
            levels * hop_out + parts.put + (per_node - 1) * parts.submit
        ),
        "training, at the busiest worker": (
            parts.call + math.ceil(busiest / WORKER_THREADS) * parts.client
        ),
        "sums back, the same way": levels * hop_in + (per_node - 1) * parts.add,
        "sampling, noise, ledger and checkpoint": parts.driver,
    }
    total = sum(steps.values())
    return {
        "cohort": f"{cohort:,}",
        **{f"{name}, ms": _ms(seconds) for name, seconds in steps.items()},
        "**a round, ms**": _ms(total),
        "client updates a second": f"{cohort / total:,.0f}",
        "times one core": f"{(cohort * parts.client + parts.driver) / total:,.0f}",
    }


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def table(title: str, columns: dict[str, dict[str, str]]) -> str:
    rows = [[title, *columns], ["---", *["--:"] * len(columns)]]
    for name in next(iter(columns.values())):
        rows.append([name, *(column[name] for column in columns.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=BY_CLIENT, default=BY_CLIENT)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.isolated:
        if reason := why_no_isolation():
            raise SystemExit(f"Ray is only started in a network namespace; {reason}.")
        again = [sys.executable, "-m", "benchmarks.cluster", "--isolated", *sys.argv[1:]]
        os.execvp("unshare", on_loopback_only(again))
    require_loopback_only()
    found = {}
    with session(None, 1):
        for name in arguments.workloads:
            with tempfile.TemporaryDirectory() as folder:
                found[name] = measure(WORKLOADS[name], Path(folder))
    print(
        table("measured on one node", {name: measured(found[name]) for name in found}), end="\n\n"
    )
    columns = {name: projected(WORKLOADS[name], found[name]) for name in found}
    print(table(f"worked out for {NODES} nodes", columns), end="\n\n")
    print(
        f"The second table is arithmetic, not a measurement. It assumes {NODES} nodes of {CORES} "
        f"cores like this one, links of {LINK_BYTES_A_SECOND * 8e-9:.0f} Gbit/s with a round trip "
        f"of {LINK_SECONDS * 1e3:g} ms and no contention in the switch, threads that scale "
        f"perfectly within a worker, and {NODES} times the workload's cohort and population. The "
        "steps are added, though some overlap. The driver's sampling is taken at the measured "
        "cohort."
    )


if __name__ == "__main__":
    main()
