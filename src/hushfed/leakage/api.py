"""`audit`, as a Python call, and the files that it writes."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import msgspec
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hushfed.coordination.setup import LocalSetup
from hushfed.data.federation import Federation
from hushfed.errors import InputError
from hushfed.leakage import verdict
from hushfed.leakage.campaign import Tell, attack_updates
from hushfed.leakage.canaries import audit_canaries, audit_held_out_canaries
from hushfed.leakage.differencing import audit_differences
from hushfed.leakage.gallery import private_page
from hushfed.leakage.membership import audit_membership
from hushfed.leakage.target import audited
from hushfed.learning.hooks import NO_HOOKS, Hooks, MakeOptimizer, Update
from hushfed.learning.learner import Metric
from hushfed.learning.losses import LossFunction
from hushfed.learning.torch_settings import own_torch_settings
from hushfed.report.audit import audit_page
from hushfed.report.page import write_report
from hushfed.rounds.algorithm import Algorithm
from hushfed.runs.audit_record import LEAST_EFFORT, MOST_EFFORT, Audit, AuditFiles, ReleaseAudit
from hushfed.runs.folder import RunFolder, as_json_object, write_atomically, write_record
from hushfed.spec.loading import SpecSource, load_spec
from hushfed.spec.schema import Spec

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Audited:
    summary: dict[str, Any]


def audit(
    spec: SpecSource,
    model: nn.Module | None = None,
    data: Federation | None = None,
    *,
    out: Place | None = None,
    run: Place | None = None,
    effort: float = 1.0,
    loss: LossFunction | None = None,
    metrics: Mapping[str, Metric] | None = None,
    client_optimizer: MakeOptimizer | None = None,
    server_optimizer: MakeOptimizer | None = None,
    client_update: Update | None = None,
    algorithm: Algorithm | Callable[..., Algorithm] | None = None,
) -> Audited:
    """Attack the spec's updates and model in simulation. `.summary` is what `audit --json` prints.

    `model` and `data` stand in for the spec's, and are not changed. The weights are those of the
    run in `run`, or else in `out`, or else the model's first. Without `out`, nothing is written.
    """
    hooks = Hooks(
        loss=loss,
        metrics=metrics,
        client_optimizer=client_optimizer,
        server_optimizer=server_optimizer,
        client_update=client_update,
        algorithm=algorithm,
    )
    record = audit_into(out, load_spec(spec), model, data, run=run, effort=effort, hooks=hooks)
    return Audited(as_json_object(record))


def audit_into(
    out: Place | None,
    spec: Spec,
    module: nn.Module | None = None,
    data: Federation | None = None,
    *,
    run: Place | None = None,
    effort: float = 1.0,
    tell: Tell = lambda _: None,
    hooks: Hooks = NO_HOOKS,
) -> Audit:
    if not (isinstance(effort, int | float) and LEAST_EFFORT <= effort <= MOST_EFFORT):
        raise InputError(f"The effort cannot be {effort!r}. Give {LEAST_EFFORT} to {MOST_EFFORT}.")
    folder = None if out is None else RunFolder(Path(out))
    source = None if run is None else RunFolder.existing(run)
    if folder and folder.is_published:
        raise InputError(
            f"{folder.path} holds a published copy, and an audit's files are private. "
            "Choose another --out, and name the copy as --run."
        )
    if joins := bool(folder and folder.ledger.exists()):
        assert folder
        if source and not source.path.samefile(folder.path):
            raise InputError(f"{folder.path} holds another run than --run. Choose another --out.")
        source = folder
    with own_torch_settings():
        target = audited(spec, module, data, source, joins, hooks)
        if folder:
            _prepare(folder.path)
        spec = target.setup.plan.spec
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no second derivative.
            outcome = attack_updates(target.path, effort, tell)
        tell("Who took part: sums, membership and canaries")
        release = audit_release(target.setup, target.trained, effort)
    record = Audit(
        name=spec.name,
        spec_hash=target.spec_hash,
        rounds=target.rounds,
        effort=effort,
        verdict=verdict.verdict(outcome),
        control="passed" if verdict.control_passed(outcome) else "failed",
        control_score=outcome.control.score if outcome.control else None,
        own=outcome.own,
        findings=tuple(verdict.findings(spec, outcome)),
        notes=tuple(verdict.notes(spec, outcome)),
        results=tuple(outcome.results),
        release=release,
    )
    if folder:
        shown = msgspec.structs.replace(spec, data=target.path.dataset.options)
        files, private = (
            AuditFiles(folder.path),
            private_page(shown, outcome.kind, outcome.exhibits),
        )
        write_record(files.record, record)
        write_atomically(files.page, audit_page(record).encode())
        write_atomically(files.private_page, private.encode(), secret=True)
        if joins and folder.summary.exists():
            write_report(folder)
    return record


def _prepare(path: Path) -> None:
    """Before the attacks, which take minutes."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(f"Cannot write in {path}: {error.strerror}. Change --out.") from None


def audit_release(
    setup: LocalSetup, trained: tuple[Tensor, int] | None, effort: float
) -> ReleaseAudit:
    """`trained` is a checkpoint's weights and rounds."""
    claim, notes = setup.plan.claim, []
    params = trained[0] if trained else setup.learner.layout.read(setup.learner.module)
    spec = setup.plan.spec
    own = not spec.trains_by_fedavg
    differences = () if own else audit_differences(setup, params)
    membership = None if own else audit_membership(setup, trained, effort)
    if differences and claim and claim.trust == "central":
        notes.append(
            "The noise does not protect against the coordinator: it has each sum before it adds "
            "the noise, and can take the difference of those."
        )
    if spec.works_on_cells:
        notes.append(
            "Membership and the difference of two sums are tested on networks alone, so only the "
            "clip and the noise are tested here."
        )
    elif own:
        notes.append("With an algorithm of your own, only the clip and the noise are tested.")
    elif membership is None:
        notes.append("There are too few clients to test membership on.")
    if claim is None:
        notes.append("No ε is claimed, so there is none for canaries to test.")
    return ReleaseAudit(
        canaries=audit_canaries(setup, effort),
        held_out_canaries=audit_held_out_canaries(setup, effort),
        membership=membership,
        differencing=differences,
        notes=tuple(notes),
    )
