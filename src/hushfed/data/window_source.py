"""A table of readings as labelled rows, each a window with the target at its midpoint."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from hushfed.data.clients import Array, Codes, Groups
from hushfed.data.rows import in_memory
from hushfed.data.windows import Windows, cut
from hushfed.spec.schema import Encoding, Label, Task
from hushfed.spec.sections.data import Window

if TYPE_CHECKING:
    from hushfed.data.table_source import TableSource


class WindowSource:
    """A reading without a target is still an input of its neighbours' windows."""

    def __init__(self, readings: "TableSource", window: Window) -> None:
        self.name, self.notes = readings.name, readings.notes
        self._readings, self._client = readings, readings.client()
        cuts = cut(self.name, self._client, readings.instants(), window, self.notes)
        labelled = readings.labelled()[cuts.midpoints]
        if dropped := int((~labelled).sum()):
            self.notes.append(f"{self.name}: dropped {dropped:,} windows without a target.")
        self.cuts = replace(cuts, starts=cuts.starts[labelled])
        everyone, kept = self._client, self.client()
        if everyone and kept and len(without := np.setdiff1d(everyone.names, kept.names)):
            self.notes.append(
                f"{self.name}: left out {len(without):,} clients with no window that has a "
                f"target, such as {str(without[0])!r}."
            )

    def __len__(self) -> int:
        return len(self.cuts.starts)

    def client(self) -> Codes | None:
        return self._at_midpoints(self._client)

    def owner(self, role: str) -> Codes | None:
        return self._at_midpoints(self._readings.owner(role))

    def segment(self) -> Codes | None:
        return self._at_midpoints(self._readings.segment())

    def time(self) -> Array:
        return self.cuts.starts

    def evident_task(self) -> Task | None:
        return self._readings.evident_task()

    def classes(self) -> Sequence[Label]:
        return self._readings.classes()

    def describe(self, stated: Encoding, training: Groups, scale_target: bool) -> Encoding:
        rows = self.cuts.covered(training.rows())
        seen = Groups.consecutive(np.array([len(rows)]), rows)
        return self._readings.describe(stated, seen, scale_target)

    def features(self, encoding: Encoding) -> Windows:
        return self.cuts.of(in_memory(self._readings.features(encoding)))

    def targets(self, encoding: Encoding) -> Array:
        return self._readings.targets(encoding)[self.cuts.midpoints]

    def _at_midpoints(self, column: Codes | None) -> Codes | None:
        if column is None:
            return None
        present = Codes.of(column.codes[self.cuts.midpoints])
        return Codes(column.names[present.names], present.codes)
