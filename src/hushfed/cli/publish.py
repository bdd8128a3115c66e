from pathlib import Path
from typing import Annotated

import typer

from hushfed.cli.options import AsJson, RunPath
from hushfed.cli.output import show


def publish(
    folder: RunPath,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the copy.")],
    as_json: AsJson = False,
) -> None:
    """Copy only what the guarantee covers."""
    from hushfed.cli.lines import line, note_lines, privacy_lines
    from hushfed.report.publishing import write_copy
    from hushfed.report.wording import COPY_ASSUMES

    copy = write_copy(folder, out)
    lines = [line("Wrote", f"{out}: {', '.join(copy.files)}"), *privacy_lines(copy.privacy)]
    if copy.privacy.amplified:
        lines.append(line("", COPY_ASSUMES.format(unit=copy.privacy.unit)))
    show(copy, [*lines, *note_lines(copy.notes)], as_json)
