"""What `budget show` tells of a population's ledger: each run, and the total priced twice."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from hushfed.privacy.accounting import epsilon_of
from hushfed.privacy.events import Adjacency
from hushfed.privacy.second_accountant import NoAnswerError, opinion_of
from hushfed.privacy.statement import adjacency_in_words, rounded_up
from hushfed.runs.folder import FORMAT
from hushfed.runs.population import Population, Spend, composes


class ChargedRun(Struct, frozen=True, kw_only=True):
    name: str
    purpose: str | None
    folder: str
    time: str
    state: Literal["settled", "reserved"]
    charges: int
    epsilon: float  # Of this run alone, at the ledger's δ.
    adjacency: Adjacency
    sampling: str
    trust: str
    ledger_head: str


class Account(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    status: Literal["verified", "failed", "unchecked"]
    cap: float
    stated_cap: float
    delta: float
    unit: str
    filter: str
    order: int | None
    adjacency: Adjacency | None
    amplified: bool
    epsilon: float
    epsilon_cohort_known: float
    # Where runs from before the filter have passed the cap: their total if fixed in advance.
    epsilon_without_filter: float | None
    epsilon_recomputed: float | None
    second_accountant: str | None
    runs: list[ChargedRun]
    head: str
    problems: list[str]

    def sentences(self) -> Iterator[str]:
        """The total's guarantee: unit, adjacency, observer and trust."""
        if self.adjacency is None:
            yield "Nothing is spent. The first run that is charged sets the adjacency."
            return
        change = adjacency_in_words(self.adjacency, self.unit)
        secret = " and never learns who was sampled, or how many" if self.amplified else ""
        yield (
            f"ε = {rounded_up(self.epsilon)} at δ = {self.delta:g} for {change}, against anyone "
            f"who sees these runs' models{secret}."
        )
        if self.order and self.epsilon > sum(run.epsilon for run in self.runs):
            yield (
                "That is more than the runs' own ε add up to, because the filter's bound is tight "
                "only near the cap. Part of it is a margin that is paid only once."
            )
        if self.epsilon_without_filter is None:
            yield f"If runs were chosen after seeing earlier ones, quote the cap of {self.cap:g}."
        else:
            yield (
                "That is over the cap, so no further run is admitted. An earlier release admitted "
                f"these at ε = {rounded_up(self.epsilon_without_filter)}, which holds only if no "
                "run's rate, noise or length was chosen after seeing another's results."
            )
        if self.cap < self.stated_cap:
            yield (
                f"The cap was made as {self.stated_cap:g}. An earlier release admitted runs that "
                f"can abort, and δ pays for that risk only up to ε = {self.cap:g}."
            )
        if self.amplified:
            known = rounded_up(self.epsilon_cohort_known)
            yield f"Against someone who does know the cohorts, ε = {known}, which has no cap."
        if any(run.trust == "central" for run in self.runs):
            yield "There is no guarantee against a central run's coordinator."
        if any(run.trust == "distributed" for run in self.runs):
            yield "Against a distributed run's coordinator it rests on secure aggregation."


def account(population: Population) -> Account:
    spends, epsilon = list(population.spends.values()), population.epsilon()
    known = tuple(part for spend in spends for part in spend.cost_cohort_known)
    unfiltered = None
    if population.format == 1 and epsilon > population.cap:
        unfiltered = float(epsilon_of(population.cost, population.delta))
    problems, unchecked, opinion = list(_problems(population, unfiltered or epsilon)), [], None
    try:
        opinion = opinion_of(population.with_filter(population.cost), population.delta, epsilon)
    except NoAnswerError as error:
        unchecked = [f"The second accountant could not check ε ({error})."]
    if opinion and not opinion.allows(epsilon):
        problems.append(f"The second accountant finds ε = {opinion.epsilon:.4f}, which is higher.")
    return Account(
        status="failed" if problems else "unchecked" if unchecked else "verified",
        cap=population.cap,
        stated_cap=population.stated_cap,
        delta=population.delta,
        unit=population.unit,
        filter="renyi" if population.order else "gaussian",
        order=population.order,
        epsilon_without_filter=unfiltered,
        adjacency=population.adjacency,
        amplified=known != population.cost,
        epsilon=epsilon,
        epsilon_cohort_known=float(epsilon_of(known, population.delta)),
        epsilon_recomputed=opinion.epsilon if opinion else None,
        second_accountant=opinion.method if opinion else None,
        runs=[_charged_run(spend, population.delta) for spend in spends],
        head=population.last_row[2],
        problems=problems + unchecked,
    )


def _problems(population: Population, epsilon: float) -> Iterator[str]:
    if epsilon > population.stated_cap:
        yield f"The total of ε = {epsilon:.4f} is over the cap of {population.stated_cap:g}."
    kinds = [spend.adjacency for spend in population.spends.values() if spend.charges]
    if not all(composes(kinds[0], kind) for kind in kinds):
        yield "The runs' adjacencies do not compose, so the total means nothing."


def _charged_run(spend: Spend, delta: float) -> ChargedRun:
    return ChargedRun(
        name=spend.name,
        purpose=spend.purpose,
        folder=spend.folder,
        time=spend.time,
        state="settled" if spend.settled else "reserved",
        charges=spend.charges,
        epsilon=float(epsilon_of(spend.cost, delta)),
        adjacency=spend.adjacency,
        sampling=spend.sampling,
        trust=spend.trust,
        ledger_head=spend.ledger_head,
    )
