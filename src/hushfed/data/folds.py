"""Cuts the training units into folds for cross-validation. The test rows are in none of them."""

from dataclasses import dataclass, replace

import numpy as np
from msgspec.structs import replace as replace_key

from hushfed.data.clients import Block, Groups, HeldOut, Indices
from hushfed.data.dataset import Dataset, load_dataset
from hushfed.data.holdout import tested_on
from hushfed.data.placement import DiskClients
from hushfed.data.rows import as_array, picked
from hushfed.data.tags import NUMBERS
from hushfed.errors import DataError
from hushfed.randomness import Randomness
from hushfed.spec.schema import Spec


@dataclass(frozen=True)
class Folds:
    whole: Dataset  # Without test rows.
    fold_of: Indices  # Each unit's.
    count: int
    seed: int
    format_1: bool = False  # Whether it is of a stored search that began in that format.

    def training(self, fold: int) -> Dataset:
        """The units of all other folds. No row is copied."""
        units, stored, devices = (
            np.flatnonzero(self.fold_of != fold),
            self._rows,
            self.whole.devices,
        )
        clients = replace(stored, groups=stored.groups.select(units))
        names, segments = self.whole.names, self.whole.segments
        return replace(
            self.whole,
            clients=clients,
            devices=devices and devices.select(units),
            persons=self.whole.persons and self.whole.persons.select(units),
            names=None if names is None else names[units],
            tags=NUMBERS if self.format_1 else self.whole.tags.select(units),
            segments=segments and segments.select(units),
        )

    def validation(self, fold: int) -> HeldOut:
        held = self._rows.groups.select(np.flatnonzero(self.fold_of == fold))
        chosen = tested_on(int(held.sizes.sum()), Randomness(self.seed).generator("validation"), [])
        rows = held.rows()[chosen]
        return HeldOut(as_array(picked(self._rows.x, rows)), self._rows.y[rows])

    def portable(self) -> "Folds":
        """With a copy in memory of the training rows alone, to send to another machine."""
        block = self._rows.select(np.arange(len(self.fold_of)))
        rows = block.groups.rows()
        clients = Block(block.x[rows], block.y[rows], Groups.consecutive(block.sizes))
        return replace(self, whole=replace(self.whole, clients=clients))

    @property
    def _rows(self) -> Block | DiskClients:
        return _stored(self.whole)


def load_folds(spec: Spec, count: int, format_1: bool = False) -> Folds:
    if spec.data.path is None:
        raise DataError("The spec names no data, so there is nothing to search on. Set data.path.")
    if spec.data.partition and spec.data.partition.repeat:
        raise DataError(
            "With data.partition.repeat, a fold would be scored on rows that it trained on. "
            "Search on fewer clients, without it."
        )
    untested = replace_key(spec, data=replace_key(spec.data, test_path=None))
    loaded = load_dataset(untested, format_1=format_1)
    whole = replace(
        loaded,
        test=None,
        own_test_rows=None,
        held_out_clients=None,
        held_out_names=None,
        held_out_tags=NUMBERS,
    )
    if whole.encoding.classes and not (spec.data.encoding and spec.data.encoding.classes):
        whole = _with_own_classes(whole)
    sizes = whole.clients.sizes
    if (filled := np.count_nonzero(sizes)) < count:
        raise DataError(
            f"{count} folds need as many units to train on, and the data has {filled}. "
            "Lower --folds, which takes 2 or more."
        )
    # With units inside the clients, and with fixed cohorts, the claim takes who is there as given.
    hides_presence = (
        spec.privacy and not spec.privacy.is_within_clients and spec.training.sampling != "fixed"
    )
    if hides_presence and whole.names is not None and not format_1:
        fold_of = _by_own_ids(whole, count, spec.setup_seed)
    else:
        fold_of = _evenly(sizes, count, spec.setup_seed)
    return Folds(whole, fold_of, count, spec.setup_seed, format_1)


def _by_own_ids(whole: Dataset, count: int, seed: int) -> Indices:
    """No unit's presence moves another, so the folds are only about equal."""
    sizes = whole.clients.sizes
    words = whole.tags.seeds(Randomness(seed).key("folds"), np.arange(len(sizes)))
    fold_of = (words % np.uint64(count)).astype(np.int64)
    if len(np.unique(fold_of[sizes > 0])) < count:
        raise DataError(
            f"Under [privacy] each unit's fold follows from its own id, and these {len(sizes):,} "
            f"units leave one of the {count} folds empty. Lower --folds, or add units."
        )
    return fold_of


def _evenly(sizes: Indices, count: int, seed: int) -> Indices:
    order = Randomness(seed).generator("folds").permutation(len(sizes))
    # Empty clients are dealt last, so that every fold has rows to be scored on.
    return np.argsort(order[np.argsort(sizes[order] == 0, kind="stable")]) % count


def _with_own_classes(dataset: Dataset) -> Dataset:
    """A class that only the test rows have would shape the model, and with it every score."""
    stored, classes = _stored(dataset), dataset.encoding.classes or ()
    present = np.unique(stored.y[stored.groups.rows()])
    if len(present) == len(classes):
        return dataset
    if len(present) < 2:
        raise DataError("The training rows all have one class, so no setting is best. Add others.")
    encoding = replace_key(dataset.encoding, classes=tuple(classes[code] for code in present))
    y = np.searchsorted(present, stored.y).astype(stored.y.dtype)
    options = replace_key(dataset.options, encoding=encoding)
    return replace(dataset, options=options, clients=replace(stored, y=y))


def _stored(dataset: Dataset) -> Block | DiskClients:
    assert isinstance(dataset.clients, Block | DiskClients)  # As any file gives.
    return dataset.clients
