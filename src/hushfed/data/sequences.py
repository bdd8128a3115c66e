"""Targets with a class for each position of a row, such as a text's next tokens."""

import math

from hushfed.data.clients import Array
from hushfed.errors import DataError
from hushfed.spec.schema import Encoding

PADDING = -100  # A position with no target, as in PyTorch and Hugging Face.


def has_positions(y: Array) -> bool:
    return math.prod(y.shape[1:]) > 1


def position_targets(name: str, y: Array, encoding: Encoding) -> Array:
    """They are the model's output positions already. Any classes in the spec only name them."""
    if y.dtype.kind not in "iu":
        raise DataError(
            f"{name}: y is {y.dtype} of shape {y.shape}, and classification takes one label a row, "
            "or a whole number for each position. Store class numbers, or set data.task = "
            '"regression".'
        )
    wrong = ((y < 0) & (y != PADDING)) | (y >= (len(encoding.classes or ()) or math.inf))
    if wrong.any():
        span = f"0 to {len(encoding.classes) - 1}" if encoding.classes else "from 0 up"
        raise DataError(
            f"{name} has the target {y[wrong][0]}. Give class numbers, {span}, "
            f"and {PADDING} for padding."
        )
    return y
