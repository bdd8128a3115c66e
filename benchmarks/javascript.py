"""The JavaScript client beside the Python one: `make client`, then
`python -m benchmarks.javascript`.

Each figure is one `join --once` from its launch to its end, in a private run on loopback.
"""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomlkit

DIST = Path(__file__).resolve().parents[1] / "clients" / "js" / "dist"
HUSHFED = [sys.executable, "-m", "hushfed"]
CLIENTS = {"node": ["node", str(DIST / "cli.js")], "python": HUSHFED}
ROWS, COLUMNS = 1000, [f"x{number}" for number in range(10)]
SCALED = {"source": "public", "scale": "private", "numeric": COLUMNS}
RANGED = {"source": "public", "ranges": {column: [0, 1] for column in COLUMNS}}
TARGET = {"task": "classification", "target": "y"}
WORKLOADS: dict[str, dict[str, Any]] = {
    "statistics": {"data": {"task": "statistics", "encoding": SCALED}, "scaling": {"rounds": 1}},
    "trees": {
        "data": TARGET | {"encoding": SCALED | {"classes": [0, 1]}},
        "model": {"kind": "trees"},
        "scaling": {"rounds": 1},
    },
    "mlp": {
        "data": TARGET | {"encoding": RANGED | {"classes": [0, 1]}},
        "model": {"kind": "mlp"},
        "aggregation": {"clip": 1.0},
    },
}
COMMON = {
    "purpose": "A benchmark",
    "authorization": "Made-up data",
    "population": {"size": len(CLIENTS)},
    "training": {"sampling": "check-in", "cohort": len(CLIENTS), "rounds": 2},
    "privacy": {"noise_multiplier": 2.0, "delta": 1e-5},
}


def visit(folder: Path, client: str) -> dict[str, float]:
    flags = ["--data", "rows.csv", "--once", "--yes", "--json"]
    began = time.monotonic()
    process = subprocess.Popen(
        [*CLIENTS[client], "join", f"{client}.invite", *flags],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    _, process.returncode, used = os.wait4(process.pid, 0)
    seconds, printed = time.monotonic() - began, process.communicate()[0]
    outcome = json.loads(printed or "{}")
    if outcome.get("reason") != "counted" or outcome["problem"]:
        sys.exit(f"The {client} client did not answer: {outcome}")
    cpu, peak = used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6
    return {"seconds": round(seconds, 2), "cpu_seconds": round(cpu, 2), "peak_mb": round(peak)}


def measure(folder: Path, workload: dict[str, Any]) -> Iterator[dict[str, Any]]:
    (folder / "spec.toml").write_text(tomlkit.dumps(COMMON | workload))
    rng = random.Random(0)
    rows = ([*(round(rng.random(), 4) for _ in COLUMNS), rng.randrange(2)] for _ in range(ROWS))
    lines = (",".join(map(str, row)) for row in ([*COLUMNS, "y"], *rows))
    (folder / "rows.csv").write_text("\n".join(lines))
    quiet: dict[str, Any] = {"cwd": folder, "stdout": subprocess.DEVNULL}
    for client in CLIENTS:
        enrol = ["enrol", "run", "--client", client, "--out", f"{client}.invite"]
        subprocess.run([*HUSHFED, *enrol], check=True, **quiet)
    serve = [*HUSHFED, "serve", "spec.toml", "--out", "run", "--port", "0"]
    with subprocess.Popen(serve, **quiet) as coordinator:
        try:
            while not (folder / "run" / "coordinator" / "address").exists():
                if coordinator.poll() is not None:
                    sys.exit("The coordinator failed.")
                time.sleep(0.1)
            for stage in ["scale"] * ("scaling" in workload) + ["train"]:
                for client in CLIENTS:
                    time.sleep(1)  # For the coordinator to open the round.
                    yield {"stage": stage, "client": client} | visit(folder, client)
        finally:
            coordinator.kill()


def main() -> None:
    sizes = {f.name: len(gzip.compress(f.read_bytes())) for f in (DIST / "browser").iterdir()}
    alone = sizes["index.js"] + sizes["worker.js"]
    print(json.dumps({"gzipped_bytes": alone, "with_the_runtime": sum(sizes.values())}))
    for name, workload in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            for figures in measure(Path(folder), workload):
                print(json.dumps({"workload": name} | figures), flush=True)


if __name__ == "__main__":
    main()
