"""Charges a run to its population: all its planned rounds, before the first.

So the population's ledger is never below what was released, and no round waits for it.
Only a run that charged nothing gets them back, since the choice to stop could rest on anything.
"""

import os
import secrets
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from hushfed.errors import HushfedError, RunError, SpecError
from hushfed.privacy.calibration import affordable_rounds
from hushfed.privacy.claim import Claim
from hushfed.privacy.statement import rounded_up
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import Aborted, Chain, Ledger, Planned, Reserving
from hushfed.runs.population import (
    BudgetSpentError,
    Population,
    Spend,
    composes,
    read_population,
    way_to,
)
from hushfed.spec.schema import Spec


@dataclass(frozen=True)
class Allowance:
    charges: int  # In all, the run's earlier ones included.
    notes: tuple[str, ...] = ()


def population_of(spec: Spec) -> Population | None:
    """The ledger that this spec's run charges. A rehearsal has none."""
    path = spec.privacy.ledger if spec.privacy and spec.seed is None else None
    return read_population(path) if path else None


def allowance(
    population: Population, claim: Claim, wanted: int, run: str = "", charged: int = 0
) -> Allowance:
    """The most charges, up to `wanted`, that keep the total within the cap. It writes nothing."""
    _require_same_terms(population, claim, wanted, run, charged)

    def too_many(charges: int) -> bool:
        return not _fits(population, claim, charges, run)

    charges = max(wanted, charged)
    if wanted > charged and too_many(wanted):
        charges = charged + bisect_left(range(charged + 1, wanted), True, key=too_many)
    if not charges:
        raise _spent(population, claim, run)
    return Allowance(charges, tuple(_notes(population, claim, charges, wanted)))


def account_of(population: Population, chain: Chain) -> Spend | None:
    """What the population holds for this run. Refuses where the two ledgers have parted."""
    by_token = {spend.token: spend for spend in population.history}
    if chain.all_charges and chain.last_charged_token not in by_token:
        raise RunError(
            f"{population.path} lacks this run's charges: it is another ledger, or an older copy. "
            "Give the one that the run began with as privacy.ledger."
        )
    last = next((by_token[token] for token in reversed(chain.tokens) if token in by_token), None)
    if last and (
        population.spends[last.run] != last
        or (last.settled and last.ledger_head not in chain.hashes)
    ):
        raise RunError(
            f"{population.path} shows that another copy of this run has gone further, in "
            f"{population.spends[last.run].folder}. Resume that one, or choose another --out."
        )
    return last


@contextmanager
def reserved(spec: Spec, folder: RunFolder, ledger: Ledger, wanted: int) -> Iterator["Reservation"]:
    """As many of `wanted` charges as the run may make. They are on disk before this yields."""
    reservation = Reservation(spec, folder, ledger, wanted)
    try:
        yield reservation
    except Exception:
        with suppress(HushfedError):
            reservation.settle()
        raise
    reservation.settle()


class Reservation:
    """A run's planned charges, in its own ledger and in its population's if it has one."""

    def __init__(self, spec: Spec, folder: RunFolder, ledger: Ledger, wanted: int) -> None:
        self._spec, self._folder, self._ledger = spec, folder, ledger
        self._charged_before = ledger.chain.all_charges
        self._has_more_to_release = _has_more_to_release(spec, ledger.chain)
        self._held: Spend | None = None
        self.allowed = Allowance(wanted)
        if (claim := ledger.chain.claim) is None:
            return
        if ledger.chain.aborted:  # What was wanted counted on the credit for sampling.
            fits = affordable_rounds(claim, wanted) if self._is_within_budget() else 0
            wanted = max(fits, ledger.chain.charges)
            self.allowed = Allowance(wanted)
        if population := population_of(spec):
            self.allowed = self._reserve(population.path, claim, wanted)
        # A filter's whole bound is spent by its first round.
        planned = Planned(
            rounds=spec.training.rounds, charges=0 if claim.filter else self.allowed.charges
        )
        if ledger.chain.plans[-1:] != [planned]:
            ledger.append(planned)

    def enter_abort(self) -> bool:
        """An abort voids the credit for sampling. Says whether the run may go on without it."""
        chain = self._ledger.chain
        if chain.claim is None or not chain.claim.amplified:
            return True
        self._ledger.append(Aborted())
        self._update(settled=False)
        population, run = population_of(self._spec), self._held.run if self._held else ""
        return self._is_within_budget() and (
            population is None
            or _fits(population, chain.claim.unamplified(), self._ledger.chain.priced, run)
        )

    def settle(self) -> None:
        self._update(settled=True)

    def _is_within_budget(self) -> bool:
        claim, priced = self._ledger.chain.claim, self._ledger.chain.priced
        return claim is None or claim.budget is None or claim.epsilon(priced) <= claim.budget

    def _reserve(self, path: Path, claim: Claim, wanted: int) -> Allowance:
        chain, token = self._ledger.chain, secrets.token_hex(16)
        while True:
            population = read_population(path)
            self._held = account_of(population, chain)
            run, paid = (self._held.run, self._held.charges) if self._held else (token, 0)
            # Format 1 gave a stopped run's rounds back, so its plan may be more than it has paid.
            kept = max(chain.charges, paid) if chain.all_charges else 0
            allowed = allowance(population, claim, max(wanted, chain.priced), run, kept)
            charges = min(allowed.charges, wanted)
            if chain.aborted and not _fits(population, claim, allowed.charges, run):
                charges = 0
            if charges <= chain.charges and not self._has_more_to_release:
                return Allowance(chain.charges, allowed.notes)
            # The run's ledger first: after a kill, no reservation is left that it cannot find.
            if token not in chain.tokens:
                self._ledger.append(Reserving(token=token))
            self._held = self._spend(run, token, allowed.charges, settled=False)
            if population.append(self._held):
                return Allowance(max(charges, chain.charges), allowed.notes)

    def _update(self, settled: bool) -> None:
        while self._held and (population := population_of(self._spec)):
            if (spend := self._owed(population, self._held, settled)) is None:
                return
            if population.append(spend):
                self._held = spend
                return

    def _owed(self, population: Population, held: Spend, settled: bool) -> Spend | None:
        chain = self._ledger.chain
        owed = self._spend(held.run, held.token, chain.priced, settled)
        if population.spends.get(held.run) != held:
            # A copy of the folder took the reservation over meanwhile, so this is a run of its own.
            spent_more = chain.all_charges > self._charged_before or self._has_more_to_release
            return replace(owed, run=secrets.token_hex(16)) if spent_more else None
        if chain.all_charges and held.charges != owed.charges and not chain.aborted:
            owed = replace(held, settled=settled, time=owed.time, ledger_head=chain.head)
        return None if replace(owed, time=held.time) == held else owed

    def _spend(self, run: str, token: str, charges: int, settled: bool) -> Spend:
        claim = self._ledger.chain.claim
        assert claim
        known = claim.cost_cohort_known(charges, claim.most_participations(charges))
        return Spend(
            run=run,
            token=token,
            settled=settled,
            charges=charges,
            cost=claim.cost(charges) if charges else (),
            cost_cohort_known=known if charges else (),
            adjacency=claim.adjacency(charges),
            trust=claim.trust,
            sampling=claim.event.sampling,
            name=self._spec.name,
            purpose=self._spec.purpose,
            folder=os.fsencode(self._folder.path.absolute()).decode(errors="replace"),
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            ledger_head=self._ledger.chain.head,
        )


