import json
import shutil

import numpy as np
import polars as pl
import pytest
import torch
from runs.small_run import (
    PLAIN,
    SPEC,
    UNSEEDED,
    contents,
    filter_epsilon,
    gaussian_epsilon,
    sql,
    summary,
    train,
    weights,
)
from torch import nn
from toys import blobs, flat, send

import hushfed
from hushfed.privacy.statement import Statement
from hushfed.runs.population import create_population, read_population

# The best for the parent's three rounds, taken twice. No child changes it.
ORDER = min(range(2, 33), key=lambda order: filter_epsilon(6 / 25, order))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    train(folder, PLAIN)
    return folder


@pytest.fixture
def parent(original, tmp_path):
    return shutil.copytree(original, tmp_path / "parent")


def after(parent, settings=PLAIN):
    return settings | {"model.init": str(parent)}


def test_a_child_starts_from_its_parents_weights(parent, tmp_path):
    train(tmp_path / "child", after(parent) | {"server.lr": 0.0})
    assert weights(tmp_path / "child") == weights(parent)


def test_frozen_weights_come_along_and_a_live_model_is_not_changed(tmp_path):
    data = hushfed.Federation.from_tensors(**blobs(10, rows=3))
    first, second = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)) for _ in range(2))
    second[0].requires_grad_(False)
    untouched = flat(second)
    trained = hushfed.simulate({"training": {"rounds": 1}}, first, data, out=tmp_path).model
    child = hushfed.simulate({"model": {"init": tmp_path}, "training": {"rounds": 1}}, second, data)
    assert torch.equal(flat(child.model[0]), flat(trained[0]))
    assert torch.equal(flat(second), untouched) and child.summary["privacy"] is None


def test_the_budget_caps_three_generations_and_each_verifies_alone(parent, tmp_path, cli):
    child = train(tmp_path / "child", after(parent) | {"training.rounds": 4})["privacy"]
    assert child["epsilon"] == pytest.approx(filter_epsilon(7 / 25, ORDER))
    assert child["epsilon_inherited"] == pytest.approx(gaussian_epsilon(3 / 25))
    shutil.rmtree(parent)
    capped = {"training.rounds": 9, "privacy.epsilon": 3.0}
    last = train(tmp_path / "last", after(tmp_path / "child") | capped)
    assert (last["stopped"], last["privacy"]["charges"]) == ("budget", 3)
    shutil.rmtree(tmp_path / "child")
    found = hushfed.verify(tmp_path / "last")
    assert (found.problems, found.epsilon) == ([], pytest.approx(filter_epsilon(10 / 25, ORDER)))
    assert cli("report", tmp_path / "last").status == 0
    assert "ε of the starting model" in (tmp_path / "last/report.html").read_text(encoding="utf-8")


def test_calibration_leaves_room_for_the_parent_even_without_data(parent):
    budget = {"privacy.noise_multiplier": None, "privacy.epsilon": filter_epsilon(15 / 25, ORDER)}
    spec = hushfed.load_spec(SPEC, after(parent) | budget | {"population.size": 10})
    # Three rounds may add μ² = 12 / 25.
    assert hushfed.plan(spec).summary["privacy"]["noise_multiplier"] == pytest.approx(2.5, abs=1e-3)


def test_a_sampled_parent_hands_on_its_public_bound_and_its_observer(tmp_path):
    rare = UNSEEDED | {"training.cohort": 1, "training.rounds": 12}
    assert train(tmp_path / "a", rare)["privacy"]["participations"] < 12
    child = train(tmp_path / "b", after(tmp_path / "a"))["privacy"]
    assert child["epsilon_cohort_known"] == pytest.approx(gaussian_epsilon(12 + 3 / 25))
    assert (child["adjacency"], child["epsilon"] < 5) == ("zero-out", True)
    said = " ".join(Statement(**child).sentences())
    assert "never learns who was sampled" in said and "the same ε covers" not in said


@pytest.mark.parametrize("trust", ["central", "local"])
def test_a_seeded_child_repeats_itself_and_none_of_its_ancestors_noise(tmp_path, trust):
    settings = {"aggregation.clip": 1.0, "training.lr": 0.0}
    settings |= {"privacy": {"delta": 1e-5, "noise_multiplier": 1.0, "trust": trust}}

    def noised(out, parent=None):
        init = {"model.init": parent and str(tmp_path / parent)}
        return flat(send(np.zeros((2, 500)), settings | init, out=out and tmp_path / out).model)

    models = [torch.zeros(500), noised("a"), noised("b", "a"), noised(None, "b")]
    alike = np.corrcoef(torch.stack(models).diff(dim=0)) - np.eye(3)
    assert abs(alike).max() < 0.2
    assert torch.equal(noised(None, "a"), models[2])


