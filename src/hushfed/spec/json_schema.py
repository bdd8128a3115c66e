"""The spec's JSON Schema, in draft 7, which editors of TOML read best."""

import re
from typing import Any

import msgspec

from hushfed.spec.kinds import described, entries_of, options, section_of, table_of
from hushfed.spec.reference import Entry, entries, one_line
from hushfed.spec.schema import Section, Spec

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
