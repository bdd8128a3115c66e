"""`sweep` and `compare`, as Python calls. Bad arguments are refused before the wait for torch."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hushfed.errors import InputError
from hushfed.runs.folder import as_json_object
from hushfed.spec.loading import SpecSource
from hushfed.studies.folder import CompareFolder, SweepFolder
from hushfed.studies.grid import VARY, Axes, parse_grid

if TYPE_CHECKING:
    from hushfed.runs.comparison_record import Comparison
    from hushfed.studies.results import Results

Tell = Callable[[str], None]


def sweep(
    spec: SpecSource,
    grid: Axes,
    out: str | os.PathLike[str],
    *,
    folds: int = 5,
    metric: str | None = None,
    resume: bool = False,
    overrides: Mapping[str, Any] | None = None,
    tell: Tell = lambda _: None,
) -> dict[str, Any]:
    """Search a grid by cross-validation. The result is what `sweep --json` prints.

    `grid` maps dotted keys to their values. `tell` gets the lines that the command prints.
    """
    return as_json_object(
        searched(spec, grid, Path(out), folds, resume, overrides or {}, tell, metric)
    )


def compare(
    spec: SpecSource,
    out: str | os.PathLike[str],
    *,
    vary: Axes = (),
    seeds: int = 3,
    overrides: Mapping[str, Any] | None = None,
    tell: Tell = lambda _: None,
) -> dict[str, Any]:
    """Set a spec beside its baselines. The result is what `compare --json` prints.

    `vary` maps dotted keys to other values. `tell` gets the lines that the command prints.
    """
    return as_json_object(compared(spec, Path(out), vary, seeds, overrides or {}, tell))


def searched(
    spec: SpecSource,
    axes: Axes,
    out: Path,
    folds: int,
    resume: bool,
    overrides: Mapping[str, Any],
    tell: Tell,
    metric: str | None,
) -> "Results":
    _require_count("--folds", folds, least=2)
    folder, grid = SweepFolder(out), parse_grid(axes, overrides, folds)
    if not grid:
        raise InputError("There is nothing to search. Give --grid a key and its values.")
    folder.refuse_overwrite(resume)

    from hushfed.studies.journal import began_in_format_1
    from hushfed.studies.planning import plan_search
    from hushfed.studies.sweep import run_search

    search = plan_search(spec, overrides, grid, folds, began_in_format_1(folder.journal))
    return run_search(search, folder, resume, tell, metric)


def compared(
    spec: SpecSource, out: Path, axes: Axes, seeds: int, overrides: Mapping[str, Any], tell: Tell
) -> "Comparison":
    _require_count("--seeds", seeds, least=1)
    grid = parse_grid(axes, {}, seeds, VARY)
    CompareFolder(out).refuse_overwrite()

    from hushfed.studies.compare import compare_into

    return compare_into(out, spec, overrides, grid, seeds, tell)


def _require_count(flag: str, count: object, least: int) -> None:
    if not isinstance(count, int) or count < least:
        raise InputError(f"{flag} cannot be {count!r}. Give a whole number of at least {least}.")
