"""Measure hushfed, a plain loop, pfl-research, Flower, Opacus and jitted JAX side by side."""

import argparse
import json
import signal
import sys
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path

from benchmarks.contest import Contest
from benchmarks.contestants import CONTESTANTS, DEFAULT_CONTESTANTS
from benchmarks.machine import available_cores
from benchmarks.report import render
from benchmarks.workloads import WORKLOADS


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return names

    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    thread_counts = [str(count + 1) for count in range(available_cores())]
    for flag, choices, default in (
        ("--workloads", WORKLOADS, WORKLOADS),
        ("--contestants", CONTESTANTS, DEFAULT_CONTESTANTS),
        ("--threads", thread_counts, ["1"]),
    ):
        parser.add_argument(
            flag,
            type=some_of(choices),
            default=",".join(default),
            metavar="A,B",
            help=f"any of {', '.join(choices)} (default: %(default)s)",
        )
    parser.add_argument("--passes", type=int, default=3, help="runs of each (default: 3)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the raw figures")
    arguments = parser.parse_args()
    if arguments.passes < 1:
        parser.error("--passes must be at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    # Suspended contestants cannot end themselves, so these must unwind as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    results = Contest(
        workloads=[WORKLOADS[name] for name in arguments.workloads],
        contestants=[CONTESTANTS[name] for name in arguments.contestants],
        threads=[int(count) for count in arguments.threads],
        passes=arguments.passes,
    ).run()
    print(render(results))
    if arguments.json:
        arguments.json.write_text(json.dumps(asdict(results), indent=2) + "\n")
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
