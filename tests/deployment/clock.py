"""The coordinator's clock in a test's hands, so that a slow machine misses no deadline."""

import time
from types import SimpleNamespace

from deployment.rig import until

from hushfed.deployment.coordinator import fleet, hub, places


class Clock:
    """It stands still, so nobody falls silent and no place or step runs out until it is moved."""

    def __init__(self, monkeypatch):
        self.now, self.wall_offset, self.hub = time.monotonic(), 0.0, None
        own = SimpleNamespace(
            monotonic=lambda: self.now,
            time=lambda: 2e9 + self.now + self.wall_offset,
            time_ns=time.time_ns,
        )
        for module in (fleet, hub, places):
            monkeypatch.setattr(module, "time", own)

        def noting(made, *arguments, make=hub.Hub.__init__):
            make(made, *arguments)
            self.hub = made

        monkeypatch.setattr(hub.Hub, "__init__", noting)

    @property
    def awaited(self):
        """The clients who may still answer the open step."""
        return set(self.hub.step.waiting) if self.hub and self.hub.step else set()

    def tick(self, heard=(), answered=()):
        """A third of `idle_seconds`, once those clients have been heard and these have answered."""
        fresh = {client for client, (at, _) in list(self.hub._heard.items()) if at == self.now}
        if due := fresh.issuperset(heard) and self.awaited.isdisjoint(answered):
            self.now += self.hub.timers.idle_seconds / 3
        return due

    def run_until(self, condition, lively=()):
        until(lambda: condition() or (self.tick(lively, lively) and False))
