"""Writes a first, commented spec for a data file."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import tomlkit
from tomlkit.items import Table as TomlTable

from hushfed.data.cells import header_key
from hushfed.data.dataset import Dataset, load_dataset
from hushfed.data.default_unit import with_unit
from hushfed.data.draft_columns import (
    choose_features,
    choose_readings,
    guessed_task,
    persons_at_clients,
    units_by_label,
)
from hushfed.data.draft_forecast import forecaster_training, window_for
from hushfed.data.files import existing, is_npz
from hushfed.data.holdout import Holdout
from hushfed.data.images import is_images
from hushfed.data.schema import array_form
from hushfed.data.sources import open_table
from hushfed.data.table import Table
from hushfed.data.table_source import drop_rows_of_nobody
from hushfed.data.times import SERIAL, day_format, holds_dates, looks_serial
from hushfed.data.units import AT_SITE
from hushfed.data.warnings import doubtful_marks, doubtful_numbers
from hushfed.errors import DataError, InputError
from hushfed.spec.facts import Facts
from hushfed.spec.loading import Raw, as_raw, assign, load_spec
from hushfed.spec.rules import SOURCE_RULES, decidable, refuse
from hushfed.spec.schema import Data, Encoding, Label, Spec
from hushfed.spec.sections.data import MAX_READINGS

DEFAULT_EPSILON = 3.0
HOLDOUT = 0.1
HELD_OUT_UNITS = 2500  # Enough for private evaluation. More would only be lost to training.
CLIENTS_FOR_HOLDOUT = 10
COMMON_UNITS = 20  # A category that fewer units have is not listed.
UNITS_FOR_COMMON = 200  # With fewer, that would leave hardly any category.
PERSONS_AT_A_SITE = 10
CLIENTS_FOR_MOMENTUM = 1000  # With fewer, it amplifies the noise more than it helps.
BATCH_SIZE = 32
SHORTEST_SEQ2POINT = 13
MODEL_KEYS = {"model.kind", "model.factory"}
PATH_KEYS = (("data", "path"), ("data", "test_path"), ("model", "factory"), ("model", "loss"))
COMMENTS = {
    "name": 'Add purpose = "..." to say in the report what the model is for.',
    "seed": "Makes the run a repeatable rehearsal. Remove it for a model that must be private.",
    "data.task": '"classification", "regression" or "statistics"',
    "data.holdout": "About this share is set aside for testing.",
    "data.decimal": "The decimal mark of the data.",
    "data.marked": "A bound such as > 89 counts as its number, and a currency sign is left out.",
    "data.categorical": "These hold codes, also where a cell is a number.",
    "data.wide": "Each column beside the time is one client's readings.",
    "data.totals": 'Whether to "drop" or "keep" each row that is called Total, Sum or Average.',
    "data.time_format": "How the data spells its times.",
    "data.window.length": "The past readings that a forecast or an estimate rests on.",
    "data.window.horizon": "The readings to forecast.",
    "data.window.period": "The readings after which the pattern repeats.",
    "data.window.step": "The time between readings, in seconds for dates.",
    "data.encoding.source": 'Taken from the data, so outside any guarantee. Review, then "public".',
    "data.encoding.scale": '"private": by noised statistics; "level": by each window\'s own mean.',
    "data.encoding.optional": "These may be missing; the model is told when they are.",
    "privacy.epsilon": "The budget of the whole run. Lower is more private.",
    "privacy.unit": "What the guarantee protects.",
    "population.size": "The number of clients that train, rounded. It is made public.",
    "population.units": "The units inside those clients, rounded. It is made public.",
    "model.kind": 'See `hushfed plan`. Or name another kind, or factory = "model.py:build".',
    "training.cohort": "The expected number of clients in a round.",
    "training.min_examples": "A client with fewer units never trains. It is made public.",
    "server.momentum": "Speeds up learning where a client takes only a step or so a round.",
    "aggregation.clip": "The most that one client's update may weigh.",
}
ON_WINDOWS = ("example-windows-overlap",)  # It waits until the stride is chosen.
SECTION_ORDER = ("name", "seed", "data", "privacy", "population", "model")
Key = tuple[str, ...]


@dataclass
class Draft:
    raw: Raw
    overrides: Mapping[str, Any]
    notes: list[str] = field(default_factory=list)
    reviews: dict[Key, str] = field(default_factory=dict)  # Comments on what may be one unit's.

    @property
    def spec(self) -> Spec:
        return with_unit(load_spec(self.raw, self.overrides))

    def text(self, out: Path) -> str:
        """With its paths relative to `out`."""
        raw, spec = as_raw(self.raw), self.spec
        for key, value in self.overrides.items():
            assign(raw, key, value)
        for section, key in PATH_KEYS:
            # Loading made each absolute, from the working directory. A built-in loss is no path.
            if (file := Path(getattr(getattr(spec, section), key) or "")).is_absolute():
                raw[section][key] = Path(os.path.relpath(file, out.absolute().parent)).as_posix()
        raw = {key: raw[key] for key in (*SECTION_ORDER, *raw) if key in raw}
        comments = {tuple(key.split(".")): comment for key, comment in COMMENTS.items()}
        document = tomlkit.parse(tomlkit.dumps(raw))
        for (*sections, name), comment in (comments | self.reviews).items():
            table: Any = document
            for section in sections:
                table = table.get(section, {})
            if name in table and not isinstance(table[name], TomlTable):
                table.item(name).comment(comment)
        return tomlkit.dumps(document)


def draft_spec(
    data: Path,
    columns: Raw,
    overrides: Mapping[str, Any],
    epsilon: float | None = DEFAULT_EPSILON,
    horizon: int | None = None,
) -> Draft:
    """`columns` has keys of `[data]`. With no `epsilon`, the draft is seeded and not private."""
    path = existing(data).absolute()
    raw: Raw = {"name": path.resolve().stem if path.is_dir() else data.stem}
    raw["data"] = {"path": str(path), **columns}
    if epsilon is None or overrides.get("privacy", {}) is None:
        if any(key.startswith("privacy") and value for key, value in overrides.items()):
            raise InputError("--no-privacy and a setting of [privacy] disagree. Leave one out.")
        raw["seed"] = 0
    else:
        raw["privacy"] = {"epsilon": epsilon, "delta": 1e-5}
    if horizon is not None or "data.window.horizon" in overrides:
        if not ("time" in columns or "data.time" in overrides):
            raise DataError("Say which column has the readings' times, with --time.")
        raw["data"]["window"] = {"length": MAX_READINGS, "horizon": horizon}  # Until it is chosen.
    draft = Draft(raw, overrides)
    refuse(draft.spec, Facts(), [rule for rule in SOURCE_RULES if rule.code not in ON_WINDOWS])
    table = None if is_images(path) or is_npz(path) else _describe_table(draft, path)
    is_flat = _describe_arrays(draft) if table is None else not draft.spec.data.window
    if "privacy" in raw and is_flat:
        raw["data"]["encoding"] = {"scale": "private"}
    refuse(draft.spec, Facts(), SOURCE_RULES)
    if (given := draft.spec).data.holdout and given.privacy and given.privacy.is_within_clients:
        raw["data"]["holdout_by"] = "rows"  # The user's share is of the units, not of their sites.
    whole = load_dataset(draft.spec)
    units = _unit_count(whole, draft.spec)
    raw["data"] |= _holdout(draft, whole, units)
    dataset = load_dataset(draft.spec) if "holdout" in raw["data"] else whole
    draft.notes += dataset.notes
    _describe_encoding(draft, dataset, table, units)
    if "privacy" in raw:
        _describe_population(draft, dataset, units)
    spec = draft.spec
    if spec.data.task != "statistics" and not MODEL_KEYS & overrides.keys():
        raw["model"] = {"kind": "auto"} if spec.reads_cells else _network(spec)
    if draft.spec.model.kind == "forecast":
        budget = spec.privacy.epsilon if spec.privacy else None
        for section, keys in forecaster_training(int(_two_digits(units)), budget).items():
            raw[section] = keys | raw.get(section, {})
    elif not spec.reads_cells:
        _describe_training(draft, dataset)
    elif spec.privacy and not spec.works_on_cells and spec.training.optimizer != "sgd":
        raw["aggregation"] = {"clip": 1.0}  # The plan chooses one for plain SGD alone.
    refuse(draft.spec, Facts(clients=len(dataset.clients.sizes)), decidable(draft.spec))
    return draft


def _describe_table(draft: Draft, path: Path) -> Table:
    table, data = open_table(path, draft.spec.data), draft.raw["data"]
    if _is_wide(table):
        data |= {"wide": True, "client": table.options.client or "meter"}
        draft.notes.append(
            f"No column is called {table.options.target!r}, so each one beside the time counts as "
            "one client's readings. If that is wrong, check --target."
        )
        table = open_table(path, draft.spec.data)
    if not len(table):
        raise DataError(f"{table.name} has no rows under its header. Add some.")
    drop_rows_of_nobody(table)
    if readings := choose_readings(table, draft.notes):
        data |= readings
        drop_rows_of_nobody(table := open_table(path, draft.spec.data))
    options = table.options
    if options.client is None and options.partition is None:
        raise DataError(
            "Say which column names each row's client, with --client; or make clients up, "
            "with --set data.partition.clients=10. If each client has a column, give --time, and "
            "as --target a new name for their readings."
        )
    if options.target is None and options.task != "statistics":
        raise DataError(
            "Say which column to predict, with --target; or describe all, with --task statistics."
        )
    if options.target and (options.horizon or not options.window):
        table.keep(table.category(options.target).is_not_null())
    if options.features is None:
        data["features"] = choose_features(table, draft.notes)
    horizon = options.horizon
    if data.get("features") == [] and not options.time:
        raise DataError(
            f"{table.name} has no feature columns: each has another role, is constant, or holds "
            "dates or ids. To forecast readings from earlier ones, give --time and --horizon."
        )
    if options.time and options.target and data.get("features") == [] and not options.window:
        horizon = 1
        draft.notes.append(
            "No column is left as a feature, so this forecasts the next reading from the earlier "
            "ones. --horizon sets how many."
        )
    if horizon:
        _describe_forecast(draft, path, horizon)
    elif options.target and not options.task and (task := guessed_task(table, options.target)):
        data["task"] = task
        draft.notes.append(
            f"{options.target!r} holds whole numbers, and the task is a guess: {task}. "
            "--task sets it."
        )
    used = [*filter(None, [options.target]), *(options.features or data.get("features", ()))]
    draft.notes += doubtful_numbers(table, used)
    draft.notes += _choose_spelling(data, path, draft.spec.data)
    if "privacy" in draft.raw and options.person and options.client:
        _choose_unit(draft, *persons_at_clients(table, options.client, options.person))
    return table


def _is_wide(table: Table) -> bool:
    """Whether it has a time, and otherwise mostly numbers under names that were not asked for."""
    options, times = table.options, set(map(header_key, table.options.time_columns))
    if not (times and options.target) or options.wide is not None or table.by_file:
        return False
    if table.has(options.target) or (options.client and table.has(options.client)):
        return False
    others = [name for name in table.headers if name and header_key(name) not in times]
    readings = sum(table.kind(name) in ("number", "mixed", "empty") for name in others)
    return readings > max(1, 0.75 * len(others))


def _describe_forecast(draft: Draft, path: Path, horizon: int) -> None:
    data = draft.raw["data"]
    if unused := data.pop("features", None):
        draft.notes.append(
            f"A forecast takes the target's own past and the calendar. To add a column such as "
            f"{unused[0]!r}, give its range or categories in [data.encoding]."
        )
    table = open_table(path, draft.spec.data)
    if "data.time_format" not in draft.overrides and looks_serial(table):
        data["time_format"] = SERIAL
        draft.notes.append(
            f"The numbers in {table.options.time!r} count as a spreadsheet's dates. If they are "
            "not, run init again with --set data.time_format=."
        )
        table = open_table(path, draft.spec.data)
    data["window"] = window_for(table, horizon)
    if not holds_dates(table):
        draft.notes.append(
            f"{table.options.time!r} holds plain numbers, so no daily pattern is assumed. Give "
            "dates, or set data.window.period and data.window.length."
        )
    if length := draft.overrides.get("data.window.length"):
        data["window"]["period"] = period if (period := data["window"]["period"]) <= length else 1
    if (privacy := draft.spec.privacy) and privacy.unit == "example":
        data["window"]["stride"] = (length or data["window"]["length"]) + horizon


def _describe_arrays(draft: Draft) -> bool:
    """Whether they are flat rows with one target each."""
    plain = {"privacy": None, "model": None, "data.encoding.scale": None}
    dataset = load_dataset(load_spec(draft.spec, plain))
    x, y = dataset.sample()
    arrays = as_raw(array_form((x.shape, x.dtype), (y.shape, y.dtype)))
    draft.raw["data"]["arrays"] = {k: v for k, v in arrays.items() if v} or {"shape": []}
    return x.ndim <= 2 and not x.dtype.names and y.size == len(y)


def _choose_unit(draft: Draft, persons: pl.Series, some_are_at_several: bool) -> None:
    """`--person` asks for persons to be protected. How depends on where their rows are."""
    if "privacy.unit" in draft.overrides:
        return
    unit = "person"
    if np.median(persons) >= PERSONS_AT_A_SITE:
        unit = AT_SITE
        draft.notes.append(
            "The clients each hold many persons, so ε protects one person's rows at one site. "
            "Someone whose rows are at several sites is protected less."
        )
    elif (persons > 1).any() and not some_are_at_several:
        unit = "client"
        del draft.raw["data"]["person"]
        draft.notes.append("Each person is at one client, and ε protects that whole client.")
    draft.raw["privacy"]["unit"] = unit


def _choose_spelling(raw: Raw, path: Path, options: Data) -> Iterator[str]:
    """What the whole table shows, and one unit's rows alone might not."""
    table = open_table(path, options)
    tables = [table]
    if options.test_path and not is_npz(test_path := existing(options.test_path)):
        tables.append(open_table(test_path, options))
    found: dict[str, set[str | None]] = {
        "decimal": {each.decimal for each in tables},
        "totals": {each.totals for each in tables if each.totals},
        "time_format": set(),
    }
    if options.window or options.holdout_by == "time":
        found["time_format"] = set(map(day_format, tables if options.window else [table]))
    for key, values in found.items():
        if len(values) == 1 and None not in values and getattr(options, key) is None:
            raw[key] = values.pop()
    if "decimal" in raw:  # A run says nothing of a mark that the spec states.
        yield from doubtful_marks(
            table, [*(options.features or ()), *filter(None, [options.target])]
        )


