"""Picks where the clients train: on this process's threads, or on Ray."""

from contextlib import AbstractContextManager

from hushfed.data.clients import Clients
from hushfed.rounds.client import ClientHalf
from hushfed.simulation.cluster.environment import variables
from hushfed.simulation.fleet import Workers
from hushfed.simulation.threads import thread_workers
from hushfed.spec.extras import require_extra
from hushfed.spec.schema import Spec


def open_workers(spec: Spec, half: ClientHalf, clients: Clients) -> AbstractContextManager[Workers]:
    if spec.run.backend == "local":
        return thread_workers(half, clients, spec.run.threads)
    require_extra("ray", 'run.backend = "ray"')
    with variables():  # Importing Ray sets some.
        from hushfed.simulation.cluster.driver import ray_workers
    return ray_workers(half, clients, spec.run)
