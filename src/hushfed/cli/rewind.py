from typing import Annotated

import typer

from hushfed.cli.options import AsJson, RunPath
from hushfed.cli.output import show


def rewind(
    folder: RunPath,
    to: Annotated[
        int | None,
        typer.Option(
            metavar="ROUND", help="The round whose model to go on from. Omit it to list them."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Go back to an earlier model. The discarded rounds still count towards ε."""
    from hushfed.runs import earlier
    from hushfed.runs.folder import RunFolder

    rounds = earlier.earlier_rounds(RunFolder.existing(folder))
    text = f"Checkpoints were kept after these rounds: {', '.join(map(str, rounds)) or 'none'}."
    if to is not None:
        earlier.rewind(folder, to)
        text = f"The run goes on from the model of round {to}. Start it again with --resume."
    show({"rounds": rounds, "to": to}, [text], as_json)
