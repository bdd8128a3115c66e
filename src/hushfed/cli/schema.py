import json

from hushfed.cli.options import AsJson


def schema(as_json: AsJson = False) -> None:
    """Print the spec's JSON Schema, for an editor."""
    from hushfed.spec.json_schema import json_schema

    print(json.dumps(json_schema(), indent=None if as_json else 2))
