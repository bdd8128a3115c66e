"""A rehearsal over the network gives what the simulation gives."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from deployment.processes import start, status
from deployment.rig import CENTRAL, DISTRIBUTED, LOCAL, SECURE, WAIT, Rig, weights
from toys import round_log

from hushfed.deployment.client import membership

OWN_TEST = {"data.holdout": 0.3, "data.holdout_by": "rows"}
MLP = {"model.hidden": [5]}
CASES = {
    "fixed cohorts": {"training.sampling": "fixed", "training.cohort": 2, "server.momentum": 0.9},
    "sampled": {"training.cohort": 2, "training.rounds": 5, "run.engine": "auto"},
    "adaptive clip": CENTRAL | {"aggregation.clip": "adaptive"},
    "capped": CENTRAL | {"aggregation.weighting": "capped", "aggregation.cap": 8},
    "correlated": CENTRAL | {"privacy.noise": "blt"},
    "local": LOCAL,
    "dp-sgd": CENTRAL | SECURE | {"privacy.unit": "example", "training.min_examples": 6},
    "secure": SECURE,
    "median": {"aggregation.rule": "median"},
    "compressed": {"compression": {"bits": 4, "top_k": 0.3}, "aggregation.clip": 0.1},
    "too few rows": {"training.min_examples": 7},
    "clients held out": {"data.holdout": 0.7, "population.size": 1},
}


def assert_as_simulated(rig, simulated=None):
    simulated = simulated or rig.simulated()
    np.testing.assert_allclose(weights(rig.out), weights(simulated), atol=2e-6)
    counts = ("invited", "participating", "completing", "included", "aborted")
    for real, made_up in zip(rig.log, round_log(simulated), strict=True):
        assert [real[key] for key in counts] == [made_up[key] for key in counts]
    summary = json.loads((simulated / "summary.json").read_text())
    assert rig.summary["privacy"] == summary["privacy"]
    return summary


@pytest.mark.parametrize("settings", [{}, CENTRAL, DISTRIBUTED], ids=["plain", "central", "shared"])
def test_real_processes_end_where_the_simulation_does(tmp_path, cli, settings):
    rig = Rig(tmp_path, settings)
    processes = [start(*rig.serve_command)]
    for name in rig.names[::-1]:
        assert cli("enrol", rig.out, "--client", name, "--out", rig.invitation(name)).status == 0
        processes.append(start(*rig.join_command(name)))
    assert list(map(status, processes)) == [0] * 4
    assert_as_simulated(rig)


@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_each_mechanism_ends_where_its_simulation_does(tmp_path, settings):
    rig = Rig(tmp_path, settings)
    rig.run()
    assert_as_simulated(rig)


def test_a_spec_that_was_simulated_on_a_gpu_is_served_without_one(tmp_path):
    _, summary = Rig(tmp_path, {"run.device": "cuda"}).run()
    assert summary.rounds.completed and any("run.device is ignored" in n for n in summary.notes)


def test_the_signed_mode_takes_its_identities_from_the_peers_file(tmp_path):
    rig = Rig(tmp_path, {"secure_aggregation.signed": True}).enrol()
    lines = [membership.identity(rig.invitation(name), None) for name in rig.names]
    (peers := tmp_path / "peers.txt").write_text("# Ours\r\n" + "\r\n".join(lines))
    rig.finish(rig.serve(), [rig.join(name, peers=peers) for name in rig.names])
    assert_as_simulated(rig)


@pytest.mark.parametrize("settings", [CENTRAL, DISTRIBUTED], ids=["central", "shared"])
def test_clients_score_the_model_on_their_own_held_out_rows(tmp_path, settings):
    quiet = {"evaluation": {}, "privacy.noise_multiplier": 0.3}
    rig = Rig(tmp_path, settings | OWN_TEST | quiet)
    rig.run(data=tmp_path / "all.npz")
    assert rig.summary["client_quality"] == pytest.approx(
        assert_as_simulated(rig)["client_quality"], abs=1e-4
    )
    assert rig.summary["client_quality"]["loss"] > 0


def test_personal_layers_stay_with_their_clients(tmp_path):
    rig = Rig(tmp_path, MLP | OWN_TEST | {"personalisation": {"layers": [-1], "epochs": 0}})
    outcomes, _ = rig.run(data=tmp_path / "all.npz")
    assert_as_simulated(rig)
    shared = safetensors.numpy.load_file(rig.out / "model.safetensors")
    own = [safetensors.numpy.load_file(outcome["model"]) for outcome in outcomes]
    assert all((one["0.weight"] == shared["0.weight"]).all() for one in own)
    assert len({one["2.weight"].tobytes() for one in (shared, *own)}) == 4


FACTORY = """
from torch import nn
def build():
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    model[0].requires_grad_(False)
    return model
"""


def test_a_custom_model_comes_from_the_clients_own_copy_with_a_warm_start(tmp_path):
    (file := tmp_path / "model.py").write_text(FACTORY)
    custom = {"model.factory": f"{file}:build"}
    parent = Rig(tmp_path, custom | {"seed": 9}).simulated().rename(tmp_path / "parent")
    rig = Rig(tmp_path, custom | {"model.init": parent}).enrol()
    served = rig.serve()
    (other := tmp_path / "other.py").write_text("raise SystemExit('It ran.')")
    assert "never taken from a coordinator" in str(rig.join("0", code=[other]).exception(WAIT))
    assert str(tmp_path) not in (rig.state("0") / "terms.json").read_text()
    copy = shutil.copy(file, tmp_path / "copy.py")
    rig.finish(served, [rig.join(name, code=[other, copy]) for name in rig.names])
    assert_as_simulated(rig)


def test_a_real_run_holds_out_the_clients_that_an_unseeded_simulation_does(tmp_path):
    settings = {"seed": None, "data.holdout": 0.2, "population.size": 3}
    rig = Rig(tmp_path, settings, clients=4, rehearsal=False)
    rig.run()
    assert [line["invited"] for line in rig.log] == [3, 3, 3]
    simulated = json.loads((rig.simulated() / "summary.json").read_text())
    assert rig.summary["clients"]["training"] == simulated["clients"]["training"] == 3
