"""The workloads on a GPU, beside the processor and a plain loop: `python -m benchmarks.gpu`."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import hushfed
from benchmarks.machine import available_cores, cpu_model
from benchmarks.processes import SCRATCH
from benchmarks.trainers.plain import PlainLoop
from benchmarks.workloads import BY_CLIENT, WORKLOADS, Settings, Workload

PASSES = 3
PLAIN_SECONDS = 0.5


def simulated(workload: Workload, data: Path, run: Settings) -> float:
    workload.write_spec(spec := data.with_suffix(".toml"), data, run=run)
    cost = hushfed.simulate(spec).summary["cost"]
    return float(cost["client_updates"] / cost["train_seconds"])


def plain(loop: PlainLoop) -> float:
    updates, started = 0, time.perf_counter()
    while time.perf_counter() - started < PLAIN_SECONDS:
        updates += loop.train_round(loop.workload.cohort)
        torch.cuda.synchronize()
    return updates / (time.perf_counter() - started)


def row(workload: Workload, data: Path) -> list[str]:
    on_gpu = partial(simulated, workload, data, {"device": "cuda"})
    torch.cuda.reset_peak_memory_stats()
    on_gpu()  # Loads CUDA's libraries.
    peak = torch.cuda.max_memory_allocated()
    lanes: list[Callable[[], float]] = [
        partial(plain, PlainLoop(workload, data, "cuda")),
        partial(simulated, replace(workload, rounds=workload.rounds // 4), data, {"threads": 1}),
        partial(simulated, workload, data, {}),
        on_gpu,
    ]
    passes = [[lane() for lane in lanes] for _ in range(PASSES)]
    rates = [f"{statistics.median(rates):,.0f}" for rates in zip(*passes, strict=True)]
    ratio = statistics.median(one[-1] / one[0] for one in passes)
    return [workload.name, *rates, f"{ratio:.3g}", f"{peak / 1e6:,.0f}"]


def main() -> None:
    print(f"{torch.cuda.get_device_name()}; {cpu_model()}; torch {torch.__version__}\n")
    columns = ["plain loop, GPU", "hushfed, 1 core", f"{available_cores()} cores", "GPU"]
    print("| workload | " + " | ".join(columns) + " | × plain | GPU's peak, MB |")
    print("|---" + "|--:" * 6 + "|")
    SCRATCH.mkdir(exist_ok=True)
    tempfile.tempdir = str(SCRATCH)  # The system's may be in memory, where durable writes are free.
    for workload in map(WORKLOADS.__getitem__, BY_CLIENT):
        with tempfile.TemporaryDirectory() as folder:
            workload.write_data(data := Path(folder, "data.npz"))
            print("| " + " | ".join(row(workload, data)) + " |", flush=True)


if __name__ == "__main__":
    main()
