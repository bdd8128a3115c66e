"""What a check-in costs the coordinator: `python -m benchmarks.check_in`. It needs Linux.

A visit is a new TLS connection, a check-in that gets the model, and an answer of the same size.
The clients are asyncio tasks of this process, and train nothing. The same visits go to a bare
aiohttp handler that moves the same bytes, and to `hushfed serve` with a small and a large roster.
"""

import argparse
import asyncio
import hashlib
import json
import os
import sqlite3
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit
from aiohttp import web

from benchmarks.machine import cpu_model
from hushfed.deployment.coordinator.certificates import made_certificate
from hushfed.deployment.coordinator.registry import FILE, Registry
from hushfed.deployment.protocol import wire
from hushfed.deployment.tls import client_context, server_context
from hushfed.runs.folder import digest

OUTPUTS = 10
AT_ONCE = 8


def credential(client: int) -> bytes:
    return hashlib.sha256(b"%d" % client).digest()


def prepare(folder: Path, enrolled: int, asked: argparse.Namespace) -> None:
    """Every client has joined already. The plan is the same whatever the roster."""
    arrays = {"shape": [asked.values // OUTPUTS - 1], "target_shape": [OUTPUTS]}
    spec = {
        "purpose": "A benchmark",
        "authorization": "Made-up data",
        "data": {"task": "regression", "arrays": arrays},
        "population": {"size": enrolled},
        "training": {"rounds": asked.rounds + 2, "sampling": "check-in", "cohort": asked.cohort},
        "aggregation": {"clip": 1.0},
        "privacy": {"delta": 1e-8, "noise_multiplier": 2.0},
    }
    (folder / "spec.toml").write_text(tomlkit.dumps(spec))
    with closing(Registry(folder / "run")) as registry:
        made_certificate(registry)
    rows = ((str(n), digest(credential(n))) for n in range(enrolled))
    with closing(sqlite3.connect(registry.home / FILE)) as db, db:
        db.execute("PRAGMA cache_size = -500000")
        db.executemany("INSERT INTO clients VALUES (?, NULL, NULL, 'joined', '', ?, NULL)", rows)


def serve_bare(home: Path, values: int) -> None:
    later = wire.head_of(wire.ComeBack("counted", 1.0))
    query = wire.QueryHead(values, "float32", ())
    place = wire.Place("0" * 64, "train", 1, 1.0, 0, bytes(32), 1.0, "0" * 64, None, query)
    model = wire.head_of(place, 4 * values) + bytes(4 * values)

    async def handle(request: web.Request) -> web.Response:
        return web.Response(body=later if len(await request.read()) > values else model)

    async def run() -> None:
        app = web.Application()
        app.router.add_post(wire.ROUTE, handle)
        await (runner := web.AppRunner(app, access_log=None)).setup()
        tls = server_context(home / "certificate.pem", home / "key.pem")
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        (home / "address").write_text(f"https://127.0.0.1:{runner.addresses[0][1]}")
        await asyncio.Event().wait()

    asyncio.run(run())


def cpu_seconds(pid: int, thread: str = "*") -> float:
    files = Path(f"/proc/{pid}/task").glob(f"{thread}/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


class Connection:
    def __init__(self, port: int, tls: ssl.SSLContext, token: str) -> None:
        self._port, self._tls, self._token = port, tls, token

    async def __aenter__(self) -> "Connection":
        self._in, self._out = await asyncio.open_connection("127.0.0.1", self._port, ssl=self._tls)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._out.close()
        with suppress(OSError):
            await self._out.wait_closed()

    async def request(self, line: str, body: bytes = b"") -> bytes:
        head = f"{line} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {self._token}\r\n"
        self._out.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        answer = (await self._in.readuntil(b"\r\n\r\n")).lower()
        return await self._in.readexactly(int(answer.split(b"content-length:")[1].split()[0]))

    async def send(self, message: wire.Up, payload: bytes = b"") -> wire.Down:
        body = wire.head_of(message, len(payload)) + payload
        frame = await self.request(f"POST {wire.ROUTE}", body)
        header, _ = wire.lengths(frame[: wire.PREFIX.size])
        return wire.decode(frame[wire.PREFIX.size :][:header], wire.DOWN)


async def measure(folder: Path, pid: int, enrolled: int, asked: argparse.Namespace) -> Any:
    """`enrolled` is 0 for the bare handler. The first round warms the server up."""
    home = folder / "run" / "coordinator"
    port = int((home / "address").read_text().rpartition(":")[2])
    tls, seconds = client_context((home / "certificate.pem").read_text(), None), list[float]()
    with closing(Registry(folder / "run")) as registry:
        terms = digest((registry.setting("terms") or "").encode())
    update = np.random.default_rng(0).normal(0, 0.001, asked.values).astype("<f4").tobytes()
    room, rng = asyncio.Semaphore(AT_ONCE), np.random.default_rng(0)

    async def visit(client: int) -> None:
        async with room:
            began = time.perf_counter()
            async with Connection(port, tls, credential(client).hex()) as line:
                while not isinstance(place := await line.send(asking), wire.Place):
                    assert isinstance(place, wire.ComeBack) and place.reason == "busy", place
                told = await line.send(wire.Answer(terms, "train", place.round), update)
                assert isinstance(told, wire.ComeBack) and told.reason == "counted", told
            seconds.append(time.perf_counter() - began)

    async def one_round() -> None:
        clients = rng.choice(enrolled or asked.cohort, asked.cohort, replace=False)
        await asyncio.gather(*map(visit, clients.tolist()))

    asking = wire.CheckIn(terms, {"train": 1})
    await one_round()
    await asyncio.sleep(1)
    seconds.clear()
    began, before, closing_before = (
        time.perf_counter(),
        cpu_seconds(pid),
        cpu_seconds(pid, str(pid)),
    )
    for _ in range(asked.rounds):
        await one_round()
    elapsed = time.perf_counter() - began
    await asyncio.sleep(0.5)
    found = {
        "visits_a_second": round(len(seconds) / elapsed),
        "p99_ms": round(1e3 * float(np.percentile(seconds, 99)), 1),
        "cpu_ms_a_visit": round(1e3 * (cpu_seconds(pid) - before) / len(seconds), 3),
    }
    if enrolled:  # The main thread does nothing but close one round and open the next.
        closes = cpu_seconds(pid, str(pid)) - closing_before
        found["cpu_ms_a_close"] = round(1e3 * closes / asked.rounds, 2)
        async with Connection(port, tls, (home / "operator-token").read_text()) as line:
            before = cpu_seconds(pid)
            for _ in range(200):
                assert b"hushfed_round" in await line.request("GET /metrics")
        found["cpu_ms_for_metrics"] = round(1e3 * (cpu_seconds(pid) - before) / 200, 3)
    return found


def case(enrolled: int, asked: argparse.Namespace) -> Any:
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name), enrolled or asked.cohort, asked)
        home = folder / "run" / "coordinator"
        served = ["hushfed", "serve", f"{name}/spec.toml", "--out", f"{name}/run", "--port", "0"]
        bare = ["benchmarks.check_in", "--bare", str(home), "--values", str(asked.values)]
        command = [sys.executable, "-m", *(served if enrolled else bare)]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
            try:
                while not (home / "address").exists():
                    if server.poll() is not None:
                        sys.exit("The server did not start.")
                    time.sleep(0.2)
                return asyncio.run(measure(folder, server.pid, enrolled, asked))
            finally:
                server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=10_000)
    parser.add_argument("--cohort", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--enrolled", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--bare", type=Path, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.bare:
        return serve_bare(asked.bare, asked.values)
    for enrolled in (0, *asked.enrolled):
        print(json.dumps({"enrolled": enrolled or "bare"} | case(enrolled, asked)), flush=True)
    machine = {"cpu": cpu_model(), "cores": os.cpu_count(), "load": round(os.getloadavg()[0], 1)}
    return print(json.dumps(machine))


if __name__ == "__main__":
    main()
