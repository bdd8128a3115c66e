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
    from hushfed.report.page import write_report
    from hushfed.runs.folder import RunFolder
    from hushfed.runs.publication import published_copy
    from hushfed.runs.summary import read_published

    with published_copy(RunFolder.existing(folder), out) as copy:
        write_report(copy)
        published = read_published(copy.published)
        paths = (path for path in copy.path.rglob("*") if path.is_file())
        files = sorted(path.relative_to(copy.path).as_posix() for path in paths)
    own = [name for name in files if name.endswith(".py")]
    notes = [f"{name} is your own code, copied as it is. Read it first." for name in own]
    privacy, notes = published.privacy, [*(published.caveats or ()), *notes]
    lines = [line("Wrote", f"{out}: {', '.join(files)}"), *privacy_lines(privacy)]
    record = {"out": str(out), "files": files, "privacy": privacy, "notes": notes}
    show(record, [*lines, *note_lines(notes)], as_json)