def _unit_count(whole: Dataset, spec: Spec) -> int:
    if spec.privacy and spec.privacy.is_within_clients:
        count = int(whole.unit_counts.sum())
    else:
        count = int(np.count_nonzero(whole.clients.sizes))
    return round(count / (1 - spec.data.holdout))


def _holdout(draft: Draft, whole: Dataset, units: int) -> Raw:
    spec, sizes = draft.spec, whole.clients.sizes
    if whole.test is not None or "data.holdout" in draft.overrides:
        return {}
    if spec.data.task == "statistics":
        return {}
    if spec.data.partition and spec.data.partition.repeat:
        draft.notes.append(
            "Repeated rows cannot be held out. To measure quality, set data.test_path."
        )
        return {}
    share = min(HOLDOUT, _two_digits(HELD_OUT_UNITS / units)) if spec.privacy else HOLDOUT
    if "data.holdout_by" in draft.overrides:
        return {"holdout": share}
    if spec.privacy and spec.privacy.is_within_clients:
        return {"holdout": share, "holdout_by": "rows"}
    ids = (np.arange(len(sizes)) if whole.names is None else whole.names)[sizes > 0]
    held = Holdout(share, spec.setup_seed).units(ids)
    if len(ids) >= CLIENTS_FOR_HOLDOUT and 0 < held.sum() < len(ids):
        return {"holdout": share}
    # Training windows that share a reading with a held-out one are dropped.
    overlapping = window.span / window.stride if (window := spec.data.window) else 0
    if sizes.max() * share >= 1 and np.median(sizes) >= 2 * overlapping:
        draft.notes.append(
            "There are too few clients to hold any out, so some of each one's rows are held out."
        )
        return {"holdout": share, "holdout_by": "time" if spec.data.horizon else "rows"}
    draft.notes.append("There is too little data to hold any out, so no quality will be measured.")
    return {}


