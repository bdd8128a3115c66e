from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hushfed.cli.options import AsJson, Settings, SpecFile
from hushfed.cli.output import FAILED, prints_to_stderr, show
from hushfed.cli.sweep import aligned, say

if TYPE_CHECKING:
    from hushfed.runs.comparison_record import Comparison
    from hushfed.studies.folder import CompareFolder

Axes = Annotated[
    list[str] | None,
    typer.Option("--vary", metavar="KEY=A,B", help="A key and other values for it. Repeatable."),
]
Seeds = Annotated[
    int, typer.Option("--seeds", metavar="N", min=1, help="How many seeds each row is run with.")
]
MOST_SEGMENTS = 6


def compare(
    spec: SpecFile,
    out: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="A new folder, or the spec's run.")
    ],
    axes: Axes = None,
    seeds: Seeds = 3,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Compare a spec with centralized, local-only, IID and non-private training."""
    from hushfed.spec.loading import parse_overrides
    from hushfed.studies.api import compared
    from hushfed.studies.folder import CompareFolder

    with prints_to_stderr():
        comparison = compared(spec, out, axes or [], seeds, parse_overrides(settings or []), say)
    show(comparison, _lines(comparison, CompareFolder(out)), as_json)
    if comparison.rows[0].failure:
        raise typer.Exit(FAILED)


def _lines(comparison: "Comparison", folder: "CompareFolder") -> Iterator[str]:
    from hushfed.cli.lines import line, note_lines
    from hushfed.report.wording import METRICS, count
    from hushfed.studies.comparison import (
        baseline_sentence,
        main_table,
        privacy_cost,
        segment_table,
    )

    seeds = count(len(comparison.seeds), "seed")
    yield line("Compare", f"{comparison.name}: mean ± deviation over {seeds}")
    yield from aligned(main_table(comparison))
    if constant := baseline_sentence(comparison):
        yield line("Baseline", constant)
    header, *segments = segment_table(comparison, comparison.metric)
    if segments:
        more = f", of the first {MOST_SEGMENTS}" if segments[MOST_SEGMENTS:] else ""
        yield line("Segments", METRICS[comparison.metric] + more)
        yield from aligned(list(zip(header, *segments[:MOST_SEGMENTS], strict=True)))
    if cost := privacy_cost(comparison):
        yield line("Cost", cost)
    yield line("Privacy", comparison.operator_only)
    yield from note_lines(comparison.notes)
    yield line("Page", str(folder.page))
