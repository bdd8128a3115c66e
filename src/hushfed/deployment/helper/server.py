"""`hushfed helper`: an HTTPS server that answers its coordinator's batches."""

import asyncio
import hmac
import ipaddress
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from aiohttp import web
from msgspec.structs import asdict

from hushfed.deployment.helper import files
from hushfed.deployment.helper.state import HelperState
from hushfed.deployment.protocol.invitation import parse_address
from hushfed.deployment.protocol.storage import alone_in, make_private_folder, write_secret
from hushfed.deployment.tls import self_signed, server_context
from hushfed.errors import InputError
from hushfed.runs.folder import FORMAT, write_record
from hushfed.secagg.helper import MOST_BATCH, SEALED_SEED_BYTES, BadSeeds, Batch
from hushfed.secagg.messages import PeerError

MOST_BYTES = MOST_BATCH * SEALED_SEED_BYTES + (1 << 16)


def run_helper(
    folder: Path, host: str, port: int, address: str | None, tell: Callable[[str], None]
) -> files.HelperFile:
    """Until SIGINT or SIGTERM. `address` is where the coordinator reaches it, if not at `host`."""
    address = address and parse_address(address).geturl()
    make_private_folder(folder)
    with (
        alone_in(folder, "helper"),
        closing(HelperState(folder)) as state,
        closing(_listen(host, port, folder / files.PUBLIC_FILE)) as listener,
    ):
        certificate, key = self_signed(folder, "hushfed helper")
        tls = server_context(certificate, key)
        public = files.HelperFile(
            format=FORMAT,
            address=address or _address_of(listener),
            key=state.key,
            certificate=certificate.read_text(),
        )
        access = files.CoordinatorFile(**asdict(public), token=state.token)
        write_secret(folder / files.COORDINATOR_FILE, access)
        write_record(folder / files.PUBLIC_FILE, public)
        tell(
            f"Helping at {public.address}. Give {folder / files.COORDINATOR_FILE} to the "
            f"coordinator alone, and {folder / files.PUBLIC_FILE} to the clients yourself."
        )
        app = _application(state, tell)
        web.run_app(app, sock=listener, ssl_context=tls, print=None, access_log=None)
    return public


def _application(state: HelperState, tell: Callable[[str], None]) -> web.Application:
    async def answer(request: web.Request) -> web.Response:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, f"Bearer {state.token.hex()}".encode()):
            raise web.HTTPUnauthorized(text="The token is not this helper's.")
        if request.method == "GET":  # A coordinator tries its token before it charges a round.
            return web.Response(status=204)
        try:
            batch = msgspec.msgpack.decode(await request.read(), type=Batch)
            reply = await asyncio.to_thread(state.answer, batch)
        except (PeerError, msgspec.DecodeError, UnicodeDecodeError) as error:
            tell(f"Refused: {error}")
            raise web.HTTPConflict(text=str(error)[:300]) from None
        tell(_log_line(batch, len(reply.places) if isinstance(reply, BadSeeds) else 0))
        return web.Response(body=msgspec.msgpack.encode(reply), content_type=files.MEDIA_TYPE)

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    app = web.Application(client_max_size=MOST_BYTES)
    app.router.add_get(files.BATCH_ROUTE, answer, allow_head=False)
    app.router.add_post(files.BATCH_ROUTE, answer)
    app.router.add_get(files.HEALTH_ROUTE, health)
    return app


def _log_line(batch: Batch, bad: int) -> str:
    round_, seeds = batch.round, len(batch.seeds) // SEALED_SEED_BYTES
    place = f"Run {round_.terms.run[:4].hex()}, stage {round_.stage}, round {round_.number}"
    if bad:
        return f"{place}: named {bad:,} bad seeds of {seeds:,}."
    noise = round_.agreed.multiplier
    return f"{place}: summed {seeds:,} masks, {f'with noise {noise:.4g}' if noise else 'no noise'}."


def _listen(host: str, port: int, public: Path) -> socket.socket:
    """Port 0 takes the earlier one where it is free, since the coordinator's file names that."""
    if not port and public.exists():
        with suppress(InputError):
            if earlier := parse_address(files.read_helper(public).address).port:
                return _listen(host, earlier, public)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {host}, port {port} ({error}). Change --host or --port."
        ) from None


def _address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if ":" in host else "127.0.0.1"
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
