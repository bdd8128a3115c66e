"""The driver's side of a round on Ray."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
from ray.exceptions import RayError

from hushfed.data.clients import Clients, Indices
from hushfed.errors import RunError, first_line
from hushfed.rounds.client import ClientHalf
from hushfed.rounds.fleet import Train, at_once
from hushfed.simulation.cluster.crew import Crew, free_seats
from hushfed.simulation.cluster.packing import pack, pack_code
from hushfed.simulation.cluster.session import session
from hushfed.simulation.cluster.tree import arrivals
from hushfed.simulation.threads import usable_cores
from hushfed.spec.schema import Run
from hushfed.updates.bounding import Tally, Uploads

TRIES = 4


@dataclass(frozen=True)
class RayWorkers:
    crew: Crew

    prepare, spare = staticmethod(at_once), None

    def train(self, request: Train, blocks: list[Indices]) -> Tally:
        tallies = self._tallies(request, np.concatenate(blocks)) if blocks else ()
        return Tally.sum(len(request.params), tallies)

    def uploads(self, request: Train, blocks: list[Indices]) -> Iterator[Uploads]:
        raise ValueError("Ray's workers return sums alone")

    def _tallies(self, request: Train, members: Indices) -> Iterator[Tally]:
        """Each try asks only for the clients who are in no sum so far, so none counts twice."""
        for tried in range(TRIES):
            if tried:
                self.crew.replace_lost()
            shares = self.crew.shares(members)
            counted: list[int] = []
            yield from arrivals(self.crew.children.send(pack(request), shares), counted)
            if not (missing := sorted(shares.keys() - counted)):
                return
            members = np.frombuffer(b"".join(shares[worker] for worker in missing), np.int64)
        raise RunError(
            f"Round {request.round} lost a Ray worker {TRIES} times. The usual cause is too "
            "little memory: add nodes or lower run.threads. Then continue with --resume."
        )


@contextmanager
def ray_workers(half: ClientHalf, clients: Clients, run: Run) -> Iterator[RayWorkers]:
    code = pack_code(half)
    with session(run.address, run.threads or usable_cores()):
        try:
            with closing(Crew(code, clients)) as crew:
                crew.staff(free_seats(run.threads))
                yield RayWorkers(crew)
        except RayError as error:
            raise RunError(
                f"Ray failed ({first_line(error)}). Check the cluster, then continue with --resume."
            ) from error
