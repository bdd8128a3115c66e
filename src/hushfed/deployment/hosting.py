"""Puts a run on the network: certificate, port and routes."""

import asyncio
import ipaddress
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from socket import socket
from ssl import SSLContext

from aiohttp import web

from hushfed.deployment import wire
from hushfed.deployment.certificates import made_certificate, read_certificates, server_context
from hushfed.deployment.exchange import Exchange, Offer
from hushfed.deployment.hub import Hub
from hushfed.deployment.invitation import ADDRESS_FILE, parse_address
from hushfed.deployment.listening import bind, entered_on, listening, loop_thread
from hushfed.deployment.monitoring import Board, Monitor
from hushfed.deployment.registry import Registry
from hushfed.errors import InputError
from hushfed.runs.folder import write_atomically
from hushfed.spec.schema import Deployment, Spec

FORGET_EVERY = 600.0


@dataclass(frozen=True, kw_only=True)
class Door:
    host: str = "127.0.0.1"
    port: int = 0
    certificate: Path | None = None
    key: Path | None = None


@contextmanager
def hosted(
    spec: Spec, door: Door, registry: Registry, offer: Offer, board: Board
) -> Iterator[tuple[Hub, str]]:
    """The hub, and the address at which this machine reaches it."""
    timers, file = spec.deployment or Deployment(), registry.home / ADDRESS_FILE
    registry.set("log_days", timers.log_days)
    earlier = parse_address(file.read_text().strip()).port if file.exists() else None
    tls = _tls(door, registry)
    with closing(bind(door.host, door.port, earlier or 0)) as port, loop_thread() as loop:
        hub, (address, is_local) = Hub(timers, loop), _address_of(port)

        @asynccontextmanager
        async def site() -> AsyncIterator[None]:
            with closing(Registry(registry.home.parent)) as own:  # SQLite's are for one thread.
                app, exchange = web.Application(), Exchange(hub, own, offer, board.count_refusal)
                app.add_routes(Monitor(board, hub, own, spec).routes())
                app.add_routes([web.post(wire.ROUTE, exchange.handle)])
                forgetting = asyncio.create_task(_keep_forgetting(own))
                async with listening(app, port, tls, timers.idle_seconds):
                    yield
                forgetting.cancel()

        with entered_on(loop, site()):
            registry.set("bound", "" if is_local else address)
            write_atomically(file, f"{address}\n".encode())
            yield hub, address


def _tls(door: Door, registry: Registry) -> SSLContext:
    made, own = made_certificate(registry), door.certificate
    certificate, key = (own, door.key or own) if own else made
    served, context = read_certificates(certificate)[0], server_context(certificate, key)
    pinned = registry.setting("certificate") or made[0].read_text()
    if served != pinned and registry.setting("pinning"):
        raise InputError(
            "The invitations pin another certificate, so their clients would refuse this one. "
            "Serve with that one. Or, in a new folder, enrol after `serve` or with --authority."
        )
    registry.set("certificate", served)
    return context


def _address_of(port: socket) -> tuple[str, bool]:
    host, number = port.getsockname()[:2]
    if (ip := ipaddress.ip_address(host)).is_unspecified:
        ip = ipaddress.ip_address("127.0.0.1" if ip.version == 4 else "::1")
    return f"https://{ip if ip.version == 4 else f'[{ip}]'}:{number}", ip.is_loopback


async def _keep_forgetting(registry: Registry) -> None:
    while True:
        await asyncio.sleep(FORGET_EVERY)
        registry.forget_old_events()
