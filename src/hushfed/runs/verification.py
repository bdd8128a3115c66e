"""Rechecks a run from its folder. It shows that its records agree, not that noise was added."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar, get_args

from hushfed.errors import RunError
from hushfed.privacy.claim import Claim
from hushfed.privacy.conformance import follows_spec
from hushfed.privacy.second_accountant import (
    NoAnswerError,
    Opinion,
    cohort_known_opinion,
    opinion_of,
    renyi_divergence,
    second_opinion,
)
from hushfed.privacy.statement import Statement, stated_terms
from hushfed.runs.caveats import Caveat, caveats
from hushfed.runs.folder import RunFolder, digest
from hushfed.runs.ledger import (
    Chain,
    Charged,
    Opened,
    Planned,
    Reserving,
    Sealed,
    StageCharged,
    read_chain,
)
from hushfed.runs.model_file import ModelRecord, read_model_record
from hushfed.runs.population import composes
from hushfed.runs.receipt import Receipt, read_receipt, receipt_problems
from hushfed.runs.stored_spec import read_stored_spec, spec_hash
from hushfed.runs.summary import Published, Summary, quality_hash, read_published, read_summary
from hushfed.spec.schema import Spec
from hushfed.spec.stages import StageName

Record = TypeVar("Record")


@dataclass(frozen=True, kw_only=True)
class Verification:
    """`unchecked`: nothing disagrees, but the second accountant could not answer."""

    ok: bool
    status: Literal["verified", "failed", "unchecked"]
    epsilon: float | None
    epsilon_recomputed: float | None
    second_accountant: str | None
    rehearsal: bool | None
    problems: list[str]
    caveats: list[str]  # What ε does not cover, although the records agree.
    reliable: bool  # False where a caveat is so grave that `publish` refuses.


def verify(
    folder: str | os.PathLike[str], receipts: Iterable[str | os.PathLike[str]] = ()
) -> Verification:
    """Check the ledger's chain, tie spec, model and summary to it, and have ε priced again.

    `receipts` are real clients' receipt.json files, whose heads the ledger must hold.
    """
    paths = [receipts] if isinstance(receipts, str | os.PathLike) else receipts
    kept = [read_receipt(Path(path)) for path in paths]
    return verify_with_chain(RunFolder.existing(folder), kept)[0]


def verify_with_chain(
    run: RunFolder, receipts: Iterable[Receipt] = ()
) -> tuple[Verification, Chain | None]:
    problems: list[str] = []

    def attempt(read: Callable[[Path], Record], path: Path) -> Record | None:
        try:
            return read(path)
        except RunError as error:
            problems.append(str(error))
            return None

    chain = attempt(read_chain, run.ledger)
    summary: Summary | Published | None
    if run.is_published:
        summary = attempt(read_published, run.published)
        problems += _operator_files(run)
    else:
        summary = attempt(read_summary, run.summary)
    model = attempt(read_model_record, run.model) if summary or run.model.exists() else None
    if chain and not chain.entries:
        problems.append("The ledger is empty: its rows were removed, or the run never began.")
        chain = None
    if chain:
        problems += _source_problems(run, chain)
        problems += _parent_problems(run, chain.opened)
        problems += _charge_problems(chain)
        problems += _stage_problems(chain)
        problems += (found for receipt in receipts for found in receipt_problems(receipt, chain))
    if chain and summary and model:
        problems += _head_problems(chain, summary, model)
    stated = summary.privacy if summary else None
    if chain and summary and not problems:
        problems += _statement_problems(chain, summary)
        problems += _figure_problems(run, chain, summary)
    opinion, unchecked = None, []
    if chain and (claim := chain.claim) and stated and not problems:
        try:
            opinion = second_opinion(claim, chain.priced, stated.epsilon, stated.amplified)
            problems += _opinion_problems(claim, stated, opinion, _name(summary))
        except NoAnswerError as error:
            unchecked = [f"The second accountant could not check ε ({error})."]
    found: list[Caveat] = []
    if chain and not problems:
        try:
            found = list(caveats(chain, read_stored_spec(run.spec), run))
        except RunError as error:  # A damaged audit could be one that refuted the claim.
            found = [Caveat(str(error))]
        if isinstance(summary, Published) and {c.text for c in found if not c.grave} - set(
            summary.caveats or ()
        ):
            problems.append("published.json leaves out a caveat that the ledger or the spec gives.")
    verification = Verification(
        caveats=[caveat.text for caveat in found],
        reliable=not (problems or any(caveat.grave for caveat in found)),
        ok=not (problems or unchecked),
        status="failed" if problems else "unchecked" if unchecked else "verified",
        epsilon=stated.epsilon if stated else None,
        epsilon_recomputed=opinion.epsilon if opinion else None,
        second_accountant=opinion.method if opinion else None,
        rehearsal=chain.opened.rehearsal if chain else None,
        problems=problems + unchecked,
    )
    return verification, chain


def _name(summary: Summary | Published | None) -> str:
    return "published.json" if isinstance(summary, Published) else "summary.json"


def _operator_files(run: RunFolder) -> Iterator[str]:
    for file in (run.summary, run.rounds, *run.checkpoints):
        if file.exists():
            yield f"This published copy holds {file.name}, which the guarantee does not cover."


def _source_problems(run: RunFolder, chain: Chain) -> Iterator[str]:
    opened = chain.opened
    files = {run.spec: opened.spec_hash} | {run.code(r): h for r, h in opened.code_hashes.items()}
    for path, expected in files.items():
        if not path.is_file():
            yield f"{path.name} is missing."
        elif (spec_hash if path == run.spec else digest)(path.read_bytes()) != expected:
            yield f"{path.name} was changed: its hash is not the one in the ledger."
        elif path == run.spec:
            yield from _spec_problems(path, chain)


def _spec_problems(path: Path, chain: Chain) -> Iterator[str]:
    try:
        spec = read_stored_spec(path)
    except RunError:
        spec = None
    if spec is None or not _opens(chain.opened, spec):
        yield "The ledger's privacy terms are not those of spec.toml."
    elif spec.privacy and spec.privacy.ledger and spec.seed is None:
        first = next(
            (e for e in chain.entries if isinstance(e, Reserving | Charged | StageCharged)), None
        )
        if isinstance(first, Charged | StageCharged):
            yield "The ledger has a charge that was not reserved in privacy.ledger."


def _opens(opened: Opened, spec: Spec) -> bool:
    claim, parent = opened.claim, opened.parent
    if (opened.rehearsal, parent is None) != (spec.seed is not None, spec.model.init is None):
        return False
    if claim is None:
        return spec.privacy is None
    descends = (claim.inherited and claim.inherited.ledger_head) == (parent and parent.ledger_head)
    return descends and follows_spec(claim, spec, opened.format == 1)


def _parent_problems(run: RunFolder, opened: Opened) -> Iterator[str]:
    if opened.parent and run.init.exists():
        try:
            found = read_model_record(run.init).model_hash
        except RunError:
            found = None
        if found != opened.parent.model_hash:
            yield f"{run.init.name} was changed: its hash is not the one in the ledger."


def _charge_problems(chain: Chain) -> Iterator[str]:
    claim = chain.opened.claim
    terms = {(e.claim, e.parent) for e in chain.entries if isinstance(e, Opened)}
    if len(terms) > 1:
        yield "The ledger's privacy terms change during the run."
    if len({e.format for e in chain.entries if isinstance(e, Opened)}) > 1:
        yield "The ledger's format changes during the run."
    first = next(
        (e for e in chain.entries if isinstance(e, Planned | Charged | StageCharged)), None
    )
    if isinstance(first, Charged | StageCharged) and chain.opened.format > 1:
        yield "The ledger has a charge before it says how long the run is planned to be."
    charges = [entry for entry in chain.entries if isinstance(entry, Charged)]
    numbered = enumerate(chain.events, start=1)
    if not all(claim and claim.admits(number, event) for number, event in numbered):
        yield "The ledger has a charge that differs from the run's privacy terms."
    elif claim and (bound := claim.filter):
        spent = sum(renyi_divergence(e, bound.order) * n for e, n in Counter(chain.events).items())
        if spent > bound.divergence * (1 + 1e-7):
            yield "The ledger's charges are over the bound of its Rényi filter."
    if claim and (sealed := chain.sealed):
        charged = {charge.round for charge in charges}
        if unpaid := next((n for n in range(1, sealed.rounds + 1) if n not in charged), None):
            yield f"The ledger has no charge for round {unpaid}, which the model includes."


def _stage_problems(chain: Chain) -> Iterator[str]:
    claim, sealed = chain.claim, chain.sealed
    for name in get_args(StageName):
        events, stage = chain.stage_events(name), claim.stage(name) if claim else None
        paid = stage.rounds if claim and stage and claim.pays_for(name, chain.priced) else 0
        if len(events) > paid or any(stage and event != stage.event for event in events):
            yield f"The ledger has a charge for the {name} stage that its terms do not allow."
        if stage and sealed and not events and (sealed.quality_hash or not stage.held_out):
            yield f"The ledger has no charge for the {name} stage, whose result was released."
    if sealed and sealed.quality_hash and not (claim and claim.stage("evaluate")):
        yield "The ledger seals a private quality, and its terms have no evaluation."


def _figure_problems(run: RunFolder, chain: Chain, summary: Summary | Published) -> Iterator[str]:
    if (sealed := chain.sealed) is None:
        return
    if quality_hash(summary.private_quality) != sealed.quality_hash:
        yield f"private_quality in {_name(summary)} is not what the ledger sealed."
    found = digest(run.statistics.read_bytes()) if run.statistics.is_file() else None
    if found != sealed.statistics_hash:
        yield f"{run.statistics.name} is missing, or is not what the ledger sealed."


def _head_problems(chain: Chain, summary: Summary | Published, model: ModelRecord) -> Iterator[str]:
    heads = {_name(summary): summary.ledger_head, "the model": model.ledger_head}
    unknown = [holder for holder, head in heads.items() if head not in chain.hashes]
    last, rounds = chain.entries[-1], summary.rounds
    if len(unknown) == len(heads) or (unknown and not isinstance(last, Sealed)):
        yield "The ledger's tail was cut off or rewritten: it lacks the head that the model holds."
    elif unknown:
        yield f"The ledger head in {unknown[0]} is not this ledger's: it is from another run."
    elif not isinstance(last, Sealed) or set(heads.values()) != {chain.head}:
        yield "The ledger goes on past the model or the summary. Finish the run with --resume."
    elif chain.opened.format > 1 and model.rehearsal != chain.opened.rehearsal:
        yield "The model's header and the ledger disagree on whether the run was a rehearsal."
    elif model.model_hash != last.model_hash:
        yield "The model was changed: its hash is not the one in the ledger."
    elif (rounds if isinstance(rounds, int) else rounds.completed + rounds.aborted) != last.rounds:
        yield f"{_name(summary)} does not give the ledger's {last.rounds} rounds."


def _statement_problems(chain: Chain, summary: Summary | Published) -> Iterator[str]:
    claim, sealed, stated, file = chain.claim, chain.sealed, summary.privacy, _name(summary)
    if claim is None or stated is None or sealed is None:
        if claim or stated:
            yield f"{file} and the ledger disagree on whether privacy is claimed."
        return
    amplified = claim.amplified and (stated.amplified or not claim.min_cohort)
    parent = claim.inherited.adjacency if claim.inherited else None
    zeroed = (claim.min_cohort and not amplified) or parent == "zero-out"
    own = "zero-out" if claim.min_cohort and not amplified else claim.event.adjacency
    # Replace-one covers zeroing too, so a child that aborts cannot make it say too much.
    if parent and not composes(parent, own) and not composes(parent, claim.event.adjacency):
        yield f"The starting model's ε is for {parent}, which does not compose with {own}."
    if (stated.epsilon_inherited is None) != (claim.inherited is None):
        yield f"{file} and the ledger disagree on privacy.epsilon_inherited."
    # Only the operator may know how often a client really joined.
    counted = None if isinstance(summary, Published) else stated.participations
    expected = stated_terms(claim, chain.priced) | {
        "epsilon": sealed.epsilon,
        "adjacency": "zero-out" if zeroed else claim.event.adjacency,
        "rehearsal": chain.opened.rehearsal,
        "amplified": amplified,
        "charges": chain.priced,
        "participations": claim.participations(chain.priced, counted),
    }
    if claim.has_rate_from_data:  # Its summary may name the wrong one.
        del expected["adjacency"]
    if chain.opened.format > 1 and isinstance(summary, Summary) and summary.aborts_belie_the_claim:
        yield f"{file} has aborted rounds under an amplified claim, and the ledger has none."
    for name, value in expected.items():
        if (found := getattr(stated, name)) != value:
            yield f"{file} gives privacy.{name} = {found}, and the ledger gives {value}."
    if claim.budget is not None and (sealed.epsilon or 0) > claim.budget and not chain.aborted:
        yield f"The ledger's ε = {sealed.epsilon} is over the budget of {claim.budget}."


def _opinion_problems(
    claim: Claim, stated: Statement, opinion: Opinion, file: str
) -> Iterator[str]:
    if not opinion.allows(stated.epsilon):
        yield (
            f"The second accountant finds ε = {opinion.epsilon:.4f}, "
            f"above the stated {stated.epsilon:.4f}."
        )
    figure = stated.epsilon_cohort_known
    known = cohort_known_opinion(claim, stated.charges, stated.participations, figure)
    if not known.allows(figure):
        yield (
            f"{file} gives privacy.epsilon_cohort_known = {figure}, "
            f"and the ledger gives {known.epsilon}."
        )
    if claim.inherited and (before := stated.epsilon_inherited) is not None:
        found = opinion_of(claim.inherited.cost, claim.delta, before)
        if not found.allows(before):
            yield (
                f"{file} gives privacy.epsilon_inherited = {before}, "
                f"and the ledger gives {found.epsilon}."
            )


@dataclass(frozen=True, kw_only=True)
class VerifiedRun:
    folder: RunFolder
    chain: Chain
    spec: Spec
    model: ModelRecord
    files: dict[Path, bytes]  # Spec, model and code, as they were checked.

    @property
    def counted_population(self) -> bool:
        """Whether this run or an ancestor took its sampling rate or divisor from the data."""
        parent = self.chain.opened.parent
        return self.spec.population.size is None or bool(parent and parent.counted_population)


def read_verified(run: RunFolder) -> VerifiedRun:
    files = _contents(run)
    check, chain = verify_with_chain(run)
    if not check.ok or chain is None:
        raise RunError(f"The run in {run.path} does not verify. {check.problems[0]}")
    spec, model = read_stored_spec(run.spec), read_model_record(run.model)
    if files != _contents(run):
        raise RunError(f"The run in {run.path} changed while it was read. Try again.")
    return VerifiedRun(folder=run, chain=chain, spec=spec, model=model, files=files)


def _contents(run: RunFolder) -> dict[Path, bytes]:
    files = (run.spec, run.model, run.statistics, *run.code("factory").parent.glob("*.py"))
    return {file: file.read_bytes() for file in files if file.is_file()}
