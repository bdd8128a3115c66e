"""One real client's rows, as that client has them when the whole data is simulated."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from hushfed.data.cell_form import examples
from hushfed.data.clients import Array, Groups, HeldOut
from hushfed.data.dataset import Dataset
from hushfed.data.division import commonest, hold_out_rows, person_of_rows
from hushfed.data.federation import Federation
from hushfed.data.format1 import HoldoutByPosition
from hushfed.data.holdout import Holdout
from hushfed.data.placement import place
from hushfed.data.schema import form_of
from hushfed.data.source import Source, scope_of, shared_note
from hushfed.data.sources import open_own
from hushfed.data.units import Persons, by_person
from hushfed.errors import DataError
from hushfed.spec.schema import Spec


def load_own(spec: Spec, data: Path | Federation, client: str, format_1: bool = False) -> Dataset:
    """A dataset of one client. Nothing of the encoding is taken from its rows.

    Under `holdout_by = "clients"` all its rows are training rows: `roster` says who is held out.
    """
    form = form_of(spec)
    options = replace(form.options, test_path=None, partition=None)
    scope = "format 1" if format_1 else scope_of(replace(spec, data=options))
    source = open_own(options, data, scope, client)
    if not len(source):
        raise DataError(f"{source.name} has no rows with a target. Add some.")
    notes: list[str] = []
    training, names, own = _clients_in(source, client, notes)
    held = Groups.consecutive(np.zeros(len(names), np.int64))
    if (person := person_of_rows(source, spec.privacy.unit if spec.privacy else None)) is not None:
        training = by_person(training, person)
    holdout = Holdout(options.holdout, spec.setup_seed)
    if format_1:
        by_file = len(names) == 1 or (isinstance(data, Path) and data.is_dir())
        holdout = HoldoutByPosition(options.holdout, spec.setup_seed, by_file)
    if options.holdout and options.holdout_by != "clients":
        training, held = hold_out_rows(options, source, training, names, holdout, person)
    training, tested = training.select(own), held.select(own).rows()
    if not training.sizes.any():
        raise DataError(f"Every person of {client!r} is held out, so it has nothing to train on.")
    (x, y), segment = examples(source, form.encoding, spec.reads_cells), source.segment()
    form.require(source.name, x, y)
    clients, test_x = place(x, y, training, tested)
    test = own_test = None
    if test_x is not None:
        owners = np.zeros(len(tested), np.int64)
        tags = None if person is None else person[tested]
        test = HeldOut(test_x, y[tested], owners, segment and segment.select(tested), tags)
        own_test = Groups.by_code(owners, 1)
    return Dataset(
        options=options,
        clients=clients,
        test=test,
        notes=(*source.notes, *notes),
        persons=None if person is None else Persons.of(training, person),
        names=names[own],
        tags=holdout.tags(names[own]),
        segments=segment and commonest(segment, training),
        own_test_rows=own_test,
    )


def _clients_in(source: Source, client: str, notes: list[str]) -> tuple[Groups, Array, slice]:
    """The source's clients, their ids, and which of them is `client`."""
    found = source.client()
    names = [] if found is None else found.names.astype(str).tolist()
    if found is None or len(names) == 1:
        if names and names != [client]:
            notes.append(f"{source.name} has the rows of {names[0]!r}; they count as {client!r}'s.")
        return Groups.consecutive(np.array([len(source)])), np.array([client]), slice(0, 1)
    if client not in names:
        raise DataError(
            f"{source.name} has rows of {len(names):,} clients, such as {names[0]!r}, and none of "
            f"{client!r}. Give a file with this client's rows alone."
        )
    groups, own = Groups.by_code(found.codes, len(names)), names.index(client)
    notes.append(shared_note(source.name, len(names), groups.sizes[own], client))
    return groups, found.names, slice(own, own + 1)
