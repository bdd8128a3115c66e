"""Inputs by name. They are held as one structured array, so a row is still one entry of x."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hushfed.data.clients import Array
from hushfed.errors import DataError

RowShape = tuple[int, ...] | dict[str, tuple[int, ...]]


def packed(arrays: Mapping[str, Array], name: str = "x") -> Array:
    if not arrays:
        raise DataError(f"{name} is an empty dictionary. Give it an array for each input.")
    first, rows = next((key, array.shape[:1]) for key, array in arrays.items())
    for key, array in arrays.items():
        if not isinstance(key, str) or not key:
            raise DataError(f"{name} has the key {key!r}. Name each input with some text.")
        if not array.shape or array.dtype.kind not in "biuf" or 0 in array.shape[1:]:
            raise DataError(
                f"{name}[{key!r}] is {array.dtype} of shape {array.shape}. Give rows of numbers."
            )
        if array.shape[:1] != rows:
            raise DataError(
                f"{name}[{first!r}] has {rows[0]:,} rows, and {name}[{key!r}] has {len(array):,}. "
                "Give every input one entry a row."
            )
    # Sorted, so that the order in which a file or a function lists them never matters.
    x = np.empty(rows, [(key, arrays[key].dtype, arrays[key].shape[1:]) for key in sorted(arrays)])
    for key, array in arrays.items():
        x[key] = array
    return x


def fields(x: Array) -> dict[str, Array]:
    """Views of the named inputs. Plain rows have none."""
    return {name: x[name] for name in x.dtype.names or ()}


def row_shape(x: Any) -> RowShape:
    """Of anything that has a `shape` and a `dtype`."""
    return {name: x.dtype[name].shape for name in x.dtype.names or ()} or tuple(x.shape[1:])


def row_values(x: Array) -> int:
    shape = row_shape(x)
    return sum(map(math.prod, shape.values() if isinstance(shape, dict) else [shape]))


def input_type(dtype: np.dtype[Any]) -> Any:
    if dtype.names:
        return {name: (input_type(dtype[name].base), dtype[name].shape) for name in dtype.names}
    return "uint8" if dtype == np.uint8 else "integer" if dtype.kind in "iu" else "float"
