from typing import TYPE_CHECKING, Annotated

import typer

from hushfed.cli.options import AsJson, OutFolder, Settings, SpecFile, read_spec
from hushfed.cli.output import INTERRUPTED, prints_to_stderr, show

if TYPE_CHECKING:
    from hushfed.runs.folder import RunFolder
    from hushfed.runs.summary import Summary
    from hushfed.spec.schema import Spec


def simulate(
    spec: SpecFile,
    out: OutFolder,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in DIR.")] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Train over simulated clients."""
    from hushfed.cli.lines import summary_lines
    from hushfed.runs.folder import RunFolder

    folder = RunFolder(out)
    summary = run_with_progress(read_spec(spec, settings), folder, resume)
    show(summary, summary_lines(summary, folder), as_json)
    if summary.stopped == "interrupted":
        raise typer.Exit(INTERRUPTED)


def run_with_progress(spec: "Spec", folder: "RunFolder", resume: bool = False) -> "Summary":
    from hushfed.runs.opening import refuse_overwrite
    from hushfed.spec.rules import refuse_oversized

    refuse_overwrite(folder, resume)  # Before the wait for torch.
    if not resume:
        refuse_oversized(spec)

    from hushfed.cli.progress import progress_bar
    from hushfed.report.page import write_report

    with prints_to_stderr(), progress_bar(spec.name) as observe:
        from hushfed.simulation.api import train_in  # Under the bar, since torch takes seconds.

        _, summary = train_in(folder, spec, resume=resume, observe=observe)
        write_report(folder)
    return summary
