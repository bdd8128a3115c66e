from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hushfed.cli.options import AsJson, Settings, SpecFile, read_spec
from hushfed.cli.output import FAILED, prints_to_stderr, show

if TYPE_CHECKING:
    from hushfed.runs.audit_record import Audit

OUT = "The folder for the audit. If it holds a run, that run is audited and its report added to."
RUN = "Attack this run's model, or its checkpoint, under SPEC's settings."
EFFORT = "From 0.01 to 100. It multiplies the iterations, restarts and trials, and so the time."


def audit(
    spec: SpecFile,
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help=OUT)],
    run: Annotated[Path | None, typer.Option("--run", metavar="DIR", help=RUN)] = None,
    effort: Annotated[float, typer.Option("--effort", metavar="X", help=EFFORT)] = 1.0,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Measure what updates and the model leak, by attacking them in simulation.

    It charges no ledger. It exits 1 if canaries refute the claimed ε.
    """
    from rich.console import Console

    loaded = read_spec(spec, settings)
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    with prints_to_stderr():
        from hushfed.leakage.api import audit_into

        record = audit_into(out, loaded, run=run, effort=effort, tell=console.print)
    show(record, _lines(record, out), as_json)
    if record.refutes_claim:
        raise typer.Exit(FAILED)


def _lines(record: "Audit", out: Path) -> Iterator[str]:
    from hushfed.report import audit_wording
    from hushfed.runs.audit_record import AuditFiles

    yield audit_wording.VERDICTS[record.verdict]
    yield from (f"- {finding}" for finding in audit_wording.findings(record))
    yield from (f"Note: {note}" for note in record.notes)
    yield record.operator_only
    files = AuditFiles(out)
    yield f"Scores and curves: {files.page}"
    yield f"Clients' rows and their reconstructions, which must not be shared: {files.private_page}"
