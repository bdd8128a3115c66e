"""Run the contestants in turn, pass after pass, so that a change in load falls on all alike."""

import json
import platform
import sys
import tempfile
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import count, product
from pathlib import Path

from benchmarks import machine
from benchmarks.contestants import Contestant, UnavailableError
from benchmarks.environments import installed_versions
from benchmarks.processes import SCRATCH, RunError
from benchmarks.trainers.job import Job
from benchmarks.workloads import Workload


@dataclass(frozen=True, kw_only=True)
class Measurement:
    workload: str
    contestant: str
    threads: int
    pass_number: int
    client_updates: int
    train_seconds: float
    startup_seconds: float
    peak_bytes: int
    settings: Mapping[str, str | int]

    @property
    def rate(self) -> float:
        return self.client_updates / self.train_seconds


@dataclass(kw_only=True)
class Results:
    cpu: str = field(default_factory=machine.cpu_model)
    cores: int = field(default_factory=machine.available_cores)
    python: str = field(default_factory=platform.python_version)
    versions: dict[str, dict[str, str]] = field(default_factory=dict)
    matmul_rates: dict[int, dict[str, float]] = field(default_factory=dict)  # by thread count
    measurements: list[Measurement] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def measurements(contestant: Contestant, job: Job) -> Generator[Measurement, None, None]:
    """Make a pass for each value that is taken. The contestant starts at the first."""
    with contestant.enter(job) as make_pass:
        for number in count(1):
            observation = make_pass()
            if observation.marker_seconds is None:
                raise RunError(f"{job.marker.name} never appeared")
            summary = json.loads(observation.stdout)
            engine = {"engine": summary["engine"]} if "engine" in summary else {}
            yield Measurement(
                workload=job.workload.name,
                contestant=contestant.name,
                threads=job.threads,
                pass_number=number,
                client_updates=summary["cost"]["client_updates"],
                train_seconds=summary["cost"]["train_seconds"],
                startup_seconds=observation.marker_seconds,
                peak_bytes=observation.peak_bytes,
                settings={**contestant.settings(job), **engine},
            )


@dataclass(frozen=True, kw_only=True)
class Contest:
    workloads: Sequence[Workload]
    contestants: Sequence[Contestant]
    threads: Sequence[int]
    passes: int

    def run(self) -> Results:
        """A contestant that fails is noted, and costs the others nothing."""
        results = Results()
        SCRATCH.mkdir(exist_ok=True)
        ready = self._install(results)
        results.matmul_rates = {threads: machine.matmul_rates(threads) for threads in self.threads}
        for workload in self.workloads:
            # Not the system's temporary folder: it may be in memory, where durable writes are free.
            with tempfile.TemporaryDirectory(dir=SCRATCH, prefix="run-") as folder:
                self._race(workload, ready, Path(folder), results)
        return results

    def _install(self, results: Results) -> list[Contestant]:
        ready = []
        for contestant in self.contestants:
            try:
                contestant.install()
            except UnavailableError as error:
                _note(results.skipped, f"{contestant.name} is skipped: {error}")
            except RunError as error:
                _note(results.failures, f"{contestant.name} could not be installed: {error}")
            else:
                results.versions[contestant.name] = installed_versions(contestant.python)
                ready.append(contestant)
        return ready

    def _race(
        self, workload: Workload, contestants: Sequence[Contestant], folder: Path, results: Results
    ) -> None:
        data = folder / "data.npz"
        workload.write_data(data)
        with ExitStack() as stack:
            lanes = {}
            able = [contestant for contestant in contestants if contestant.takes(workload)]
            for threads, contestant in product(self.threads, able):
                job = Job(workload, data, folder / f"{contestant.name}-{threads}", threads)
                label = f"{workload.name}, threads {threads}, {contestant.name}"
                lanes[label] = stack.enter_context(closing(measurements(contestant, job)))
            for _ in range(self.passes):
                for label, lane in list(lanes.items()):
                    try:
                        measurement = next(lane)
                    except RunError as error:
                        del lanes[label]
                        _note(results.failures, f"{label} failed: {error}")
                    else:
                        results.measurements.append(measurement)
                        print(f"{label}: {measurement.rate:,.1f} updates/s", file=sys.stderr)


def _note(notes: list[str], message: str) -> None:
    notes.append(message)
    print(message, file=sys.stderr)
