"""Finds every malformed key in a raw spec, and says what each should be."""

import math
import reprlib
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import msgspec

from hushfed.errors import suggestion
from hushfed.spec.kinds import (
    described,
    entries_of,
    fields,
    options,
    section_of,
    sections,
    table_of,
    under,
)
from hushfed.spec.schema import Section, Spec


def problems(
    raw: Mapping[str, Any], section: type[Section] = Spec, prefix: str = ""
) -> Iterator[str]:
    known = fields(section)
    for name, value in raw.items():
        if name not in known:
            yield f"Unknown key {prefix + name!r}. {_way_out(name, list(known))}"
        else:
            yield from _value_problems(prefix + name, value, known[name].type)
    for name, field in known.items():
        if field.required and name not in raw:
            yield f"{prefix}{name} is missing. It takes {described(field.type)}."


def removal_problems(key: str) -> Iterator[str]:
    """A mistyped key must not pass for removed."""
    kind: Any = Spec
    for name in key.split("."):
        if (section := section_of(kind)) and name not in fields(section):
            yield f"Unknown key {key!r}. {_way_out(name, list(fields(section)))}"
        kind = under(kind, name)


def keys() -> Iterator[str]:
    """Every dotted key that a spec may hold. NAME or 0 stands for one of several tables."""
    for prefix, section in sections():
        yield from (prefix + name for name, f in fields(section).items() if not table_of(f.type))


def is_key(key: str) -> bool:
    """Whether it names one value, and no table of keys."""
    kind: Any = reduce(under, key.split("."), Spec)
    return kind is not None and not table_of(kind)


def _value_problems(key: str, value: Any, kind: Any) -> Iterator[str]:
    section, listed = section_of(kind), section_of(entries_of(kind, list))
    if isinstance(value, Mapping) and section:
        yield from problems(value, section, f"{key}.")
    elif isinstance(value, Mapping) and (inner := entries_of(kind, dict)):
        found = [p for n, v in value.items() for p in _value_problems(f"{key}.{n}", v, inner)]
        yield from found or _misfit(key, value, kind)
    elif isinstance(value, list) and listed:
        found = [p for i, v in enumerate(value) for p in _value_problems(f"{key}.{i}", v, listed)]
        yield from found or _misfit(key, value, kind)
    elif section and len(options(kind)) == 1:
        yield f"{key} is a section. Write [{key}] with its keys below it."
    elif listed:
        yield f"{key} is a list of sections. Write [[{key}]] above the keys of each."
    else:
        yield from _misfit(key, value, kind)


def _misfit(key: str, value: Any, kind: Any) -> Iterator[str]:
    if not _fits(value, kind):
        shown = str(value).lower() if isinstance(value, bool) else reprlib.repr(value)
        yield f"{key} cannot be {shown}. It takes {described(kind)}."


def _fits(value: Any, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind)
        msgspec.json.encode(value)  # Bytes that were not UTF-8 in an argument cannot be stored.
    except (msgspec.ValidationError, UnicodeEncodeError):
        return False
    return _is_finite(value)


def _is_finite(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_finite, value))
    return not isinstance(value, float) or math.isfinite(value)


def _way_out(name: str, siblings: list[str]) -> str:
    if homes := [key for key in keys() if key.rpartition(".")[2] == name]:
        return f"Did you mean {' or '.join(map(repr, homes))}?"
    return suggestion(name.lower(), siblings, "keys here")
