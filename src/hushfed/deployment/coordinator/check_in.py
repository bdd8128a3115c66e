"""Real clients that come and go, as a fleet: each round stays open until it is full."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from threading import Event

import msgspec
import numpy as np
from msgspec.structs import replace as replace_field

from hushfed.algorithms.local_training import codec_for
from hushfed.coordination.setup import Stage
from hushfed.data.holdout import held_out_among, roster
from hushfed.deployment.coordinator.fleet import charge_for, with_clients
from hushfed.deployment.coordinator.hub import Hub
from hushfed.deployment.coordinator.places import OpenRound, Places, still_held
from hushfed.deployment.coordinator.registry import Registry
from hushfed.deployment.coordinator.round_store import BARRED, RoundStore
from hushfed.deployment.coordinator.status import RunStatus
from hushfed.deployment.helper.link import HelperLink
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.masking import helper_round, words_of
from hushfed.deployment.protocol.serializer import Serializer, packed_query
from hushfed.deployment.protocol.terms import Terms
from hushfed.errors import RunError
from hushfed.learning.layout import Layout
from hushfed.privacy.events import Receipt
from hushfed.privacy.sampling import Cohort, Turns
from hushfed.rounds.algorithm import Request
from hushfed.rounds.fleet import (
    Aggregate,
    Attendance,
    RoundLeftOpen,
    aggregate,
    aggregate_with_helper,
)
from hushfed.rounds.helper_sum import HelperSum, helper_sum
from hushfed.rounds.plan import Plan
from hushfed.rounds.round import RoundState
from hushfed.rounds.secure_sum import SecureSum
from hushfed.runs.checkpoint import Arrays
from hushfed.runs.ledger import Chain
from hushfed.runs.summary import Summary
from hushfed.secagg.helper import SEALED_SEED_BYTES, HelperRound, Masks, batch_of, unmasked_sum
from hushfed.secagg.outcome import Outcome
from hushfed.spec.schema import Spec
from hushfed.updates.clipping import PartialSum, Uploads

LOOK_AGAIN = 0.2


class RehearsalNumbers:
    """Each unit's number in a simulation, which keys its seeded noise. A real run needs none."""

    def __init__(self, spec: Spec, registry: Registry) -> None:
        self._spec, self._registry, self._numbers = spec, registry, dict[str, int]()

    def __call__(self, unit: str) -> int:
        if self._spec.seed is not None and unit not in self._numbers:
            order = roster(self._spec, (m.unit_name for m in self._registry.members()))
            sides = order.training, order.held_out
            self._numbers = {name: n for side in sides for n, name in enumerate(side)}
        return self._numbers.get(unit, 0)


