import re
from importlib import import_module
from pkgutil import iter_modules

import pytest
import triggers
from torch import nn
from toys import blobs

import hushfed
from hushfed.spec.facts import Facts
from hushfed.spec.rules import RULES, broken

FILES = [import_module(f"triggers.{file.name}") for file in iter_modules(triggers.__path__)]
TRIGGERS = {code: settings for file in FILES for code, settings in file.TRIGGERS.items()}
MODELS = {code: model for file in FILES for code, model in getattr(file, "MODELS", {}).items()}
FACTS = {code: facts for file in FILES for code, facts in getattr(file, "FACTS", {}).items()}


def refusals(settings, model=None, with_data=True):
    arrays = blobs()
    if "data.partition.clients" in settings:
        del arrays["client"]
    elif "privacy.unit" in settings:
        arrays["person"] = arrays["client"] // 2
    arrays["time"] = range(len(arrays["y"]))
    data = hushfed.Federation.from_tensors(**arrays) if with_data else None
    with pytest.raises(hushfed.SpecError) as caught:
        hushfed.plan(hushfed.load_spec({"training": {"rounds": 2}}, settings), model, data)
    return re.findall(r"\. \[([a-z-]+)\]$", str(caught.value), re.MULTILINE)


@pytest.mark.parametrize("code", [rule.code for rule in RULES])
def test_each_rule_has_a_spec_that_breaks_it_alone(code):
    if code in FACTS:
        spec = hushfed.load_spec({"training": {"rounds": 2}}, TRIGGERS[code])
        assert [rule.code for rule in broken(spec, Facts(**FACTS[code]))] == [code]
        return
    model = MODELS.get(code)
    assert refusals(TRIGGERS[code], model, with_data=code != "population-unknown") == [code]


def test_rules_on_the_spec_the_data_and_the_model_are_reported_together():
    codes = ["cohort-too-large", "momentum-needs-sgd", "privacy-needs-clip"]
    settings = {key: value for code in codes for key, value in TRIGGERS[code].items()}
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    assert refusals(settings, model) == [*codes, "privacy-needs-fixed-buffers"]


def test_a_rule_that_stops_the_data_from_loading_does_not_hide_the_rest():
    settings = TRIGGERS["one-test-set"] | TRIGGERS["capped-needs-cap"]
    assert refusals(settings) == ["one-test-set", "capped-needs-cap"]
