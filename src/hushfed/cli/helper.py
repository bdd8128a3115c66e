from pathlib import Path
from typing import Annotated

import typer

from hushfed.cli.options import AsJson
from hushfed.cli.output import show
from hushfed.cli.serve import tell


def helper(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="Keeps the helper's key and its record of runs.")
    ],
    host: Annotated[
        str, typer.Option(metavar="IP", help="Where to listen; 0.0.0.0 is everywhere.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The port; 0 takes a free one.")
    ] = 8444,
    address: Annotated[
        str | None, typer.Option(metavar="URL", help="Where the coordinator reaches it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run the second server of secure aggregation, for a coordinator of another party."""
    from hushfed.deployment.helper.server import run_helper

    public = run_helper(folder, host, port, address, tell)
    show(public, ["The helper has stopped. The same command goes on from here."], as_json)
