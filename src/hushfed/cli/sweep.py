import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hushfed.cli.options import AsJson, Settings, SpecFile
from hushfed.cli.output import FAILED, printable, prints_to_stderr, show

if TYPE_CHECKING:
    from hushfed.studies.folder import SweepFolder
    from hushfed.studies.results import Results, Row

Axes = Annotated[
    list[str],
    typer.Option("--grid", metavar="KEY=A,B,C", help="A key and its values to try. Repeatable."),
]
Folds = Annotated[
    int, typer.Option("--folds", metavar="N", min=2, help="The folds of whole units to score on.")
]
Metric = Annotated[
    str | None,
    typer.Option(
        "--metric",
        metavar="NAME",
        help="What to rank by, such as auc or mae; for a metric of your own, max:NAME or min:NAME. "
        "The default is the log loss, or else the loss.",
    ),
]


def sweep(
    spec: SpecFile,
    axes: Axes,
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder for the search.")],
    folds: Folds = 5,
    metric: Metric = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the search in DIR.")] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Search a grid by cross-validation, and give its privacy cost."""
    from hushfed.spec.loading import parse_overrides
    from hushfed.studies.api import searched
    from hushfed.studies.folder import SweepFolder

    if sys.stderr.isatty():
        say("Planning every point")
    with prints_to_stderr():
        results = searched(
            spec, axes, out, folds, resume, parse_overrides(settings or []), say, metric
        )
    show(results, _lines(results, SweepFolder(out)), as_json)
    if results.best is None:
        raise typer.Exit(FAILED)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def aligned(table: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield ""
    yield from ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
    yield ""


def _lines(results: "Results", folder: "SweepFolder") -> Iterator[str]:
    from hushfed.cli.lines import line, note_lines
    from hushfed.report.wording import count, figure
    from hushfed.runs.measures import guess_of, title_of
    from hushfed.studies.grid import label

    folds = f"{results.folds} folds of {count(results.units, 'unit')}"
    points = f"{count(len(results.rows), 'point')}, ranked by {title_of(results.ranked_by)}"
    yield line("Search", f"{results.name}: {points} (mean ± deviation over {folds})")
    headers = [*results.grid, *map(title_of, _shown(results))]
    headers += ["ε of one run"] if results.privacy else []
    yield from aligned([headers, *(list(_cells(row, results)) for row in results.rows)])
    if results.best is None:
        yield line("Best", "none: every point diverged. Try lower rates, or aggregation.clip.")
    else:
        yield line("Best", f"{label(results.best)}, in {folder.best}")
    if constant := {n: results.baseline[n] for n in _shown(results) if n in results.baseline}:
        figures = ", ".join(f"{title_of(n)} {figure(n, value)}" for n, value in constant.items())
        yield line("Baseline", f"{guess_of(results.baseline)} has {figures}")
    for i, sentence in enumerate(results.statement):
        yield line("" if i else "Privacy", sentence)
    yield from note_lines(results.notes)
    yield line("Table", str(folder.table))


def _shown(results: "Results") -> list[str]:
    """The one that ranks comes first. results.csv has them all."""
    from hushfed.report.wording import shown_measures
    from hushfed.runs.measures import own_measures

    best = results.rows[0].mean
    return list(dict.fromkeys([results.ranked_by, *shown_measures(best), *own_measures(best)]))


def _cells(row: "Row", results: "Results") -> Iterator[str]:
    from hushfed.privacy.statement import rounded_up
    from hushfed.report.wording import figure
    from hushfed.studies.grid import value_text

    yield from map(value_text, row.settings.values())
    for name in _shown(results):
        if (mean := row.mean.get(name)) is None:
            yield "diverged" if row.diverged else "undefined"
        else:
            yield f"{figure(name, mean)} ± {figure(name, row.deviation[name])}"
    if row.epsilon is not None:
        yield rounded_up(row.epsilon)
