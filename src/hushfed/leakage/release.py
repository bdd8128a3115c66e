"""What sums and the released model tell of who took part."""

from torch import Tensor

from hushfed.coordination.setup import LocalSetup
from hushfed.leakage.canaries import audit_canaries
from hushfed.leakage.differencing import audit_differences
from hushfed.leakage.membership import audit_membership
from hushfed.runs.release_record import ReleaseAudit


def audit_release(
    setup: LocalSetup, trained: tuple[Tensor, int] | None, effort: float
) -> ReleaseAudit:
    """`trained` is a checkpoint's weights and rounds."""
    claim, notes = setup.plan.claim, []
    params = trained[0] if trained else setup.learner.layout.read(setup.learner.module)
    differences = audit_differences(setup, params)
    membership = audit_membership(setup, trained, effort)
    if differences and claim and claim.trust == "central":
        notes.append("The coordinator has the sums before its own noise, so it sees them without.")
    if membership is None:
        notes.append("There are too few clients to test membership on.")
    if claim is None:
        notes.append("No ε is claimed, so there is none for canaries to test.")
    return ReleaseAudit(
        canaries=audit_canaries(setup, effort),
        membership=membership,
        differencing=differences,
        notes=tuple(notes),
    )
