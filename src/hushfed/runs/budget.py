"""Charges a run's ledger, and only on the terms that the run was opened with."""

from hushfed.errors import RunError
from hushfed.privacy.events import Event, Receipt
from hushfed.runs.chain import Charged
from hushfed.runs.ledger import Ledger


class LedgerBudget:
    """`allowed` is the most charges that the budget pays for; a filter may stop them sooner."""

    def __init__(self, ledger: Ledger, allowed: int) -> None:
        self._ledger, self._allowed = ledger, allowed
        self._claim, self._rehearsal = ledger.chain.opened.claim, ledger.chain.opened.rehearsal
        self._events = ledger.chain.events
        self._spent = sum(map(self._share, self._events))

    def covers(self, round_number: int, event: Event) -> bool:
        if self._replays(round_number):
            return True
        return len(self._events) < self._allowed and self._spent + self._share(event) <= 1

    def charge(self, round_number: int, event: Event | None) -> Receipt:
        """The entry is written while the round trains."""
        if event is None:
            return Receipt(None)
        if replays := self._replays(round_number):
            on_terms = event == self._events[round_number - 1]
        else:
            on_terms = bool(self._claim and self._claim.admits(len(self._events) + 1, event))
        if not on_terms:
            raise RunError(f"Round {round_number} is not on the run's terms, and was not released.")
        if not self.covers(round_number, event):
            raise RunError(f"Round {round_number} would pass the budget, and was not released.")
        if replays:
            return Receipt(event)
        self._events.append(event)
        self._spent += self._share(event)
        return Receipt(event, self._ledger.begin_append(Charged(round=round_number, event=event)))

    def _share(self, event: Event) -> float:
        return self._claim.filter.share(event) if self._claim and self._claim.filter else 0.0

    def _replays(self, round_number: int) -> bool:
        """A seeded round repeats its release exactly, so its charge stands for the repeat."""
        return self._rehearsal and round_number <= len(self._events)
