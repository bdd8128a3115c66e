"""Whether rows are pictures, signals or a table's, which decides their prior and their display."""

from collections.abc import Sequence
from typing import Literal

from hushfed.spec.schema import Spec

Kind = Literal["table", "signal", "image"]
SHORTEST_SIGNAL = 8


def kind_of(spec: Spec, shape: Sequence[int]) -> Kind:
    long = sum(length >= SHORTEST_SIGNAL for length in shape)
    if spec.data.window:
        return "signal"
    if spec.data.features or not long:
        return "table"
    return "image" if long == 2 and len(shape) <= 3 else "signal"


def signal_axes(kind: Kind, shape: Sequence[int]) -> tuple[int, ...]:
    """Those along which neighbours are alike, counted from the end. A short one holds channels."""
    axes = [axis - len(shape) for axis, length in enumerate(shape) if length >= SHORTEST_SIGNAL]
    return () if kind == "table" else tuple(axes if kind == "image" else axes[-1:])
