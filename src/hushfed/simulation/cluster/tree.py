"""A round goes down a tree of workers and its sum comes back up, so nobody talks to many."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from hushfed.errors import RunError, first_line
from hushfed.simulation.cluster.messages import Packed, unpack
from hushfed.updates.clipping import PartialSum

FAN_OUT = 4
DRIVER = -1

Shares = dict[int, bytes]  # The numbers of the clients that each worker is to train.


class Branch(NamedTuple):
    actor: Any
    workers: list[int]  # That one, and all below it.


@dataclass(frozen=True)
class Children:
    branches: list[Branch]

    def send(self, request: Packed, shares: Shares) -> list[Any]:
        copy = ray.put(request) if self.branches else None
        return [
            actor.train.remote(copy, part)
            for actor, workers in self.branches
            if (part := {worker: shares[worker] for worker in workers if worker in shares})
        ]


def arrivals(calls: list[Any], counted: list[int]) -> Iterator[PartialSum]:
    """The sums that come back, adding to `counted` the workers that are in each.

    A sum and its list of workers are one message, so both arrive or neither does.
    """
    for call in calls:
        try:
            total, workers = ray.get(call)
        except RayError as error:
            raise_if_code_failed(error)
        else:
            counted += workers
            yield PartialSum(**unpack(total))


def arrange(nodes: Mapping[int, str], actors: Mapping[int, Any]) -> dict[int, Children]:
    """Each node's first worker leads the node's others, and the first of `FAN_OUT` more nodes.

    A parent always sorts before its child, so a call left over from an earlier tree cannot
    close a circle of workers that wait for each other.
    """
    on_node = defaultdict(list)
    for worker in sorted(actors, key=lambda worker: (nodes[worker], worker)):
        on_node[nodes[worker]].append(worker)
    rows = [[DRIVER], *on_node.values()]
    below: dict[int, list[Branch]] = {worker: [] for worker in (DRIVER, *actors)}
    for place, (leader, *others) in reversed(list(enumerate(rows))):
        leaders = [row[0] for row in rows[place * FAN_OUT + 1 : (place + 1) * FAN_OUT + 1]]
        for child in (*others, *leaders):
            workers = [child, *(worker for branch in below[child] for worker in branch.workers)]
            below[leader].append(Branch(actors[child], workers))
    return {worker: Children(branches) for worker, branches in below.items()}


def raise_if_code_failed(error: RayError) -> None:
    """An exception in a worker would only come again, unlike the loss of one."""
    if not isinstance(error, RayTaskError) or isinstance(error.cause, RayError):
        return
    if isinstance(error.cause, RunError):
        raise RunError(*error.cause.args) from error
    raise RunError(
        f"A Ray worker failed ({first_line(error.cause)}). Check the model, and that each "
        "node has this machine's packages. Then continue with --resume."
    ) from error
