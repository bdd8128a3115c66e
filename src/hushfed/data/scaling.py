"""The arithmetic of an encoding, which needs no table."""

from collections import Counter

from hushfed.data import labels
from hushfed.errors import SpecError
from hushfed.spec.schema import Encoding


def check_encoding(encoding: Encoding) -> None:
    ranges = {f"ranges.{column}": bounds for column, bounds in encoding.ranges.items()}
    for key, bounds in (*ranges.items(), ("target_range", encoding.target_range)):
        if bounds and bounds[0] > bounds[1]:
            raise SpecError(
                f"data.encoding.{key} = {list(bounds)} runs downwards. Write [lowest, highest]."
            )
    for column, count in Counter(encoding.numeric).items():
        if count > 1 or column in encoding.ranges or column in encoding.categories:
            raise SpecError(
                f"{column!r} is in data.encoding.numeric, and again in [data.encoding]. "
                "List it once."
            )
    if len(labels.distinct(encoding.segments)) < len(encoding.segments):
        raise SpecError(
            "data.encoding.segments has a value twice, whatever the letter case. List each once."
        )
    for column, listed in encoding.categories.items():
        if column in encoding.ranges:
            raise SpecError(
                f"{column!r} has both a range and categories in [data.encoding]. Remove one."
            )
        if len(labels.distinct(listed)) < max(len(listed), 1):
            raise SpecError(
                f"data.encoding.categories.{column} is empty or has a value twice, whatever the "
                "letter case. List each category once."
            )


def centre_and_radius(bounds: tuple[float, float] | None) -> tuple[float, float]:
    """(value - centre) / radius maps the range to -1..1. With no range it changes nothing."""
    if bounds is None:
        return 0.0, 1.0
    low, high = bounds
    return low / 2 + high / 2, (high / 2 - low / 2) or 1.0


def input_width(encoding: Encoding) -> int:
    categories = sum(map(len, encoding.categories.values()))
    return len(encoding.ranges) + len(encoding.numeric) + len(encoding.optional) + categories
