"""From a spec's `[data]` to training clients and test rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from dataclasses import replace as replace_field
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from hushfed.data import labels
from hushfed.data.arrays import ArraySource
from hushfed.data.cell_form import examples, indexed_columns, with_segments
from hushfed.data.clients import Array, Block, Clients, Codes, Groups, HeldOut, Indices
from hushfed.data.default_unit import with_unit
from hushfed.data.division import commonest, divide
from hushfed.data.federation import Federation, GivenFrame, GivenLoader
from hushfed.data.format1 import HoldoutByPosition
from hushfed.data.holdout import Holdout, held_units, tested_on
from hushfed.data.npz import Arrays
from hushfed.data.on_demand import CalledClients, survey
from hushfed.data.placement import place, place_with_units, taken
from hushfed.data.rows import Rows
from hushfed.data.scaling import check_encoding
from hushfed.data.source import Source, scope_of
from hushfed.data.sources import open_sources, open_test, refuse_windows
from hushfed.data.tags import NUMBERS, Tags
from hushfed.data.units import AT_SITE, OWNERS, Devices, Persons
from hushfed.data.windows import Windows
from hushfed.errors import DataError
from hushfed.randomness import Randomness
from hushfed.spec.schema import Data, Encoding, Label, Spec, Task
from hushfed.spec.sections.model import LOSS_TASKS

SAMPLE_ROWS = 12


@dataclass(frozen=True, kw_only=True)
class Dataset:
    options: Data  # With the task, the features and the whole encoding filled in.
    clients: Clients
    test: HeldOut | None
    notes: tuple[str, ...]
    devices: Devices | None = None  # Where each of `clients` is a person or an account.
    persons: Persons | None = None  # Where the units are the persons inside `clients`.
    names: Array | None = None  # The id of each of `clients`. A partition's have none.
    tags: Tags = NUMBERS  # What seeds each one's own draws.
    segments: Codes | None = None  # For each of `clients`, that of most of its training rows.
    own_test_rows: Groups | None = None  # Its rows in `test`, under a holdout by rows or time.
    # Under `holdout_by = "clients"`, the held-out units with all their rows, in the roster's order.
    held_out_clients: Clients | None = None
    held_out_names: Array | None = None
    held_out_tags: Tags = NUMBERS

    @property
    def own_test(self) -> Block | None:
        """The held-out rows of each of `clients`, under the same numbers. Some may have none."""
        if self.test is None or self.own_test_rows is None:
            return None
        return Block(self.test.x, self.test.y, self.own_test_rows)

    @property
    def own_test_persons(self) -> Persons | None:
        if self.test is None or self.test.person is None or self.own_test_rows is None:
            return None
        return Persons.of(self.own_test_rows, self.test.person)

    def held_out_units(self, inside: bool) -> "Dataset":
        """They take the training units' place. `inside` is for persons or rows within clients."""
        if inside and (rows := self.own_test) is not None:
            return replace_field(self, clients=rows, persons=self.own_test_persons)
        nobody = self.clients.select(np.arange(0))
        clients = nobody if inside or self.held_out_clients is None else self.held_out_clients
        return Dataset(
            options=self.options, clients=clients, test=None, notes=(), tags=self.held_out_tags
        )

    @property
    def unit_counts(self) -> Indices:
        """What `training.min_examples` and weights count: each client's persons, or its rows."""
        rows = self.clients.sizes  # A client whose rows are withheld has no persons either.
        return np.minimum(self.persons.of_client.sizes, rows) if self.persons else rows

    @property
    def encoding(self) -> Encoding:
        return self.options.encoding or Encoding()

    def sample(self) -> tuple[Array, Array]:
        """A few rows from all over the training data, to try a model on."""
        filled = np.flatnonzero(self.clients.sizes)
        block = self.clients.select(filled[np.arange(SAMPLE_ROWS) * len(filled) // SAMPLE_ROWS])
        x, y = block.take((np.arange(SAMPLE_ROWS) % block.sizes)[:, None])
        return x[:, 0], y[:, 0]


def load_dataset(spec: Spec, given: Federation | None = None, format_1: bool = False) -> Dataset:
    """`format_1` is for a stored run that began in that format, and goes on as it began."""
    spec = with_unit(spec, given, format_1)
    options, unit = spec.data, spec.privacy.unit if spec.privacy else None
    check_encoding(options.encoding or Encoding())
    seed = spec.setup_seed
    holdout, task = Holdout(options.holdout, seed), stated_task(spec)
    if format_1:
        by_file = given is None and not options.partition and Path(options.path or "").is_dir()
        holdout = HoldoutByPosition(options.holdout, seed, by_file)
        task = options.task or LOSS_TASKS.get(spec.model.loss)
    options = replace(options, task=task)
    if given is not None:
        if not isinstance(given._given, GivenFrame):
            refuse_windows(options)
        options = replace(options, path=None)
        if isinstance(given._given, GivenLoader):
            if unit == AT_SITE:
                raise DataError("Federation.from_callable names no persons. Use from_tensors.")
            if unit in OWNERS:
                raise DataError(
                    f"Federation.from_callable names no {unit}s. Make each of its clients a whole "
                    f"{unit} and remove privacy.unit, or use from_tensors."
                )
            return _called_dataset(spec, options, holdout, given._given, given._test)
        if isinstance(given._given, GivenFrame):
            options = replace(options, **given._given.columns)
    if format_1:  # Its cells were read by the whole file alone.
        source, test_source = open_sources(replace(options, encoding=None), given, "format 1")
    else:
        source, test_source = open_sources(options, given, scope_of(spec))
    for rows in (source, test_source):
        if rows is not None and not len(rows):
            raise DataError(f"{rows.name} has no rows with a target, so no client. Add some.")
    task = task or source.evident_task()
    if task is None:
        raise DataError(
            f"The whole numbers in {options.target!r} could be classes or amounts. "
            'Set data.task = "classification" or "regression".'
        )
    sources = [source] if test_source is None else [source, test_source]
    encoding = with_classes(options, task, (c for rows in sources for c in rows.classes()))
    notes: list[str] = []
    division = divide(options, source, encoding, unit, holdout, notes)
    training, held = division.training, division.held
    # A loss of the user's own sees the target as it is, unless the spec gives a range.
    scale_target = task == "regression" and spec.model.scales_target
    scale_target &= encoding.scale == "ranges"
    encoding = source.describe(encoding, training, scale_target, spec.reads_cells)
    if spec.reads_cells:
        encoding = with_segments(source, encoding, training)
    x, y = examples(source, encoding, spec.reads_cells)
    tested, segment, owners, own_test = np.arange(0), source.segment(), None, None
    if held is not None:
        count = int(held.sizes.sum())
        inside = (
            spec.privacy and spec.privacy.is_within_clients and spec.privacy.evaluate is not False
        )
        if (
            spec.evaluation or inside
        ):  # A sample over all clients would let one change the others' scores.
            chosen = np.arange(count)
        else:
            chosen = tested_on(count, Randomness(seed).generator("test"), notes, x)
        tested, owners = held.rows()[chosen], held.owners()[chosen]
        if division.unit_of is not None:
            own_test = Groups.by_code(division.unit_of[owners], len(training.sizes))
    segments = segment and commonest(segment, training)
    segment = segment and segment.select(tested)
    held_clients, units = None, division.held_units
    if held is None or units is None:
        clients, test_x = place(x, y, training, tested)
    else:
        clients, test_x, held_clients = place_with_units(
            x, y, training, held.rows(), chosen, units.groups
        )
    person = None if division.person is None else division.person[tested]
    test = None if test_x is None else HeldOut(test_x, y[tested], owners, segment, person)
    if test_source is not None:
        test = held_out(test_source, encoding, _form(x, y), spec, notes)
    return Dataset(
        options=resolved(options, task, encoding, is_table=not isinstance(source, ArraySource)),
        clients=clients,
        test=test,
        devices=division.devices,
        persons=None if division.person is None else Persons.of(training, division.person),
        notes=(*(note for rows in sources for note in rows.notes), *notes),
        names=division.names,
        tags=division.tags,
        segments=segments,
        own_test_rows=own_test,
        held_out_clients=held_clients,
        held_out_names=None if units is None else units.names,
        held_out_tags=NUMBERS if units is None else units.tags,
    )


def stated_task(spec: Spec) -> Task | None:
    """The task, as far as the spec alone tells it."""
    encoding = spec.data.encoding or Encoding()
    if task := spec.data.task or LOSS_TASKS.get(spec.model.loss):
        return task
    if spec.data.horizon:
        return "regression"
    return "classification" if encoding.classes else "regression" if encoding.target_range else None


def output_width(encoding: Encoding, y: Array) -> int:
    return len(encoding.classes) if encoding.classes else math.prod(y.shape[1:])


def _called_dataset(
    spec: Spec, options: Data, holdout: Holdout, loader: GivenLoader, test_arrays: Arrays
) -> Dataset:
    if options.partition or (options.holdout and options.holdout_by != "clients"):
        raise DataError(
            "Federation.from_callable gives whole clients. "
            "Remove [data.partition] and data.holdout_by."
        )
    clients, task, classes = survey(loader, options.task, options.encoding or Encoding())
    encoding = with_classes(options, task, classes)
    clients = replace_field(clients, encoding=encoding)
    if spec.reads_cells:
        x = clients.select(np.flatnonzero(clients.sizes)[:1]).x
        encoding = indexed_columns("The federation", x.shape[1:], bool(x.dtype.names), encoding)
        clients = replace_field(clients, encoding=encoding, as_cells=True)
    randomness, test = Randomness(spec.setup_seed), None
    held_clients, held_names = None, None
    notes: list[str] = []
    ids = np.fromiter(loader.ids, object)
    if options.holdout:
        filled = np.flatnonzero(clients.sizes)
        held = filled[held_units(holdout, ids[filled])]
        held_clients, held_names = clients.only(held), ids[held]
        test = _called_test(held_clients, randomness, notes)
        clients = clients.only(np.setdiff1d(clients.members, held))
    elif (test_source := open_test(options, test_arrays)) is not None:
        block = clients.select(np.flatnonzero(clients.sizes)[:1])
        test = held_out(test_source, encoding, _form(block.x, block.y), spec, notes)
    options = resolved(options, task, encoding, is_table=False)
    names = ids[clients.members]
    return Dataset(
        options=options,
        clients=clients,
        test=test,
        notes=tuple(notes),
        names=names,
        tags=holdout.tags(names),
        held_out_clients=held_clients,
        held_out_names=held_names,
        held_out_tags=holdout.tags(held_names),
    )


def _called_test(held: CalledClients, randomness: Randomness, notes: list[str]) -> HeldOut:
    groups = Groups.consecutive(held.sizes)
    chosen = tested_on(int(held.sizes.sum()), randomness.generator("test"), notes)
    owners = np.searchsorted(groups.starts, chosen, side="right") - 1
    xs, ys = [], []
    for rows in np.split(np.arange(len(chosen)), np.flatnonzero(np.diff(owners)) + 1):
        block, own = held.select(owners[rows[:1]]), chosen[rows] - groups.starts[owners[rows[0]]]
        xs.append(block.x[own])
        ys.append(block.y[own])
    return HeldOut(np.concatenate(xs), np.concatenate(ys), owners)


def with_classes(options: Data, task: Task, found: Iterable[Label]) -> Encoding:
    encoding = options.encoding or Encoding()
    if options.horizon:
        return replace(encoding, scale="level", classes=None, target_range=None)
    if task == "statistics":
        return replace(encoding, classes=None, target_range=None)
    if task == "regression":
        return replace(encoding, classes=None)
    if not (classes := encoding.classes or labels.distinct(found)):  # Sequences need list none.
        return replace(encoding, classes=None, target_range=None)
    if encoding.classes is None and encoding.source == "public":
        raise DataError(
            "The encoding is declared public, and lists no classes. Set data.encoding.classes."
        )
    if len(classes) > labels.MAX_CLASSES:
        raise DataError(
            f"The target has over {labels.MAX_CLASSES:,} different values, the limit for "
            'classes. If they are amounts, set data.task = "regression".'
        )
    if len(labels.distinct(classes)) < max(len(classes), 2):
        raise DataError(
            f"Classification needs two or more different classes, not {list(classes)}. "
            "Check data.target, or list each class once in data.encoding.classes."
        )
    return replace(encoding, classes=classes, target_range=None)


def held_out(
    source: Source, encoding: Encoding, form: str | None, spec: Spec, notes: list[str]
) -> HeldOut:
    """A test file's rows. `form` is that of the training rows."""
    if not len(source):
        raise DataError(f"{source.name} has no rows with a target. Add some.")
    x, y = examples(source, encoding, spec.reads_cells)
    if form and _form(x, y) != form:
        raise DataError(
            f"{source.name} has {_form(x, y)}, and the training data has {form}. Make them alike."
        )
    rows = tested_on(len(y), Randomness(spec.setup_seed).generator("test"), notes, x)
    client, segment = source.client(), source.segment()
    return HeldOut(
        taken(x, rows),
        y[rows],
        None if client is None else client.codes[rows],
        segment and segment.select(rows),
    )


def _form(x: Rows | Windows, y: Array) -> str:
    kind = "uint8 " if x.dtype == np.uint8 else f"{x.dtype} " if x.dtype.names else ""
    return f"{kind}rows of shape {x.shape[1:]} with {math.prod(y.shape[1:])} target values"


def resolved(options: Data, task: Task | None, encoding: Encoding, is_table: bool = True) -> Data:
    features = encoding.columns if is_table else None
    return replace(options, task=task, encoding=encoding, features=features)
