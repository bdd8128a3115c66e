"""The arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from hushfed.spec.schema import Spec


def _keys_from(incomplete: str) -> list[str]:
    from hushfed.spec.checking import keys

    return [f"{key}=" for key in keys() if key.startswith(incomplete)]


SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="The spec, a TOML file.")]
RunPath = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")]
DataFile = Annotated[
    Path, typer.Argument(metavar="DATA", help="A .csv, .tsv, .xlsx, .parquet or .npz; or a folder.")
]
OutFolder = Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder for the run.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a key; KEY= removes it. Repeatable.",
        autocompletion=_keys_from,
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def read_spec(path: Path, settings: list[str] | None) -> "Spec":
    from hushfed.spec.loading import load_spec, parse_overrides

    return load_spec(path, parse_overrides(settings or []))
