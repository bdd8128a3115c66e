"""One coordinator on loopback: `python -m benchmarks.deployment crowd`, or `large`.

The coordinator is `hushfed serve` in a process of its own. In `crowd`, the clients are asyncio
tasks of this process: each has its own invitation, credential and TLS connection and speaks the
wire format, but sends a made-up update and trains nothing. In `large`, they are `hushfed join`.
"""

import argparse
import asyncio
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import tomlkit

from benchmarks.machine import cpu_model
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.invitation import Invitation, read_invitation
from hushfed.deployment.tls import client_context

HUSHFED = [sys.executable, "-m", "hushfed"]
OUTPUTS = 10


@dataclass
class Seen:
    rounds: dict[int, float] = field(default_factory=dict)
    retries: int = 0


def start(folder: Path, clients: int, values: int, spec: dict[str, Any]) -> subprocess.Popen[bytes]:
    arrays = {"shape": [values // OUTPUTS - 1], "target_shape": [OUTPUTS]}
    spec |= {"purpose": "A benchmark", "authorization": "Made-up data"}
    spec |= {"data": {"task": "regression", "arrays": arrays}, "population": {"size": clients}}
    spec |= {"aggregation": {"clip": 1.0}, "privacy": {"delta": 1e-6, "noise_multiplier": 2.0}}
    (folder / "spec.toml").write_text(tomlkit.dumps(spec))
    (folder / "clients.csv").write_text("client\n" + "\n".join(map(str, range(clients))))
    quiet: dict[str, Any] = {"cwd": folder, "stdout": subprocess.DEVNULL}
    enrol = ["enrol", "run", "--clients", "clients.csv", "--out", "invitations"]
    subprocess.run([*HUSHFED, *enrol], check=True, **quiet)
    return subprocess.Popen(
        [*HUSHFED, "serve", "spec.toml", "--out", "run", "--port", "0"], **quiet
    )


def usage(process: subprocess.Popen[bytes]) -> dict[str, float]:
    _, status, used = os.wait4(process.pid, 0)
    process.returncode = status
    if status:
        sys.exit(f"{process.args!r} failed.")
    seconds = used.ru_utime + used.ru_stime
    return {"peak_mb": round(used.ru_maxrss * 1024 / 1e6), "cpu_seconds": round(seconds, 1)}


def round_log(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "run/rounds.jsonl").read_text().splitlines()]


async def light_client(
    invitation: Invitation,
    tls: Any,
    update: bytes,
    arriving: asyncio.Semaphore,
    seen: Seen,
) -> None:
    """Notes when each round is announced. Like a real client, it sends again after a fault."""
    url, headers = f"{invitation.current_address()}{wire.ROUTE}", {}
    headers["Authorization"] = f"Bearer {os.urandom(32).hex()}"
    connector = aiohttp.TCPConnector(ssl=tls, keepalive_timeout=5)
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:

        async def send(message: wire.Up, payload: bytes = b"", tries: int = 5) -> wire.Down:
            body = wire.head_of(message, len(payload)) + payload
            for left in reversed(range(tries)):
                try:
                    async with session.post(url, data=body, raise_for_status=True) as got:
                        frame = memoryview(await got.read())
                    break
                except aiohttp.ClientError:
                    if not left:
                        raise
                    seen.retries += 1
            header, _ = wire.lengths(frame[: wire.PREFIX.size])
            return wire.decode(frame[wire.PREFIX.size :][:header], wire.DOWN)

        async with arriving:
            await send(wire.Join(invitation.client, invitation.secret, os.urandom(32)))
        after = wire.Turn(0, 0, 0)
        while not isinstance(task := await send(wire.Poll(after)), wire.Finished):
            if isinstance(task, wire.Invite):
                seen.rounds.setdefault(task.turn.round, time.monotonic())
                await send(wire.Accept(after := task.turn))
            elif isinstance(task, wire.Train):
                await send(wire.Update(after := task.turn), update)
        with suppress(aiohttp.ClientError):
            await send(wire.Accept(task.turn), tries=1)


async def hold(folder: Path, serving: subprocess.Popen[bytes], values: int) -> Seen:
    invitations = [read_invitation(path) for path in (folder / "invitations").iterdir()]
    while invitations[0].current_address() is None:
        if serving.poll() is not None:
            sys.exit("The coordinator did not start.")
        await asyncio.sleep(0.2)
    tls, seen = client_context(invitations[0].certificate, None), Seen()
    update = np.random.default_rng(0).normal(size=values).astype("<f4").tobytes()
    arriving = asyncio.Semaphore(50)
    await asyncio.gather(*(light_client(one, tls, update, arriving, seen) for one in invitations))
    return seen


def crowd(folder: Path, stack: ExitStack, asked: argparse.Namespace) -> dict[str, Any]:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2 * asked.clients + 256), hard))
    training = {"rounds": asked.rounds, "sampling": "fixed", "cohort": asked.cohort}
    values = asked.values or 100_000
    serving = start(folder, asked.clients, values, {"training": training})
    stack.callback(serving.kill)
    seen = asyncio.run(hold(folder, serving, values))
    coordinator, log = usage(serving), round_log(folder)
    times = np.diff(
        sorted(seen.rounds.values())
    )  # From one announcement to the next: all is included.
    return {
        "clients": asked.clients,
        "values": values,
        "rounds": len(log),
        "updates": sum(line["included"] for line in log),
        "lost": sum(line["invited"] - line["included"] for line in log),
        "requests_sent_again": seen.retries,
        "round_seconds": {f"p{p}": round(float(np.percentile(times, p)), 2) for p in (50, 99)},
        "coordinator": coordinator,
    }


def large(folder: Path, stack: ExitStack, asked: argparse.Namespace) -> dict[str, Any]:
    values, rng = asked.values or 125_000_000, np.random.default_rng(0)
    spec = {"training": {"rounds": 1, "lr": 1e-3}, "run": {"engine": "loop"}}
    serving, clients = start(folder, 2, values, spec), []
    stack.callback(serving.kill)
    for name in "01":
        x, y = (rng.random((2, width), "f4") for width in (values // OUTPUTS - 1, OUTPUTS))
        np.savez(folder / f"{name}.npz", x=x, y=y)
        join = ["join", f"invitations/{name}.invite", "--data", f"{name}.npz", "--yes"]
        clients.append(subprocess.Popen([*HUSHFED, *join], cwd=folder, stdout=subprocess.DEVNULL))
        stack.callback(clients[-1].kill)
    used, coordinator, (line,) = list(map(usage, clients)), usage(serving), round_log(folder)
    return {
        "model_mb": round(line["bytes_up"] / line["included"] / 1e6),
        "updates": line["included"],
        "exchange_seconds": line["seconds"],
        "coordinator": coordinator,
        "clients": used,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["crowd", "large"])
    parser.add_argument("--values", type=int, help="in the model: 100,000, or 125 million")
    parser.add_argument("--clients", type=int, default=2000)
    parser.add_argument("--cohort", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=20)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        found = (crowd if asked.case == "crowd" else large)(Path(folder), stack, asked)
    machine = {"cpu": cpu_model(), "cores": os.cpu_count(), "load": round(os.getloadavg()[0], 1)}
    print(json.dumps(found | machine, indent=2))


if __name__ == "__main__":
    main()
