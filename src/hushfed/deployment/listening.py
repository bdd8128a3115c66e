"""The HTTPS server, on a thread of its own beside the rounds."""

import asyncio
import logging
import resource
import socket
import ssl
from asyncio.sslproto import SSLProtocol
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from threading import Thread
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from hushfed.deployment.exchange import CHUNK, HEAD_SECONDS
from hushfed.errors import InputError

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


class _LeanTls(SSLProtocol):
    """asyncio's own has a buffer of 256 kB, which is 512 MB for 2,000 idle clients."""

    max_size = 1 << 15


class _Door(socket.socket):
    """Turns connections away before they take the descriptors that a checkpoint needs."""

    most = MOST_CONNECTIONS

    def accept(self) -> tuple[socket.socket, Any]:
        connection, peer = super().accept()
        if connection.fileno() >= self.most:  # A new descriptor is always the lowest free one.
            connection.close()
            raise ConnectionAbortedError
        return connection, peer


def bind(host: str, port: int, earlier: int = 0) -> socket.socket:
    """Port 0 takes the `earlier` one where it is free, since invitations name that."""
    if earlier and not port:
        with suppress(InputError):
            return bind(host, earlier)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        door = _Door(fileno=socket.create_server((host, port), family=family).detach())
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
    door.most = min(MOST_CONNECTIONS, soft - SPARE_FILES)
    return door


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
    app: web.Application, door: socket.socket, tls: ssl.SSLContext, idle_seconds: float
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
        lambda: _LeanTls(loop, http(), **options), sock=door, backlog=BACKLOG
    )
    try:
        yield
    finally:
        server.close()
        transports = [each.transport for each in http.connections if each.transport]
        await runner.cleanup()
        for transport in transports:
            transport.abort()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(0.01)
