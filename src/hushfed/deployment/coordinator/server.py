"""The HTTPS server, on a thread of its own beside the rounds: certificate, port and routes."""

import asyncio
import ipaddress
import logging
import resource
import socket
import ssl
from asyncio.sslproto import SSLProtocol
from collections.abc import AsyncIterator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any
from weakref import WeakSet

from aiohttp import web
from aiohttp.http import HttpProcessingError

from hushfed.deployment.coordinator.certificates import (
    made_certificate,
    read_certificates,
)
from hushfed.deployment.coordinator.check_in import RehearsalNumbers
from hushfed.deployment.coordinator.exchange import CHUNK, HEAD_SECONDS, Exchange, Offer
from hushfed.deployment.coordinator.hub import Hub
from hushfed.deployment.coordinator.origins import add_exchange
from hushfed.deployment.coordinator.places import Places
from hushfed.deployment.coordinator.registry import Registry
from hushfed.deployment.coordinator.round_store import RoundStore
from hushfed.deployment.coordinator.status import RunStatus, StatusPage
from hushfed.deployment.protocol.invitation import ADDRESS_FILE, parse_address
from hushfed.deployment.tls import server_context
from hushfed.errors import InputError
from hushfed.runs.folder import write_atomically
from hushfed.spec.schema import Deployment, Spec

FORGET_EVERY = 600.0
MOST_CONNECTIONS = 16_384
SPARE_FILES = 128
BACKLOG = 2048

# A stranger's broken request is not worth a traceback, nor a record of where it came from.
LOG = logging.getLogger(__name__)
LOG.addFilter(
    lambda record: (
        not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | OSError))
    )
)


@dataclass(frozen=True, kw_only=True)
class ListenAddress:
    host: str = "127.0.0.1"
    port: int = 0
    certificate: Path | None = None
    key: Path | None = None


@contextmanager
def hosted(
    spec: Spec,
    listen: ListenAddress,
    registry: Registry,
    offer: Offer,
    status: RunStatus,
    store: RoundStore | None = None,
) -> Iterator[tuple[Hub, Places | None, str]]:
    """The hub, the places where there is a `store`, and this machine's address for them."""
    timers, file = spec.deployment or Deployment(), registry.home / ADDRESS_FILE
    registry.set("log_days", timers.log_days)
    earlier = parse_address(file.read_text().strip()).port if file.exists() else None
    tls = _tls(listen, registry)
    with (
        closing(bind(listen.host, listen.port, earlier or 0)) as port,
        closing(Registry(*registry.folders)) as own,  # A registry is for one thread.
        loop_thread() as loop,
    ):
        hub, (address, is_local) = Hub(timers, loop), _address_of(port)
        places = Places(hub, store, RehearsalNumbers(spec, own)) if store else None

        @asynccontextmanager
        async def site() -> AsyncIterator[None]:
            app, exchange = (
                web.Application(),
                Exchange(hub, places, own, offer, status.count_refusal),
            )
            app.add_routes(StatusPage(status, hub, own, spec).routes())
            add_exchange(app, exchange.handle, timers.origins)
            forgetting = asyncio.create_task(_keep_forgetting(own))
            async with listening(app, port, tls, timers.idle_seconds):
                yield
            forgetting.cancel()

        with entered_on(loop, site()):
            registry.set("bound", "" if is_local else address)
            write_atomically(file, f"{address}\n".encode())
            yield hub, places, address


def _tls(listen: ListenAddress, registry: Registry) -> ssl.SSLContext:
    made, own = made_certificate(registry), listen.certificate
    certificate, key = (own, listen.key or own) if own else made
    served, context = read_certificates(certificate)[0], server_context(certificate, key)
    pinned = registry.setting("certificate") or made[0].read_text()
    if served != pinned and registry.setting("pinning"):
        raise InputError(
            "The invitations pin another certificate, so their clients would refuse this one. "
            "Serve with that one. Or, in a new folder, enrol after `serve` or with --authority."
        )
    registry.set("certificate", served)
    return context


