"""Cuts each client's readings into windows, never across a gap or another client's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hushfed.data.clients import Array, Codes, Groups, Indices
from hushfed.errors import DataError
from hushfed.spec.sections.data import Window

GAP = 1.5  # Steps. A clock may jitter, and months differ; one lost reading makes 2.


@dataclass(frozen=True)
class Windows:
    """Some of the windows over one series. They share its memory until they are taken."""

    every: Array  # (start, channel, position), for every start: a view of the series.
    starts: Indices

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.starts), *self.every.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.every.dtype

    def __len__(self) -> int:
        return len(self.starts)


@dataclass(frozen=True)
class Cuts:
    order: Indices  # The readings by client, then by time.
    starts: Indices  # Where in `order` each window begins, rising.
    length: int

    @property
    def midpoints(self) -> Indices:
        return self.order[self.starts + self.length // 2]

    def of(self, readings: Array) -> Windows:
        channels = np.ascontiguousarray(readings[self.order].T)
        every = sliding_window_view(channels, self.length, axis=1).swapaxes(0, 1)
        return Windows(every, self.starts)

    def covered(self, windows: Indices) -> Indices:
        """The readings that lie in any of these windows."""
        edges = np.zeros(len(self.order) + 1, np.int8)
        edges[self.starts[windows]] += 1
        edges[self.starts[windows] + self.length] -= 1
        return self.order[np.cumsum(edges[:-1]) > 0]

    def apart_from(self, held: Groups, training: Groups) -> Groups:
        """`training` without the windows that share a reading with one of `held`."""
        taken, rows = np.sort(self.starts[held.rows()]), training.rows()
        starts = self.starts[rows]
        clear = taken.searchsorted(starts - self.length, "right") == taken.searchsorted(
            starts + self.length
        )
        sizes = np.bincount(training.owners()[clear], minlength=len(training.sizes))
        return Groups.consecutive(sizes, rows[clear])


def cut(name: str, client: Codes | None, time: Array, window: Window, notes: list[str]) -> Cuts:
    """A client's windows depend on its own readings alone."""
    codes = np.zeros(len(time), np.int32) if client is None else client.codes
    order = np.lexsort((time, codes))
    codes, waits = codes[order], np.diff(time[order])
    same = codes[1:] == codes[:-1]
    usual = usual_waits(codes[1:], np.where(same, waits, 0))
    gaps = same & (waits > GAP * (window.step or usual[codes[1:]]))
    repeats = same & (waits == 0)
    firsts = np.flatnonzero(np.r_[True, ~same | gaps | repeats])
    runs = np.diff(firsts, append=len(order))
    counts = ((runs - window.span) // window.stride + 1).clip(0)
    breaks = f"{gaps.sum():,} gaps and {repeats.sum():,} repeated times"
    if not counts.any():
        raise DataError(
            f"{name} has no window of {window.span:,} readings: the longest unbroken series has "
            f"{runs.max():,}, with {breaks}. Lower data.window.length, or check data.time and "
            "data.window.step."
        )
    if gaps.any() or repeats.any():
        notes.append(f"{name} has {breaks}, which no window crosses.")
    paces = np.r_[usual[usual > 0], window.step or []]
    if len(paces) and paces.max() > GAP * paces.min():
        notes.append(
            f"{name}: readings come at steps from {paces.min():g} to {paces.max():g}, so windows "
            "span unlike times. Resample them to one step, and check data.window.step."
        )
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return Cuts(order, np.repeat(firsts, counts) + within * window.stride, window.span)


def usual_waits(codes: Array, waits: Array) -> Array:
    """Each client's lower median of the waits that are above zero; zero where it has none."""
    usual = np.zeros(codes.max(initial=0) + 1)
    codes, waits = codes[waits > 0], waits[waits > 0]
    clients, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
    usual[clients] = waits[np.lexsort((waits, codes))[firsts + (counts - 1) // 2]]
    return usual
