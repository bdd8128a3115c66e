"""Who is promised what, in plain words. They may simplify a statement, and never strengthen it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from hushfed.privacy.statement import CLIENTS_KNOW_COHORTS, Statement, rounded_up
from hushfed.report.evidence import Evidence, Records
from hushfed.report.wording import NO_GUARANTEE, count
from hushfed.spec.sections.privacy import WITHIN_CLIENTS

FAILED = "The records do not agree, so no figure in them can be relied on."
REFUTED = "The audit's canaries showed a higher ε than the run claimed. Do not rely on it."
BELIED = (
    "Some rounds aborted, which reveals that their cohorts were small. "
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


def commitments(records: Records) -> dict[str, Promise]:
    return {"local": _local(records), "hidden": _hidden(records), "private": _private(records)}


def _local(records: Records) -> Promise:
    title, worked = "Data stays local", "worked" if records.spec.task_is_statistics else "trained"
    if records.failed:
        return Promise(title, NOT_CLAIMED, FAILED, "broken")
    if records.setting == "published":
        why = "This copy does not show that the clients were separate machines."
        return Promise(title, NOT_CLAIMED, why)
    if records.setting == "deployed":
        why = (
            f"Each client {worked} on its own rows in a process of its own, and sent none of them."
        )
        return Promise(title, "Deployed", why, "held")
    why = (
        f"Each client {worked} on its own rows and passed on only what it learnt, but all "
        "ran under one operator, who held all the data."
    )
    return Promise(title, "Simulated", why, "partly")


def _hidden(records: Records) -> Promise:
    title, spec = "Updates stay hidden", records.spec
    if records.failed:
        return Promise(title, NOT_CLAIMED, FAILED, "broken")
    if spec.secure_aggregation is None:
        sees = "Neighbours see" if spec.gossip else "The coordinator sees"
        noised = records.privacy and records.privacy.trust == "local"
        noise = ", with that client's noise on it" if noised else ""
        why = f"There was no secure aggregation. {sees} each client's update{noise}."
        return Promise(title, NOT_CLAIMED, why)
    if records.hiding is None:
        why = "The masks of secure aggregation were skipped, so no update was hidden."
        return Promise(title, NOT_CLAIMED, why)
    why = (
        "Secure aggregation hides each update from the coordinator only as long as "
        f"{records.hiding.assumption}."
    )
    if records.setting == "simulated":
        return Promise(title, "Simulated", f"{why} One operator played every part.", "partly")
    if records.setting == "published":
        return Promise(title, "If it was deployed", why, "partly")
    if spec.seed is not None:
        return Promise(title, "Rehearsal", why, "partly")
    return Promise(title, "Masked", why, "held")


def _private(records: Records) -> Promise:
    title, privacy = "The result reveals little", records.privacy
    if records.failed:
        return Promise(title, NOT_CLAIMED, FAILED, "broken")
    if records.refuted:
        return Promise(title, "Refuted", REFUTED, "broken")
    if privacy is None:
        return Promise(title, NOT_CLAIMED, NO_GUARANTEE)
    why = (
        f"Differential privacy limits what {records.result} can tell of one {privacy.unit}. "
        f"A lower ε is stronger, and δ = {privacy.delta:g} is the slack in that limit."
    )
    if privacy.rehearsal:
        why = "The seed fixes the noise, so this shows only what a run without it would give."
    why = why if records.check.reliable else records.check.caveats[0]
    why = BELIED if records.belied else why
    return _bound(records, title, why)


def _bound(records: Records, title: str, why: str, cohorts_known: bool = False) -> Promise:
    epsilon, rehearsal = records.epsilon(cohorts_known), records.check.rehearsal
    doubted = rehearsal or not records.check.reliable or records.check.status != "verified"
    status = f"{'Rehearsal of ' if rehearsal else ''}ε = {rounded_up(epsilon)}"
    return Promise(title, status, why, "partly" if doubted or epsilon > WEAK_EPSILON else "held")


def observers(records: Records) -> Iterator[Promise]:
    """One line for each who might look."""
    privacy, anyone = records.privacy, f"Anyone who gets {records.result}"
    if records.failed:
        yield Promise("Anyone", NOTHING, FAILED, "broken")
        return
    if records.refuted:
        yield Promise(anyone, NOTHING, REFUTED, "broken")
    elif privacy is None:
        why = "A model can give away the rows that it was trained on."
        exact = "Exact statistics can give away a single row."
        yield Promise(anyone, NOTHING, exact if records.spec.task_is_statistics else why)
    else:
        yield from _readers(records, privacy)
    yield _coordinator(records)
    if privacy and privacy.rehearsal:
        yield Promise("Anyone who has the spec", NOTHING, "Its seed fixes the noise.")
    if records.setting == "simulated":
        yield Promise("Whoever ran this simulation", NOTHING, "They held all the data.")


def _readers(records: Records, privacy: Statement) -> Iterator[Promise]:
    unit, secret = privacy.unit, privacy.amplified or privacy.inherits_amplification
    rounds = f", for any {unit} in up to {count(privacy.participations, 'round')}" if secret else ""
    why = f"For one {unit}, at δ = {privacy.delta:g}"
    if records.belied:
        why += f"{rounds}. The lower ε that was planned does not hold, since rounds aborted."
    else:
        why += ", if they never learn who or how many took part." if secret else "."
    yield _bound(records, f"Anyone who gets {records.result}", why)
    why = f"This protects the data{rounds}, but does not hide who took part."
    if privacy.amplified and privacy.secure_aggregation:
        why += f" {CLIENTS_KNOW_COHORTS}"
    insider = _bound(records, "Someone who also knows who took part", why, cohorts_known=True)
    yield replace(insider, counted=secret and records.setting != "published")


def _coordinator(records: Records) -> Promise:
    who = "A client's neighbours" if records.spec.gossip else "The coordinator"
    privacy, hiding = records.privacy, records.hiding
    if privacy and (privacy.trust == "local" or (privacy.trust == "distributed" and hiding)):
        why = "Each client adds its own noise."
        if hiding and privacy.trust == "distributed":
            why = f"Only as long as {hiding.assumption}."
        if privacy.epsilon_inherited is not None:
            why += " The starting model's ε must hold against them too."
        return _bound(records, who, why, cohorts_known=True)
    if hiding:
        why = (
            "Sees each round's sum, and can compare sums. Single updates are hidden as long as "
            f"{hiding.assumption}."
        )
        return Promise(who, NOTHING, why)
    sees = "They see" if records.spec.gossip else "Sees"
    return Promise(who, NOTHING, f"{sees} each client's update, and must be trusted with it.")


def limits(records: Records) -> Iterator[str]:
    """What a reader might take for granted, the gravest first."""
    privacy = records.privacy
    if records.failed:
        yield "Nothing about this run holds until its records are restored."
        return
    if privacy:
        yield from records.check.caveats
    if privacy is None:
        yield (
            f"Nothing limits what {records.result} reveals. "
            "Keeping data local does not, nor does a clip."
        )
    elif privacy.rehearsal:
        yield "This run is not private: it has a seed, which this page shows."
    if records.hiding is None:
        yield "Updates are not hidden: they were sent without the masks of secure aggregation."
    if isinstance(records, Evidence) and not records.spec.works_on_cells:
        yield from _found_by_audit(records)
    if privacy:
        yield from _edges(records, privacy)
    if isinstance(records, Evidence):
        if privacy:
            weaker = (
                " It shows how many clients were sampled, so anyone who reads it gets the weaker "
                "ε for known cohorts."
            ) * privacy.amplified
            exact = "counts and timings" if records.spec.task_is_statistics else "test results"
            yield (
                f"This report is not covered: its {exact} are exact.{weaker} "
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


def _edges(records: Records, privacy: Statement) -> Iterator[str]:
    spec, unit = records.spec, privacy.unit
    if records.check.status == "unchecked":
        yield "No second accountant has confirmed ε."
    if records.epsilon() > WEAK_EPSILON:
        yield f"An ε above {WEAK_EPSILON} is a weak limit, which rules little out."
    if spec.data.partition:
        repeats = ", and a row may be in several" if spec.data.partition.repeat else ""
        yield f"The clients are made up{repeats}. The guarantee is for one {unit}, not a person."
    elif unit == "person-at-site":
        yield "A person with rows at several sites is protected less: each site adds to their ε."
    elif unit != "person":
        yield f"A person whose data spans more than one {unit} is protected less."
    if unit == "example" and spec.data.window:
        yield "The times of the readings are not covered: they decide which windows exist."
    if privacy.delta * (spec.population.size or 0) >= 1:
        yield (
            f"δ is at least 1 / {spec.population.size:,}, which would allow one {unit} to be "
            "exposed in full."
        )
    if privacy.epsilon_inherited is not None:
        yield "ε includes the starting model, and holds only against those whom its ε held against."
    if records.has_derived_encoding:
        yield (
            "Any ranges, categories and classes in the encoding came from the data, and are not "
            "covered."
        )
    if spec.population.size is None and unit not in WITHIN_CLIENTS:
        yield "The population's size was counted in the data, and is not covered."
    yield "Other runs on the same people add to ε. It does not cover tuning on their data."
