"""Classes and categories: when two spellings are one label."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress

from hushfed.errors import DataError
from hushfed.spec.schema import Label

MAX_CATEGORIES = 1_000
MAX_CLASSES = 10_000
UNSEEN = re.compile(r"[\x00-\x1f\x7f\xad\u200b-\u200f\ufeff]")
TYPESET = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


def tidy(value: object) -> Label:
    """A label as a spec would state it: " 1.0" is 1 and "TRUE" is true."""
    if isinstance(value, bool | int):
        return value
    text = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    if text.casefold() in ("true", "false"):
        return text.casefold() == "true"
    if "_" not in text:
        with suppress(ValueError):
            return int(text)
        with suppress(ValueError):
            if math.isfinite(number := float(text)):
                return int(number) if number.is_integer() else number
    return text


def key(value: object) -> Label:
    """Equal for two values exactly when they are the same label, whatever the letter case."""
    label = tidy(value)
    return folded(label) if isinstance(label, str) else label


def folded(text: str) -> str:
    """Without what a reader overlooks: letter case, spacing, and how an accent is encoded."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def bare_key(value: object) -> Label:
    """As `key`, and also without a full stop, a word processor's marks or unseen characters."""
    if not isinstance(label := key(value), str):
        return label
    return key(UNSEEN.sub("", label).translate(TYPESET).removesuffix("."))


def merged(labels: Sequence[Label]) -> tuple[Label, ...]:
    """Of `distinct` labels that differ only by a slip, the shortest and plainest."""
    by_merit = sorted(labels, key=lambda label: (len(str(label).encode()), str(label)))
    kept = set({bare_key(label): label for label in reversed(by_merit)}.values())
    return tuple(label for label in labels if label in kept)


def distinct(values: Iterable[object]) -> tuple[Label, ...]:
    """One spelling of each label: numbers in order, then text."""
    spellings = {key(label): label for label in sorted(map(tidy, values), key=str)}
    return tuple(spellings[k] for k in sorted(spellings, key=lambda k: (isinstance(k, str), k)))


def positions(values: Iterable[object], labels: Sequence[Label]) -> list[int]:
    """Where each value stands among the labels, or -1."""
    index = {key(label): position for position, label in enumerate(labels)}
    return [index.get(key(value), -1) for value in values]


def nearest(values: Iterable[object], labels: Sequence[Label]) -> list[int]:
    """As `positions`, and a value that is not listed takes the first that differs by a slip."""
    values = list(values)
    if -1 not in (places := positions(values, labels)):
        return places
    index = {bare_key(label): place for place, label in reversed(list(enumerate(labels)))}
    return [index.get(bare_key(v), -1) if p < 0 else p for v, p in zip(values, places, strict=True)]


def class_numbers(values: Sequence[object], classes: Sequence[Label], source: str) -> list[int]:
    numbers = nearest(values, classes)
    if -1 in numbers:
        raise DataError(
            f"{source} has the target {values[numbers.index(-1)]!r}, which is not among "
            "data.encoding.classes. Add it there, or mend those rows."
        )
    return numbers
