"""From `--grid KEY=A,B,C` to the points of a search, and likewise from `--vary`."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from hushfed.errors import SpecError
from hushfed.spec.checking import is_key, removal_problems
from hushfed.spec.loading import as_raw, parse_overrides

Grid = dict[str, list[Any]]
Settings = dict[str, Any]
Axes = Mapping[str, Iterable[Any]] | Sequence[str]  # The latter as "KEY=A,B,C".

MOST_TRIALS = 2_000
NO_RESULT = {"changes no result": ("run", "format", "name", "purpose", "authorization")}
FIXED = {
    "changes the data or its folds": ("data", "seed", "population.size"),
    "changes what the scores measure": ("model.loss",),
    "changes what the search's ε is about": (
        "model.init",
        "privacy.delta",
        "privacy.ledger",
        "privacy.trust",
        "privacy.unit",
        "secure_aggregation",
    ),
    **NO_RESULT,
}
TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)


@dataclass(frozen=True)
class Flag:
    name: str
    repeats: str  # What each point is run for.
    fixed: Mapping[str, tuple[str, ...]]  # The keys that it cannot vary, by reason.


GRID = Flag("--grid", "folds", FIXED)
VARY = Flag(
    "--vary",
    "seeds",
    {
        "--seeds varies": ("seed",),
        "changes what the scores measure": ("data.task", "data.target", "data.segment"),
        **NO_RESULT,
    },
)


def parse_grid(axes: Axes, overrides: Mapping[str, Any], repeats: int, flag: Flag = GRID) -> Grid:
    grid: Grid = {}
    name = flag.name
    found: list[str] = []
    for axis in axes.items() if isinstance(axes, Mapping) else axes:
        key, values = _read(axis)
        if not (key and values):
            found.append(f"{name} {axis!r} lacks a key or a value. Write {name} section.key=A,B,C.")
        elif key in grid or key in overrides:
            found.append(f"{key} is given twice. List all its values in one {name}, and no --set.")
        else:
            grid[key] = values
            found += _key_problems(key, flag)
    if (trials := repeats * math.prod(map(len, grid.values()))) > MOST_TRIALS:
        found.append(
            f"{trials // repeats:,} points in {repeats:,} {flag.repeats} are {trials:,} trials, "
            f"over the limit of {MOST_TRIALS:,}. Give fewer values, or lower --{flag.repeats}."
        )
    else:
        found += (
            f"{name} {key} lists {value_text(value)} twice. Remove one."
            for key, values in grid.items()
            for i, value in enumerate(values)
            if values[:i].count(value) == 1
        )
    if found:
        raise SpecError("\n".join(found))
    return grid


def points_of(grid: Grid) -> list[Settings]:
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def label(settings: Settings) -> str:
    return " ".join(f"{key}={value_text(value)}" for key, value in settings.items())


def value_text(value: Any) -> str:
    """As `--set` takes it."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), default=str)


def _read(axis: str | tuple[str, Any]) -> tuple[str, list[Any]]:
    """Without any values where one is missing."""
    if isinstance(axis, tuple):
        key, given = axis
        listed = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
        return key, [as_raw({key: value}).get(key) for value in (given if listed else [given])]
    key, _, text = axis.partition("=")
    texts = list(_split(text))
    values = [parse_overrides([f"value={text}"])["value"] for text in texts]
    return key.strip(), values if all(texts) else []


def _split(text: str) -> Iterator[str]:
    """At the commas that are in no list and no string."""
    value, depth = "", 0
    for token in TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            yield value.strip()
            value = ""
        else:
            value += token
    yield value.strip()


def _key_problems(key: str, flag: Flag) -> Iterable[str]:
    if unknown := list(removal_problems(key)):
        return unknown
    for reason, fixed in flag.fixed.items():
        if key in fixed or key.partition(".")[0] in fixed:
            return [f"{flag.name} cannot vary {key}, which {reason}. Give it one value with --set."]
    return [] if is_key(key) else [f"{key} is not one key. Write {flag.name} section.key=A,B,C."]
