"""How a round's time and memory change with the population: `python -m benchmarks.scaling`.

A million clients take 9 GB of disk as an `.npz`, and twice that as Parquet with its working copy.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.machine import cpu_model
from benchmarks.processes import SCRATCH, Command, Watched
from benchmarks.workloads import WORKLOADS, Settings, Workload

if TYPE_CHECKING:
    import polars as pl

Turn = dict[str, float]
TURN_ROUNDS, LATE_ROUND = 10, 100
# One round more, since the last also evaluates.
SMALL = replace(WORKLOADS["tiny-clients"], population=10_000, cohort=1_000, rounds=LATE_ROUND + 1)
CHUNK_ROWS = 1 << 17
TIMEOUT_SECONDS = 3600
HEADER = (
    "| format | clients | cohort | start-up, s | round, ms | ratio "
    "| peak, MB | at round 10, MB | at round 100, MB |\n" + "|---" * 9 + "|"
)


def write_npz(workload: Workload, path: Path) -> None:
    """What `Workload.write_data` writes, without ever holding it."""
    rows, generator = workload.population * workload.examples, np.random.default_rng(0)
    y = generator.integers(workload.widths[-1], size=rows)
    np.savez(path, y=y, client=np.arange(rows) // workload.examples)
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, *workload.input_shape)}
    with zipfile.ZipFile(path, "a") as archive, archive.open("x.npy", "w", force_zip64=True) as x:
        np.lib.format.write_array_header_1_0(x, header)
        for start in range(0, rows, CHUNK_ROWS):
            shape = (min(CHUNK_ROWS, rows - start), *workload.input_shape)
            x.write(generator.random(shape, dtype=np.float32).data)


def write_parquet(workload: Workload, path: Path) -> None:
    """The rows are in random order, which is the worst case."""
    import polars as pl
    from polars.io.plugins import register_io_source

    rows, generator = workload.population * workload.examples, np.random.default_rng(0)
    owners = generator.permutation(rows) // workload.examples

    def frame(client: np.ndarray) -> "pl.DataFrame":
        x = generator.random((*workload.input_shape, len(client)), dtype=np.float32)
        y = generator.integers(workload.widths[-1], size=len(client))
        return pl.DataFrame({"client": client, "y": y} | {f"x{i}": v for i, v in enumerate(x)})

    def frames(*_: object) -> Iterator["pl.DataFrame"]:
        return (frame(owners[i : i + CHUNK_ROWS]) for i in range(0, rows, CHUNK_ROWS))

    source = register_io_source(frames, schema=frame(owners[:0]).schema)
    source.sink_parquet(path, compression="snappy")


FORMATS = {"npz": write_npz, "parquet": write_parquet}


def launched(workload: Workload, data: Path, threads: int, holdout: float) -> Watched:
    """The workload in a process of its own, which trains a few rounds in each turn."""
    keys = f"holdout = {holdout}\n"
    keys += 'client = "client"\ntarget = "y"\n' if data.suffix == ".parquet" else ""
    spec = Path(tempfile.mkdtemp(dir=data.parent), "spec.toml")
    run: Settings = {"threads": threads, "evaluate_every": workload.rounds}
    workload.write_spec(spec, data, run=run)
    spec.write_text(spec.read_text().replace("[data]\n", f"[data]\n{keys}"))
    command: Command = [sys.executable, "-m", "benchmarks.scaling", "--simulate", spec]
    return Watched(command, cores=threads)


def simulate(spec: Path) -> None:
    """Train as `hushfed simulate` does. The first turn is the start-up."""
    sys.stdin.readline()
    began, seconds = time.perf_counter(), []
    from hushfed import load_spec
    from hushfed.coordination.progress import Progress
    from hushfed.runs.folder import RunFolder
    from hushfed.simulation.api import train_in

    def note(now: Progress) -> None:
        nonlocal began
        seconds.append(time.perf_counter() - began)
        if now.round % TURN_ROUNDS == 0:
            memory = {"resident": megabytes("VmRSS"), "peak": megabytes("VmHWM")}
            # The median leaves out the rounds that also work out ε.
            print(json.dumps({"seconds": statistics.median(seconds), **memory}), flush=True)
            seconds.clear()
            sys.stdin.readline()
        began = time.perf_counter()

    train_in(RunFolder(spec.with_name("run")), load_spec(spec), observe=note)


def megabytes(field: str) -> float:
    """From the kernel's own count, which misses no peak between two samples."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def table_rows(name: str, clients: int, threads: int, holdout: float) -> Iterator[str]:
    """The two populations take turns, so that a change in the machine's load falls on both."""
    large = replace(SMALL, population=clients)
    SCRATCH.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        files = {w.population: Path(folder, f"{w.population}.{name}") for w in (SMALL, large)}
        for workload in (SMALL, large):
            FORMATS[name](workload, files[workload.population])

        def race(workloads: Sequence[Workload], rounds: int) -> list[tuple[Turn, ...]]:
            with ExitStack() as stack:
                starts = (launched(w, files[w.population], threads, holdout) for w in workloads)
                runs = [stack.enter_context(closing(run)) for run in starts]
                turns = [
                    [json.loads(run.take_turn(TIMEOUT_SECONDS).stdout) for run in runs]
                    for _ in range(1 + rounds // TURN_ROUNDS)
                ]
            return list(zip(*turns, strict=True))

        few, many = race([SMALL, large], LATE_ROUND)
        yield table_row(name, SMALL, few, few)
        yield table_row(name, large, many, few)
        # Once loaded, the formats are alike, so the quicker one to load shows the cohort's effect.
        if name == "npz":
            crowded = replace(large, cohort=10 * large.cohort)
            yield table_row(name, crowded, race([crowded], TURN_ROUNDS)[0], None)


def table_row(
    name: str, workload: Workload, turns: Sequence[Turn], baseline: Sequence[Turn] | None
) -> str:
    pairs = zip(turns[1:], (baseline or turns)[1:], strict=True)
    ratio = statistics.median(own["seconds"] / other["seconds"] for own, other in pairs)
    cells = (
        name,
        f"{workload.population:,}",
        f"{workload.cohort:,}",
        f"{turns[0]['seconds']:.1f}",
        f"{1000 * statistics.median(turn['seconds'] for turn in turns[1:]):.1f}",
        f"{ratio:.2f}" if baseline else "",
        f"{turns[-1]['peak']:,.0f}",
        f"{turns[1]['resident']:,.0f}",
        f"{turns[-1]['resident']:,.0f}" if baseline else "",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--clients", type=int, default=1_000_000, help="the large population")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--holdout", type=float, default=0.0, help="a share of the clients")
    parser.add_argument("--simulate", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.simulate:
        simulate(options.simulate)
        return
    print(f"{cpu_model()}; threads: {options.threads}\n\n{HEADER}")
    for name in options.formats:
        for row in table_rows(name, options.clients, options.threads, options.holdout):
            print(row, flush=True)


if __name__ == "__main__":
    main()
