from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hushfed.cli.options import AsJson, RunPath
from hushfed.cli.output import FAILED, show

if TYPE_CHECKING:
    from hushfed.runs.verification import Verification


def verify(
    folder: RunPath,
    receipt: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="A client's receipt.json, to check against the ledger. Repeatable.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Recheck a run from its folder alone, with a second accountant."""
    from hushfed.runs import verification

    found = verification.verify(folder, receipt or ())
    show(found, _lines(found), as_json)
    if not found.ok:
        raise typer.Exit(FAILED)


def _lines(found: "Verification") -> Iterator[str]:
    from hushfed.privacy.statement import rounded_up
    from hushfed.report.wording import NO_GUARANTEE, VERDICTS

    yield VERDICTS[found.status]
    yield from (f"- {problem}" for problem in found.problems)
    if not found.ok:
        return
    if found.epsilon is None:
        yield NO_GUARANTEE
        return
    yield (
        f"The run claims ε = {rounded_up(found.epsilon, digits=5)}. A second accountant "
        f"({found.second_accountant}) finds {found.epsilon_recomputed:#.5g}."
    )
    yield from (f"Caveat: {caveat}" for caveat in found.caveats)
    yield "This shows that the records agree, not that the noise was added."
    if found.rehearsal:
        yield "The run is a seeded rehearsal, so it is not private from anyone who has the spec."