def _address_of(port: socket.socket) -> tuple[str, bool]:
    host, number = port.getsockname()[:2]
    if (ip := ipaddress.ip_address(host)).is_unspecified:
        ip = ipaddress.ip_address("127.0.0.1" if ip.version == 4 else "::1")
    return f"https://{ip if ip.version == 4 else f'[{ip}]'}:{number}", ip.is_loopback


async def _keep_forgetting(registry: Registry) -> None:
    while True:
        await asyncio.sleep(FORGET_EVERY)
        registry.forget_old_events()


class _LeanTls(SSLProtocol):
    """asyncio's own has a buffer of 256 kB, which is 512 MB for 2,000 idle clients."""

    max_size = 1 << 15


class _Listener(socket.socket):
    """Turns connections away before they take the descriptors that a checkpoint needs."""

    def __init__(self, fileno: int) -> None:
        super().__init__(fileno=fileno)
        self.most, self._accepted = MOST_CONNECTIONS, WeakSet[socket.socket]()

    def accept(self) -> tuple[socket.socket, Any]:
        connection, peer = super().accept()
        if connection.fileno() >= self.most:  # A new descriptor is always the lowest free one.
            connection.close()
            raise ConnectionAbortedError
        self._accepted.add(connection)
        return connection, peer

    def hang_up(self) -> None:
        """Also on those in their handshake, who would otherwise wait for their own timeout."""
        for connection in list(self._accepted):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def bind(host: str, port: int, earlier: int = 0) -> _Listener:
    """Port 0 takes the `earlier` one where it is free, since invitations name that."""
    if earlier and not port:
        with suppress(InputError):
            return bind(host, earlier)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = _Listener(fileno=socket.create_server((host, port), family=family).detach())
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {host}, port {port} ({error}). Change --host or --port."
        ) from None
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = MOST_CONNECTIONS + SPARE_FILES
        wanted = max(soft, wanted if hard == resource.RLIM_INFINITY else min(wanted, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    listener.most = min(MOST_CONNECTIONS, soft - SPARE_FILES)
    return listener


@contextmanager
def loop_thread() -> Iterator[asyncio.AbstractEventLoop]:
    loop = asyncio.new_event_loop()
    thread = Thread(target=loop.run_forever, name="hushfed-https", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def entered_on(
    loop: asyncio.AbstractEventLoop, context: AbstractAsyncContextManager[None]
) -> Iterator[None]:
    asyncio.run_coroutine_threadsafe(context.__aenter__(), loop).result()
    try:
        yield
    finally:
        asyncio.run_coroutine_threadsafe(context.__aexit__(None, None, None), loop).result()


@asynccontextmanager
async def listening(
    app: web.Application, listener: _Listener, tls: ssl.SSLContext, idle_seconds: float
) -> AsyncIterator[None]:
    patience = min(HEAD_SECONDS, idle_seconds)
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=LOG,
        handler_cancellation=True,
        auto_decompress=False,
        keepalive_timeout=patience,  # It covers the wait for a request's headers too.
        lingering_time=1.0,
        read_bufsize=CHUNK,
        max_headers=32,
        max_field_size=2048,
        shutdown_timeout=0.2,
    )
    await runner.setup()
    loop, http = asyncio.get_running_loop(), runner.server
    assert http

    timeouts = dict.fromkeys(("ssl_handshake_timeout", "ssl_shutdown_timeout"), patience)
    options: dict[str, Any] = {"sslcontext": tls, "waiter": None, "server_side": True, **timeouts}
    server = await loop.create_server(
        lambda: _LeanTls(loop, http(), **options), sock=listener, backlog=BACKLOG
    )
    try:
        yield
    finally:
        server.close()
        transports = [each.transport for each in http.connections if each.transport]
        await runner.cleanup()
        for transport in transports:
            transport.abort()
        listener.hang_up()
        await asyncio.sleep(0)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(0.01)
