"""What oversized input costs, and ten times an ordinary job: `python -m benchmarks.limits`.

Each command runs in a process that is forked after the imports. The time is processor time, and
the memory is that process's peak, with the imported libraries that it touches.
"""

import argparse
import contextlib
import io
import multiprocessing
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import tomlkit
import xlsxwriter
from numpy.lib import format as npy

from benchmarks.loading import peak_bytes
from benchmarks.machine import cpu_model
from hushfed.cli import run

USUAL = {"rows": 4, "columns": 10, "clients": 1000, "rounds": 20}
IMPORTS = ["hushfed.simulation.api", "hushfed.data.readers", "dp_accounting"]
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
    with xlsxwriter.Workbook(folder / "long.xlsx") as book:
        book.add_worksheet().write_column(0, 0, ["id", *["x" * 30_000] * 100_000])
    yield "a workbook that repeats one long text", write_spec(folder / "long.xlsx")
    with zipfile.ZipFile(folder / "many.npz", "w") as archive, archive.open("y.npy", "w") as y:
        npy.write_array_header_1_0(
            y, {"descr": "|u1", "fortran_order": False, "shape": (4 * 10**8,)}
        )
    yield "an `.npz` that declares 400 million rows", write_spec(folder / "many.npz")
    (folder / "key.toml").write_text("a." * 30_000 + "a = 1")
    yield "a key of 30,000 parts", folder / "key.toml"
    small = write_table(folder / "small.csv", 200, 4, 4)
    yield "two layers of 20,000", write_spec(small, model={"hidden": [20_000] * 2})
    yield "20,000 layers", write_spec(small, model={"hidden": [2] * 20_000})
    yield "10¹² local epochs", write_spec(small, training={"local_epochs": 10**12})
    for name, more in {"sampled": {}, "correlated": {"noise": "blt"}}.items():
        sections = {"training": {"rounds": 10**6, "cohort": 20}, "aggregation": {"clip": 1.0}}
        yield f"a million {name} rounds", write_spec(small, **sections, privacy=PRIVACY | more)


def measure(*command: object) -> tuple[int, float, float]:
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        status = run(list(map(str, command)))
    return status, time.process_time() - start, peak_bytes() / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose name has this")
    only = parser.parse_args().only
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTS)
    with tempfile.TemporaryDirectory() as scratch, context.Pool(1, maxtasksperchild=1) as pool:
        print(f"{cpu_model()}\n\n| `plan` with | result | seconds | MB |\n" + "|---" * 4 + "|")
        for name, spec in oversized(folder := Path(scratch)):
            if only in name:
                status, seconds, megabytes = pool.apply(measure, ("plan", spec))
                result = {0: "plans", 2: "refused"}.get(status, "fails")
                print(f"| {name} | {result} | {seconds:.1f} | {megabytes:.0f} |", flush=True)
        print("\n| `simulate` at | seconds | MB |\n" + "|---" * 3 + "|")
        for larger in ("", *USUAL):
            size = {key: n * (10 if key == larger else 1) for key, n in USUAL.items()}
            if only in (name := f"ten times the {larger}" if larger else "the usual size"):
                training, model = {"rounds": size.pop("rounds")}, {"kind": "auto"}
                table = write_table(folder / "table.csv", **size)
                spec = write_spec(table, model=model, training=training, privacy=PRIVACY)
                command = ("simulate", spec, "--out", spec.with_suffix(""))
                status, seconds, megabytes = pool.apply(measure, command)
                assert status == 0
                print(f"| {name} | {seconds:.1f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
