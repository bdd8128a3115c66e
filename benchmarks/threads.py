"""What a second thread gains: `python -m benchmarks.threads`.

The two runs of a pass take turns of about a quarter of a second, since the machine's speed can
change by more than the gain between one whole run and the next.
"""

import argparse
import json
import signal
import statistics
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.machine import cpu_model
from benchmarks.processes import SCRATCH, Command, Watched
from benchmarks.workloads import BY_CLIENT, WORKLOADS, Workload

TURNS = 8
HEADER = "| workload | one thread, updates/s | two threads | ratio | range |\n" + "|---" * 5 + "|"


def simulate(spec: Path) -> None:
    """Train as `hushfed simulate` does. The first turn is the start-up, the last gives the rate."""
    sys.stdin.readline()
    from hushfed import load_spec
    from hushfed.coordination import progress
    from hushfed.runs.folder import RunFolder
    from hushfed.simulation.api import train_in

    def wait_for_turn(now: progress.Progress) -> None:
        if now.round in (turn * now.planned // TURNS for turn in range(TURNS)):
            print(flush=True)
            signal.raise_signal(signal.SIGSTOP)  # At once, so that no thread works on untimed.
            sys.stdin.readline()

    progress.MARKS = 1  # Nor may a thread work behind the accountant, which is not timed.
    _, summary = train_in(RunFolder(spec.with_name("run")), load_spec(spec), observe=wait_for_turn)
    print(json.dumps(summary.cost.client_updates / summary.cost.train_seconds), flush=True)


def launched(workload: Workload, data: Path, threads: int) -> Watched:
    """With the rounds that it has in `make bench`."""
    spec = Path(tempfile.mkdtemp(dir=data.parent), "spec.toml")
    workload.write_spec(
        spec, data, training={"rounds": workload.rounds * threads}, run={"threads": threads}
    )
    command: Command = [sys.executable, "-m", "benchmarks.threads", "--simulate", spec]
    # Watching memory takes a share of a core, which only the run on both cores would miss.
    return Watched(command, cores=threads, watches_memory=False)


def rates(workload: Workload, data: Path) -> tuple[float, float]:
    """Of a new run with one thread, and of one with two."""
    with ExitStack() as stack:
        runs = [stack.enter_context(closing(launched(workload, data, n))) for n in (1, 2)]
        *_, (one, two) = ([run.take_turn().stdout for run in runs] for _ in range(1 + TURNS))
    return json.loads(one), json.loads(two)


def table_row(workload: Workload, passes: int) -> str:
    SCRATCH.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        workload.write_data(data := Path(folder, "data.npz"))
        found = [rates(workload, data) for _ in range(passes)]
    ratios = [two / one for one, two in found]
    cells = (
        workload.name,
        *(f"{statistics.median(side):,.0f}" for side in zip(*found, strict=True)),
        f"{statistics.median(ratios):.2f}",
        f"{min(ratios):.2f}–{max(ratios):.2f}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threads", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=BY_CLIENT, default=BY_CLIENT)
    parser.add_argument("--passes", type=int, default=15)
    parser.add_argument("--simulate", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.simulate:
        simulate(options.simulate)
        return
    print(f"{cpu_model()}\n\n{HEADER}")
    for name in options.workloads:
        print(table_row(WORKLOADS[name], options.passes), flush=True)


if __name__ == "__main__":
    main()
