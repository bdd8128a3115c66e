"""Why a run's ε cannot be relied on, although its books agree."""

from collections.abc import Iterator

from hushfed.runs.audit_record import Audit, AuditFiles
from hushfed.runs.folder import RunFolder
from hushfed.runs.records import read_record
from hushfed.runs.summary import read_summary


def doubts(folder: RunFolder) -> Iterator[str]:
    """A published copy has none: it would not have been made."""
    if folder.is_published:
        return
    if read_summary(folder.summary).aborts_belie_the_claim:
        yield (
            "Rounds aborted, which the amplified ε allows for only as a rare accident, so it "
            "cannot be relied on. State the real population.dropout, or set "
            "privacy.amplification = false, and train again."
        )
    # Whatever spec it names: a resume changes the spec's hash, and mends nothing.
    if (path := AuditFiles(folder.path).record).exists() and read_record(path, Audit).refutes_claim:
        yield (
            f"The canaries in {path.name} showed a higher ε than the run claims. Look for model "
            "code that keeps data between clients. To rule chance out, audit again with a higher "
            "--effort."
        )
