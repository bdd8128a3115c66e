"""Divides a source's rows into training units, real or made up, and held-out rows."""

from dataclasses import dataclass

import numpy as np

from hushfed.data.clients import Array, Codes, Groups, Indices
from hushfed.data.holdout import Holdout, held_units, one_stretch, split_rows
from hushfed.data.source import Source
from hushfed.data.table_source import WindowSource
from hushfed.data.tags import Tags, tags_of
from hushfed.data.units import AT_SITE, OWNERS, Devices, as_units, by_person, owner_of_each
from hushfed.errors import DataError
from hushfed.randomness import Randomness
from hushfed.spec.schema import Data, Encoding, Partition


@dataclass(frozen=True, kw_only=True)
class HeldUnits:
    """Whole units that are held out, in the roster's order."""

    groups: Groups  # Its "rows" are places in `Division.held.rows()`.
    names: Array | None
    tags: Tags


@dataclass(frozen=True, kw_only=True)
class Division:
    training: Groups  # By unit.
    held: Groups | None  # By client.
    names: Array | None  # Of the training units. A partition's have none.
    tags: Tags  # Of the training units.
    unit_of: Indices | None  # For each of `held`, where they are clients that also train.
    devices: Devices | None
    person: Indices | None  # Each row's tag, where persons are units inside the clients.
    held_units: HeldUnits | None


def divide(
    options: Data,
    source: Source,
    encoding: Encoding,
    unit: str | None,
    holdout: Holdout,
    notes: list[str],
) -> Division:
    randomness, client = Randomness(holdout.seed), source.client()
    groups = _groups(options, source, client, encoding, randomness)
    names = None if client is None else client.names
    ids = np.arange(len(groups.sizes)) if names is None else names
    owner, owner_names = _owners(source, client, groups, unit, notes)
    held, whole, kept = None, None, np.arange(len(groups.sizes))
    if (person := person_of_rows(source, unit, client is not None)) is not None:
        groups = by_person(groups, person)
    by_row = options.holdout and options.holdout_by != "clients"
    if by_row:
        groups, held = hold_out_rows(options, source, groups, ids, holdout, person)
        if not held.sizes.any():
            raise DataError(
                f"data.holdout = {options.holdout} of each client's rows rounds to no rows at all. "
                'Raise it, or set data.holdout_by = "clients".'
            )
    elif options.holdout:
        if owner is None or owner_names is None:
            filled = np.flatnonzero(groups.sizes)
            chosen = filled[held_units(holdout, ids[filled])]
        else:
            chosen = np.flatnonzero(np.isin(owner, held_units(holdout, owner_names)))
        kept = np.delete(kept, chosen)
        groups, held = groups.select(kept), groups.select(chosen)
        places, held_ids = Groups.consecutive(held.sizes), ids[chosen]
        if owner is not None and owner_names is not None:
            places, _ = as_units(places, owner[chosen], holdout.tags(held_ids))
            held_ids = owner_names[np.unique(owner[chosen])]
        held_names = None if names is None else held_ids
        whole = HeldUnits(groups=places, names=held_names, tags=Tags(tags_of(held_ids)))
    devices, unit_of = None, kept
    if owner is not None:
        groups, devices = as_units(groups, owner[kept], holdout.tags(ids[kept]))
        names, (kept, unit_of) = owner_names, np.unique(owner[kept], return_inverse=True)
    names = None if names is None else names[kept]
    return Division(
        training=groups,
        held=held,
        names=names,
        tags=holdout.tags(names),
        unit_of=unit_of if by_row else None,
        devices=devices,
        person=person,
        held_units=whole,
    )


def person_of_rows(source: Source, unit: str | None, has_clients: bool = True) -> Indices | None:
    """Each row's tag, where that is the privacy unit within its client."""
    if unit != AT_SITE:
        return None
    persons = source.owner("person")
    if persons is None or not has_clients:
        raise DataError(
            f'privacy.unit = "{unit}" needs real clients, and the person of each row. Set '
            "data.client and data.person (for arrays, add ones named client and person)."
        )
    return tags_of(persons.names)[persons.codes]


def hold_out_rows(
    options: Data,
    source: Source,
    groups: Groups,
    ids: Array,
    holdout: Holdout,
    person: Indices | None,
) -> tuple[Groups, Groups]:
    """Each client's training rows, and its held-out ones. A person is on one side at every site."""
    if person is not None:
        rows, owners, count = groups.rows(), groups.owners(), len(groups.sizes)
        is_held = holdout.units(person[rows])
        training, held = (
            Groups.consecutive(np.bincount(owners[side], minlength=count), rows[side])
            for side in (~is_held, is_held)
        )
        if not training.sizes.any():
            raise DataError(f"Every person in {source.name} is held out. Lower data.holdout.")
        return training, held
    if options.holdout_by == "time":
        rank = source.time()
    elif isinstance(source, WindowSource):
        # Windows held out one by one would between them overlap all the others.
        rank = one_stretch(groups, ids, holdout.seed)
    else:
        rank = holdout.ranks(groups, ids, len(source))
    training, held = split_rows(groups, options.holdout, rank)
    if isinstance(source, WindowSource):
        training = source.cuts.apart_from(held, training)
        if not training.sizes.any():
            raise DataError(
                f"{source.name}: every training window overlaps a held-out one. "
                "Lower data.holdout or data.window.length."
            )
    return training, held


