"""Tables of tables and lists of tables, on a schema of the tests' own."""

from pathlib import Path

import pytest
from msgspec import field

from hushfed import SpecError, load_spec
from hushfed.spec import checking, kinds, loading
from hushfed.spec.schema import Section, Spec
from hushfed.spec.sections.keys import File, Share


class Group(Section, frozen=True, kw_only=True):
    portion: Share
    trace: File | None = None


class Nested(Spec, frozen=True, kw_only=True):
    named: dict[str, Group] = field(default_factory=dict)
    listed: tuple[Group, ...] = ()


RAW = {"named": {"old": {"portion": 0.1}}, "listed": [{"portion": 0.2}, {"portion": 0.3}]}


@pytest.fixture(autouse=True)
def nested(monkeypatch):
    for module in (checking, loading):
        monkeypatch.setattr(module, "Spec", Nested)
    monkeypatch.setattr(checking.problems, "__defaults__", (Nested, ""))
    monkeypatch.setattr(kinds.sections, "__defaults__", (Nested, ""))


def test_set_reaches_adds_and_removes_entries(tmp_path):
    settings = ["named.new.portion=0.4", "named.old=", "listed.2.portion=0.5", "listed.0="]
    spec = load_spec(RAW, loading.parse_overrides([*settings, "listed.0.trace=a.csv"]))
    assert spec.named == {"new": Group(portion=0.4)}
    assert spec.listed == (Group(portion=0.3, trace=str(Path.cwd() / "a.csv")), Group(portion=0.5))
    assert len(RAW["listed"]) == 2
    (tmp_path / "s.toml").write_text(loading.dump_spec(spec))
    assert load_spec(tmp_path / "s.toml") == spec
    assert load_spec({}, {"listed.0.portion": 0.1}).listed == (Group(portion=0.1),)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"named.old.portoin": 0.1}, "Unknown key 'named.old.portoin'. Did you mean 'portion'?"),
        ({"named.old.portoin": None}, "Did you mean 'portion'?"),
        ({"listed.1.portoin": None}, "Did you mean 'portion'?"),
        ({"portion": 0.1}, "'named.NAME.portion' or 'listed.0.portion'"),
        ({"listed.1.portion": 2}, "listed.1.portion cannot be 2"),
        ({"listed.2.trace": "a"}, "listed.2.portion is missing"),
        ({"listed.3.portion": 0.1}, "Count from 0; 2 adds an entry"),
        ({"listed.portion": 0.1}, "no place in a list"),
        ({"listed": {"portion": 0.1}}, "Write [[listed]]"),
        ({"named.old": 1}, "Write [named.old]"),
    ],
)
def test_a_bad_nested_key_is_named(overrides, words):
    with pytest.raises(SpecError) as caught:
        load_spec(RAW, overrides)
    assert words in str(caught.value)


def test_a_key_is_told_from_a_table():
    assert all(map(checking.is_key, ["named.a.portion", "listed.3.trace", "model.hidden"]))
    assert not any(map(checking.is_key, ["named", "named.a", "listed.0", "model", "model.x"]))