def _describe_encoding(draft: Draft, dataset: Dataset, table: Table | None, units: int) -> None:
    data, options = draft.raw["data"], as_raw(dataset.options)
    data |= {key: options[key] for key in ("task", "features") if options.get(key)}
    data["encoding"] = {k: v for k, v in options["encoding"].items() if v and v != "ranges"}
    if table is None:
        data["encoding"].pop("numeric", None)  # The shape says as much.
    elif draft.spec.privacy and dataset.encoding.source == "data":
        _list_common_labels(draft, dataset.encoding, table, units)


def _list_common_labels(draft: Draft, found: Encoding, table: Table, units: int) -> None:
    """A label that few units have can give one of them away."""
    spec, data = draft.spec, draft.raw["data"]
    assert spec.privacy is not None
    options, stated = table.options, table.options.encoding or Encoding()
    owners = {"client": options.client, "account": options.account, "example": None}
    unit = owners.get(spec.privacy.unit or "client", options.person)

    def common(cells: pl.Expr, key: Key) -> list[Label]:
        counts = units_by_label(table, cells, unit)
        shared = [label for label, count in counts.items() if count >= COMMON_UNITS]
        if units >= UNITS_FOR_COMMON:
            return shared
        draft.reviews["data", "encoding", *key] = "Review: with so few units, all are listed."
        return list(counts)

    given = set(map(header_key, stated.categories))
    for column in (name for name in found.categories if header_key(name) not in given):
        if listed := common(table.category(column), ("categories", column)):
            data["encoding"]["categories"][column] = listed
        else:
            del data["encoding"]["categories"][column]
            data["features"].remove(column)
            why = f"{column!r} has no value that {COMMON_UNITS} units share"
            if "data.features" in draft.overrides or not data["features"]:
                raise DataError(f"{why}. List its values in data.encoding.categories, or drop it.")
            draft.notes.append(f"{why}, and is left out of data.features.")
    if found.segments and options.segment and not stated.segments:
        data["encoding"]["segments"] = common(table.raw(options.segment), ("segments",))
    if draft.reviews:
        draft.notes.append(
            f"There are under {UNITS_FOR_COMMON} units, so every category is listed, though it may "
            "be one unit's. Review them."
        )
    if found.classes and options.target and not stated.classes:
        counts = units_by_label(table, table.category(options.target), unit)
        if rare := [label for label, count in counts.items() if count < COMMON_UNITS]:
            which = ", ".join(map(repr, rare[:5])) + (" and more" if rare[5:] else "")
            review = f"fewer than {COMMON_UNITS} units have {which}."
            draft.reviews["data", "encoding", "classes"] = f"Review: {review}"
            draft.notes.append(f"Review data.encoding.classes: {review}")


