"""A source's inputs, wherever they are: in memory, in a file, or still to be encoded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from hushfed.data import disk
from hushfed.data.clients import Array, Indices
from hushfed.data.disk import DiskRows
from hushfed.data.lazy import LazyRows

BUCKET_BYTES = 1 << 26


@dataclass(frozen=True)
class Streamed:
    """Rows that are made as they are read, in order."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: Callable[[], Iterator[Array]]

    def __len__(self) -> int:
        return self.shape[0]


Rows = Array | DiskRows | Streamed | LazyRows


def chunks(rows: Rows) -> Iterator[Array]:
    if not isinstance(rows, np.ndarray):
        return rows.chunks()
    step = max(1, disk.CHUNK_BYTES // max(1, rows[:1].nbytes))
    return (rows[start : start + step] for start in range(0, len(rows), step))


def in_memory(rows: Rows) -> Array:
    if isinstance(rows, np.ndarray):
        return rows
    array, start = np.empty(rows.shape, rows.dtype), 0
    for chunk in rows.chunks():
        array[start : start + len(chunk)] = chunk
        start += len(chunk)
    return array


def as_array(rows: Rows) -> Array:
    """All of the rows as an array, which is mapped from a file where they are large."""
    if isinstance(rows, Streamed):
        rows = copied(rows, np.arange(len(rows)))
    if isinstance(rows, LazyRows):  # Whoever indexes them gets an array.
        return cast("Array", rows)
    return rows.mapped() if isinstance(rows, DiskRows) else rows


def picked(rows: Rows, wanted: Indices) -> Array | DiskRows | LazyRows:
    if isinstance(rows, LazyRows):
        return rows.only(wanted)
    return rows[wanted] if isinstance(rows, np.ndarray) else copied(rows, wanted)


def copied(rows: DiskRows | Streamed, wanted: Indices) -> DiskRows:
    """The `wanted` rows, in that order, in a temporary file, from one pass over the source.

    A write for each row would be slow. So the copy is cut into buckets that fit in memory; rows
    are appended to their bucket as they come, and then each bucket is put in order.
    """
    copy = DiskRows.temporary((len(wanted), *rows.shape[1:]), rows.dtype)
    step = max(1, BUCKET_BYTES // copy.row_bytes)
    firsts = range(0, len(wanted), step)
    narrow = np.min_scalar_type(len(rows))
    arrivals = [np.sort(wanted[first : first + step].astype(narrow)) for first in firsts]
    start = 0
    for chunk in rows.chunks():
        span = np.array([start, start + len(chunk)], narrow)
        for first, due in zip(firsts, arrivals, strict=True):
            low, high = due.searchsorted(span).tolist()
            if low < high:
                copy.write(first + low, chunk.take(due[low:high] - span[0], axis=0))
        start += len(chunk)
    for first, due in zip(firsts, arrivals, strict=True):
        if (due != (own := wanted[first : first + step])).any():
            places = np.empty(len(own), np.int64)
            places[np.argsort(own)] = np.arange(len(own))
            copy.write(first, copy.between(first, first + step).take(places, axis=0))
    return copy
