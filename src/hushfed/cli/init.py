import shlex
from pathlib import Path
from typing import Annotated

import typer

from hushfed.cli.options import AsJson, DataFile, Settings
from hushfed.cli.output import show
from hushfed.errors import InputError


def init(
    data: DataFile,
    out: Annotated[Path, typer.Option(metavar="SPEC", help="The spec to write.")],
    client: Annotated[str | None, typer.Option(metavar="COL", help="Who a row belongs to.")] = None,
    target: Annotated[str | None, typer.Option(metavar="COL", help="What to predict.")] = None,
    segment: Annotated[str | None, typer.Option(metavar="COL", help="Groups to report on.")] = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Write a commented spec for a data file."""
    from hushfed.cli.lines import note_lines
    from hushfed.cli.output import write_output
    from hushfed.data.draft import draft_spec
    from hushfed.spec.loading import parse_overrides

    if out.exists():
        raise InputError(f"{out} already exists. Remove it, or choose another --out.")
    named = {"client": client, "target": target, "segment": segment}
    columns = {role: name for role, name in named.items() if name is not None}
    draft = draft_spec(data, columns, parse_overrides(settings or []), out)
    write_output(out, draft.text.encode())
    step = shlex.join(["hushfed", "simulate", str(out), "--out", f"runs/{out.stem}"])
    lines = [f"Wrote {out}", *note_lines(draft.notes), f"Next: {step}"]
    show({"spec": str(out), "notes": draft.notes}, lines, as_json)