def commonest(values: Codes, groups: Groups) -> Codes:
    """Each group's most frequent value; of several, the first by name."""
    width = len(values.names)
    pairs, counts = np.unique(
        groups.owners() * width + values.codes[groups.rows()], return_counts=True
    )
    best = pairs[np.lexsort((-counts, pairs // width))]
    filled, firsts = np.unique(best // width, return_index=True)
    codes = np.zeros(len(groups.sizes), np.int32)
    codes[filled] = best[firsts] % width
    return Codes(values.names, codes)


def _groups(
    options: Data, source: Source, client: Codes | None, encoding: Encoding, randomness: Randomness
) -> Groups:
    if client is not None and options.partition is None:
        return Groups.by_code(client.codes, len(client.names))
    if client is None and options.partition is not None:
        targets = source.targets(encoding)
        targets = targets if encoding.classes else targets.astype(np.float64)
        return partition(options.partition, targets, randomness.generator("partition"))
    if client is None:
        raise DataError(
            f"Nothing says which client each row of {source.name} belongs to. Set data.client "
            "(for arrays, add one named client), or make clients up with [data.partition]."
        )
    raise DataError(f"{source.name} already has clients. Remove [data.partition].")


def _owners(
    source: Source, client: Codes | None, groups: Groups, unit: str | None, notes: list[str]
) -> tuple[Indices, Array] | tuple[None, None]:
    """The person or account behind each client, where that is the privacy unit, and their ids."""
    if unit == "client" and (named := [role for role in OWNERS if source.owner(role)]):
        notes.append(
            f"The guarantee covers one client, not one {named[0]} with several. "
            f'For that, set privacy.unit = "{named[0]}".'
        )
    if unit is None or unit not in OWNERS:
        return None, None
    owners = source.owner(unit)
    if client is None or owners is None:
        raise DataError(
            f'privacy.unit = "{unit}" needs real clients, and the {unit} behind each. Set '
            f"data.client and data.{unit} (for arrays, add ones named client and {unit})."
        )
    if isinstance(source, WindowSource):  # A window holds more readings than its middle one.
        readings = source._readings
        if meters := readings.client():
            _owners(readings, meters, Groups.by_code(meters.codes, len(meters.names)), unit, notes)
    return owner_of_each(groups, client, owners, unit), owners.names


MAX_CLIENTS = 10_000_000
MAX_DEALT_ROWS = 200_000_000
TARGET_BINS = 10


def partition(options: Partition, targets: Array, rng: np.random.Generator) -> Groups:
    """Deal the rows. `targets` are class numbers, or values to sort by for regression."""
    if max(options.clients / MAX_CLIENTS, _wanted(options) / MAX_DEALT_ROWS) > 1:
        raise DataError(
            f"[data.partition] is over the limit of {MAX_CLIENTS:,} clients or "
            f"{MAX_DEALT_ROWS:,} rows in all. Lower data.partition.clients."
        )
    targets = targets.reshape(len(targets), -1)[:, 0]
    if options.scheme == "dirichlet":
        return _dirichlet(options, targets, rng)
    order = rng.permutation(len(targets))
    if options.scheme == "iid":
        return _deal(options, order, 1, rng)
    return _deal(options, order[np.argsort(targets[order], kind="stable")], options.shards, rng)


def _wanted(options: Partition) -> int:
    return options.clients * (options.examples or 1)


def _deal(options: Partition, order: Indices, each: int, rng: np.random.Generator) -> Groups:
    """Cut `order` into shards, and give `each` of them to every client."""
    rows, needed = len(order), options.clients * each
    if options.examples is None:
        edges = np.arange(min(needed, rows) + 1) * rows // min(needed, rows)
    elif options.examples % each:
        raise DataError(
            f"data.partition.examples = {options.examples} does not split into {each} equal "
            "shards. Make it a multiple of data.partition.shards."
        )
    else:
        edges = np.arange(0, rows + 1, options.examples // each)
    available = len(edges) - 1
    if available == 0 or (available < needed and not options.repeat):
        raise DataError(
            f"The {rows:,} rows fill only {available // each:,} of the {options.clients:,} "
            "clients. Lower data.partition.clients, or set data.partition.examples and "
            "data.partition.repeat = true to deal rows more than once."
        )
    decks = np.tile(np.arange(available), (-(-needed // available), 1))
    dealt = rng.permuted(decks, axis=1).ravel()[:needed]
    shards = Groups(edges[:-1], np.diff(edges), order).select(dealt)
    return Groups.consecutive(shards.sizes.reshape(-1, each).sum(axis=1), shards.rows())


def _dirichlet(options: Partition, targets: Array, rng: np.random.Generator) -> Groups:
    """Spread each class over the clients by shares drawn from Dirichlet(alpha)."""
    if targets.dtype.kind == "f":
        targets = np.argsort(np.argsort(targets, kind="stable")) * TARGET_BINS // len(targets)
    owners = np.empty(len(targets), dtype=np.int64)
    for label in np.unique(targets):
        rows = np.flatnonzero(targets == label)
        shares = rng.dirichlet(np.full(options.clients, options.alpha))
        owners[rows] = rng.choice(options.clients, size=len(rows), p=shares)
    return Groups.by_code(owners, options.clients)
