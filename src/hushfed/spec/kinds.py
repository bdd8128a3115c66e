"""Reads the schema's types: what lies under a key, and what it takes."""

from collections.abc import Iterator
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from hushfed.spec.schema import Section, Spec

# What stands in a dotted key for an entry of a table of tables, and of a list of tables.
ENTRY = {dict: "NAME", list: "0"}


@cache
def fields(section: type[Section]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(section)}


def options(kind: Any) -> list[Any]:
    """A union's members but None, or the kind itself."""
    members = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    return [member for member in members if member is not NoneType]


def section_of(kind: Any) -> type[Section] | None:
    for option in _bare(kind):
        if isinstance(option, type) and issubclass(option, Section):
            return option
    return None


def entries_of(kind: Any, container: type) -> Any:
    """The kind of its entries, if it is that `container` (dict or list), of any length."""
    for option in _bare(kind):
        origin, args = get_origin(option), get_args(option)
        if origin is container:
            return args[-1]
        if container is list and origin is tuple and args[-1] is ...:
            return args[0]
    return None


def under(kind: Any, name: str) -> Any:
    """The kind one step further along a dotted key, if there is one."""
    if section := section_of(kind):
        return fields(section)[name].type if name in fields(section) else None
    return entries_of(kind, dict) or entries_of(kind, list)


def table_of(kind: Any) -> tuple[type[Section], str] | None:
    """The section that a key leads to, and the step to it through a table or list of them."""
    if section := section_of(kind):
        return section, ""
    for container, entry in ENTRY.items():
        if section := section_of(entries_of(kind, container)):
            return section, f"{entry}."
    return None


def sections(
    section: type[Section] = Spec, prefix: str = ""
) -> Iterator[tuple[str, type[Section]]]:
    """Every table of a spec, after the dotted prefix of its keys."""
    yield prefix, section
    for name, field in fields(section).items():
        if table := table_of(field.type):
            yield from sections(table[0], f"{prefix}{name}.{table[1]}")


def described(kind: Any) -> str:
    """Completes the sentence "It takes ..."."""
    return " or ".join(map(_described, options(kind)))


def _described(kind: Any) -> str:
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return args[-1].description or described(args[0])
    if origin is Literal:
        return " or ".join(msgspec.json.encode(option).decode() for option in args)
    plain = {dict: "a table", tuple: "a list", bool: "true or false", int: "a whole number"}
    return (plain | {float: "a number", str: "text in quotes"}).get(origin or kind, "a table")


def _bare(kind: Any) -> Iterator[Any]:
    for option in options(kind):
        yield from _bare(get_args(option)[0]) if get_origin(option) is Annotated else [option]
