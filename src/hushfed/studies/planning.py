"""Plans every point on all the data and on each fold, and gives all refusals together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hushfed.coordination.setup import in_own_units
from hushfed.data.default_unit import with_unit
from hushfed.data.folds import Folds, load_folds
from hushfed.errors import InputError, SpecError
from hushfed.simulation.notes import setup_notes
from hushfed.simulation.population.outlook import populated
from hushfed.spec.facts import Facts
from hushfed.spec.loading import SpecSource, load_spec
from hushfed.spec.rules import refuse_before_loading
from hushfed.spec.schema import Spec
from hushfed.studies.grid import Grid, Settings, label, points_of
from hushfed.studies.trials import Terms, Trial, for_a_fold, require_a_model, set_up_on


@dataclass(frozen=True, kw_only=True)
class Point:
    settings: Settings
    spec: Spec  # For all the data, as `simulate` would run it.
    terms: Terms
    notes: tuple[str, ...]
    trials: tuple[Trial, ...]


@dataclass(frozen=True)
class Search:
    grid: Grid
    folds: Folds
    points: tuple[Point, ...]

    @property
    def spec(self) -> Spec:
        """Good for the keys that a grid cannot vary."""
        return self.points[0].spec

    @property
    def trials(self) -> list[Trial]:
        return [trial for point in self.points for trial in point.trials]


class Refusals:
    """Each problem once, with the points that have it."""

    def __init__(self, points: list[Settings]) -> None:
        self._points = points
        self._found: defaultdict[str, list[int]] = defaultdict(list)

    @contextmanager
    def of(self, *numbers: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            for problem in dict.fromkeys(str(error).splitlines()):
                self._found[problem] += numbers

    def raise_any(self) -> None:
        if self._found:
            raise SpecError("\n".join(self._where(at) + line for line, at in self._found.items()))

    def _where(self, numbers: list[int]) -> str:
        if len(numbers) == len(self._points):
            return ""
        more = f" and {len(numbers) - 1:,} more" if numbers[1:] else ""
        return f"At {label(self._points[numbers[0]]) or 'the spec itself'}{more}: "


def plan_search(
    path: SpecSource, overrides: Mapping[str, Any], grid: Grid, count: int, format_1: bool = False
) -> Search:
    settings = points_of(grid)
    refusals, specs, points = Refusals(settings), {}, []
    for number, values in enumerate(settings):
        with refusals.of(number):
            spec = with_unit(load_spec(path, {**overrides, **values}), format_1=format_1)
            require_a_model(spec)
            refuse_before_loading(spec, Facts())
            specs[number] = spec
    if specs:
        with refusals.of(*range(len(settings))):
            if len({spec.reads_cells for spec in specs.values()}) > 1:
                raise SpecError(
                    "Trees take the columns unscaled and these networks take them by their ranges, "
                    'so they cannot share folds. Set data.encoding.scale = "private".'
                )
            # Fixed cohorts need folds of even size.
            first = min(specs.values(), key=lambda spec: spec.training.sampling != "fixed")
            folds = load_folds(first if format_1 else in_own_units(first), count, format_1)
            for number, spec in specs.items():
                with refusals.of(number):
                    points.append(_point(number, settings[number], spec, folds))
            _refuse_mixed_adjacencies(points)
    refusals.raise_any()
    return Search(grid, folds, tuple(points))


def _point(number: int, settings: Settings, spec: Spec, folds: Folds) -> Point:
    whole = set_up_on(spec, folds.whole)
    populated(whole)  # Or a refusal.
    smaller, trials = for_a_fold(spec, len(folds.fold_of), folds.count), []
    for fold in range(folds.count):
        try:
            terms = Terms.of(set_up_on(smaller, folds.training(fold)))
        except InputError as error:
            where = f"In a fold, whose population is {smaller.population.size:,} (see --folds): "
            raise SpecError("\n".join(where + line for line in str(error).splitlines())) from None
        trials.append(Trial(point=number, fold=fold, spec=smaller, terms=terms))
    return Point(
        settings=settings,
        spec=spec,
        terms=Terms.of(whole),
        notes=tuple(setup_notes(whole)),
        trials=tuple(trials),
    )


def _refuse_mixed_adjacencies(points: list[Point]) -> None:
    claims = (point.terms.claim for point in points)
    if len({claim.event.adjacency == "replace-one" for claim in claims if claim}) > 1:
        raise SpecError(
            "Fixed cohorts are private for replacing a unit, and the other points for removing "
            'one, so their costs do not add up. Search training.sampling = "fixed" on its own.'
        )
