"""From rows in cell form to what a network takes, by a run's private scale."""

from dataclasses import dataclass, replace

import numpy as np
from msgspec import Struct
from msgspec.structs import replace as replace_key

from hushfed.data.clients import Array, Block, Clients, Groups, HeldOut, Indices
from hushfed.spec.schema import Encoding, Spec

REACH = 5.0  # In deviations. An input that lies further out counts as this.
UNBOUNDED = 1e300  # JSON has no infinity.


class ColumnScale(Struct, frozen=True):
    centre: float = 0.0
    deviation: float = 1.0
    low: float = -UNBOUNDED
    high: float = UNBOUNDED

    @staticmethod
    def of_range(bounds: tuple[float, float] | None) -> "ColumnScale":
        """To −1..1. Without a range, the values stay as they are."""
        if bounds is None:
            return ColumnScale()
        low, high = bounds
        return ColumnScale(low / 2 + high / 2, (high / 2 - low / 2) or 1.0, low, high)

    @property
    def as_range(self) -> tuple[float, float]:
        """What it takes to −1..1."""
        return self.centre - self.deviation, self.centre + self.deviation


Scale = tuple[ColumnScale, ...]  # The numeric columns', and last the target's.


def scale_from_ranges(encoding: Encoding) -> Scale:
    """As far as the spec gives it."""
    ranges = (*encoding.ranges.values(), *(None for _ in encoding.numeric), encoding.target_range)
    return tuple(map(ColumnScale.of_range, ranges))


def encoding_of_outputs(spec: Spec, scale: Scale) -> Encoding:
    """With the `target_range` that the model's outputs are scaled from, if they are."""
    encoding = spec.data.encoding or Encoding()
    if not spec.reads_cells or encoding.classes:
        return encoding
    return replace_key(encoding, target_range=scale[-1].as_range if scale else None)


def as_ranges(encoding: Encoding, scale: Scale) -> Encoding:
    """The encoding that describes scaled rows. Their values may lie beyond its ranges."""
    *columns, target = (column.as_range for column in scale)
    return replace_key(
        encoding,
        scale="ranges",
        numeric=(),
        ranges=dict(zip(encoding.columns, columns, strict=False)),
        target_range=None if encoding.classes else target,
    )


def standard_inputs(cells: Array, encoding: Encoding, scale: Scale) -> Array:
    """The numeric columns, a flag for each optional one, and then the categories one-hot.

    A missing number counts as its column's centre, and an unlisted category as none.
    """
    numeric = len(scale) - 1
    columns = [_standardised(cells[:, i], scale[i]).clip(-REACH, REACH) for i in range(numeric)]
    columns += [np.isnan(cells[:, encoding.columns.index(name)]) for name in encoding.optional]
    for column, listed in enumerate(encoding.categories.values(), numeric):
        columns.append(cells[:, column, None] == np.arange(len(listed)))
    return np.column_stack(columns).astype(np.float32)


def standard_block(block: Block, encoding: Encoding, scale: Scale) -> Block:
    rows = block.groups.rows()
    y = block.y[rows]
    y = y if encoding.classes else _standardised(y, scale[-1]).astype(np.float32)
    return Block(
        standard_inputs(block.x[rows], encoding, scale), y, Groups.consecutive(block.sizes)
    )


def standard_test(test: HeldOut, encoding: Encoding, scale: Scale) -> HeldOut:
    """Its targets are not clamped, so that errors on the extreme ones count in full."""
    y = test.y if encoding.classes else (test.y - scale[-1].centre) / scale[-1].deviation
    return replace(test, x=standard_inputs(test.x, encoding, scale), y=y)


@dataclass(frozen=True)
class StandardClients:
    """Clients whose rows are scaled as they are selected."""

    clients: Clients
    encoding: Encoding
    scale: Scale

    @property
    def sizes(self) -> Indices:
        return self.clients.sizes

    def select(self, clients: Indices) -> Block:
        return standard_block(self.clients.select(clients), self.encoding, self.scale)

    def fingerprint(self) -> int:
        return self.clients.fingerprint()


def _standardised(values: Array, scale: ColumnScale) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(
            np.nan_to_num((values.clip(scale.low, scale.high) - scale.centre) / scale.deviation)
        )