@pytest.mark.parametrize(
    ("before", "now", "named"),
    [
        (None, {"model.hidden": [5]}, "do not fit this model"),
        ({"model.hidden": [4]}, {"model.hidden": [5]}, r"shape \(4, 4\) there"),
        (None, {"data.encoding.classes": [2, 1, 0]}, r"another data\.encoding\.classes"),
        ({"privacy": None}, {}, r"had no \[privacy\]"),
        ({"seed": 1}, {}, "is a rehearsal"),
        (None, {"privacy.unit": "example", "training.min_examples": 3}, "protects each client"),
        (None, {"privacy.trust": "local"}, "had central trust"),
        (None, {"training.sampling": "fixed"}, "do not compose"),
        ({"training.sampling": "fixed"}, {}, "do not compose"),
        (None, {"privacy.epsilon": 1.0}, "used up"),
        (None, {"privacy.epsilon": 1.4}, "whole history. The first round"),
        (
            {"privacy.epsilon": 2.0, "privacy.noise_multiplier": None},
            {"privacy.epsilon": 2.0, "privacy.noise_multiplier": None},
            "used up",
        ),
    ],
    ids=str,
)
def test_a_child_that_does_not_follow_is_refused_once(original, tmp_path, before, now, named):
    if before:
        train(original := tmp_path / "parent", PLAIN | before)
    with pytest.raises(hushfed.InputError, match=named) as refusal:
        train(tmp_path / "child", after(original) | now)
    assert "\n" not in str(refusal.value) and not (tmp_path / "child").exists()


def test_a_table_with_other_ranges_is_refused_until_it_takes_the_parents(tmp_path):
    def run(top, settings, out):
        frame = pl.DataFrame({"home": [1, 1, 2, 2], "hour": [0, 1, 2, top], "on": [0, 1, 0, 1]})
        data = {"client": "home", "target": "on", "task": "classification"}
        spec = hushfed.load_spec({"data": data, "training": {"rounds": 1}}, settings)
        return hushfed.simulate(spec, data=hushfed.Federation.from_frame(frame), out=out)

    run(9, {}, tmp_path)
    with pytest.raises(hushfed.SpecError, match=r"data\.encoding\.ranges"):
        run(23, after(tmp_path, {}), None)
    public = {"source": "public", "classes": [0, 1], "ranges": {"hour": [0, 9]}}
    assert run(23, after(tmp_path, {"data.encoding": public}), None).summary["stopped"] == "rounds"


def test_a_parent_must_exist_and_verify(parent, tmp_path):
    sql(parent, "DELETE FROM entries WHERE number > 2")
    for path, named in (parent, "tail was cut off"), (tmp_path / "absent", "holds no run"):
        with pytest.raises(hushfed.SpecError, match=f"model.init must name.*{named}"):
            train(tmp_path / "child", after(path))


def test_a_resumed_child_keeps_the_parent_that_it_began_from(parent, tmp_path):
    seeded = after(parent) | {"seed": 3}
    whole = train(tmp_path / "whole", seeded | {"training.rounds": 5})
    train(tmp_path / "child", seeded)
    train(parent, PLAIN | {"training.rounds": 8}, resume=True)
    train(tmp_path / "child", seeded | {"training.rounds": 4}, resume=True)
    shutil.rmtree(parent)
    (tmp_path / "child/checkpoint.safetensors").unlink()
    resumed = train(tmp_path / "child", seeded | {"training.rounds": 5}, resume=True)
    assert resumed["privacy"] == whole["privacy"]
    assert weights(tmp_path / "child") == weights(tmp_path / "whole")


def test_a_resumed_child_takes_no_other_parent(parent, tmp_path):
    child = tmp_path / "child"
    train(child, after(parent))
    train(tmp_path / "other", PLAIN)
    for settings, named in (after(tmp_path / "other"), "did not begin"), (PLAIN, "init was set"):
        with pytest.raises(hushfed.SpecError, match=named):
            train(child, settings, resume=True)
    train(parent, PLAIN | {"training.rounds": 4}, resume=True)
    shutil.copy(parent / "model.safetensors", child / "init.safetensors")
    assert "init.safetensors was changed" in hushfed.verify(child).problems[0]
    with pytest.raises(hushfed.RunError, match="not the model that the run began from"):
        train(child, after(parent), resume=True)
    (child / "init.safetensors").unlink()
    with pytest.raises(hushfed.SpecError, match="no longer the one"):
        train(child, after(parent), resume=True)
    assert hushfed.verify(child).ok


@pytest.mark.parametrize("figure", [None, 0.5])
def test_a_summary_cannot_understate_the_parent(parent, tmp_path, figure):
    fields = train(tmp_path / "child", after(parent))
    fields["privacy"]["epsilon_inherited"] = figure
    (tmp_path / "child/summary.json").write_text(json.dumps(fields))
    assert "privacy.epsilon_inherited" in hushfed.verify(tmp_path / "child").problems[0]


def test_a_population_pays_for_a_parent_once_and_tells_of_one_it_never_saw(parent, tmp_path):
    ledger = create_population(tmp_path / "people.sqlite", 8.0, 1e-5, "client", "gaussian").path
    charged, before = PLAIN | {"privacy.ledger": str(ledger)}, contents(parent)
    train(tmp_path / "a", after(parent, charged))
    train(tmp_path / "b", after(tmp_path / "a", charged))
    told = ["was not charged" in " ".join(summary(tmp_path / name)["notes"]) for name in "ab"]
    assert told == [True, False] and contents(parent) == before
    assert read_population(ledger).epsilon() == pytest.approx(gaussian_epsilon(6 / 25))
