"""Writes a first, commented spec for a data file."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit
from tomlkit.items import Table as TomlTable

from hushfed.data import labels
from hushfed.data.cells import header_key
from hushfed.data.dataset import Dataset, load_dataset
from hushfed.data.files import existing, is_npz
from hushfed.data.holdout import Holdout
from hushfed.data.schema import array_form
from hushfed.data.sources import open_table
from hushfed.data.table import Table
from hushfed.data.times import day_format
from hushfed.data.warnings import doubtful_marks, doubtful_numbers
from hushfed.errors import DataError
from hushfed.spec.facts import Facts
from hushfed.spec.loading import Raw, as_raw, assign, load_spec
from hushfed.spec.rules import SOURCE_RULES, broken, refuse
from hushfed.spec.schema import Data, Task, Training

HOLDOUT = 0.1
CLIENTS_FOR_HOLDOUT = 10
CLIENTS_FOR_MOMENTUM = 1000  # With fewer, it amplifies the noise more than it helps.
MOST_GUESSED_CLASSES = 10
BATCH_SIZE = 32
SHORTEST_SEQ2POINT = 13
MODEL_KEYS = {"model.kind", "model.factory"}
PATH_KEYS = (("data", "path"), ("data", "test_path"), ("model", "factory"), ("model", "loss"))
COMMENTS = {
    "name": 'Add purpose = "..." to say in the report what the model is for.',
    "seed": "Makes the run a repeatable rehearsal. Remove it for a model that must be private.",
    "data.task": '"classification" or "regression"',
    "data.holdout": "About this share is set aside for testing.",
    "data.decimal": "The decimal mark of the data.",
    "data.totals": 'Whether to "drop" or "keep" each row that is called Total, Sum or Average.',
    "data.time_format": "The order of day and month in the data.",
    "data.encoding.source": 'Taken from the data, so outside any guarantee. Review, then "public".',
    "data.encoding.optional": "These may be missing; the model is told when they are.",
    "model.kind": '"linear", "mlp", "cnn" or "seq2point"; or factory = "model.py:build".',
    "training.cohort": "The expected number of clients in a round.",
    "server.momentum": "Speeds up learning where each client takes only a step or so a round.",
    "aggregation.clip": "The most that one client's update may weigh. [privacy] needs it.",
}
PRIVACY = """
# Remove the marks below for a formal guarantee, then see its price with `hushfed plan`.
# [privacy]
# epsilon = 3.0
# delta = {delta}
"""


@dataclass(frozen=True)
class Draft:
    text: str
    notes: list[str]


def draft_spec(data: Path, columns: Raw, overrides: Mapping[str, Any], out: Path) -> Draft:
    """`columns` names the client, target and segment. Paths are written relative to `out`."""
    path = existing(data).absolute()
    raw: Raw = {
        "name": path.resolve().stem if path.is_dir() else data.stem,
        "seed": 0,
        "data": {"path": str(path), **columns},
    }
    notes: list[str] = []
    spec = load_spec(raw, overrides)
    if broken(spec, Facts(), SOURCE_RULES):
        refuse(spec, Facts())
    if not is_npz(path):
        notes += _choose_columns(raw["data"], open_table(path, spec.data))
        notes += _choose_spelling(raw["data"], path, load_spec(raw, overrides).data)
    dataset = load_dataset(load_spec(raw, overrides))
    seed = spec.setup_seed
    if holdout := {} if "data.holdout" in overrides else _holdout(dataset, seed, overrides, notes):
        raw["data"] |= holdout
        dataset = load_dataset(load_spec(raw, overrides))
    options = as_raw(dataset.options)
    raw["data"] |= {key: options[key] for key in ("task", "features", "encoding") if key in options}
    raw["data"]["encoding"] = {k: v for k, v in raw["data"]["encoding"].items() if v}
    if is_npz(path):
        x, y = dataset.sample()
        arrays = as_raw(array_form((x.shape, x.dtype), (y.shape, y.dtype)))
        raw["data"]["arrays"] = {k: v for k, v in arrays.items() if v}
    clients = len(dataset.clients.sizes)
    long_windows = spec.data.window and spec.data.window.length >= SHORTEST_SEQ2POINT
    model = {"kind": "seq2point"} if long_windows else {"kind": "mlp", "hidden": [32]}
    raw["model"] = {} if MODEL_KEYS & overrides.keys() else model
    raw["training"] = _training(dataset, load_spec(raw, overrides).training)
    short_steps = np.median(dataset.clients.sizes) <= BATCH_SIZE
    if short_steps and clients >= CLIENTS_FOR_MOMENTUM and "server.optimizer" not in overrides:
        raw["server"] = {"momentum": 0.9}
    raw["aggregation"] = {"clip": 1.0}
    for key, value in overrides.items():
        assign(raw, key, value)
    refuse(spec := load_spec(raw), Facts(clients=clients))
    for section, key in PATH_KEYS:
        # Loading made each absolute, from the working directory. A built-in loss is no path.
        if (file := Path(getattr(getattr(spec, section), key) or "")).is_absolute():
            raw[section][key] = Path(os.path.relpath(file, out.absolute().parent)).as_posix()
    delta = f"1e-{max(5, len(str(clients)) + 1)}"
    text = _commented(raw) + ("" if "privacy" in raw else PRIVACY.format(delta=delta))
    return Draft(text, notes + list(dataset.notes))


def _choose_columns(raw: Raw, table: Table) -> Iterator[str]:
    options = table.options
    if options.client is None and options.partition is None:
        raise DataError(
            "Say which column names each row's client, with --client; or make clients up, "
            "with --set data.partition.clients=10."
        )
    if options.target is None:
        raise DataError("Say which column to predict, with --target.")
    if options.task is None and (task := _guessed_task(table, options.target)):
        raw["task"] = task
        yield f"{options.target!r} holds whole numbers, and the task is a guess: {task}."
    if options.features is None:
        roles = (*options.id_columns, options.target, *options.time_columns, "")
        taken = {header_key(role) for role in roles if role is not None}
        raw["features"] = []
        for column in (name for name in table.headers if header_key(name) not in taken):
            if flaw := _flaw(table, column):
                yield f"{column!r} {flaw}, and is left out of data.features."
            else:
                raw["features"].append(column)
    yield from doubtful_numbers(table, [options.target, *(options.features or raw["features"])])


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
        yield from doubtful_marks(table, [*(options.features or ()), options.target or ""])


def _guessed_task(table: Table, target: str) -> Task | None:
    """None where the target speaks for itself."""
    if table.kind(target) != "number" or table.holds_labels(target):
        return None
    values = table.distinct(table.number(target)).drop_nulls()
    if values.is_in([0.0, 1.0]).all() or (values != values.round()).any():
        return None
    return "classification" if len(values) <= MOST_GUESSED_CLASSES else "regression"


def _flaw(table: Table, column: str) -> str | None:
    kind = table.kind(column)
    if table.holds_labels(column):
        count = table.distinct(table.category(column)).count()
        like_ids = count > labels.MAX_CATEGORIES or count > max(50, len(table) / 2)
        return f"has {count:,} different values, like an id" if like_ids else None
    if kind == "mixed":
        row, value = table.first_non_number(column)
        return f"has {value!r} among its numbers, in row {row:,} (mend it, or set data.missing)"
    return {
        "date": "holds dates",
        "empty": "is empty",
        "other": "is not numbers or text",
    }.get(kind)


def _holdout(whole: Dataset, seed: int, overrides: Mapping[str, Any], notes: list[str]) -> Raw:
    sizes = whole.clients.sizes
    if whole.test is not None:
        return {}
    if whole.options.partition and whole.options.partition.repeat:
        notes.append("Repeated rows cannot be held out. To measure quality, set data.test_path.")
        return {}
    ids = (np.arange(len(sizes)) if whole.names is None else whole.names)[sizes > 0]
    held = Holdout(HOLDOUT, seed).units(ids)
    if (
        len(ids) >= CLIENTS_FOR_HOLDOUT and 0 < held.sum() < len(ids)
    ) or "data.holdout_by" in overrides:
        return {"holdout": HOLDOUT}
    if sizes.max() * HOLDOUT >= 1:
        notes.append(
            "There are too few clients to hold some out, so a share of each one's rows is."
        )
        return {"holdout": HOLDOUT, "holdout_by": "rows"}
    notes.append("There is too little data to hold any out, so no quality will be measured.")
    return {}


def _training(dataset: Dataset, stated: Training) -> Raw:
    clients = len(dataset.clients.sizes)
    cohort = {"cohort": min(max(clients // 10, 50), 1000)} if clients > 100 else {}
    return {"rounds": 50, **cohort, "local_epochs": 1, "batch_size": BATCH_SIZE, "lr": stated.lr}


def _commented(raw: Raw) -> str:
    document = tomlkit.parse(tomlkit.dumps(raw))
    for key, comment in COMMENTS.items():
        *sections, name = key.split(".")
        table: Any = document
        for section in sections:
            table = table.get(section, {})
        if name in table and not isinstance(table[name], TomlTable):
            table[name].comment(comment)
    return tomlkit.dumps(document)
