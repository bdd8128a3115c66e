"""Gives out a check-in round's places and takes its answers. Nothing here reads the roster."""

import asyncio
import random
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from hushfed.deployment.coordinator.hub import Hub, room_for
from hushfed.deployment.coordinator.registry import Member
from hushfed.deployment.coordinator.round_store import Held, RoundStore, Stored
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.wire import Buffer, WireError
from hushfed.privacy.sampling import Turns

LONGEST_HOLD = 5.0  # Seconds for which a request waits for the next round to open.
DAY = 86_400.0
Read = Callable[[bytearray | None], Awaitable[None]]  # Reads the payload into that, or skips it.


@dataclass(kw_only=True)
class OpenRound:
    place: wire.Place
    payload: bytes
    size: int  # Of an answer's payload.
    cohort: int
    turns: Turns
    rounds_apart: float  # A unit's fair distance from one of its rounds to the next.
    admits: Callable[[str], bool]  # Whether a unit is on this stage's side of the holdout.
    held: OrderedDict[str, Held]  # The earliest deadline first, on the monotonic clock.
    answered: set[str]
    barred: set[str]
    writing: dict[str, "asyncio.Future[None]"] = field(default_factory=dict)
    filled: threading.Event = field(default_factory=threading.Event)  # Full, or failed.
    failure: BaseException | None = None
    sent: int = 0

    def __post_init__(self) -> None:
        self.room = room_for(self.size)

    @property
    def is_full(self) -> bool:
        return len(self.answered) >= self.cohort

    def has_room_for(self, member: Member) -> bool:
        now = time.monotonic()
        while self.held and next(iter(self.held.values())).until < now:
            self.held.popitem(last=False)
        if own := self.held.get(member.unit_name):  # One device answers for its unit.
            return own.client == member.client
        return len(self.held) + len(self.writing) + len(self.answered) < self.cohort


def still_held(places: list[Held], free: int, longest: float) -> OrderedDict[str, Held]:
    """Of stored places, the latest that fit. The wall clock may have been set back meanwhile."""
    now, wall, kept = time.monotonic(), time.time(), places[max(len(places) - free, 0) :]
    left = sorted((min(held.until - wall, longest), held) for held in kept)
    return OrderedDict((held.unit, held._replace(until=now + rest)) for rest, held in left)