class CheckInFleet:
    roster = 0  # Nobody is invited.

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        hub: Hub,
        places: Places,
        store: RoundStore,
        registry: Registry,
        terms: tuple[Terms, str],
        status: RunStatus,
        helper: Callable[[Callable[[], bool]], HelperLink] | None,
    ) -> None:
        self._plan, self._hub, self._places, self._store = plan, hub, places, store
        self._registry, (self._terms, self._hash), self._status = registry, terms, status
        self._codec, self._interrupted = codec_for(plan.spec, layout), Event()
        self._stage: Stage | None = None
        self._has_closed = False
        self._helper = helper(lambda: self._interrupted.is_set()) if helper else None
        self._helper_terms = self._terms.for_helper() if helper else None
        self._has_reached_helper = False
        self._counted: set[wire.StageKey] = set()  # The stages whose turns were found whole.

    def begin(self, kept: Arrays, ledger: Callable[[], Chain]) -> None:
        self._ledger = ledger

    def kept(self) -> Arrays:
        return {}

    @contextmanager
    def for_stage(self, stage: Stage) -> Iterator["CheckInFleet"]:
        self._stage = stage
        yield self
        self._stage = None

    def wait_until_ready(self, interrupted: Event) -> None:
        """For a first device, so that a fleet that never comes is charged nothing."""
        self._interrupted = interrupted
        self._erase_closed_round()
        if self._helper and not self._has_reached_helper:
            with suppress(RoundLeftOpen), self._waiting_for_helper():
                self._helper.check()
                self._has_reached_helper = True
        while not (self._store.round or self._places.has_callers or interrupted.is_set()):
            self._status.say("waiting for a client to check in")
            self._places.knock.wait(LOOK_AGAIN)
            self._places.knock.clear()

    def sum(self, request: Request, invited: Cohort, receipt: Receipt) -> Aggregate:
        receipt.wait()
        plan, began = self._stage.plan if self._stage else self._plan, time.monotonic()
        serializer = Serializer(plan, request, self._codec)
        now = self._fill(self._opened(serializer))
        if self._helper:
            found = self._unmasked(self._helper, serializer, now, began)
        else:
            call = StoredCall(serializer, self._store, now, began, self._note)
            found = aggregate(plan, request, call)
        self._has_closed = True
        return found

    def conclude(self, summary: Summary, state: RoundState) -> Summary:
        if summary.stopped != "interrupted":
            self._store.retire()
        self._erase_closed_round()
        return with_clients(summary, self._registry, self._plan.population)

    def dismiss(self) -> None:
        """Waits a little for the clients that stay, and are about to come back."""
        self._places.show(None)
        until = time.monotonic() + self._hub.timers.idle_seconds
        last = until + self._hub.timers.idle_seconds  # For those who came just in time.
        while time.monotonic() < last and self._places.expects_anyone(until):
            time.sleep(LOOK_AGAIN / 4)

    def _unmasked(
        self, helper: HelperLink, serializer: Serializer, now: OpenRound, began: float
    ) -> Aggregate:
        """Uploads whose seeds do not open are thrown out, and their places are given again."""
        secure, round_ = self._masking(serializer, now.place, now.payload)
        while True:
            with self._waiting_for_helper():
                reply = helper.ask(batch_of(round_, self._store.payloads(SEALED_SEED_BYTES)))
            if isinstance(reply, Masks):
                break
            senders = self._store.senders()
            bad = [senders[place] for place in reply.places]
            for _, client in bad:
                self._note(client, "sent a seed that the helper cannot use; it was left out")
            self._store.bar([unit for unit, _ in bad])
            now = self._fill(replace(self._opened(serializer), sent=now.sent))
        total = unmasked_sum(round_, (bytes(one.payload) for one in self._store.answers()), reply)
        return aggregate_with_helper(secure, total, now.cohort, attendance(now, began))

    def _masking(
        self, serializer: Serializer, place: wire.Place, payload: bytes
    ) -> tuple[HelperSum, HelperRound]:
        assert self._helper_terms
        secure = helper_sum(serializer.plan, replace(serializer.request, key=place.key))
        return secure, helper_round(self._helper_terms, secure, place, payload)

    @contextmanager
    def _waiting_for_helper(self) -> Iterator[None]:
        self._status.doing = "waiting for the helper"
        try:
            yield
        except RunError:
            if self._interrupted.is_set():
                raise RoundLeftOpen from None
            raise

    def _erase_closed_round(self) -> None:
        """The loop has saved it by the time that it asks for anything else."""
        if self._has_closed:
            self._store.retire()
        self._has_closed = False

    def _opened(self, serializer: Serializer) -> OpenRound:
        request, plan, stage = serializer.request, serializer.plan, self._stage
        name, (query, payload) = stage.name if stage else None, packed_query(request.query)
        head, charge = charge_for(self._ledger(), name, request.round)
        key, asked = wire.key_of(name), (request.key, request.query.clip, head, charge, query)
        place = wire.Place(self._hash, key, request.round, 0.0, 0, *asked)
        first, payload = self._store.open(key, request.round, msgspec.json.encode(place), payload)
        place, size = msgspec.json.decode(first, type=wire.Place), serializer.codec.nbytes
        if self._helper:
            secure, round_ = self._masking(serializer, place, payload)
            place, size = replace_field(place, words=words_of(secure)), round_.upload_size
        held_out = bool(stage and stage.asks_held_out_clients)
        places, answered = self._store.places(), {unit for unit, _ in self._store.senders()}
        cohort, turns = plan.spec.training.cohort or 1, Turns.of(plan.spec)
        if plan.claim and key not in self._counted:
            self._store.require_turns(key, (request.round - 1) * cohort)
            self._counted.add(key)
        waiting = [held for held in places if held.unit not in answered and held.until != BARRED]
        return OpenRound(
            place=place,
            payload=payload,
            size=size,
            cohort=cohort,
            turns=turns,
            rounds_apart=max(turns.separation, plan.population / cohort),
            admits=lambda unit: bool(held_out_among(self._plan.spec, [unit])) == held_out,
            held=still_held(waiting, cohort - len(answered), self._hub.timers.round_seconds),
            answered=answered,
            barred={held.unit for held in places if held.until == BARRED},
        )

    def _fill(self, now: OpenRound) -> OpenRound:
        self._places.show(now)
        self._status.watch_round(lambda: len(now.answered), now.cohort)
        while not (now.is_full or now.failure):
            if self._interrupted.is_set():
                raise RoundLeftOpen
            if not now.filled.wait(LOOK_AGAIN):
                filled = f"{len(now.answered):,} of {now.cohort:,}"
                self._status.say(f"waiting for answers in round {now.place.round:,}: {filled}")
        if now.failure:
            raise now.failure
        self._status.say("training")
        return now

    def _note(self, client: str, fault: str) -> None:
        self._registry.log(client, fault)
        self._status.count_fault(fault)


def attendance(now: OpenRound, began: float) -> Attendance:
    return Attendance(
        participating=now.cohort,
        completing=now.cohort,
        bytes_up=now.cohort * now.size,
        bytes_down=now.sent,
        details={"seconds": round(time.monotonic() - began, 3)},
    )


class StoredCall:
    """A full round's answers, read back one at a time."""

    def __init__(
        self,
        serializer: Serializer,
        store: RoundStore,
        now: OpenRound,
        began: float,
        note: Callable[[str, str], None],
    ) -> None:
        self._serializer, self._store, self._now = serializer, store, now
        self._began, self._note = began, note
        self.participating = np.arange(now.cohort)

    def plain_sum(self) -> PartialSum:
        parts = (self._serializer.partial_sum(*update) for update in self._updates())
        return PartialSum.of(self._serializer.request.query.length, parts)

    def uploads(self) -> Iterator[Uploads]:
        return (self._serializer.uploads(n, *update) for n, update in enumerate(self._updates()))

    def secure_sums(self, sums: Sequence[SecureSum]) -> list[Outcome]:
        raise AssertionError("check-in rounds refuse SecAgg+")

    def close(self) -> Attendance:
        return attendance(self._now, self._began)

    def _updates(self) -> Iterator[tuple[wire.Update, bytearray]]:
        for stored in self._store.answers():
            header = msgspec.json.decode(stored.header, type=wire.Answer).as_update()
            header, fault = self._serializer.screened(header, payload := bytearray(stored.payload))
            if fault:
                self._note(stored.client, fault)
            yield header, payload
