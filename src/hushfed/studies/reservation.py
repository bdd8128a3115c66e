"""Charges a whole search to its population's ledger as one entry, before any trial trains."""

import math
import os
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path

from hushfed.errors import SpecError
from hushfed.privacy.statement import rounded_up
from hushfed.runs.population import BudgetSpentError, Population, Spend, composes, way_to
from hushfed.runs.reservation import population_of
from hushfed.spec.schema import Spec
from hushfed.studies.cost import Bill
from hushfed.studies.journal import Journal


def check(spec: Spec, bill: Bill | None, tokens: Collection[str]) -> None:
    """Refuses a search that does not fit, and writes nothing."""
    if bill and (ledger := population_of(spec)):
        _require_room(ledger, bill, _own_entry(ledger, tokens) or "")


def reserve(spec: Spec, bill: Bill | None, journal: Journal, folder: Path, settled: bool) -> None:
    """The new entry stands in for the search's earlier one, so nothing is paid twice."""
    while bill and (ledger := population_of(spec)):
        run = _own_entry(ledger, journal.tokens)
        if settled and (run is None or ledger.spends[run].settled):
            return
        if not settled:
            _require_room(ledger, bill, run or "")
        token, stated = journal.new_token(), bill.statement
        spend = Spend(
            run=run or token,
            token=token,
            settled=settled,
            charges=stated.charges,
            cost=bill.cost,
            cost_cohort_known=bill.cost_cohort_known,
            adjacency=stated.adjacency,
            trust=stated.trust,
            sampling=stated.sampling,
            name=f"{spec.name} (sweep)",
            purpose=spec.purpose,
            folder=os.fsencode(folder.absolute()).decode(errors="replace"),
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            ledger_head="",
        )
        if ledger.append(spend):  # Or another writer came first, and all is weighed again.
            return


def _own_entry(ledger: Population, tokens: Collection[str]) -> str | None:
    """None also where a copy of the folder has taken it over: then this one pays anew."""
    return next((run for run, spend in ledger.spends.items() if spend.token in tokens), None)


def _require_room(ledger: Population, bill: Bill, run: str) -> None:
    unit, adjacency = bill.statement.unit, bill.statement.adjacency
    if unit != ledger.unit:
        raise SpecError(
            f"{ledger.path} is a budget for each {ledger.unit}, and this search's unit is the "
            f'{unit}. Set privacy.unit = "{ledger.unit}", or give another privacy.ledger.'
        )
    for other in ledger.spends.values():
        if other.charges and other.run != run and not composes(other.adjacency, adjacency):
            raise SpecError(
                f"{ledger.path} holds {other.adjacency} runs, and this search is {adjacency}: "
                f"the two do not compose. {way_to(other.adjacency)}"
            )
    ledger.require_kind(bill.cost)
    if not (total := ledger.epsilon_with(run, bill.cost)) <= ledger.cap:
        reached = f"take it to {rounded_up(total)}" if total < math.inf else "not fit in that δ"
        what, way_out = "this search", "Search fewer points or folds, or with more noise."
        if run:
            what, way_out = "repeating the trials that were cut off", "Start a smaller search."
        raise BudgetSpentError(
            f"{ledger.path} has spent ε = {rounded_up(ledger.epsilon())} of its cap of "
            f"{ledger.cap:g} at δ = {ledger.delta:g}, and {what} would {reached}. {way_out}"
        )
