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
    task: Annotated[
        str | None,
        typer.Option("--task", metavar="TASK", help="classification, regression or statistics."),
    ] = None,
    person: Annotated[
        str | None, typer.Option(metavar="COL", help="The persons to protect, if not the clients.")
    ] = None,
    segment: Annotated[str | None, typer.Option(metavar="COL", help="Groups to report on.")] = None,
    time: Annotated[str | None, typer.Option(metavar="COL", help="When a row was read.")] = None,
    horizon: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Forecast the next N readings.")
    ] = None,
    epsilon: Annotated[
        float | None, typer.Option(metavar="E", help="The privacy budget. The default is 3.")
    ] = None,
    no_privacy: Annotated[
        bool, typer.Option("--no-privacy", help="Draft a seeded run with no guarantee.")
    ] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Write a commented, private spec for a data file."""
    from hushfed.algorithms.tables.power import too_few_units
    from hushfed.cli.lines import note_lines
    from hushfed.data.draft import DEFAULT_EPSILON, draft_spec
    from hushfed.runs.folder import write_output
    from hushfed.spec.loading import parse_overrides

    if out.exists():
        raise InputError(f"{out} already exists. Remove it, or choose another --out.")
    if no_privacy and epsilon is not None:
        raise InputError("--epsilon asks for privacy, and --no-privacy for none. Leave one out.")
    if epsilon is None and not no_privacy:
        epsilon = DEFAULT_EPSILON
    named = {"client": client, "person": person, "segment": segment, "time": time}
    named |= {"target": target, "task": task}
    columns = {role: name for role, name in named.items() if name is not None}
    draft = draft_spec(data, columns, parse_overrides(settings or []), epsilon, horizon)
    write_output(out, draft.text(out).encode())
    if size := draft.spec.population.size:
        draft.notes += too_few_units(draft.spec, size)
    step = shlex.join(["hushfed", "simulate", str(out), "--out", f"runs/{out.stem}"])
    lines = [f"Wrote {out}", *note_lines(draft.notes), f"Next: {step}"]
    show({"spec": str(out), "notes": draft.notes}, lines, as_json)
