"""Where the round's thread and the clients' requests meet. It knows no HTTP and no model."""

import asyncio
import queue
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hushfed.deployment.protocol.wire import Buffer, Poll, Reply, Task, Turn
from hushfed.spec.schema import Deployment

UPLOAD_MEMORY = 1 << 26
FEWEST_UPLOADS = 4  # At a time, however large the model, so that one slow link stops nobody.
TICK = 0.1

Answer = tuple[str, Reply, bytearray]


@dataclass
class Step:
    turn: Turn
    waiting: dict[str, tuple[Task, Buffer]]  # Those who may still answer, each with its task.
    expects: type
    sizes: range  # Of an answer's payload.
    seconds: float
    answers: queue.SimpleQueue[Answer | None] = field(default_factory=queue.SimpleQueue)
    uploading: dict[str, "asyncio.Task[Any]"] = field(default_factory=dict)
    sent: int = 0
    received: int = 0

    def __post_init__(self) -> None:
        self.room = asyncio.Semaphore(max(FEWEST_UPLOADS, UPLOAD_MEMORY // self.sizes.stop))
        self.over = asyncio.Event()

    def awaits(self, client: str, turn: Turn) -> bool:
        return turn == self.turn and client in self.waiting

    def drop(self, client: str) -> None:
        self.waiting.pop(client, None)
        if not self.waiting:
            self.over.set()


class Hub:
    """`ask` and `present` are for the round's thread, and the rest for the event loop."""

    def __init__(self, timers: Deployment, loop: asyncio.AbstractEventLoop) -> None:
        self.timers, self._loop = timers, loop
        self.step: Step | None = None
        self.eligible: dict[str, bool] = {}  # For those who have accepted and read their data.
        self._heard: dict[str, float] = {}
        self._polls: dict[str, asyncio.Event] = {}

    def hear(self, client: str) -> None:
        self._heard[client] = time.monotonic()

    def forget(self, client: str) -> None:
        self._heard.pop(client, None)
        if poll := self._polls.pop(client, None):
            poll.set()

    def is_present(self, client: str) -> bool:
        heard = self._heard.get(client)
        return heard is not None and time.monotonic() - heard < self.timers.idle_seconds

    def ask(self, step: Step) -> Iterator[Answer]:
        """Each client's first answer that arrives in time. One is held until the next is taken."""
        running = asyncio.run_coroutine_threadsafe(self._run(step), self._loop)
        try:
            while answer := step.answers.get():
                yield answer
                self._loop.call_soon_threadsafe(step.room.release)
        finally:
            running.cancel()

    async def task_for(self, client: str, poll: Poll) -> tuple[Task, Buffer] | None:
        """Waits a while for one. A client that has passed the open turn is not waited for."""
        self.eligible[client], after = poll.eligible, poll.after
        if earlier := self._polls.get(client):
            earlier.set()
        if not self._task(client, after):
            woken = self._polls[client] = asyncio.Event()
            with suppress(TimeoutError):
                async with asyncio.timeout(self.timers.idle_seconds / 3):
                    await woken.wait()
        return self._task(client, after)

    def _task(self, client: str, after: Turn) -> tuple[Task, Buffer] | None:
        if (step := self.step) and step.turn <= after:
            step.drop(client)
        return step.waiting.get(client) if step else None

    async def _run(self, step: Step) -> None:
        self.step, deadline = step, time.monotonic() + step.seconds
        for client in step.waiting.keys() & self._polls.keys():
            self._polls.pop(client).set()
        try:
            while time.monotonic() < deadline and any(map(self.is_present, step.waiting)):
                with suppress(TimeoutError):
                    async with asyncio.timeout(TICK):
                        await step.over.wait()
        finally:
            step.waiting.clear()
            step.answers.put(None)
