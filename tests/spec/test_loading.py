from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hushfed import Spec, SpecError, load_spec
from hushfed.spec.checking import keys
from hushfed.spec.loading import dump_spec, parse_overrides


def test_the_defaults_are_plain_fedavg():
    spec = load_spec({})
    assert spec == Spec()
    assert (spec.training.sampling, spec.training.min_cohort) == ("all", 1)
    assert (spec.server.optimizer, spec.server.lr, spec.server.momentum) == ("sgd", 1, 0)
    assert (spec.aggregation.weighting, spec.aggregation.clip) == ("examples", None)
    assert (spec.privacy, spec.data.holdout, spec.population.dropout) == (None, 0, None)


def test_some_defaults_follow_other_keys():
    adam = {"training.optimizer": "adam", "server.optimizer": "yogi"}
    spec = load_spec({"training": {"cohort": 5}, "privacy": {"delta": 1e-5}}, adam)
    assert (spec.training.sampling, spec.training.min_cohort) == ("poisson", 0)
    assert spec.aggregation.weighting == "equal"
    assert (spec.training.lr, spec.server.lr, spec.server.momentum) == (0.001, 0.01, 0.9)


def test_paths_are_relative_to_the_spec(tmp_path):
    file = tmp_path / "study.toml"
    file.write_text('data.path = "../a.csv"\nmodel = {factory = "m.py:f", loss = "mse"}')
    spec = load_spec(file, {"data.test_path": "~b.csv"})
    assert (spec.name, spec.model.loss) == ("study", "mse")
    assert Path(spec.data.path) == tmp_path.parent / "a.csv"
    assert Path(spec.data.test_path) == tmp_path / "~b.csv"
    assert spec.model.factory == f"{tmp_path / 'm.py'}:f"


def test_a_dumped_spec_loads_as_itself(tmp_path):
    encoding = {"ranges": {"a.b c": [0, 1]}, "categories": {"é": ["x\n", 1, True]}}
    spec = load_spec({"name": 'a "b"', "data": {"encoding": encoding}, "privacy": {"delta": 1e-9}})
    (tmp_path / "s.toml").write_text(dump_spec(spec), encoding="utf-8-sig")
    assert load_spec(tmp_path / "s.toml") == spec


def test_overrides_take_python_values_and_leave_the_source_alone():
    source = {"training": {"rounds": 3}, "privacy": {"delta": 1e-5}}
    changes = {"training.rounds": np.int64(4), "privacy": None, "data.path": Path("/a.csv")}
    spec = load_spec(source, changes)
    assert (spec.training.rounds, spec.privacy, spec.data.path) == (4, None, "/a.csv")
    assert source == {"training": {"rounds": 3}, "privacy": {"delta": 1e-5}}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("1e-5", 1e-5),
        ("true", True),
        ("[1, 2]", [1, 2]),
        ("full", "full"),
        ('"3"', "3"),
        ("a=b", "a=b"),
        ('""', ""),
        ("", None),
    ],
)
def test_a_setting_is_toml_or_a_bare_word(text, value):
    assert parse_overrides([f"a.b={text}"]) == {"a.b": value}


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        ({"training": {"round": 3}}, "Unknown key 'training.round'. Did you mean 'rounds'?"),
        ({"privacy": {"delta": 0.1, "clip": 1}}, "Did you mean 'aggregation.clip'?"),
        ({"privcy": {}}, "Did you mean 'privacy'?"),
        ({"privacy": {"epsilon": 1}}, "privacy.delta is missing"),
        ({"training": 3}, "training is a section"),
        ({"training": {"rounds": 1.5}}, "training.rounds cannot be 1.5. It takes a whole number"),
        ({"training": {"sampling": "some"}}, 'It takes "poisson" or "fixed" or "all"'),
        ({"training": {"lr": True}}, "training.lr cannot be true"),
        ({"aggregation": {"clip": 0}}, "aggregation.clip cannot be 0. It takes a positive"),
        ({"aggregation": {"clip": -1.0}}, "aggregation.clip cannot be -1.0"),
        ({"server": {"lr": float("inf")}}, "server.lr cannot be inf"),
        ({"privacy": {"delta": float("nan")}}, "privacy.delta cannot be nan"),
        ({"seed": 2**64}, "seed cannot be"),
        ({"data": {"path": "a\0b"}}, "data.path cannot be"),
        ({"data": {"encoding": {"ranges": {"age": [1]}}}}, "ranges.age cannot be [1]"),
        ({"model": {"factory": "model.build"}}, '"file.py:name"'),
        ({"name": "\udcff"}, "name cannot be"),
        ({"name": object()}, "A spec cannot hold"),
        (None, "Give the path of a TOML file"),
    ],
)
def test_a_bad_key_is_named_with_what_it_takes(raw, words):
    with pytest.raises(SpecError) as caught:
        load_spec(raw)
    assert words in str(caught.value)


def test_a_mistyped_key_does_not_pass_for_removed():
    with pytest.raises(SpecError, match="Did you mean 'seed'"):
        load_spec({"seed": 1}, {"sed": None})
    ranges = {"data": {"encoding": {"ranges": {"a": [0, 1]}}}}
    assert load_spec(ranges, {"data.encoding.ranges.a": None}).data.encoding.ranges == {}


def test_a_section_given_as_an_override_is_left_as_it_was():
    section = {"clip": 1.0}
    spec = load_spec({}, {"aggregation": section, "aggregation.clip": 2.0})
    assert (spec.aggregation.clip, section) == (2.0, {"clip": 1.0})


def test_all_bad_keys_are_reported_together():
    with pytest.raises(SpecError) as caught:
        load_spec({"sed": 1, "training": {"rounds": 0, "lr": "high"}})
    assert len(str(caught.value).splitlines()) == 3


@pytest.mark.parametrize(
    ("content", "words"), [(None, "Cannot read"), (b"\xff\xfe", "UTF-8"), (b"a = \n", "line 1")]
)
def test_a_file_that_is_no_spec_is_refused(tmp_path, content, words):
    if content:
        (tmp_path / "s.toml").write_bytes(content)
    with pytest.raises(SpecError, match=words):
        load_spec(tmp_path / "s.toml")


SCALARS = st.booleans() | st.integers() | st.floats() | st.text(max_size=5)


@given(SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=2), SCALARS))
def test_any_value_of_any_key_loads_or_is_refused_by_name(value):
    for key in keys():
        try:
            spec = load_spec({"privacy": {"delta": 1e-5}}, {key: value})
        except SpecError as error:
            assert key.rpartition(".")[0] in str(error)
        else:
            assert load_spec(spec) == spec


@pytest.mark.parametrize("section", ["secure_aggregation", "evaluation", "deployment", "gossip"])
def test_an_empty_table_switches_a_section_on_and_survives_storing(section, tmp_path):
    file = tmp_path / "spec.toml"
    file.write_text(f"[{section}]\n")
    spec = load_spec(file)
    assert getattr(spec, section)
    assert getattr(load_spec({}), section) is None
    file.write_text(dump_spec(spec))
    assert load_spec(file) == spec