class Places:
    """`show`, `has_callers` and `expects_anyone` are for the round's thread."""

    def __init__(self, hub: Hub, store: RoundStore, number_of: Callable[[str], int]) -> None:
        self._hub, self._store, self._number_of = hub, store, number_of
        self.round: OpenRound | None = None
        self.knock = threading.Event()
        self._callers, self._changed = 0, asyncio.Event()
        self._queue: list[tuple[Held | Stored, OpenRound, asyncio.Future[None]]] = []
        self._writer: asyncio.Task[None] | None = None
        self._due: dict[str, float] = {}  # When each client that stays is to come back.

    def show(self, now_open: OpenRound | None) -> None:
        """Returns once requests see it."""

        async def change() -> None:
            self.round = now_open or self.round
            self._changed.set()
            self._changed = asyncio.Event()

        asyncio.run_coroutine_threadsafe(change(), self._hub.loop).result()

    @property
    def has_callers(self) -> bool:
        return self._callers > 0

    def expects_anyone(self, until: float) -> bool:
        """Who is due by then or is here now, and has been silent for less than `idle_seconds`."""
        now = time.monotonic()
        since, until = now - self._hub.timers.idle_seconds, max(until, now)
        return any(since < due <= until for due in list(self._due.values()))

    def forget(self, client: str) -> None:
        self._due.pop(client, None)

    async def check_in(self, member: Member, asked: wire.CheckIn) -> tuple[wire.Down, Buffer]:
        if asked.stays:
            self._due[member.client] = time.monotonic()  # It may yet fetch the final model.
        now, unit = await self._next_round(), member.unit_name
        if self._hub.ending:
            return self._hub.ending
        if now is None or now.is_full:
            return self._later(member, "busy"), b""
        place = now.place
        willing = asked.ready.get(place.stage, wire.LAST) <= place.round
        if not (willing and self._may_answer(now, unit)):
            return self._later(member, "not-your-turn"), b""
        if not now.has_room_for(member):
            return self._later(member, "full"), b""
        if (held := now.held.get(unit)) is None:
            seconds = self._hub.timers.round_seconds
            held = now.held[unit] = Held(unit, member.client, time.monotonic() + seconds)
            await asyncio.shield(self._write(held._replace(until=time.time() + seconds), now))
        now.sent += len(now.payload)
        left = round(max(held.until - time.monotonic(), 0), 1)
        return replace(place, seconds=left, member=self._number_of(unit)), now.payload

    async def answer(self, member: Member, answer: wire.Answer, size: int, read: Read) -> wire.Down:
        now = self.round or await self._next_round()
        if self._turned_away(now, member, answer):
            await read(None)
        elif now and size != now.size:
            raise WireError(f"The round expects {now.size:,} bytes, and not {size:,}.")
        elif now:
            async with now.room:
                await read(payload := bytearray(size))
                if not self._turned_away(now, member, answer):
                    unit, header = member.unit_name, msgspec.json.encode(answer)
                    now.held.pop(unit, None)
                    now.writing[unit] = self._write(
                        Stored(unit, member.client, header, payload), now
                    )
                    await asyncio.shield(now.writing[unit])
        if now and (writing := now.writing.get(member.unit_name)):
            await asyncio.shield(writing)  # An earlier copy, which is not on disk yet.
        return self._later(member, self._turned_away(now, member, answer) or "full")

    def _turned_away(
        self, now: OpenRound | None, member: Member, answer: wire.Answer
    ) -> wire.Reason | None:
        """An answer that is past its deadline still gets a place that nobody else holds."""
        unit = member.unit_name
        if now is None or (now.place.stage, now.place.round) != (answer.stage, answer.round):
            if self._store.turns(answer.stage, unit)[1] == answer.round:
                return "counted"
            return "late" if now or self._hub.ending else "busy"
        if unit in now.answered or unit in now.writing:
            return "counted"
        if not self._may_answer(now, unit):
            return "late"
        return None if now.has_room_for(member) else "full"

    def _may_answer(self, now: OpenRound, unit: str) -> bool:
        if unit in now.answered or unit in now.writing or unit in now.barred:
            return False
        joined, last = self._store.turns(now.place.stage, unit)
        return bool(now.turns.allow(joined, last, now.place.round)) and now.admits(unit)

    async def _next_round(self) -> OpenRound | None:
        """A round is charged only once somebody is there, and opens within a moment."""
        if self.round and not self.round.is_full:
            return self.round
        self._callers += 1
        self.knock.set()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(LONGEST_HOLD, self._hub.timers.idle_seconds / 2)):
                    while not self._hub.ending and (self.round is None or self.round.is_full):
                        await self._changed.wait()
        finally:
            self._callers -= 1
        return self.round

    def _later(self, member: Member, reason: wire.Reason) -> wire.ComeBack:
        """If all follow it, a round fills in about `pace_seconds`, and all get the same share."""
        apart = self.round.rounds_apart if self.round else 1.0
        mean = min(self._hub.timers.pace_seconds * apart, DAY)
        seconds = max(round(mean * random.SystemRandom().uniform(0.5, 1.5), 2), 0.1)
        if member.client in self._due:
            self._due[member.client] = time.monotonic() + seconds
        return wire.ComeBack(reason, seconds)

    def _write(self, row: Held | Stored, now: OpenRound) -> "asyncio.Future[None]":
        self._queue.append((row, now, written := self._hub.loop.create_future()))
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._keep_writing())
        return written

    async def _keep_writing(self) -> None:
        """Whatever arrives during one sync goes into the next."""
        while self._queue:
            batch, self._queue = self._queue, []
            try:
                await asyncio.to_thread(self._store.write, [row for row, *_ in batch])
            except Exception as error:
                for _, now, written in batch:
                    now.failure = error
                    now.filled.set()
                    written.cancel()
                continue
            for row, now, written in batch:
                if isinstance(row, Stored):
                    del now.writing[row.unit]
                    now.answered.add(row.unit)
                if now.is_full:
                    now.filled.set()
                written.set_result(None)
