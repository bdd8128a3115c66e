"""Starts a coordinator, a helper and made-up neighbours on loopback, and serves the page."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import datetime, timedelta
from pathlib import Path
from threading import Thread

import aiohttp
import numpy as np
from aiohttp import web

import hushfed
from hushfed.deployment.tls import client_context

HERE = Path(__file__).resolve().parent
HUSHFED = [sys.executable, "-m", "hushfed"]
NEIGHBOURS = [f"neighbour-{number}" for number in range(1, 8)]
POLICY = "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'; frame-ancestors 'none'"


def write_readings(file: Path, seed: int) -> None:
    rng, hours = np.random.default_rng(seed), np.arange(21 * 24)
    peaks = sum(np.exp(-((hours % 24 - at - rng.normal()) ** 2) / 5) for at in (7, 19))
    kwh = rng.uniform(0.5, 1.5) * (0.2 + peaks) * rng.lognormal(0, 0.25, len(hours))
    times = (datetime(2025, 3, 3) + timedelta(hours=hour) for hour in hours.tolist())
    file.write_text(
        "time,kwh\n" + "".join(f"{t},{k:.3f}\n" for t, k in zip(times, kwh, strict=True))
    )


def wait_for(file: Path, is_alive: Callable[[], bool]) -> None:
    while not file.exists():
        if not is_alive():
            sys.exit("A server of the example failed to start. Its error is above.")
        time.sleep(0.1)


def in_background(function: Callable[..., object], *arguments: object, **options: object) -> Thread:
    thread = Thread(target=function, args=arguments, kwargs=options, daemon=True)
    thread.start()
    return thread


def start_federation(folder: Path, stack: ExitStack) -> None:
    quiet = {"cwd": folder, "stdout": subprocess.DEVNULL}
    helper = stack.enter_context(
        subprocess.Popen([*HUSHFED, "helper", "helper", "--port", "0"], **quiet)
    )
    stack.callback(helper.terminate)
    (folder / "homes.csv").write_text("\n".join(["client", "you", *NEIGHBOURS]))
    enrol = ["enrol", "run", "--clients", "homes.csv", "--out", "invitations"]
    subprocess.run([*HUSHFED, *enrol], check=True, **quiet)
    public, access = (folder / "helper" / name for name in ("helper.json", "coordinator.json"))
    wait_for(public, lambda: helper.poll() is None)  # The helper writes it last.
    coordinator = in_background(
        hushfed.serve, HERE / "forecast.toml", folder / "run", port=0, helper=access, stay=True
    )
    wait_for(folder / "run" / "coordinator" / "address", coordinator.is_alive)
    accepting = {"helper": public, "consent": lambda _: True}
    for seed, name in enumerate(NEIGHBOURS):
        write_readings(readings := folder / f"{name}.csv", seed)
        in_background(hushfed.join, invitation_of(folder, name), readings, **accepting)


def invitation_of(folder: Path, name: str) -> Path:
    return next((folder / "invitations").glob(f"{name}.*"))


async def serve_page(folder: Path) -> None:
    """A browser trusts plain HTTP on loopback, so this server relays to the coordinator."""
    listener = socket.create_server(("127.0.0.1", 0))
    host = f"127.0.0.1:{listener.getsockname()[1]}"
    invitation = json.loads(invitation_of(folder, "you").read_text())
    coordinator = (folder / "run" / "coordinator" / "address").read_text().strip()
    pinned = client_context(invitation["certificate"], None)
    own = {key: invitation[key] for key in ("format", "client", "secret")}
    helper = json.loads((folder / "helper" / "helper.json").read_text())
    setting = {"invitation": own | {"address": f"http://{host}"}, "helper": {"key": helper["key"]}}

    @web.middleware
    async def guard(request: web.Request, handler: aiohttp.typedefs.Handler) -> web.StreamResponse:
        if request.host != host:
            raise web.HTTPForbidden(text=f"Open http://{host}")
        response = await handler(request)
        response.headers["Content-Security-Policy"] = POLICY
        return response

    async def relay(request: web.Request) -> web.Response:
        headers = {
            name: request.headers.get(name, "") for name in ("Authorization", "Content-Type")
        }
        sent = {"data": await request.read(), "headers": headers, "ssl": pinned}
        async with aiohttp.request("POST", f"{coordinator}/exchange", **sent) as reply:
            return web.Response(body=await reply.read(), status=reply.status)

    async def page(request: web.Request) -> web.StreamResponse:
        name = request.match_info["name"] or "index.html"
        return (
            web.json_response(setting) if name == "setting.json" else web.FileResponse(HERE / name)
        )

    async def no_icon(_: web.Request) -> web.Response:
        return web.Response(status=204)

    app = web.Application(middlewares=[guard])
    app.router.add_post("/exchange", relay)
    app.router.add_get(r"/{name:|page\.js|page\.css|setting\.json}", page)
    app.router.add_get("/favicon.ico", no_icon)
    app.router.add_static("/hushfed", HERE.parent / "dist" / "browser")
    runner, stop = web.AppRunner(app, shutdown_timeout=0.1), asyncio.Event()
    await runner.setup()
    await web.SockSite(runner, listener).start()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    print(f"Open http://{host} in a browser on this machine. Ctrl-C ends the example.", flush=True)
    await stop.wait()


def main() -> None:
    if not (HERE / "page.js").exists():
        sys.exit("The page is not built. Run `make example`.")
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        start_federation(folder, stack)
        asyncio.run(serve_page(folder))


if __name__ == "__main__":
    main()
