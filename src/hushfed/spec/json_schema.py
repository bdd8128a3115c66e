"""What the schema says of each key: for the manual, and as JSON Schema draft 7 for editors."""

import ast
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec

from hushfed.spec.kinds import described, entries_of, fields, options, section_of, table_of
from hushfed.spec.schema import Section, Spec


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


Schema = dict[str, Any]
LINK = re.compile(r"\[([^\[\]]+)\]\([^()]+\)")


def json_schema() -> Schema:
    """It checks each key alone. Combinations of keys are left to `plan`."""
    return _table(Spec) | {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "hushfed spec",
        "description": "One run: its data, model, training and privacy.",
    }


def _table(section: type[Section]) -> Schema:
    keys = list(entries(section))
    return {
        "type": "object",
        "description": LINK.sub(r"\1", one_line(section.__doc__ or "")),
        "properties": {key.name: _key(key) for key in keys},
        "required": [key.name for key in keys if key.required],
        "additionalProperties": False,
    }


def _key(key: Entry) -> Schema:
    choices = [_value(option) for option in options(key.kind)]
    schema = choices[0] if len(choices) == 1 else {"anyOf": choices}
    if table_of(key.kind):
        words = f"{key.meaning} {schema.get('description', '')}"
    else:
        words = f"{key.meaning} It takes {described(key.kind)}."
        schema |= {} if key.default is None else {"default": key.default}
    words += f" Default: {key.default_in_words}." if key.default_in_words else ""
    return schema | {"description": LINK.sub(r"\1", words.strip())}


def _value(kind: Any) -> Schema:
    if section := section_of(kind):
        return _table(section)
    if section := section_of(entries_of(kind, dict)):
        return {"type": "object", "additionalProperties": _table(section)}
    if section := section_of(entries_of(kind, list)):
        return {"type": "array", "items": _table(section)}
    return dict(_in_draft_7(msgspec.json.schema(kind)))


def _in_draft_7(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_in_draft_7, schema))
    if not isinstance(schema, dict):
        return schema
    if "prefixItems" in schema:
        schema["items"] = schema.pop("prefixItems")
    return {word: _in_draft_7(part) for word, part in schema.items()}
