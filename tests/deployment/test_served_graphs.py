"""What `plan` says of the JavaScript client, and the graphs that a coordinator pins for it."""

import json
import re
from contextlib import closing
from pathlib import Path

import pytest
from deployment.rig import CENTRAL, CHECK_IN, Rig

import hushfed
from hushfed.coordination import javascript
from hushfed.deployment.coordinator import api as coordinator
from hushfed.deployment.coordinator.registry import Registry
from hushfed.deployment.coordinator.setup import set_up_coordinator
from hushfed.deployment.protocol.terms import terms_of
from hushfed.learning.exported.graphs import LIMITS
from hushfed.runs.folder import RunFolder, digest

NETWORK = CHECK_IN | {"model.hidden": [5]}
SOURCE = Path(__file__).parents[2] / "clients/js/src"
UPSAMPLING = """
from torch import nn

def build():
    layers = nn.Unflatten(1, (1, 4)), nn.ConvTranspose1d(1, 1, 2), nn.Flatten(), nn.Linear(5, 3)
    return nn.Sequential(*layers)
"""


def planned(root, settings):
    spec = hushfed.load_spec(Rig(root, settings).spec, {"data.path": root / "all.npz"})
    return hushfed.plan(spec).summary["javascript"]


def offered(rig, said):
    folder = RunFolder(rig.out)
    setup = set_up_coordinator(rig.spec, folder, rehearsal=True)
    with closing(Registry(rig.out)) as registry:
        terms = terms_of(setup, setup.plan)
        coordinator._require_own_run(folder, registry, terms, None)
        offer = coordinator._offer(setup, terms, registry, said.append)
    return {file["name"]: file["sha256"] for file in json.loads(offer.terms)["files"]}, offer.files


@pytest.mark.parametrize("settings", [CHECK_IN, NETWORK | CENTRAL])
def test_plan_says_that_the_client_can_take_part(tmp_path, settings):
    assert planned(tmp_path, settings) == {"can_join": True, "obstacles": []}


@pytest.mark.parametrize(
    ("settings", "obstacle"),
    [
        ({"model.hidden": [5]}, 'training.sampling is not "check-in"'),
        (NETWORK | {"compression.bits": 8}, "compression is set"),
    ],
)
def test_plan_names_a_setting_without_tracing_the_model(tmp_path, monkeypatch, settings, obstacle):
    monkeypatch.setattr(javascript, "export", None)
    assert planned(tmp_path, settings) == {"can_join": False, "obstacles": [obstacle]}


def test_plan_and_serve_name_a_layer(tmp_path):
    (tmp_path / "model.py").write_text(UPSAMPLING)
    settings, said = CHECK_IN | {"model.factory": f"{tmp_path}/model.py:build"}, []
    (obstacle,) = planned(tmp_path, settings)["obstacles"]
    assert "the layer '1' (ConvTranspose1d)" in obstacle
    assert offered(Rig(tmp_path, settings), said) == ({}, {})
    assert obstacle in said[0]


def test_without_the_extra_a_run_goes_on_without_graphs(tmp_path, monkeypatch):
    monkeypatch.setattr(javascript, "find_spec", lambda name: None)
    said = []
    assert offered(Rig(tmp_path, NETWORK), said) == ({}, {})
    assert "hushfed[onnx]" in said[0]


def test_a_restarted_coordinator_serves_the_graphs_that_were_pinned(tmp_path, monkeypatch):
    rig = Rig(tmp_path, NETWORK)
    pinned, files = offered(rig, [])
    assert pinned == {name: digest(files[name]) for name in ("step.onnx", "forward.onnx")}
    RunFolder(rig.out).ledger.touch()
    monkeypatch.setattr(javascript, "export", None)  # A later release may write other bytes.
    assert offered(rig, []) == (pinned, files)


def test_plan_knows_the_clients_own_limits():
    limits = (SOURCE / "graph/limits.ts").read_text()
    found = {unit: re.search(rf"{unit}: (?:2 \*\* (\d+)|([\d_]+)),", limits) for unit in LIMITS}
    assert {k: 2 ** int(m[1]) if m[1] else int(m[2]) for k, m in found.items()} == LIMITS
