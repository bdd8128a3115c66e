"""Where the round's thread and the clients' requests meet. It knows no HTTP and no model."""

import asyncio
import math
import queue
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hushfed.deployment.coordinator.registry import Member
from hushfed.deployment.protocol.wire import Buffer, Finished, Poll, Reply, Task, Turn
from hushfed.spec.schema import Deployment

UPLOAD_MEMORY = 1 << 26
FEWEST_UPLOADS = 4  # At a time, however large the model, so that one slow link stops nobody.
TICK = 0.1
NEXT_POLL = 1.0  # Seconds in which a client whose poll has run out is expected to send the next.

Answer = tuple[str, Reply, bytearray]


def room_for(size: int) -> asyncio.Semaphore:
    return asyncio.Semaphore(max(FEWEST_UPLOADS, UPLOAD_MEMORY // max(size, 1)))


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
        self.room = room_for(self.sizes.stop)
        self.over = asyncio.Event()

    def awaits(self, client: str, turn: Turn) -> bool:
        return turn == self.turn and client in self.waiting

    def drop(self, client: str) -> None:
        self.waiting.pop(client, None)
        if not self.waiting:
            self.over.set()


class Hub:
    """`ask`, `present` and `polling` are for the round's thread, the rest for the event loop."""

    def __init__(self, timers: Deployment, loop: asyncio.AbstractEventLoop) -> None:
        self.timers, self.loop = timers, loop
        self.step: Step | None = None
        self.eligible: dict[str, bool] = {}  # For those who have accepted and read their data.
        self.ending: tuple[Finished, Buffer] | None = None
        self.files: dict[str, bytes] = {}  # By their hashes.
        self._heard = OrderedDict[str, tuple[float, Member]]()  # The longest silent first.
        self._by_segment = Counter[str]()
        self._polls: dict[str, asyncio.Event] = {}
        self._polling: dict[str, tuple[float, Member]] = {}  # With the time until which it counts.

    def hear(self, member: Member) -> None:
        self._uncount(member.client)
        self._heard[member.client] = time.monotonic(), member
        self._heard.move_to_end(member.client)
        self._by_segment[member.segment or ""] += 1
        self._forget_the_silent()

    def connected(self) -> Counter[str]:
        """How many of each segment are present."""
        self._forget_the_silent()
        return +self._by_segment

    def forget(self, client: str) -> None:
        self._uncount(client)
        self._heard.pop(client, None)
        self._polling.pop(client, None)
        if poll := self._polls.pop(client, None):
            poll.set()

    def is_present(self, client: str) -> bool:
        heard = self._heard.get(client)
        return heard is not None and time.monotonic() - heard[0] < self.timers.idle_seconds

    def present(self) -> list[Member]:
        since = time.monotonic() - self.timers.idle_seconds
        return [member for heard, member in list(self._heard.values()) if heard > since]

    def polling(self) -> list[Member]:
        """Those who are eligible and waiting for a task at this moment."""
        now = time.monotonic()
        return [member for until, member in list(self._polling.values()) if until > now]

    def ask(self, step: Step) -> Iterator[Answer]:
        """Each client's first answer that arrives in time. One is held until the next is taken."""
        running = asyncio.run_coroutine_threadsafe(self._run(step), self.loop)
        try:
            while answer := step.answers.get():
                yield answer
                self.loop.call_soon_threadsafe(step.room.release)
        finally:
            running.cancel()

    async def task_for(self, member: Member, poll: Poll) -> tuple[Task, Buffer] | None:
        """Waits a while for one. A client that has passed the open turn is not waited for."""
        client, after = member.client, poll.after
        self.eligible[client] = poll.eligible
        self._polling.pop(client, None)
        if earlier := self._polls.get(client):
            earlier.set()
        if not (self._task(client, after) or self.ending):
            woken = self._polls[client] = asyncio.Event()
            self._polling[client] = mark = math.inf if poll.eligible else 0, member
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.timers.idle_seconds / 3):
                        await woken.wait()
                if not woken.is_set() and poll.eligible:
                    self._polling[client] = time.monotonic() + NEXT_POLL, member
            finally:
                if self._polling.get(client) is mark:
                    del self._polling[client]
        return self._task(client, after) or self.ending

    def _uncount(self, client: str) -> None:
        if heard := self._heard.get(client):
            self._by_segment[heard[1].segment or ""] -= 1

    def _forget_the_silent(self) -> None:
        while self._heard and not self.is_present(oldest := next(iter(self._heard))):
            self.forget(oldest)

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
