"""What ten times the rows cost to load: `python -m benchmarks.loading`.

Each load runs in a process of its own, after a tiny one that pays for the imports. The time is
processor time, and the memory is the rise of the process's peak.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks.machine import cpu_model
from hushfed.data.dataset import load_dataset
from hushfed.spec.loading import load_spec

ROWS_A_CLIENT = 500
NUMBERS = 6
BY_TIME = {"time": "time", "holdout_by": "time"}
# The file's name, the share of --rows that it starts at, and further keys of [data].
CASES: dict[str, tuple[str, float, dict[str, Any]]] = {
    "CSV": ("rows.csv", 1, {}),
    "CSV with decimal commas, held out by dd.mm.yyyy": ("german.csv", 1, BY_TIME),
    "Parquet": ("rows.parquet", 1, {}),
    "Parquet, windows of 99": ("rows.parquet", 1, {"time": "time", "window": {"length": 99}}),
    "folder, 500 rows a CSV": ("folder", 1, {"client": None}),
    "workbook": ("rows.xlsx", 0.1, {}),
}


def write(path: Path, rows: int) -> None:
    rng, row = np.random.default_rng(0), np.arange(rows)
    frame = pl.DataFrame(
        {
            "home": np.char.add("h", (row // ROWS_A_CLIENT).astype(str)),
            "time": np.datetime64("2024-01-31T20:00", "ms") + row * np.timedelta64(1, "m"),
            "tariff": rng.choice(["flat", "night", "peak"], rows),
            **{f"x{i}": rng.normal(size=rows).round(4) for i in range(NUMBERS)},
            "load": rng.random(rows).round(4),
        }
    )
    path.parent.mkdir(exist_ok=True)
    if path.name == "german.csv":
        frame.write_csv(path, separator=";", decimal_comma=True, datetime_format="%d.%m.%Y %H:%M")
    elif path.name == "folder":
        path.mkdir()
        for (home,), own in frame.partition_by("home", as_dict=True, include_key=False).items():
            own.write_csv(path / f"{home}.csv")
    else:
        writers: dict[str, Any] = {".csv": frame.write_csv, ".xlsx": frame.write_excel}
        writers.get(path.suffix, frame.write_parquet)(path)


def peak_bytes() -> int:
    """Not getrusage, whose peak a new process inherits from its parent."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(case: str, tiny: str, path: str) -> None:
    features = ["tariff", *(f"x{i}" for i in range(NUMBERS))]
    data = {"client": "home", "target": "load", "features": features, "holdout": 0.2}
    warm_up, spec = (load_spec({"data": data | CASES[case][2] | {"path": p}}) for p in (tiny, path))
    load_dataset(warm_up)
    before, start = peak_bytes(), time.process_time()
    load_dataset(spec)
    print(json.dumps([time.process_time() - start, (peak_bytes() - before) / 1e6]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="the smaller of the two sizes")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(*arguments.measure)
        return
    print(f"{cpu_model()}\n")
    print("| data | rows | seconds | MB | ten times the rows: seconds | MB |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for case, (name, share, _) in CASES.items():
            sizes = (3 * ROWS_A_CLIENT, *(round(arguments.rows * share * n) for n in (1, 10)))
            paths = [Path(scratch, str(rows), name) for rows in sizes]
            for path, rows in zip(paths, sizes, strict=True):
                if not path.exists():
                    write(path, rows)
            command = [sys.executable, "-m", "benchmarks.loading", "--measure", case, str(paths[0])]
            (seconds, megabytes), (more_seconds, more_megabytes) = (
                json.loads(subprocess.check_output([*command, str(path)])) for path in paths[1:]
            )
            print(
                f"| {case} | {sizes[1]:,} | {seconds:.2f} | {megabytes:.0f} "
                f"| {more_seconds:.2f} ({more_seconds / seconds:.1f}×) "
                f"| {more_megabytes:.0f} ({more_megabytes / megabytes:.1f}×) |",
                flush=True,
            )


if __name__ == "__main__":
    main()
