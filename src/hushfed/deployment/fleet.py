"""Real clients as a fleet: who has which number, and when there are enough of them."""

import time
from collections import Counter
from collections.abc import Callable
from threading import Event

from msgspec.structs import replace

from hushfed.data.roster import held_out_among, roster
from hushfed.deployment import wire
from hushfed.deployment.calling import NOTHING, RemoteCall, Tasks
from hushfed.deployment.carrying import Carrier, raw
from hushfed.deployment.hub import Hub, Phase
from hushfed.deployment.registry import HELD_OUT, Member, Registry
from hushfed.learning.layout import Layout
from hushfed.privacy.sampling import Cohort
from hushfed.rounds.compressing import codec_for
from hushfed.rounds.fleet import Train, at_once
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure_groups import policy_of
from hushfed.rounds.state import State
from hushfed.runs.chain import Chain
from hushfed.runs.checkpoint import Arrays
from hushfed.runs.summary import Summary
from hushfed.spec.schema import Spec

LOOK_AGAIN = 0.2


class RemoteFleet:
    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        hub: Hub,
        registry: Registry,
        terms: str,
        say: Callable[[str], None],
    ) -> None:
        self._plan, self._hub, self._registry = plan, hub, registry
        self._terms, self._say, self._codec = terms, say, codec_for(plan.spec, layout)
        self._last_model: wire.Buffer = b""
        # From the clock, so that it rises also where the registry was restored from a copy.
        self._start = max(int(registry.setting("start") or 0) + 1, time.time_ns() // 10**6)
        registry.set("start", self._start)
        for member in self._joined():  # After a restart, they get the time to come back.
            hub.hear(member.client)

    @property
    def roster(self) -> int:
        """Places that nobody fills keep a fixed cohort's rate from rising above the planned one."""
        if new := self._unnumbered():
            held = held_out_among(self._plan.spec, new)
            self._registry.number((unit for unit in new if unit not in held), held)
        least = self._plan.population if self._plan.spec.training.sampling == "fixed" else 0
        return max(self._registry.count_numbers(), least)

    def gather(self, spec: Spec, wait_for: int | None) -> None:
        """Waits for the first clients, and numbers them as a simulation of `spec` would."""
        if self._registry.count_numbers():
            return
        seeded = spec.seed is not None

        def missing() -> tuple[int, int]:
            ready = {m.unit_name for m in self._present() if m.client in self._hub.eligible}
            enrolled = len(roster(spec, self._unnumbered()).training) if seeded else 0
            training = ready - held_out_among(self._plan.spec, ready)
            return len(training), wait_for or max(self._plan.population, enrolled)

        self._wait(missing, Event())
        if seeded:
            order = roster(spec, self._unnumbered())
            self._registry.number(order.training, order.held_out)

    def pause(self, interrupted: Event) -> None:
        """A round that could only abort is not begun, so an outage or a day on battery is free."""
        spec = self._plan.spec
        least = policy_of(spec, self._plan.population).least if spec.secure_aggregation else 1

        def missing() -> tuple[int, int]:
            there = (m for m in self._present() if self._hub.eligible.get(m.client, True))
            able = {member.unit_name for member in there if member.number != HELD_OUT}
            return len(able), max(least, spec.training.min_cohort)

        self._wait(missing, interrupted)

    def begin(self, state: State, kept: Arrays, books: Callable[[], Chain]) -> None:
        self._books = books

    def kept(self) -> Arrays:
        return {}

    prepare, foresight = staticmethod(at_once), None

    def call(self, request: Train, invited: Cohort) -> RemoteCall:
        numbers = set(invited.tolist())
        devices = [member for member in self._joined() if member.number in numbers]
        carrier = Carrier(self._plan, request, self._codec)
        return RemoteCall(self._hub, carrier, self._start, self._terms, self._books(), devices)

    def conclude(self, summary: Summary, state: State) -> Summary:
        if self._plan.spec.personalisation:
            self._last_model = raw(state.params)
        members = self._registry.members()
        joined = Counter(m.segment for m in members if m.segment and m.status == "joined")
        return replace(
            summary,
            clients=replace(summary.clients, training=self._registry.count_numbers()),
            deployment={
                "clients": dict(Counter(m.status for m in members)),
                "segments": dict(joined),
            },
        )

    def dismiss(self, head: str) -> None:
        """Tells every client that is there that the run is over."""
        self._say("finished")
        turn = wire.Turn(self._start, wire.LAST, 0)
        task = wire.Finished(turn, head), self._last_model
        tasks: Tasks = {member.client: task for member in self._joined()}
        phase = Phase(turn, tasks, wire.Accept, NOTHING, self._hub.timers.round_seconds)
        for _ in self._hub.ask(phase):
            pass

    def _wait(self, missing: Callable[[], tuple[int, int]], interrupted: Event) -> None:
        while (now := missing())[0] < now[1] and not interrupted.is_set():
            held = len(held_out_among(self._plan.spec, {m.unit_name for m in self._present()}))
            aside = f", not counting {held:,} that data.holdout sets aside" if held else ""
            self._say(f"waiting for clients: {now[0]:,} of {now[1]:,}{aside}")
            interrupted.wait(LOOK_AGAIN)
        self._say("training")

    def _joined(self) -> list[Member]:
        return [member for member in self._registry.members() if member.status == "joined"]

    def _present(self) -> list[Member]:
        return [member for member in self._joined() if self._hub.is_present(member.client)]

    def _unnumbered(self) -> list[str]:
        members = self._registry.members()
        return list(dict.fromkeys(m.unit_name for m in members if m.is_active and m.number is None))
