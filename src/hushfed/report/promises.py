"""Who is promised what, in plain words. They may simplify a statement, and never strengthen it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from hushfed.privacy.statement import CLIENTS_KNOW_COHORTS, Statement, rounded_up
from hushfed.report.evidence import Books, Evidence
from hushfed.report.wording import NO_GUARANTEE, count

FAILED = "The records do not agree, so no figure in them can be relied on."
REFUTED = "The audit's canaries showed a higher ε than the run claimed. Do not rely on it."
BELIED = (
    "Rounds aborted, which the credit for sampling allows for only as a rare accident. "
    "Only the ε for known cohorts can be relied on."
)
NOTHING, NOT_CLAIMED = "No guarantee", "Not claimed"
WEAK_EPSILON = 10


@dataclass(frozen=True)
class Promise:
    title: str
    status: str
    why: str
    tone: Literal["held", "partly", "none", "broken"] = "none"
    counted: bool = False  # It gives an exact count.


def commitments(books: Books) -> dict[str, Promise]:
    return {"local": _local(books), "hidden": _hidden(books), "private": _private(books)}


def _local(books: Books) -> Promise:
    title = "Data stays local"
    if books.failed:
        return Promise(title, NOT_CLAIMED, FAILED, "broken")
    if books.setting == "published":
        why = "This copy does not show that the clients were separate machines."
        return Promise(title, NOT_CLAIMED, why)
    if books.setting == "deployed":
        why = "Each client trained on its own rows in a process of its own, and sent none of them."
        return Promise(title, "Deployed", why, "held")
    why = (
        "Each client trained on its own rows and passed on only what it learnt, but all "
        "ran under one operator, who held all the data."
    )
    return Promise(title, "Simulated", why, "partly")


def _hidden(books: Books) -> Promise:
    title, spec = "Updates stay hidden", books.spec
    if books.failed:
        return Promise(title, NOT_CLAIMED, FAILED, "broken")
    if spec.secure_aggregation is None:
        sees = "Neighbours see" if spec.gossip else "The coordinator sees"
        noised = books.privacy and books.privacy.trust == "local"
        noise = ", with that client's noise on it" if noised else ""
        why = f"There was no secure aggregation. {sees} each client's update{noise}."
        return Promise(title, NOT_CLAIMED, why)
    if books.hiding is None:
        why = "The masks of secure aggregation were skipped, so no update was hidden."
        return Promise(title, NOT_CLAIMED, why)
    why = (
        "Secure aggregation hides each update from the coordinator only as long as "
        f"{books.hiding.assumption}."
    )
    if books.setting == "simulated":
        return Promise(title, "Simulated", f"{why} One operator played every part.", "partly")
    if books.setting == "published":
        return Promise(title, "If it was deployed", why, "partly")
    if spec.seed is not None:
        return Promise(title, "Rehearsal", why, "partly")
    return Promise(title, "Masked", why, "held")


def _private(books: Books) -> Promise:
    title, privacy = "The result reveals little", books.privacy
    if books.failed:
        return Promise(title, NOT_CLAIMED, FAILED, "broken")
    if books.refuted:
        return Promise(title, "Refuted", REFUTED, "broken")
    if privacy is None:
        return Promise(title, NOT_CLAIMED, NO_GUARANTEE)
    why = (
        f"Differential privacy limits what the model can tell of one {privacy.unit}. A lower ε is "
        f"stronger, and δ = {privacy.delta:g} is the slack in that limit."
    )
    if privacy.rehearsal:
        why = "The seed fixes the noise, so this shows only what a run without it would give."
    why = why if books.check.reliable else books.check.caveats[0]
    why = BELIED if books.belied else why
    return _bound(books, title, why)


def _bound(books: Books, title: str, why: str, cohorts_known: bool = False) -> Promise:
    epsilon, rehearsal = books.epsilon(cohorts_known), books.check.rehearsal
    doubted = rehearsal or not books.check.reliable or books.check.status != "verified"
    status = f"{'Rehearsal of ' if rehearsal else ''}ε = {rounded_up(epsilon)}"
    return Promise(title, status, why, "partly" if doubted or epsilon > WEAK_EPSILON else "held")


def observers(books: Books) -> Iterator[Promise]:
    """One line for each who might look."""
    privacy, anyone = books.privacy, "Anyone who gets the model"
    if books.failed:
        yield Promise("Anyone", NOTHING, FAILED, "broken")
        return
    if books.refuted:
        yield Promise(anyone, NOTHING, REFUTED, "broken")
    elif privacy is None:
        yield Promise(anyone, NOTHING, "A model can give away the rows that it was trained on.")
    else:
        yield from _readers(books, privacy)
    yield _coordinator(books)
    if privacy and privacy.rehearsal:
        yield Promise("Anyone who has the spec", NOTHING, "Its seed fixes the noise.")
    if books.setting == "simulated":
        yield Promise("Whoever ran this simulation", NOTHING, "They held all the data.")


def _readers(books: Books, privacy: Statement) -> Iterator[Promise]:
    unit, secret = privacy.unit, privacy.amplified or privacy.inherits_amplification
    rounds = f", for any {unit} in up to {count(privacy.participations, 'round')}" if secret else ""
    why = f"For one {unit}, at δ = {privacy.delta:g}"
    if books.belied:
        why += f"{rounds}. Aborted rounds void the lower ε that was planned."
    else:
        why += ", if they never learn who or how many took part." if secret else "."
    yield _bound(books, "Anyone who gets the model", why)
    why = f"Covers what was sent, not the taking part{rounds}."
    if privacy.amplified and privacy.secure_aggregation:
        why += f" {CLIENTS_KNOW_COHORTS}"
    insider = _bound(books, "Someone who also knows who took part", why, cohorts_known=True)
    yield replace(insider, counted=secret and books.setting != "published")


def _coordinator(books: Books) -> Promise:
    who = "A client's neighbours" if books.spec.gossip else "The coordinator"
    privacy, hiding = books.privacy, books.hiding
    if privacy and (privacy.trust == "local" or (privacy.trust == "distributed" and hiding)):
        why = "Each client adds its own noise."
        if hiding and privacy.trust == "distributed":
            why = f"Only as long as {hiding.assumption}."
        if privacy.epsilon_inherited is not None:
            why += " The starting model's ε must hold against them too."
        return _bound(books, who, why, cohorts_known=True)
    if hiding:
        why = (
            "Sees each round's sum, and can compare sums. Single updates are hidden as long as "
            f"{hiding.assumption}."
        )
        return Promise(who, NOTHING, why)
    sees = "They see" if books.spec.gossip else "Sees"
    return Promise(who, NOTHING, f"{sees} each client's update, and must be trusted with it.")


def limits(books: Books) -> Iterator[str]:
    """What a reader might take for granted, the gravest first."""
    privacy = books.privacy
    if books.failed:
        yield "Nothing about this run holds until its records are restored."
        return
    if privacy:
        yield from books.check.caveats
    if privacy is None:
        yield "Nothing limits what the model reveals. Keeping data local does not, nor does a clip."
    elif privacy.rehearsal:
        yield "This run is not private: it has a seed, which this page shows."
    if books.hiding is None:
        yield "Updates are not hidden: they travelled one by one, without masks."
    if isinstance(books, Evidence):
        yield from _found_by_audit(books)
    if privacy:
        yield from _edges(books, privacy)
    if isinstance(books, Evidence):
        if privacy:
            voids = ", and its counts void the credit for sampling" if privacy.amplified else ""
            yield (
                f"This report is not covered: its test results are exact{voids}. "
                "Hand out only the copy that `hushfed publish` makes."
            )
        return
    yield "If the clients were simulated, nothing holds against the operator who held their data."
    yield "The encoding and the population's size are not covered: they were declared public."


def _found_by_audit(run: Evidence) -> Iterator[str]:
    if run.audit is None:
        yield run.set_aside.get("audit", "No audit has attacked this run's updates or its model.")
    elif run.audit.verdict == "leaks":
        yield "Updates leak: in the audit, the coordinator learnt about a client's rows."
    elif run.audit.verdict != "degraded":
        yield f"The audit shows nothing about these updates: its verdict is {run.audit.verdict}."


def _edges(books: Books, privacy: Statement) -> Iterator[str]:
    spec, unit = books.spec, privacy.unit
    if books.check.status == "unchecked":
        yield "No second accountant has confirmed ε."
    if books.epsilon() > WEAK_EPSILON:
        yield f"An ε above {WEAK_EPSILON} is a weak limit, which rules little out."
    if spec.data.partition:
        repeats = ", and a row may be in several" if spec.data.partition.repeat else ""
        yield f"The clients are made up{repeats}. The guarantee is for one {unit}, not a person."
    elif unit != "person":
        yield f"A person behind more than one {unit} is protected less."
    if unit == "example" and spec.data.window:
        yield "The times of the readings are not covered: they decide which windows exist."
    if privacy.delta * (spec.population.size or 0) >= 1:
        yield (
            f"δ is at least 1 / {spec.population.size:,}, which would allow one {unit} to be "
            "exposed in full."
        )
    if privacy.epsilon_inherited is not None:
        yield "ε includes the starting model, and holds only against those whom its ε held against."
    if books.has_derived_encoding:
        yield "The model's ranges, categories and classes came from the data, and are not covered."
    if spec.population.size is None and unit != "example":
        yield "The population's size was counted in the data, and is not covered."
    yield "Other runs on the same people add to ε, and settings tuned on their data are not in it."
