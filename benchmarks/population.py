"""What the population model adds to tiny-clients: `python -m benchmarks.population`."""

import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import hushfed
from benchmarks.machine import cpu_model
from benchmarks.workloads import WORKLOADS
from hushfed.runs.folder import RunFolder
from hushfed.simulation.api import train_in

PASSES = 9
WORKLOAD = replace(WORKLOADS["tiny-clients"], rounds=50)
# Every part of the model is at work, and turns almost nobody away: that would save training.
NEARLY = 1 - 1e-6
DEVICE = {
    **dict.fromkeys(("availability", "charging", "unmetered"), (NEARLY,) * 24),
    **dict.fromkeys(("dropout_download", "dropout_training", "dropout_upload"), 1 - NEARLY),
    **dict.fromkeys(("download_mbps", "upload_mbps", "compute_watts", "radio_watts"), 5.0),
    "battery": [0.5, 1.0],
    "battery_wh": 15.0,
    "spread": 0.3,
}
MODEL = {
    "deadline": 600,
    "interval": 600,
    "require": ["charging", "unmetered"],
    "min_battery": 0.5,
    "devices": {
        "all": DEVICE,
        **{f"speed {n}": {"share": 0.25, "examples_per_second": n} for n in (2, 5, 20, 50)},
    },
}


def seconds_an_update(folder: Path, population: dict[str, object]) -> float:
    """In CPU time, from the first round's start to the last one's end."""
    spec = hushfed.load_spec(folder / "spec.toml", {"population": population})
    marks: list[float] = []
    with TemporaryDirectory(dir=folder) as run:
        _, summary = train_in(
            RunFolder(Path(run)), spec, observe=lambda _: marks.append(time.process_time())
        )
    # The median round, since a few of them also work out ε for the log.
    return float(np.median(np.diff(marks))) * WORKLOAD.rounds / summary.cost.client_updates


def main() -> None:
    with TemporaryDirectory() as path:
        folder = Path(path)
        WORKLOAD.write_data(folder / "data.npz")
        WORKLOAD.write_spec(folder / "spec.toml", folder / "data.npz", run={"threads": 1})
        client, hour = np.divmod(np.arange(WORKLOAD.population * 24), 24)
        trace = {"client": client, "hour": hour, "availability": NEARLY, "battery": 0.8}
        pl.DataFrame(trace).write_parquet(folder / "trace.parquet")
        cases = {"by segment": MODEL, "with a trace": MODEL | {"trace": folder / "trace.parquet"}}
        passes = np.array(
            [[seconds_an_update(folder, p) for p in ({}, *cases.values())] for _ in range(PASSES)]
        )
    plain = np.median(passes[:, 0]) * WORKLOAD.cohort
    print(f"{cpu_model()}; one thread; a round without the model takes {1000 * plain:.1f} ms")
    for name, added in zip(cases, passes[:, 1:].T / passes[:, 0] - 1, strict=True):
        print(f"{name}: {np.median(added):+.1%} ({added.min():+.1%} to {added.max():+.1%})")


if __name__ == "__main__":
    main()
