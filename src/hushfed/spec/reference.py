"""What the schema says of each key, for the manual and for editors."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec

from hushfed.spec.kinds import fields
from hushfed.spec.schema import Section


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    kind: Any
    required: bool
    default: Any  # As plain data.
    default_in_words: str  # Where other keys, or the data, decide it.
    meaning: str


def entries(section: type[Section]) -> Iterator[Entry]:
    docstrings = {name: text for base in section.__mro__[::-1] for name, text in _docstrings(base)}
    for name, field in fields(section).items():
        meaning, _, default_in_words = docstrings.get(name, "").partition("\n\nDefault:")
        default = field.default_factory() if callable(field.default_factory) else field.default
        yield Entry(
            name=name,
            kind=field.type,
            required=field.required,
            default=None if field.required else msgspec.to_builtins(default),
            default_in_words=one_line(default_in_words),
            meaning=one_line(meaning),
        )


def one_line(text: str) -> str:
    return " ".join(text.split())


def _docstrings(section: type) -> Iterator[tuple[str, str]]:
    """Python keeps no docstring of a field, so they are read from the source."""
    if not issubclass(section, Section):
        return
    [definition] = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                yield name, inspect.cleandoc(text)
