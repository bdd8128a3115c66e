"""Clients' data, handed over from Python in place of a file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hushfed.data.clients import Array
from hushfed.data.disk import behind_memmap
from hushfed.data.fields import packed
from hushfed.data.lazy import Items
from hushfed.data.npz import Arrays
from hushfed.errors import DataError, first_line


@dataclass(frozen=True)
class GivenArrays:
    training: Arrays


@dataclass(frozen=True)
class GivenFrame:
    frame: Any
    test: Any
    columns: dict[str, Any]


@dataclass(frozen=True)
class GivenLoader:
    load: Callable[[Any], tuple[Any, Any]]
    ids: Sequence[Any]


@dataclass(frozen=True)
class GivenDataset:
    items: Items
    client: Array | None
    test: Items | None


@dataclass(frozen=True, repr=False, eq=False)
class Federation:
    """Data for `plan` and `simulate`, in place of `data.path`. Make one with a `from_` method.

    The rest of the spec's `[data]` still applies: task, holdout, encoding and partition.
    """

    _given: GivenArrays | GivenFrame | GivenLoader | GivenDataset
    _test: Arrays = field(default_factory=dict)

    @staticmethod
    def from_tensors(
        x: Any,
        y: Any,
        client: Any = None,
        *,
        segment: Any = None,
        time: Any = None,
        person: Any = None,
        account: Any = None,
        test: tuple[Any, Any] | None = None,
    ) -> "Federation":
        """Tensors or arrays with one entry a row, read as an .npz is. `test` is (x, y).

        `x` may be a dictionary of them. A large `x` that is an `np.memmap` stays on disk.
        """
        arrays = as_arrays(
            x=x, y=y, client=client, segment=segment, time=time, person=person, account=account
        )
        if "x" in arrays:
            arrays["x"] = behind_memmap(arrays["x"])
        return Federation(GivenArrays(arrays), _test_arrays(test))

    @staticmethod
    def from_frame(
        frame: Any,
        *,
        client: str | None = None,
        target: str | None = None,
        features: Sequence[str] | None = None,
        segment: str | None = None,
        test: Any = None,
    ) -> "Federation":
        """A polars or pandas frame, read as a table file is. Columns default to the spec's."""
        features = [features] if isinstance(features, str) else features
        named = {"client": client, "target": target, "features": features, "segment": segment}
        columns = {role: name for role, name in named.items() if name is not None}
        return Federation(GivenFrame(frame, test, columns))

    @staticmethod
    def from_dataset(
        dataset: Any,
        client: Any = None,
        test: Any = None,
        *,
        target: str | None = None,
        features: Sequence[str] | None = None,
    ) -> "Federation":
        """A map-style torch or Hugging Face data set, whose items are read as they are needed.

        An item is (input, target) or a dictionary. `client` has an id for each, or is their key.
        `test` is another such data set, or (x, y). Random transforms draw afresh at each reading.
        """
        key = client if isinstance(client, str) else None
        features = [features] if isinstance(features, str) else features
        items = Items("The data set", _map_style(dataset), target, features, key)
        ids = None if key or client is None else as_arrays(client=client)["client"]
        if test is None or isinstance(test, tuple):
            return Federation(GivenDataset(items, ids, None), _test_arrays(test))
        tested = Items("The test data set", _map_style(test), target, features, key)
        return Federation(GivenDataset(items, ids, tested))

    @staticmethod
    def from_callable(
        load: Callable[[Any], tuple[Any, Any]],
        clients: int | Sequence[Any],
        *,
        test: tuple[Any, Any] | None = None,
    ) -> "Federation":
        """`load(id)` gives one client's (x, y); `clients` is the ids, or how many from 0.

        It is called once for each client to check the data, then whenever that client trains,
        and must give the same rows each time. Only one block of clients is held in memory.
        """
        ids = range(clients) if isinstance(clients, int | np.integer) else _plain_ids(clients)
        if isinstance(ids, list) and len(set(ids)) != len(ids):
            raise DataError("Federation.from_callable got one client twice. List each id once.")
        return Federation(GivenLoader(load, ids), _test_arrays(test))


def as_arrays(**given: Any) -> Arrays:
    arrays = {}
    for role, values in given.items():
        if values is None:
            continue
        if role == "x" and isinstance(values, Mapping):
            parts = {
                k: a for k, v in values.items() for a in as_arrays(**{f"x[{k!r}]": v}).values()
            }
            arrays[role] = packed(parts)
            continue
        try:
            if hasattr(values, "detach"):
                values = values.detach().cpu()
                narrow = values.is_floating_point() and values.element_size() < 4
                values = (values.float() if narrow else values).numpy()
            array = np.asarray(values)
            arrays[role] = np.array(array.tolist()) if array.dtype == object else array
        except (TypeError, ValueError) as error:
            raise DataError(
                f"{role} is not one array ({first_line(error)}). Give rows of equal shape."
            ) from None
    return arrays


def _map_style(dataset: Any) -> Any:
    if isinstance(dataset, Mapping | str) or not (
        hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    ):
        raise DataError(
            f"A {type(dataset).__name__} cannot be read item by item. Give a data set that has a "
            "length and takes an index: one split of it, and no loader or stream."
        )
    return dataset


def _plain_ids(ids: Any) -> list[Any]:
    return list(ids.tolist() if hasattr(ids, "tolist") else ids)


def _test_arrays(test: tuple[Any, Any] | None) -> Arrays:
    if test is None:
        return {}
    if not isinstance(test, tuple | list) or len(test) != 2:
        raise DataError(f"test is a {type(test).__name__}. Give the pair (x, y).")
    return as_arrays(x=test[0], y=test[1])
