"""What oversized input costs, and ten times an ordinary job: `python -m benchmarks.limits`.

Each command runs from the command line in a fresh process, imports included, with its address
space and its data each capped at 2 GB. The memory is that process's peak. It needs Linux.
"""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import tomlkit
import xlsxwriter
from numpy.lib import format as npy

from benchmarks.machine import cpu_model

USUAL = {"rows": 4, "columns": 10, "clients": 1000, "rounds": 20}
# A child starts with its parent's peak memory, so a small process stands between.
CAPPED = """
import resource, subprocess, sys, time
for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
    resource.setrlimit(kind, (2 * 10**9,) * 2)
start = time.perf_counter()
done = subprocess.run([sys.executable, "-m", "hushfed", *sys.argv[1:]], capture_output=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(done.returncode, time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss)
"""
COLUMNS = "| result | seconds | processor seconds | MB |\n" + "|---" * 5 + "|"
PRIVACY = {"epsilon": 3.0, "delta": 1e-6}


def write_table(path: Path, clients: int, rows: int, columns: int) -> Path:
    values = np.random.default_rng(0).normal(size=(clients * rows, columns)).round(2)
    table = pl.DataFrame(values).with_columns(
        id=np.arange(len(values)) // rows, y=values[:, 0] + 0.5
    )
    (table.write_csv if path.suffix == ".csv" else table.write_parquet)(path)
    return path


def write_spec(data: Path, **sections: object) -> Path:
    columns = {} if data.suffix == ".npz" else {"client": "id", "target": "y"}
    spec = data.with_name(f"{len(list(data.parent.iterdir()))}.toml")
    spec.write_text(tomlkit.dumps({"data": {"path": str(data), **columns}, **sections}))
    return spec


def oversized(folder: Path) -> Iterator[tuple[str, Path]]:
    for suffix in ("csv", "parquet"):
        wide = write_table(folder / f"wide.{suffix}", 200, 10, 3000)
        yield f"3,000 columns and 2,000 rows, as {suffix}", write_spec(wide)
        private = write_spec(wide, model={"kind": "auto"}, privacy=PRIVACY)
        yield f"3,000 columns as {suffix}, for a private run", private
    with xlsxwriter.Workbook(folder / "long.xlsx") as book:
        book.add_worksheet().write_column(0, 0, ["id", *["x" * 30_000] * 100_000])
    yield "a workbook that repeats one long text", write_spec(folder / "long.xlsx")
    with zipfile.ZipFile(folder / "many.npz", "w") as archive, archive.open("y.npy", "w") as y:
        npy.write_array_header_1_0(
            y, {"descr": "|u1", "fortran_order": False, "shape": (4 * 10**8,)}
        )
    yield "an `.npz` that declares 400 million rows", write_spec(folder / "many.npz")
    letters = pl.DataFrame({"id": range(200_000), "y": 0.5, "letter": "x" * 30_000})
    letters.write_parquet(folder / "long.parquet")
    yield "a Parquet file that repeats one long text", write_spec(folder / "long.parquet")
    (folder / "short.csv").write_text("id,y" + ",x" * 3000 + "\n1,0.5" * 300_000)
    yield "300,000 short rows under 3,000 columns", write_spec(folder / "short.csv")
    (folder / "key.toml").write_text("a." * 30_000 + "a = 1")
    yield "a key of 30,000 parts", folder / "key.toml"
    small = write_table(folder / "small.csv", 200, 4, 4)
    yield "two layers of 20,000", write_spec(small, model={"hidden": [20_000] * 2})
    yield "20,000 layers", write_spec(small, model={"hidden": [2] * 20_000})
    yield "10¹² local epochs", write_spec(small, training={"local_epochs": 10**12})
    for name, more in {"sampled": {}, "correlated": {"noise": "blt"}}.items():
        sections = {"training": {"rounds": 10**6, "cohort": 20}, "aggregation": {"clip": 1.0}}
        yield f"a million {name} rounds", write_spec(small, **sections, privacy=PRIVACY | more)


def measure(name: str, *command: object) -> None:
    figures = subprocess.check_output([sys.executable, "-c", CAPPED, *map(str, command)])
    status, seconds, processor, kibibytes = map(float, figures.split())
    result = {0: "runs", 2: "refused"}.get(int(status), "fails")
    megabytes = kibibytes * 1024 / 1e6
    print(f"| {name} | {result} | {seconds:.1f} | {processor:.1f} | {megabytes:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose name has this")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{cpu_model()}\n\n| `plan` with {COLUMNS}")
        for name, spec in oversized(folder := Path(scratch)):
            if only in name:
                measure(name, "plan", spec)
        print(f"\n| `simulate` at {COLUMNS}")
        for larger in ("", *USUAL):
            size = {key: n * (10 if key == larger else 1) for key, n in USUAL.items()}
            if only in (name := f"ten times the {larger}" if larger else "the usual size"):
                training, model = {"rounds": size.pop("rounds")}, {"kind": "auto"}
                table = write_table(folder / "table.csv", **size)
                spec = write_spec(table, model=model, training=training, privacy=PRIVACY)
                measure(name, "simulate", spec, "--out", spec.with_suffix(""))


if __name__ == "__main__":
    main()
