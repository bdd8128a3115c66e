import sys
from pathlib import Path
from typing import Annotated

import typer

from hushfed.cli.options import AsJson, OutFolder, Settings, SpecFile, read_spec
from hushfed.cli.output import FAILED, INTERRUPTED, printable, prints_to_stderr, show


def serve(
    spec: SpecFile,
    out: OutFolder,
    host: Annotated[
        str, typer.Option(metavar="IP", help="Where to listen; 0.0.0.0 is everywhere.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The port; 0 takes a free one.")
    ] = 8443,
    wait_for: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Start with N clients, not population.size."),
    ] = None,
    rehearsal: Annotated[
        bool, typer.Option("--rehearsal", help="Use the spec's seed. Nothing is private then.")
    ] = False,
    certificate: Annotated[
        Path | None, typer.Option(metavar="PEM", help="Your own certificate, with its chain.")
    ] = None,
    key: Annotated[Path | None, typer.Option(metavar="PEM", help="That certificate's key.")] = None,
    federation: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Keep the clients and the certificate here, for many runs."
        ),
    ] = None,
    helper: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The helper's coordinator.json.")
    ] = None,
    stay: Annotated[
        bool, typer.Option("--stay", help="Go on handing out the final model, until Ctrl-C.")
    ] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Coordinate real clients over HTTPS. The same command resumes an unfinished run."""
    from hushfed.cli.lines import summary_lines
    from hushfed.cli.progress import progress_bar
    from hushfed.deployment.coordinator.serving import served, shortfall_of
    from hushfed.runs.folder import RunFolder

    loaded, folder = read_spec(spec, settings), RunFolder(out)
    with prints_to_stderr(), progress_bar(loaded.name) as observe:
        summary = served(
            loaded,
            folder,
            host=host,
            port=port,
            wait_for=wait_for,
            rehearsal=rehearsal,
            certificate=certificate,
            key=key,
            federation=federation,
            helper=helper,
            stay=stay,
            tell=tell,
            observe=observe,
        )
    show(summary, summary_lines(summary, folder), as_json)
    if summary.stopped == "interrupted":
        tell("The same command goes on from here, without --resume.")
        raise typer.Exit(INTERRUPTED)
    if short := shortfall_of(summary):
        tell(f"Error: {short}")
        raise typer.Exit(FAILED)


def tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
