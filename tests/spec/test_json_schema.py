import re
import tomllib
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from hushfed import SpecError, load_spec
from hushfed.spec.checking import keys
from hushfed.spec.json_schema import json_schema
from hushfed.spec.loading import as_raw, assign

ROOT = Path(__file__).parents[2]
SPECS = sorted([*ROOT.glob("src/hushfed/demo/*.toml"), *ROOT.glob("examples/**/*.toml")])


@pytest.fixture(scope="module")
def validator():
    return Draft7Validator(json_schema())


def loads(raw):
    try:
        return bool(load_spec(raw))
    except SpecError:
        return False


def test_the_command_prints_a_valid_schema_with_meanings_and_defaults(cli):
    schema = cli("schema").json
    Draft7Validator.check_schema(schema)
    training = schema["properties"]["training"]["properties"]
    assert training["rounds"]["default"] == 100
    assert (
        "The run stops earlier if its privacy budget is spent" in training["rounds"]["description"]
    )
    assert "0.001 for Adam" in training["lr"]["description"]
    assert not re.search(r"\]\(\w+\.md", str(schema))


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.name)
def test_a_shipped_spec_is_valid_as_written_and_as_stored(validator, path):
    validator.validate(tomllib.loads(path.read_text(encoding="utf-8")))
    validator.validate(as_raw(load_spec(path)))


@pytest.mark.parametrize(
    "raw",
    [
        {"trainig": {}},
        {"training": {"round": 3}},
        {"training": 3},
        {"privacy": {"epsilon": 1}},
        {"data": {"encoding": {"ranges": {"age": [1]}}}},
        {"data": {"encoding": {"ranges": {"age": [1, "high"]}}}},
    ],
)
def test_a_bad_spec_is_refused(validator, raw):
    assert not validator.is_valid(raw)


@pytest.mark.parametrize("value", [0, 2, -0.5, 0.5, True, "full", "m.py:f", [], [1, 2], ["a"]])
def test_the_schema_and_the_loader_agree_on_every_key(validator, value):
    for key in keys():
        raw = {"privacy": {"delta": 1e-5}}
        assign(raw, key, value)
        assert validator.is_valid(raw) == loads(raw), key
