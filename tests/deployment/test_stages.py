"""A private scale and a private evaluation between real clients, against their simulation."""

import json

import pytest
from deployment.rig import CENTRAL, DISTRIBUTED, Rig, weights

import hushfed
from hushfed.deployment.coordinator.fleet import RemoteFleet
from hushfed.deployment.protocol.wire import CheatError

STAGED = {"data.encoding.scale": "private", "data.holdout": 0.4, "privacy.evaluate": True}
STAGED |= {"privacy.noise_multiplier": 0.05, "scaling.rounds": 2, "population.size": 4}
STAGED |= {"seed": 1}


@pytest.mark.parametrize(
    "settings",
    [CENTRAL | {"model.kind": "trees"}, DISTRIBUTED | {"model.kind": "linear"}],
    ids=["central trees", "distributed network"],
)
def test_a_served_run_is_its_simulation(tmp_path, settings):
    rig = Rig(tmp_path, settings | STAGED, clients=7)
    outcomes, summary = rig.run()

    simulated = rig.simulated()
    assert weights(rig.out) == pytest.approx(weights(simulated), abs=1e-4)
    expected = json.loads((simulated / "summary.json").read_text())
    for name, cost in expected["stage_costs"].items():
        assert summary.stage_costs[name].client_updates == cost["client_updates"] > 0
    for outcome in outcomes:
        assert 0.9 * summary.privacy.epsilon < outcome["epsilon_spent"] <= summary.privacy.epsilon
    assert hushfed.verify(rig.out, [outcome["receipt"] for outcome in outcomes]).ok


def test_a_client_that_trained_refuses_to_evaluate(tmp_path, monkeypatch):
    def those_who_trained(fleet):
        return [member for member in fleet._registry.members() if member.number >= 0]

    monkeypatch.setattr(RemoteFleet, "held_out", those_who_trained)
    rig = Rig(
        tmp_path,
        CENTRAL | STAGED | {"deployment.round_seconds": 5.0, "deployment.idle_seconds": 2.0},
        clients=7,
    )
    served = rig.enrol().serve()

    faults = [one.exception(40) for one in [rig.join(name) for name in rig.names]]

    served.result(60)
    assert any(isinstance(fault, CheatError) and "and it trains" in str(fault) for fault in faults)
