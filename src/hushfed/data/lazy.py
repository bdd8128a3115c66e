"""Rows that a map-style data set makes as they are asked for. Only their targets stay in memory."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from hushfed.data.clients import Array, Block, Clients, Indices
from hushfed.data.fields import packed
from hushfed.errors import DataError, first_line
from hushfed.randomness import GLOBAL_GENERATORS, Words

TARGET_KEYS = ("label", "labels", "target", "y")
CHUNK_ROWS = 64


@dataclass(frozen=True)
class Items:
    """A data set whose items are (input, target) pairs, or dictionaries."""

    name: str
    dataset: Any
    target: str | None = None
    features: Sequence[str] | None = None
    client: str | None = None  # The key of each item's client, which is no input.

    def read(self, number: int) -> tuple[Array, Array, Any]:
        """The input as an array of one row, the target, and the client if the item names it."""
        try:
            item, client = self.dataset[number], None
            if isinstance(item, Mapping):
                client = item.get(self.client)
                item = self._pair(item)
            x, y = item
            if isinstance(x, Mapping):
                return packed({k: _array(v)[None] for k, v in x.items()}), _array(y), client
            return _array(x)[None], _array(y), client
        except (DataError, MemoryError):
            raise
        except Exception as error:
            raise DataError(
                f"{self.name}: item {number:,} did not load ({first_line(error)}). Each item "
                "must be a pair (input, target) of numbers, or a dictionary of them."
            ) from error

    def _pair(self, item: Mapping[str, Any]) -> tuple[Any, Any]:
        target = self.target or next((key for key in TARGET_KEYS if key in item), None)
        if target is None or target not in item:
            raise DataError(
                f"{self.name} has items with the keys {list(item)}. Name the target's as target."
            )
        others = (key for key in item if key not in (target, self.client, "client"))
        names = self.features or [key for key in others if not isinstance(item[key], str)]
        return {key: item[key] for key in names} if len(names) != 1 else item[names[0]], item[
            target
        ]


@dataclass(frozen=True, eq=False)
class LazyRows:
    """Indexing reads the items. Their random draws are the same each time, until `drawn`."""

    items: Items
    numbers: Indices  # Each row's item.
    tags: Words  # From its client's id and its place among that client's rows, and nothing else.
    targets: Array  # As the items first gave them.
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    key: bytes = b""
    reads: Counter[int] = field(default_factory=Counter)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Array | slice) -> Array:
        return self._read(np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows)[
            0
        ]

    def chunks(self) -> Iterator[Array]:
        return (self[start : start + CHUNK_ROWS] for start in range(0, len(self), CHUNK_ROWS))

    def only(self, rows: Indices) -> "LazyRows":
        parts = {name: getattr(self, name)[rows] for name in ("numbers", "tags", "targets")}
        return replace(self, **parts, shape=(len(rows), *self.shape[1:]))

    def drawn(self, key: bytes) -> "LazyRows":
        """Each reading of a row now has draws of its own, which follow from `key`."""
        return replace(self, key=key, reads=Counter())

    def with_targets(self, rows: Indices, encoded: Array) -> tuple[Array, Array]:
        """An augmentation may change a target with its input, as a flip does to a mask."""
        (x, fresh), first = self._read(rows), self.targets[rows]
        if np.array_equal(fresh, first):
            return x, encoded
        if not np.array_equal(first.reshape(encoded.shape), encoded):
            raise DataError(
                f"{self.items.name} gives an item other labels at each reading. Then give them as "
                "class numbers from 0, and list no other data.encoding.classes."
            )
        return x, fresh.reshape(encoded.shape).astype(encoded.dtype)

    def _read(self, rows: Array) -> tuple[Array, Array]:
        distinct, places = np.unique(rows, return_inverse=True)  # Padding repeats a row.
        x, y = np.empty((len(distinct), *self.shape[1:]), self.dtype), self.targets[distinct]
        with _own_generators():
            for place, row in enumerate(distinct.tolist()):
                _seed(self.key, int(self.tags[row]), self.reads[row])
                if self.key:
                    self.reads[row] += 1
                one, target, _ = self.items.read(number := int(self.numbers[row]))
                _require_form(self.items.name, number, (one, target), (x[:1], y[0]))
                x[place], y[place] = one[0], target
        return x[places.reshape(rows.shape)], y[places.reshape(rows.shape)]


@dataclass(frozen=True)
class Drawn:
    """Clients whose lazy rows are read with the draws of one round."""

    clients: Clients
    key: bytes

    @property
    def sizes(self) -> Indices:
        return self.clients.sizes

    def select(self, clients: Indices) -> Block:
        block = self.clients.select(clients)
        x: Any = block.x
        return (
            replace(block, x=cast("Array", x.drawn(self.key))) if isinstance(x, LazyRows) else block
        )

    def fingerprint(self) -> int:
        return self.clients.fingerprint()


def is_lazy(clients: Clients) -> bool:
    return isinstance(getattr(clients, "x", None), LazyRows)


def surveyed(
    items: Items, client: Array | None = None, needs_client: bool = True
) -> dict[str, Any]:
    """The arrays of a source. Each item is read once, to check it and to keep its target."""
    count = len(items.dataset)
    if not count or (client is not None and client.shape != (count,)):
        found = (
            "no items"
            if client is None or not count
            else f"{count:,} items, and client has shape {client.shape}"
        )
        raise DataError(f"{items.name} has {found}. Give items, and one client id for each.")
    with _own_generators():
        if items.client and (needs_client or items.read(0)[2] is not None):
            client = np.array([_array(items.read(number)[2]) for number in range(count)])
            if client.dtype == object:
                raise DataError(f"{items.name} has items without {items.client!r}. Check that key.")
        tags, targets, first = _tags(client, count), [], None
        for number, tag in enumerate(tags.tolist()):
            _seed(b"", tag, 0)
            x, y, _ = items.read(number)
            _require_form(items.name, number, (x, y), first := first or (x, y))
            targets.append(y)
    if len({target.dtype.kind in "SU" for target in targets}) > 1:
        raise DataError(f"{items.name} has targets of both text and numbers. Give one kind.")
    rows = LazyRows(
        items, np.arange(count), tags, np.stack(targets), (count, *x.shape[1:]), x.dtype
    )
    return {"x": rows, "y": rows.targets} | ({} if client is None else {"client": client})


def _array(value: Any) -> Array:
    if hasattr(value, "getbands"):  # A Pillow image, whose channels come last.
        return np.atleast_3d(np.asarray(value)).transpose(2, 0, 1)
    if hasattr(value, "detach"):
        narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if narrow else value).numpy(force=True)
    return np.array(value)


def _require_form(name: str, number: int, found: tuple[Any, Any], first: tuple[Any, Any]) -> None:
    has, needs = ((x.dtype, x.shape[1:], y.shape) for x, y in (found, first))
    if has != needs:
        forms = ["{} input of shape {} and a target of shape {}".format(*f) for f in (has, needs)]
        raise DataError(
            f"{name}: item {number:,} has {forms[0]}, and others have {forms[1]}. "
            "Resize, crop or pad all items alike."
        )
    x = found[0]
    parts = [x[key] for key in x.dtype.names] if x.dtype.names else [x]
    if any(part.dtype.kind not in "biuf" or not part.size for part in parts):
        raise DataError(f"{name}: item {number:,} has an input of {x.dtype}. Give numbers.")
    if any(part.dtype.kind == "f" and not np.isfinite(part).all() for part in parts):
        raise DataError(f"{name}: item {number:,} is not finite (NaN or infinity). Mend it.")


def _tags(client: Array | None, count: int) -> Words:
    tags, seen = np.empty(count, np.uint64), Counter[str]()
    for number in range(count):
        name = "" if client is None else str(client[number])
        tags[number] = _word(f"{name}/{seen[name]}".encode())
        seen[name] += 1
    return tags


def _word(text: bytes) -> int:
    return int.from_bytes(hashlib.sha256(text).digest()[:8])


@contextmanager
def _own_generators() -> Iterator[None]:
    """Transforms draw from the global generators, so readers take turns, and put them back."""
    import torch

    with GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
        python, numpy = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def _seed(key: bytes, tag: int, reading: int) -> None:
    import torch

    word = _word(key + f"/{tag}/{reading}".encode())
    torch.default_generator.manual_seed(word >> 33)
    random.seed(word)
    np.random.seed(word % 2**32)
