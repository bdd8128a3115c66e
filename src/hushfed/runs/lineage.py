"""`model.init`: the run that a run starts from, and what that model has cost."""

from dataclasses import dataclass
from pathlib import Path

from hushfed.errors import HushfedError, RunError, SpecError
from hushfed.privacy.calibration import order_for_lineage
from hushfed.privacy.claim import Inherited
from hushfed.privacy.costs import fixed_order
from hushfed.runs.caveats import caveats, inherited_caveats
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import Parent, read_chain
from hushfed.runs.model_file import Interface, read_model_record
from hushfed.runs.stored_spec import read_stored_spec
from hushfed.runs.verification import VerifiedRun, read_verified
from hushfed.spec.schema import Spec


@dataclass(frozen=True, kw_only=True)
class Start:
    parent: Parent
    inherited: Inherited | None  # None for a run without [privacy], which claims nothing.
    model: bytes
    interface: Interface
    spec: Spec | None  # The parent's. None on a resume: it was compared when the run began.


def start_of(spec: Spec, folder: RunFolder | None = None) -> Start | None:
    """A run that has begun in `folder` keeps its own copy, whatever became of its parent."""
    if spec.model.init is None:
        return None
    if folder and folder.init.exists() and (kept := _kept_start(spec.model.init, folder)):
        return kept
    run = _read_parent(spec.model.init)
    earlier = run.chain.opened.parent
    return Start(
        parent=Parent(
            ledger_head=run.chain.head,
            model_hash=run.model.model_hash,
            generation=earlier.generation + 1 if earlier else 1,
            counted_population=run.counted_population,
            caveats=inherited_caveats(run.chain, run.spec, run.folder),
        ),
        inherited=_inherited(spec, run),
        model=run.files[run.folder.model],
        interface=run.model.interface,
        spec=run.spec,
    )


def _read_parent(path: str) -> VerifiedRun:
    try:
        return read_verified(RunFolder.existing(path))
    except HushfedError as error:
        raise SpecError(f"model.init must name a run that verifies. {error}") from None


def _inherited(spec: Spec, run: VerifiedRun) -> Inherited | None:
    opened, charges, where = run.chain.opened, run.chain.priced, run.folder.path
    if spec.privacy is None:
        return None
    if (claim := run.chain.claim) is None:
        raise SpecError(
            f"The run in {where} had no [privacy], and no ε can cover a model that starts from it. "
            "Start from a private run. If its data was public, load its weights in model.factory."
        )
    if opened.rehearsal and spec.seed is None:
        raise SpecError(
            f"The run in {where} is a rehearsal: its seed gives its noise away, here too. "
            "Start from a run without a seed, or set seed to rehearse this one."
        )
    if fault := next((c.text for c in caveats(run.chain, run.spec, run.folder) if c.grave), None):
        raise SpecError(f"No ε can cover a model that starts from the run in {where}. {fault}")
    cost = claim.before + claim.cost(charges)
    # Under local trust every run of a lineage is one Gaussian, and those compose exactly.
    is_gaussian = claim.trust == "local" and not claim.is_within_clients
    needs_order = not (is_gaussian or fixed_order(cost))
    # The realised count of participations is the operator's secret, and this ledger is public.
    known = claim.cost_cohort_known(charges, claim.most_participations(charges))
    return Inherited(
        ledger_head=run.chain.head,
        adjacency=claim.adjacency(charges),
        cost=cost,
        order=order_for_lineage(cost, claim.delta) if needs_order else None,
        cost_cohort_known=claim.before_cohort_known + known,
    )


def _kept_start(named: str, folder: RunFolder) -> Start | None:
    opened = read_chain(folder.ledger).opened
    if (parent := opened.parent) is None:
        return None
    record = read_model_record(folder.init)
    if record.model_hash != parent.model_hash:
        raise RunError(
            f"{folder.init} is not the model that the run began from. "
            "Remove it, and it is taken from model.init again."
        )
    if named != read_stored_spec(folder.spec).model.init and _is_another_run(named, parent):
        raise SpecError(
            f"The run in {folder.path} did not begin from {named}. "
            "Give the model.init that it began with, or choose another --out."
        )
    return Start(
        parent=parent,
        inherited=opened.claim.inherited if opened.claim else None,
        model=folder.init.read_bytes(),
        interface=record.interface,
        spec=None,
    )


def _is_another_run(named: str, parent: Parent) -> bool:
    ledger = RunFolder(Path(named)).ledger
    return ledger.exists() and parent.ledger_head not in read_chain(ledger).hashes
