"""The driver's side of a round on Ray."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
from ray.exceptions import RayError

from hushfed.data.clients import Clients, Indices
from hushfed.errors import RunError, first_line
from hushfed.rounds.algorithm import Request
from hushfed.rounds.client import ClientSide
from hushfed.simulation.cluster.crew import Crew, free_seats
from hushfed.simulation.cluster.messages import pack_code, pack_request
from hushfed.simulation.cluster.session import session
from hushfed.simulation.cluster.tree import arrivals
from hushfed.simulation.threads import usable_cores
from hushfed.spec.schema import Run
from hushfed.updates.clipping import PartialSum, Uploads

TRIES = 4


@dataclass(frozen=True)
class RayWorkers:
    crew: Crew

    in_process = False

    def sum(self, request: Request, blocks: list[Indices]) -> PartialSum:
        parts = self._parts(request, np.concatenate(blocks)) if blocks else ()
        return PartialSum.of(request.query.length, parts)

    def uploads(self, request: Request, blocks: list[Indices]) -> Iterator[Uploads]:
        raise ValueError("Ray's workers return sums alone")

    def _parts(self, request: Request, members: Indices) -> Iterator[PartialSum]:
        """Each try asks only for the clients who are in no sum so far, so none counts twice."""
        for tried in range(TRIES):
            if tried:
                self.crew.replace_lost()
            shares = self.crew.shares(members)
            counted: list[int] = []
            yield from arrivals(self.crew.children.send(pack_request(request), shares), counted)
            if not (missing := sorted(shares.keys() - counted)):
                return
            members = np.frombuffer(b"".join(shares[worker] for worker in missing), np.int64)
        raise RunError(
            f"Round {request.round} lost a Ray worker {TRIES} times. The usual cause is too "
            "little memory: add nodes or lower run.threads. Then continue with --resume."
        )


@contextmanager
def ray_workers(side: ClientSide, clients: Clients, run: Run) -> Iterator[RayWorkers]:
    code = pack_code(side)
    with session(run.address, run.threads or usable_cores()):
        try:
            with closing(Crew(code, clients)) as crew:
                crew.staff(free_seats(run.threads))
                yield RayWorkers(crew)
        except RayError as error:
            raise RunError(
                f"Ray failed ({first_line(error)}). Check the cluster, then continue with --resume."
            ) from error
