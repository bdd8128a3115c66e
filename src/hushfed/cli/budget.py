from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hushfed.cli import output
from hushfed.cli.options import AsJson

if TYPE_CHECKING:
    from hushfed.runs.population_account import Account

app = typer.Typer(help="One privacy budget for all runs on a population.", rich_markup_mode=None)
LedgerFile = Annotated[Path, typer.Argument(metavar="FILE", help="The population's ledger.")]


@app.command()
def create(
    file: LedgerFile,
    epsilon: Annotated[float, typer.Option(metavar="E", help="The cap on all runs together.")],
    delta: Annotated[float, typer.Option(metavar="D", help="The δ for all runs together.")],
    unit: Annotated[
        str, typer.Option(metavar="U", help="client, account, person, person-at-site or example.")
    ] = "client",
    kind: Annotated[
        str,
        typer.Option(
            "--filter",
            metavar="F",
            help="renyi admits any run. gaussian is exact, and admits only Gaussian noise without "
            "amplification by sampling.",
        ),
    ] = "renyi",
    as_json: AsJson = False,
) -> None:
    """Make a population's ledger. Its cap never changes."""
    from hushfed.runs.folder import FORMAT
    from hushfed.runs.population import create_population

    population = create_population(file, epsilon, delta, unit, kind)
    terms = {
        "cap": population.cap,
        "delta": population.delta,
        "unit": population.unit,
        "filter": kind,
    }
    lines = [
        f"Made {file}, with a cap of ε = {epsilon:g} at δ = {delta:g} for each {unit}.",
        "Name it as privacy.ledger in each spec. The first run that is charged sets its adjacency.",
    ]
    output.show({"format": FORMAT, "ledger": str(file), **terms}, lines, as_json)


@app.command()
def show(file: LedgerFile, as_json: AsJson = False) -> None:
    """List what was spent, by which run and for which purpose."""
    from hushfed.runs.population import read_population
    from hushfed.runs.population_account import account

    found = account(read_population(file))
    output.show(found, _lines(found), as_json)
    if found.status == "failed":
        raise typer.Exit(output.FAILED)


def _lines(found: "Account") -> Iterator[str]:
    from hushfed.cli.lines import line
    from hushfed.privacy.statement import rounded_up
    from hushfed.report.wording import count

    yield line("Cap", f"ε = {found.cap:g} at δ = {found.delta:g} for each {found.unit}")
    yield line("Filter", f"Rényi, at order {found.order}" if found.order else "Gaussian DP")
    for run in found.runs:
        held = " reserved (still running, or killed)" if run.state == "reserved" else ""
        alone = f"ε = {rounded_up(run.epsilon)} alone"
        how = f"{run.adjacency}, {run.sampling} sampling, {run.trust} trust"
        yield line("Run", f"{run.name}: {count(run.charges, 'round')}{held}, {alone} ({how})")
        yield line("", f"purpose: {run.purpose or 'not stated'}")
        yield line("", f"{run.folder}, {run.time}")
    if found.status != "failed":
        for i, sentence in enumerate(found.sentences()):
            yield line("" if i else "Spent", sentence)
    if found.adjacency and found.status == "verified":
        second = f"{found.second_accountant} finds {found.epsilon_recomputed:.4f}"
        yield line("Check", f"ε = {rounded_up(found.epsilon, digits=5)}; {second}")
    yield from (line("Problem", problem) for problem in found.problems)
    yield line("Head", found.head)
