"""Run a command on a fixed number of cores, and watch its start-up and memory. Linux only."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
SCRATCH = ROOT / ".bench"

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
MARKER_POLL_SECONDS = 0.01
MEMORY_POLL_SECONDS = 0.05
WATCHER_CORE_SHARE = 0.02
TIMEOUT_SECONDS = 600

Command = Sequence[str | Path]


class RunError(Exception):
    """A command failed or ran out of time."""


@dataclass(frozen=True, kw_only=True)
class Observation:
    stdout: str
    marker_seconds: float | None  # from the launch until the marker file was first seen
    peak_bytes: int


class Watched:
    """A command run from the repository's root. No process seen in its tree outlives `close`."""

    def __init__(
        self,
        command: Command,
        *,
        cores: int,
        marker: Path | None = None,
        variables: Mapping[str, str] | None = None,
        watches_memory: bool = True,
    ) -> None:
        environment = (
            os.environ | dict.fromkeys(THREAD_VARIABLES, str(cores)) | {**(variables or {})}
        )
        # pip compiled the peers; a checkout that may not cache its bytecode would start slower.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self._folder = tempfile.TemporaryDirectory()
        self._stdout, self._stderr = (Path(self._folder.name, name) for name in ("out", "err"))
        self._marker, self._watches_memory = marker, watches_memory
        self._marker_seconds: float | None = None
        self._started = time.monotonic()
        with _pinned(cores), self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                cwd=ROOT,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
            )
        self._tree = _Tree(self._process.pid)

    def finish(self, timeout: float = TIMEOUT_SECONDS) -> Observation:
        """Watch until the command ends, and give all that it printed."""
        self._watch(lambda: self._process.returncode == 0, timeout)
        return self._observation(self._stdout.read_text())

    def take_turn(self, timeout: float = TIMEOUT_SECONDS) -> Observation:
        """Send an empty line and give the line that answers it.

        Between turns the whole tree is suspended, so that its idle polling slows nobody else.
        """
        assert self._process.stdin
        earlier = len(self._stdout.read_text())
        self._tree.signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # watching reports the exit, with its reason
            self._process.stdin.write(b"\n")
        self._watch(lambda: self._stdout.read_text()[earlier:].endswith("\n"), timeout)
        self._tree.signal(signal.SIGSTOP)
        return self._observation(self._stdout.read_text()[earlier:])

    def close(self) -> None:
        self._tree.signal(signal.SIGKILL)
        self._process.communicate()
        self._folder.cleanup()

    def _watch(self, done: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while True:
            status = self._process.poll()
            if self._marker and self._marker.exists():
                self._marker, self._marker_seconds = None, time.monotonic() - self._started
            if done():
                return
            if status is not None:
                raise RunError(f"exit status {status}\n{self._stderr.read_text()[-3000:]}")
            if time.monotonic() > deadline:
                raise RunError(f"still running after {timeout:.0f} s")
            if self._watches_memory:
                self._tree.sample_if_due()
            time.sleep(MARKER_POLL_SECONDS if self._marker else MEMORY_POLL_SECONDS)

    def _observation(self, stdout: str) -> Observation:
        return Observation(
            stdout=stdout, marker_seconds=self._marker_seconds, peak_bytes=self._tree.peak_bytes
        )


def observe(
    command: Command,
    *,
    cores: int,
    marker: Path | None = None,
    variables: Mapping[str, str] | None = None,
    timeout: float = TIMEOUT_SECONDS,
) -> Observation:
    """Run a command to its end."""
    with closing(Watched(command, cores=cores, marker=marker, variables=variables)) as process:
        return process.finish(timeout)


@contextmanager
def _pinned(cores: int) -> Iterator[None]:
    """Children started inside inherit the mask, which also binds XLA; thread variables do not."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[-cores:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


class _Tree:
    """A process and every descendant that it has been seen to have."""

    def __init__(self, pid: int) -> None:
        self.peak_bytes = 0
        self._root = psutil.Process(pid)
        self._descendants: set[psutil.Process] = set()
        self._next_sample = 0.0

    def sample_if_due(self) -> None:
        if time.monotonic() < self._next_sample:
            return
        before = time.process_time()
        self._discover()
        self.peak_bytes = max(self.peak_bytes, self._bytes())
        cost = time.process_time() - before
        self._next_sample = time.monotonic() + max(MEMORY_POLL_SECONDS, cost / WATCHER_CORE_SHARE)

    def signal(self, number: int) -> None:
        self._discover()
        for process in (self._root, *self._descendants):
            # psutil compares start times, so an id that was reused is left alone.
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _discover(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._descendants.update(self._root.children(recursive=True))

    def _bytes(self) -> int:
        """The root's resident pages and the others' private ones: no library counts twice."""
        total = 0
        with suppress(psutil.NoSuchProcess):
            total += self._root.memory_info().rss
        for process in self._descendants:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                total += process.memory_full_info().uss
        return total
