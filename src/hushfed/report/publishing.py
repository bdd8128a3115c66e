"""`publish`, as a Python call: the copy that the guarantee covers, with its report."""

import os
from pathlib import Path
from typing import Any

from msgspec import Struct

from hushfed.privacy.statement import Statement
from hushfed.report.page import write_report
from hushfed.runs.folder import RunFolder, as_json_object
from hushfed.runs.publication import published_copy
from hushfed.runs.summary import read_published


class Copy(Struct, frozen=True):
    out: str
    files: list[str]
    privacy: Statement
    notes: list[str]


def publish(folder: str | os.PathLike[str], out: str | os.PathLike[str]) -> dict[str, Any]:
    """Copy only what the guarantee covers. The result is what `publish --json` prints."""
    return as_json_object(write_copy(Path(folder), Path(out)))


def write_copy(folder: Path, out: Path) -> Copy:
    with published_copy(RunFolder.existing(folder), out) as copy:
        write_report(copy)
        published = read_published(copy.published)
        paths = (path for path in copy.path.rglob("*") if path.is_file())
        files = sorted(path.relative_to(copy.path).as_posix() for path in paths)
    own = [name for name in files if name.endswith(".py")]
    notes = [f"{name} is your own code, copied as it is. Read it first." for name in own]
    return Copy(str(out), files, published.privacy, [*(published.caveats or ()), *notes])
