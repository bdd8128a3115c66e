"""The workers of one run: where they sit, which clients each holds, and who replaces whom."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hushfed.data.clients import Clients, Indices
from hushfed.errors import RunError, first_line
from hushfed.simulation.cluster.messages import slices
from hushfed.simulation.cluster.tree import DRIVER, Children, Shares, arrange, raise_if_code_failed
from hushfed.simulation.cluster.worker import Worker

WORKER_THREADS = 4  # A process's threads share Python's lock, so a larger node gets several.
SLICES_IN_FLIGHT = 4
SETTLE_SECONDS = 3
START_SECONDS = 300
NOBODY = -1

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Seat:
    node: str
    threads: int


def free_seats(most: int | None) -> list[Seat]:
    """The cores that no other job has, at most `most` a node."""
    deadline = time.monotonic() + SETTLE_SECONDS  # Cores that were just freed take a while to show.
    total = ray.cluster_resources().get("CPU", 0)
    while ray.available_resources().get("CPU", 0) < total and time.monotonic() < deadline:
        time.sleep(0.1)
    seats = []
    for node, resources in sorted(available_resources_per_node().items()):
        free = int(resources.get("CPU", 0))
        cores = min(free, most or free)
        count = -(-cores // WORKER_THREADS)
        seats += [Seat(node, (cores + i) // count) for i in range(count)]
    return seats


class Crew:
    """Workers go by numbers that are never used again. Each client has at most one owner."""

    def __init__(self, code: bytes, clients: Clients) -> None:
        self.actors: dict[int, Any] = {}
        self.seats: list[Seat] = []
        self.children = Children([])
        self._code, self._clients = ray.put(code), clients
        self._owners = np.full(len(clients.sizes), NOBODY, np.int32)

    def shares(self, members: Indices) -> Shares:
        owners = self._owners[members]
        order = np.argsort(owners, kind="stable")
        found, starts = np.unique(owners[order], return_index=True)
        parts = np.split(members[order].astype(np.int64), starts[1:])
        return {int(owner): part.tobytes() for owner, part in zip(found, parts, strict=True)}

    def staff(self, seats: list[Seat]) -> None:
        """Give the clients who have no owner to new workers, or failing that to the others."""
        takers = self._hire(seats)
        while self.actors:
            orphans = np.flatnonzero((self._owners == NOBODY) & (self._clients.sizes > 0))
            if len(orphans):
                self._deal(orphans, [n for n in takers if n in self.actors] or list(self.actors))
                continue
            tree = arrange({n: self.seats[n].node for n in self.actors}, self.actors)
            self.children = tree[DRIVER]
            if not self._await({n: actor.lead.remote(tree[n]) for n, actor in self.actors.items()}):
                return
        raise RunError(
            "No Ray worker is left, and none can be started. Check that the cluster has "
            "nodes with free cores and memory, then continue with --resume."
        )

    def replace_lost(self) -> None:
        """This waits for the work that the others still have."""
        lost = self._await({number: actor.ping.remote() for number, actor in self.actors.items()})
        self.staff([self.seats[number] for number in lost])

    def close(self) -> None:
        for actor in self.actors.values():
            ray.kill(actor)

    def _hire(self, seats: list[Seat]) -> list[int]:
        started = {}
        for seat in seats:
            place = NodeAffinitySchedulingStrategy(seat.node, soft=False)
            kind = ray.remote(Worker).options(num_cpus=seat.threads, scheduling_strategy=place)
            number = len(self.seats)
            self.seats.append(seat)
            self.actors[number] = kind.remote()
            started[number] = self.actors[number].start.remote(number, self._code, seat.threads)
        self._await(started, START_SECONDS)
        return list(started)

    def _deal(self, orphans: Indices, takers: list[int]) -> None:
        """Consecutive clients, which a disk reads fastest, with rows in proportion to threads."""
        rows = np.cumsum(self._clients.sizes[orphans])
        threads = np.cumsum([self.seats[number].threads for number in takers])
        cuts = np.searchsorted(rows, rows[-1] * threads[:-1] / threads[-1], side="right")
        for number, members in zip(takers, np.split(orphans, cuts), strict=True):
            if len(members):
                self._owners[members] = number
                self._ship(number, members)

    def _ship(self, number: int, members: Indices) -> None:
        actor, sent = self.actors[number], []
        for part in slices(self._clients, members):
            sent.append(actor.load.remote(*part))
            if len(sent) >= SLICES_IN_FLIGHT and self._await({number: sent.pop(0)}):
                return
        any(self._await({number: call}) for call in (*sent, actor.settle.remote()))

    def _await(self, calls: dict[int, Any], seconds: float | None = None) -> list[int]:
        """Wait for each worker's call. Dismiss and name the workers who do not answer."""
        ray.wait(list(calls.values()), num_returns=len(calls), timeout=seconds)
        lost = []
        for number, call in calls.items():
            try:
                ray.get(call, timeout=None if seconds is None else 1)
            except RayError as error:
                raise_if_code_failed(error)
                lost.append(number)
                _log.warning("A Ray worker was lost (%s).", first_line(error))
        self._dismiss(lost)
        return lost

    def _dismiss(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            ray.kill(self.actors.pop(number))
            self._owners[self._owners == number] = NOBODY