def _describe_population(draft: Draft, dataset: Dataset, units: int) -> None:
    privacy, raw = draft.spec.privacy, draft.raw
    assert privacy is not None
    raw["privacy"] |= {"delta": float(f"1e-{max(5, len(str(units)) + 1)}"), "unit": privacy.unit}
    # An encoding that tells nothing asks for no review, so a size beside it would get none.
    if dataset.encoding.is_derived or dataset.encoding.source == "public":
        raw["population"] = {"size": int(_two_digits(len(dataset.clients.sizes)))}
    if privacy.is_within_clients:
        fewest = int(dataset.unit_counts[dataset.unit_counts > 0].min())
        if "population" in raw and draft.spec.reads_cells:
            raw["population"]["units"] = int(_two_digits(dataset.unit_counts.sum()))
        raw["training"] = {"min_examples": fewest - fewest % 10 ** (len(str(fewest)) - 1)}


def _network(spec: Spec) -> Raw:
    if spec.data.horizon:
        return {"kind": "forecast", "loss": "mae"}
    long_windows = spec.data.window and spec.data.window.length >= SHORTEST_SEQ2POINT
    return {"kind": "seq2point"} if long_windows else {"kind": "mlp", "hidden": [32]}


def _describe_training(draft: Draft, dataset: Dataset) -> None:
    raw, clients = draft.raw, len(dataset.clients.sizes)
    cohort = (
        {"cohort": min(max(int(_two_digits(clients)) // 10, 50), 1000)} if clients > 100 else {}
    )
    local = {"local_epochs": 1, "batch_size": BATCH_SIZE, "lr": draft.spec.training.lr}
    raw["training"] = {"rounds": 50, **cohort, **local, **raw.get("training", {})}
    has_many_short_steps = (
        np.median(dataset.clients.sizes) <= BATCH_SIZE and clients >= CLIENTS_FOR_MOMENTUM
    )
    if has_many_short_steps and "server.optimizer" not in draft.overrides:
        raw["server"] = {"momentum": 0.9}
    raw["aggregation"] = {"clip": 1.0}


def _two_digits(number: float) -> float:
    return float(f"{number:.2g}")
