"""How each contestant is made ready and launched. Each prints its cost as hushfed does."""

import json
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import environments, isolation
from benchmarks.environments import Environment
from benchmarks.machine import cpu_model
from benchmarks.processes import THREAD_VARIABLES, Command, Observation, Watched, observe
from benchmarks.trainers.job import Job
from benchmarks.workloads import Workload

Pass = Callable[[], Observation]


class UnavailableError(Exception):
    """A contestant cannot run on this machine, through no fault of its own."""


@dataclass(frozen=True, kw_only=True)
class Contestant:
    name: str
    environment: Environment | None = None  # none: the one that runs the harness

    @property
    def python(self) -> Path:
        return self.environment.python if self.environment else Path(sys.executable)

    def install(self) -> None:
        if self.environment:
            self.environment.ensure()

    def takes(self, workload: Workload) -> bool:
        return True

    def settings(self, job: Job) -> Mapping[str, str | int]:
        """The contestant's own choices for a job, which are kept beside its figures."""
        return {}

    def enter(self, job: Job) -> AbstractContextManager[Pass]:
        """Give a function that makes one pass each time it is called."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Trainer(Contestant):
    """A program in `benchmarks.trainers`. It starts once, since that takes longer than a pass."""

    module: str
    unit: str = "client"

    def takes(self, workload: Workload) -> bool:
        return workload.unit == self.unit

    def command(self, job: Job) -> Command:
        own = map(str, self.settings(job).values())
        return [self.python, "-m", f"benchmarks.trainers.{self.module}", *job.arguments, *own]

    @contextmanager
    def enter(self, job: Job) -> Iterator[Pass]:
        with closing(Watched(self.command(job), cores=job.threads, marker=job.marker)) as process:
            yield process.take_turn


class Flower(Trainer):
    def install(self) -> None:
        if reason := isolation.why_no_isolation():
            raise UnavailableError(f"Ray needs a network namespace to keep it offline; {reason}")
        super().install()

    @contextmanager
    def enter(self, job: Job) -> Iterator[Pass]:
        command = isolation.on_loopback_only(self.command(job))
        with isolation.quiet_variables() as quiet:
            # Flower uses the cores through one single-threaded worker for each.
            variables = quiet | dict.fromkeys(THREAD_VARIABLES, "1")
            # At Ray's usual low priority, the server's polling starves a worker on the same core.
            variables["RAY_worker_niceness"] = "0"
            process = Watched(command, cores=job.threads, marker=job.marker, variables=variables)
            with closing(process):
                yield process.take_turn


@dataclass(frozen=True, kw_only=True)
class Tuned(Trainer):
    tuner: str  # the program that prints its fastest settings

    def settings(self, job: Job) -> Mapping[str, str | int]:
        """Its fastest settings, searched for once on a processor and kept in its environment."""
        assert self.environment
        store = self.environment.folder / "tuning.json"
        known: dict[str, dict[str, int]] = json.loads(store.read_text()) if store.exists() else {}
        key = f"{cpu_model()}; {job.workload.name}; {job.threads} threads"
        if key not in known:
            print(f"Tuning {self.name} for {key}", file=sys.stderr)
            command: Command = [
                self.python,
                "-m",
                f"benchmarks.trainers.{self.tuner}",
                *job.arguments,
            ]
            known[key] = json.loads(observe(command, cores=job.threads).stdout)
            store.write_text(json.dumps(known, indent=2))
        return known[key]


@dataclass(frozen=True, kw_only=True)
class Hushfed(Contestant):
    """`hushfed simulate` as a user runs it, with secure noise, ledger and checkpoints.

    Unlike the others it starts afresh for each pass, and its time includes its first round.
    """

    engine: str

    def takes(self, workload: Workload) -> bool:
        return self.engine != "loop" or workload.unit == "client"

    def settings(self, job: Job) -> Mapping[str, str | int]:
        # A forced engine is slower, so it gets fewer rounds.
        divisor = {"auto": 1, "loop": job.workload.aim}.get(self.engine, 2)
        return {"rounds": max(2, job.workload.rounds * job.threads // divisor)}

    def enter(self, job: Job) -> AbstractContextManager[Pass]:
        return nullcontext(partial(self._simulate, job))

    def _simulate(self, job: Job) -> Observation:
        spec = job.out.with_suffix(".toml")
        run: dict[str, str | int] = {"threads": job.threads, "engine": self.engine}
        job.workload.write_spec(spec, job.data, training=self.settings(job), run=run)
        shutil.rmtree(job.out, ignore_errors=True)  # the last pass's run
        command: Command = [
            self.python,
            "-m",
            "hushfed",
            "simulate",
            spec,
            "--out",
            job.out,
            "--json",
        ]
        return observe(command, cores=job.threads, marker=job.marker)


CONTESTANTS = {
    contestant.name: contestant
    for contestant in (
        Trainer(name="plain", module="plain"),
        Trainer(name="pfl", module="pfl_research", environment=environments.PFL),
        Flower(name="flower", module="flower", environment=environments.FLOWER),
        Tuned(name="jax", module="jitted_jax", tuner="jax_tuning", environment=environments.JAX),
        Tuned(
            name="opacus",
            module="opacus_dp_sgd",
            tuner="opacus_dp_sgd",
            unit="example",
            environment=environments.OPACUS,
        ),
        Hushfed(name="hushfed", engine="auto"),
        Hushfed(name="hushfed-batched", engine="batched"),
        Hushfed(name="hushfed-loop", engine="loop"),
    )
}
DEFAULT_CONTESTANTS = ("plain", "hushfed", "hushfed-loop", "jax", "pfl", "opacus", "flower")
