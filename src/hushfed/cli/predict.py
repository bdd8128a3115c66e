from pathlib import Path
from typing import Annotated

import typer

from hushfed.cli.options import AsJson, DataFile, RunPath, Settings
from hushfed.cli.output import prints_to_stderr, show


def predict(
    folder: RunPath,
    data: DataFile,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .csv, .tsv or .parquet to write.")],
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Run the model's source that the run stored.")
    ] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Apply a run's model to new rows."""
    from hushfed.cli.lines import note_lines
    from hushfed.data.writers import require_table_suffix
    from hushfed.runs.folder import RunFolder
    from hushfed.spec.loading import parse_overrides

    run, overrides = RunFolder.existing(folder), parse_overrides(settings or [])
    require_table_suffix(out)  # Before the wait for torch.

    from hushfed.simulation.prediction import Trained

    with prints_to_stderr():
        found = Trained.stored(run, trust_code, None, None).reading(overrides).apply(data, out)
    rows = len(found.table)
    lines = [f"Wrote {rows:,} predictions to {out}", *note_lines(found.notes)]
    show({"out": str(out), "rows": rows, "notes": found.notes}, lines, as_json)
