"""A private scale and a private evaluation between real clients, against their simulation."""

import json

import pytest
from deployment.rig import CENTRAL, DISTRIBUTED, WAIT, Rig, until, weights

import hushfed
from hushfed.data.holdout import held_out_among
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


def test_a_client_that_trained_refuses_to_evaluate(tmp_path, monkeypatch, clock):
    def those_who_trained(fleet):
        return [member for member in fleet._registry.members() if member.number >= 0]

    monkeypatch.setattr(RemoteFleet, "held_out", those_who_trained)
    rig = Rig(tmp_path, CENTRAL | STAGED, clients=7)
    served, joined = rig.enrol().serve(), [rig.join(name) for name in rig.names]

    until(lambda: any(one.done() for one in joined))
    clock.run_until(served.done)

    served.result()
    faults = [one.exception(WAIT) for one in joined]
    assert any(isinstance(fault, CheatError) and "and it trains" in str(fault) for fault in faults)


def test_a_rehearsal_waits_for_the_clients_that_will_evaluate(tmp_path):
    rig = Rig(tmp_path, CENTRAL | STAGED, clients=7).enrol()
    held = held_out_among(rig.spec, rig.names)
    served, joined = rig.serve(), [rig.join(name) for name in rig.names if name not in held]
    until(lambda: "Waiting for clients: 4 of 7" in rig.get("/status", rig.token)[1])
    _, summary = rig.finish(served, [*joined, *map(rig.join, held)])
    assert summary.stage_costs["evaluate"].client_updates >= 3
