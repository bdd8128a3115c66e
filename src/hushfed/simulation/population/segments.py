"""Each client's segment, and the merging of those that are too small to show."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hushfed.data.clients import Codes, HeldOut, Indices
from hushfed.data.dataset import Dataset
from hushfed.errors import SpecError
from hushfed.learning.metrics import label_text
from hushfed.randomness import Randomness
from hushfed.spec.schema import Spec

MERGED = "(small segments)"


def with_dealt_segments(spec: Spec, dataset: Dataset) -> Dataset:
    """With the segments that the devices' shares make up, if there are any."""
    devices = spec.population.devices or {}
    shares = {name: d.share for name, d in sorted(devices.items()) if d.share is not None}
    if not shares:
        return dataset
    if dataset.segments is not None:
        raise SpecError(
            "The data has segments, so shares cannot make up others. Remove each share under "
            "[population.devices], and name the tables after the data's segments."
        )
    count, test = len(dataset.clients.sizes), dataset.test
    places = Randomness(spec.setup_seed).generator("segments").permutation(count) + 0.5
    edges = np.cumsum(list(shares.values()))[:-1] * count
    segments = Codes(np.array(list(shares)), edges.searchsorted(places).astype(np.int32))
    if test and (own := dataset.own_test_rows):
        owners = np.empty(len(test.y), np.int64)
        owners[own.rows()] = own.owners()
        test = replace(test, segment=segments.select(owners))
    return replace(dataset, segments=segments, test=test)


def names_of(segments: Codes) -> list[str]:
    return list(map(label_text, segments.names))


def clients_in(segments: Codes | None, sizes: Indices) -> dict[str, int]:
    """An empty client is in no segment."""
    return _counted(segments.select(sizes > 0)) if segments else {}


def small_segments(spec: Spec, dataset: Dataset) -> set[str]:
    """By their training clients and by their tested ones; by rows where those name no client."""
    if (least := spec.population.min_segment) is None:
        return set()
    tables = [clients_in(dataset.segments, dataset.clients.sizes)]
    if (test := dataset.test) and (tested := test.segment):
        if test.client is not None:
            pairs = np.unique(np.stack([tested.codes, test.client]), axis=1)
            tested = Codes(tested.names, pairs[0])
        tables.append(_counted(tested))
    return too_small(tables, least)


def merged_test(test: HeldOut, merged: set[str]) -> HeldOut:
    return replace(test, segment=merging(test.segment, merged)) if test.segment and merged else test


def too_small(tables: Sequence[Mapping[str, int]], least: int) -> set[str]:
    """The segments to merge, so that no table shows a group of fewer than `least` clients.

    A merged group that is still too small takes the next smallest segment in. Leaving it out would
    not hide it, since the others and the total would give it away.
    """
    merged = {name for sizes in tables for name, size in sizes.items() if 0 < size < least}
    for sizes in (*tables, *tables):  # A segment that one table takes in may be new to the other.
        rest = [name for name, size in sizes.items() if size and name not in merged]
        if rest and 0 < sum(sizes.get(name, 0) for name in merged) < least:
            merged.add(min(rest, key=sizes.__getitem__))
    return merged


def merging(segments: Codes, merged: set[str]) -> Codes:
    """The merged segments become one, which comes last."""
    names = np.array(names_of(segments), dtype=object)
    kept = np.array([name not in merged and name != MERGED for name in names])
    codes = np.where(kept, np.cumsum(kept) - 1, kept.sum())
    return Codes(np.append(names[kept], MERGED), codes[segments.codes])


def _counted(segments: Codes) -> dict[str, int]:
    counts = np.bincount(segments.codes, minlength=len(segments.names))
    return dict(zip(names_of(segments), counts.tolist(), strict=True))