def _has_more_to_release(spec: Spec, chain: Chain) -> bool:
    """Without a new charge for training: an open check-in round, or the private evaluation."""
    sealed = chain.sealed
    may_be_open = spec.checks_in and chain.charges > (sealed.rounds if sealed else 0)
    evaluates = spec.privacy and spec.privacy.evaluate and not (sealed and sealed.quality_hash)
    return bool(may_be_open or evaluates)


def _require_same_terms(
    population: Population, claim: Claim, charges: int, run: str, charged: int
) -> None:
    if claim.unit != population.unit:
        raise SpecError(
            f"{population.path} is a budget for each {population.unit}, and this run's unit is the "
            f'{claim.unit}. Set privacy.unit = "{population.unit}", or give another privacy.ledger.'
        )
    population.require_kind(claim.cost(charges))
    if not charged and (other := _clash(population, claim, charges, run)):
        raise SpecError(
            f"{population.path} holds {other.adjacency} runs, and this one is "
            f"{claim.adjacency(charges)}: the two do not compose. {way_to(other.adjacency)}"
        )


def _fits(population: Population, claim: Claim, charges: int, run: str) -> bool:
    return (
        not _clash(population, claim, charges, run)
        and population.epsilon_with(run, claim.cost(charges)) <= population.cap
    )


def _clash(population: Population, claim: Claim, charges: int, run: str) -> Spend | None:
    others = (spend for spend in population.spends.values() if spend.charges and spend.run != run)
    return next((s for s in others if not composes(s.adjacency, claim.adjacency(charges))), None)


def _spent(population: Population, claim: Claim, run: str) -> BudgetSpentError:
    total = population.epsilon_with(run, claim.cost(1))
    state = (
        f"{population.path} has spent ε = {rounded_up(population.epsilon_with(run, ()))} of "
        f"its cap of {population.cap:g} at δ = {population.delta:g}"
    )
    if total == float("inf"):
        return BudgetSpentError(
            f"{state}, and with this run the risk of aborted rounds would not fit in that δ. "
            "Remove training.min_cohort, or add more noise."
        )
    what = "the controller's whole bound" if claim.filter else "one round of this run"
    return BudgetSpentError(
        f"{state}, and {what} would take it to {rounded_up(total)}. No spec lifts the cap: lower "
        "privacy.epsilon or raise privacy.noise_multiplier. `hushfed budget show` lists the runs."
    )


def _notes(population: Population, claim: Claim, charges: int, wanted: int) -> Iterator[str]:
    if charges < wanted:
        yield (
            f"The cap of ε = {population.cap:g} in privacy.ledger pays for only {charges:,} "
            f"of this run's {wanted:,} rounds."
        )
    parent = claim.inherited
    if parent and all(spend.ledger_head != parent.ledger_head for spend in population.history):
        yield (
            "The run in model.init was not charged to privacy.ledger. If it was on the same "
            "people, the ledger's total leaves its cost out."
        )
