"""Clients whose rows a user's function gives on demand."""

from dataclasses import dataclass, replace

import numpy as np

from hushfed.data import labels
from hushfed.data.arrays import ArraySource
from hushfed.data.cell_form import examples
from hushfed.data.clients import Block, Groups, Indices, checksum
from hushfed.data.federation import GivenLoader, as_arrays
from hushfed.data.rows import in_memory
from hushfed.errors import DataError, RunError, first_line
from hushfed.spec.schema import Encoding, Label, Task


@dataclass(frozen=True)
class CalledClients:
    loader: GivenLoader
    members: Indices
    sizes: Indices
    digest: int
    encoding: Encoding
    task: Task
    as_cells: bool = False

    def select(self, clients: Indices) -> Block:
        sizes = self.sizes[clients]
        members = self.members[clients[sizes > 0]]
        sources = [_load(self.loader, member, self.task) for member in members]
        if [len(source) for source in sources] != sizes[sizes > 0].tolist():
            raise RunError("A client's rows changed during the run. Give the same rows each time.")
        if not sources:
            one = self.select(np.flatnonzero(self.sizes)[:1])
            return Block(one.x[:0], one.y[:0], Groups.consecutive(sizes))
        xs, ys = zip(*(examples(s, self.encoding, self.as_cells) for s in sources), strict=True)
        x = np.concatenate(list(map(in_memory, xs)))
        return Block(x, np.concatenate(ys), Groups.consecutive(sizes))

    def only(self, clients: Indices) -> "CalledClients":
        return replace(self, members=self.members[clients], sizes=self.sizes[clients])

    def fingerprint(self) -> int:
        return self.digest


def survey(
    loader: GivenLoader, task: Task | None, stated: Encoding
) -> tuple[CalledClients, Task, set[Label]]:
    """Load every client once: to check it, count its rows, and learn the task and the classes."""
    sizes = np.zeros(len(loader.ids), dtype=np.int64)
    digest, first_form = 0, None
    classes: set[Label] = set()
    for member in range(len(sizes)):
        source = _load(loader, member, task)
        if not len(source):
            continue
        sizes[member] = len(source)
        task = task or source.evident_task()
        found = source.classes() if task == "classification" else None
        if found is not None and len(classes) <= labels.MAX_CLASSES:
            classes.update(found)
        own = Encoding(classes=None if found is None else stated.classes or tuple(found))
        x, y = in_memory(source.features(own)), source.targets(own)
        form = f"{x.dtype} rows of shape {x.shape[1:]} and targets of shape {y.shape[1:]}"
        if form != (first_form := first_form or form):
            raise DataError(f"{source.name} has {form}; others have {first_form}. Make them alike.")
        digest = checksum(x, y, start=digest)
    if task is None or not sizes.any():
        raise DataError("The federation has no client with any rows. Give at least one.")
    return CalledClients(loader, np.arange(len(sizes)), sizes, digest, stated, task), task, classes


def _load(loader: GivenLoader, member: int, task: Task | None) -> ArraySource:
    name = f"Client {loader.ids[member]!r}"
    try:
        x, y = loader.load(loader.ids[member])
    except Exception as error:
        raise DataError(
            f"{name} did not load ({first_line(error)}). The function must return (x, y)."
        ) from error
    return ArraySource(name, as_arrays(x=x, y=y), task)
