from pathlib import Path
from typing import Annotated

import typer

from hushfed.cli.options import AsJson, DataFile, RunPath, Settings
from hushfed.cli.output import prints_to_stderr, show
from hushfed.errors import InputError


def predict(
    folder: RunPath,
    data: DataFile,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .csv, .tsv or .parquet to write.")],
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Run the factory's source that the run stored.")
    ] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Apply a run's model to new rows."""
    from msgspec.structs import replace

    from hushfed.cli.lines import note_lines
    from hushfed.cli.output import write_output
    from hushfed.data.files import READING_KEYS
    from hushfed.data.writers import require_table_suffix, table_bytes
    from hushfed.runs.folder import RunFolder
    from hushfed.runs.stored_spec import read_stored_spec
    from hushfed.spec.loading import load_spec, parse_overrides

    run = RunFolder.existing(folder)
    require_table_suffix(out)
    overrides = parse_overrides(settings or [])
    if others := overrides.keys() - READING_KEYS:
        raise InputError(
            f"{min(others)} is fixed by the run. Here --set takes {', '.join(READING_KEYS)}."
        )
    reading = load_spec({}, overrides).data
    spec = read_stored_spec(run.spec)
    names = (key.removeprefix("data.") for key in overrides)
    spec = replace(spec, data=replace(spec.data, **{n: getattr(reading, n) for n in names}))
    for file in (data, *(Path(name) for name in (spec.data.path, spec.data.test_path) if name)):
        if out.exists() and file.exists() and out.samefile(file):
            raise InputError(f"{out} holds data, which would be lost. Choose another --out.")

    from hushfed.simulation import prediction

    with prints_to_stderr():
        found = prediction.predict(run, spec, data, trust_code)
    write_output(out, table_bytes(found.table, out))
    rows = len(found.table)
    lines = [f"Wrote {rows:,} predictions to {out}", *note_lines(found.notes)]
    show({"out": str(out), "rows": rows, "notes": found.notes}, lines, as_json)
